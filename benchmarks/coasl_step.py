"""The cost of a Co-ASL step, against an ordinary PyTorch step of one network on the same batch."""

import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np
import torch

from benchmarks import output
from raymiml import CoASL, LabeledData
from raymiml.coasl.config import TrainingInputs
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.epoch_metrics import EpochMetrics
from raymiml.coasl.inference import default_device
from raymiml.coasl.networks import Peer, on_device
from raymiml.coasl.train_state import TrainState

Step = Callable[[], None]


def both_steps(
    lesson: TrainingInputs, inputs: torch.Tensor, device: torch.device
) -> tuple[Step, Step]:
    """The plain step gets the same precision and memory layout, cross-entropy, and AdamW."""
    learner, tally = TrainState(lesson, DataParallelGroup(0, 1), device), EpochMetrics(None, device)
    learner.rule.begin_epoch(lesson.config.n_epochs - 1)
    rows = torch.arange(len(inputs), device=device)
    network = on_device(Peer(lesson.config.architecture), device)
    optimiser = torch.optim.AdamW(network.parameters(), lesson.config.learning_rate)

    def plain() -> None:
        with learner.autocast():
            logits = network(inputs)
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), learner.Y).backward()
        optimiser.step()
        optimiser.zero_grad()

    return plain, lambda: tally.add(*learner.step(inputs, rows))


def median_seconds(steps: tuple[Step, ...], n_rounds: int) -> np.ndarray:
    """The steps take turns, so that a busy moment slows all of them."""
    seconds = np.empty((n_rounds, len(steps)))
    for turn in np.ndindex(seconds.shape):
        started = time.perf_counter()
        steps[turn[1]]()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[turn] = time.perf_counter() - started
    return np.median(seconds[n_rounds // 5 :], axis=0)


@click.command(help=__doc__)
@click.option("--backbone", default="resnet18", show_default=True)
@click.option("--image-size", default=96, show_default=True)
@click.option("--batch-size", default=32, show_default=True)
def main(backbone: str, image_size: int, batch_size: int) -> None:
    device, rng = default_device(), np.random.default_rng(0)
    pictures = torch.randint(256, (batch_size, image_size, image_size, 3), dtype=torch.uint8)
    vectors = torch.randn(128, 512)
    cases: dict[str, tuple[Any, torch.Tensor, int]] = {
        f"{backbone}, {batch_size} pictures of {image_size} px": (
            ["unread.png"] * batch_size,
            pictures.permute(0, 3, 1, 2),
            25,
        ),
        "MLP, 128 vectors of 512": (vectors.numpy(), vectors, 500),
    }
    output.print_machine("torch")
    output.print_header(
        [f"Network, on {device.type}", "Selection", "Plain step", "Co-ASL step", "Ratio"]
    )
    for name, (X, inputs, n_rounds) in cases.items():
        for selection in ("sample", "entry"):
            model = CoASL(
                selection,
                forget_rate=0.3,
                backbone=backbone,
                image_size=image_size,
                pretrained=False,
                n_epochs=1000,
            )
            data = LabeledData(X, rng.random((len(X), 80)) < 0.04)
            lesson, _ = model._lesson(data, None, model._checked_settings(), seed=0)
            plain, ours = median_seconds(both_steps(lesson, inputs.to(device), device), n_rounds)
            times = (f"{1000 * seconds:.1f} ms" for seconds in (plain, ours))
            output.print_row([name, selection, *times, f"{ours / plain:.2f}"])


if __name__ == "__main__":
    main()
