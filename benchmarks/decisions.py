"""How well decisions meet their aim on generated data: rare labels, and bags of background."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product

import click
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import output
from raymiml import IMIMLC, CoASL, LabeledData
from raymiml.core.errors import DataWarning

SHARES = np.array([0.4, 0.25, 0.1, 0.03, 0.025, 0.02])
IS_RARE = SHARES <= 0.03
N_TRAIN, N_NEW, N_FEATURES = 800, 5000, 20
MODELS: dict[str, Callable[..., IMIMLC | CoASL]] = {
    "IMIMLC": IMIMLC,
    "IMIMLC, paper": partial(IMIMLC, "paper"),
    "Co-ASL": CoASL,
}


def rare_labels(seed: int, as_bags: bool) -> LabeledData:
    """Each label moves a row of noise in its own direction, or adds such an instance to a bag."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(N_FEATURES, N_FEATURES)))[0][: len(SHARES)]
    Y = rng.random((N_TRAIN + N_NEW, len(SHARES))) < SHARES
    if as_bags:
        return LabeledData([bag(rng, 6 * np.eye(len(SHARES))[row]) for row in Y], Y)
    return LabeledData(rng.normal(size=(len(Y), N_FEATURES)) + 2.9 * Y @ directions, Y)


def bag(rng: np.random.Generator, centres: np.ndarray) -> np.ndarray:
    """Three to eight instances of noise, and one around each centre."""
    centres = np.vstack([centres, np.zeros((rng.integers(3, 9), centres.shape[1]))])
    return centres + rng.normal(size=centres.shape)


def rare_scores(model: IMIMLC | CoASL, new: LabeledData) -> list[float]:
    """The rare labels' AUC, recall, precision, share flagged, and probability over frequency."""
    Y = new.Y[:, IS_RARE]
    predicted, probabilities = (f(new)[:, IS_RARE] for f in (model.predict, model.predict_proba))
    n_found = (predicted * Y).sum(axis=0)
    return [
        roc_auc_score(Y, probabilities),
        (n_found / Y.sum(axis=0)).mean(),
        n_found.sum() / predicted.sum(),
        predicted.mean(),
        (probabilities.mean(axis=0) / Y.mean(axis=0)).mean(),
    ]


def print_aims(names: tuple[str, ...], seeds: range) -> None:
    output.print_header(["Model", "Aim", "AUC", "Recall", "Precision", "Flagged", "Calibration"])
    for name in names:
        rows = defaultdict(list)
        for seed in seeds:
            # Fisher vectors say little about a bag of one, so the paper's recipe gets bags.
            data = rare_labels(seed, as_bags="paper" in name)
            train, new = data[:N_TRAIN], data[N_TRAIN:]
            model = MODELS[name](threshold={"recall": 0.9}, random_state=seed).fit(train)
            rows["Recall .9"].append(rare_scores(model, new))
            rows["Precision .8"].append(rare_scores(model.with_threshold({"precision": 0.8}), new))
            if name == "Co-ASL":
                model = CoASL(random_state=seed).fit(train).with_threshold({"recall": 0.9})
                rows["Recall .9, after training"].append(rare_scores(model, new))
        for aim, results in rows.items():
            cells = (output.mean_and_deviation(own, 2) for own in zip(*results, strict=True))
            output.print_row([name, aim, *cells])


def print_background(names: tuple[str, ...], seeds: range) -> None:
    """Count the labelled among 100 bags of noise, after 200 training bags that all had a label."""
    label_counts = (2, 3, 5, 10)
    output.print_header(["Model", *(f"{n} labels" for n in label_counts)])
    for name in names:
        counts = defaultdict(list)
        for n_labels, seed in product(label_counts, seeds):
            rng, centres = np.random.default_rng(seed), 8 * np.eye(n_labels, 10)
            Y = rng.random((200, n_labels)) < 0.25
            Y[np.arange(200), rng.integers(n_labels, size=200)] |= ~Y.any(axis=1)
            model = MODELS[name](random_state=seed).fit([bag(rng, centres[row]) for row in Y], Y)
            predicted = model.predict([bag(rng, centres[:0]) for _ in range(100)])
            counts[n_labels].append(predicted.any(axis=1).sum())
        output.print_row([name, *(output.mean_and_deviation(own, 0) for own in counts.values())])


@click.command(help=__doc__)
@click.argument("table", type=click.Choice(["aims", "background"]))
@click.option(
    "--model", "names", type=click.Choice(list(MODELS)), multiple=True, default=list(MODELS)
)
@click.option("--seeds", default=10, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(table: str, names: tuple[str, ...], seeds: int, first_seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("scikit-learn", "torch")
    print_table = print_aims if table == "aims" else print_background
    print_table(names, range(first_seed, first_seed + seeds))


if __name__ == "__main__":
    main()
