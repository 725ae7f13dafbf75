"""`IMIMLC()` beside attention MIL on generated slides, read from a file each, on one thread.

A slide's patches have 128 features, and lie around 12 kinds of tissue. Each of two labels is in
half of the slides, in a few patches. 120 slides train, and 100 are scored.
"""

import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from benchmarks import output
from raymiml import IMIMLC, LabeledData, read_dataset

N_FEATURES, N_TISSUES, N_LABELS = 128, 12, 2


class Level(NamedTuple):
    """The ranges of a slide's patches and of a label's, and whether those are shifted tissue."""

    n_patches: tuple[int, int]
    n_showing: tuple[int, int]
    is_shifted: bool


LEVELS = {
    "plain": Level((500, 5000), (10, 30), False),
    "subtle": Level((500, 5000), (10, 30), True),
    "ten": Level((5000, 5000), (10, 10), True),
}


def write_slides(folder: Path, level: Level, seed: int) -> None:
    rng = np.random.default_rng([7, seed])
    tissues = rng.normal(0, 0.7, (N_TISSUES, N_FEATURES))
    signs = rng.normal(size=(N_LABELS, N_FEATURES))
    for part, n_slides in (("train", 120), ("test", 100)):
        lines = ["file,first,second"]
        for number, marks in enumerate(rng.integers(2, size=(n_slides, N_LABELS))):
            shares = rng.dirichlet([2] * N_TISSUES)
            counts = rng.multinomial(rng.integers(*level.n_patches, endpoint=True), shares)
            patches = rng.permutation(np.repeat(tissues, counts, axis=0))
            # The order is random already, so the labels take the first and the last patches.
            for sign, side in zip(signs[marks == 1], np.array([1, -1])[marks == 1], strict=True):
                own = patches[::side][: rng.integers(*level.n_showing, endpoint=True)]
                own[:] = own + np.copysign(0.7, sign) if level.is_shifted else sign
            patches += rng.normal(rng.normal(0, 0.1, N_FEATURES), 1, patches.shape)
            np.save(folder / f"{part}{number}.npy", rng.permutation(patches).astype(np.float32))
            lines.append(",".join([f"{part}{number}.npy", *map(str, marks)]))
        (folder / f"{part}.csv").write_text("\n".join(lines))


class AttentionMIL(nn.Module):
    """Gated attention (Ilse et al. 2018) over 64 hidden units, with a head for each label."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.gated = nn.Linear(N_FEATURES, 64), nn.Linear(64, 2 * 32)
        self.attention, self.logits = nn.Linear(32, N_LABELS), nn.Linear(64, N_LABELS)

    def forward(self, patches: Tensor) -> Tensor:
        hidden = self.hidden(patches).relu()
        values, gates = self.gated(hidden).chunk(2, dim=1)
        weights = self.attention(values.tanh() * gates.sigmoid()).softmax(dim=0)
        return (weights * self.logits(hidden)).sum(dim=0)


def attention_scores(train: LabeledData, test: LabeledData) -> np.ndarray:
    """Train for 40 epochs, with a slide a step."""
    torch.manual_seed(0)
    network, Y = AttentionMIL(), torch.tensor(train.Y)
    optimizer = torch.optim.Adam(network.parameters(), weight_decay=1e-4)
    bags = [torch.tensor(bag) for bag in train.X]
    for row in torch.cat([torch.randperm(len(bags)) for _ in range(40)]).tolist():
        nn.BCEWithLogitsLoss()(network(bags[row]), Y[row]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return np.array([network(torch.tensor(bag)).detach().numpy() for bag in test.X])


def imimlc_scores(train: LabeledData, test: LabeledData) -> np.ndarray:
    return IMIMLC(random_state=0).fit(train).predict_proba(test)


def measure(method: Callable[..., np.ndarray], folder: Path) -> list[str]:
    started = time.process_time()
    train, test = (read_dataset(folder / f"{part}.csv") for part in ("train", "test"))
    auc = roc_auc_score(test.Y, method(train, test))
    return [f"{auc:.3f}", f"{time.process_time() - started:.0f} s"]


@click.command(help=__doc__)
@click.option(
    "--level", "levels", multiple=True, type=click.Choice(list(LEVELS)), default=list(LEVELS)
)
@click.option("--seed", default=0, show_default=True)
def main(levels: tuple[str, ...], seed: int) -> None:
    warnings.filterwarnings("ignore", "With 2 labels")
    torch.set_num_threads(1)
    output.print_machine("scikit-learn", "torch")
    output.print_header(["Level", "IMIMLC: AUC", "CPU", "Attention: AUC", "CPU"])
    for name in levels:
        with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
            write_slides(Path(folder), LEVELS[name], seed)
            cells = [measure(method, Path(folder)) for method in (imimlc_scores, attention_scores)]
        output.print_row([name, *cells[0], *cells[1]])


if __name__ == "__main__":
    main()
