"""Co-ASL's peers, told nothing about the noise, beside their rivals: test mAP on clean labels."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import coco_vectors, output, protocol
from raymiml import CoASL, LabeledData, evaluate
from raymiml.core.errors import DataWarning
from raymiml.labels.noise_rates import with_noise

Pair = tuple[LabeledData, LabeledData]

MODELS: dict[str, dict[str, Any]] = {
    "`CoASL(blend=False)`": {"blend": False},
    "Two peers, forget rate 0": {"forget_rate": 0, "blend": False},
    "ASL": {"selection": "none"},
    "BCE": {"selection": "none", "gamma_neg": 0, "margin": 0},
    "`sample`": {"selection": "sample"},
    "`coteaching_plus`": {"selection": "coteaching_plus"},
    "`decoupling`": {"selection": "decoupling"},
}
_N_MODELS = {"vectors": 4, "rules": 7, "bags": 2}


def noisy_bags(folder: Path, name: str, seed: int) -> Pair:
    train, test = protocol.fit_and_test(protocol.load(folder / "bags", name), seed, 0.8)
    return with_noise(train, "weak", 0.5, np.random.default_rng([seed, 1])), test


def cases(folder: Path, part: str) -> dict[str, Callable[[int], Pair]]:
    coco = partial(coco_vectors.load, folder / "vectors")
    if part == "bags":
        return {name: partial(noisy_bags, folder, name) for name in ("scene", "hja_birdsong")}
    if part == "rules":
        return {"COCO, weak 0.5": partial(coco, "weak", 0.5)}
    return {
        "COCO, clean": partial(coco, "weak", 0),
        **{f"COCO, weak {rate}": partial(coco, "weak", rate) for rate in (0.25, 0.5, 1)},
        "COCO, half missing": partial(coco, "missing", 0.5),
    }


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with bags/ and vectors/.")
@click.option("--part", type=click.Choice(list(_N_MODELS)), default="vectors", show_default=True)
@click.option("--seeds", default=3, show_default=True)
def main(data: Path, part: str, seeds: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_machine("torch")
    models = list(MODELS)[: _N_MODELS[part]]
    output.print_header(["Labels", *models, "Ones dropped", "Ones that are false"])
    for name, load in cases(data, part).items():
        rows = []
        for seed in range(seeds):
            train, test = load(seed)
            fitted = [CoASL(**MODELS[model], random_state=seed).fit(train) for model in models]
            false = (
                None
                if train.origin.clean_Y is None
                else 100 - 100 * train.origin.clean_Y[train.Y == 1].mean()
            )
            maps = [100 * (evaluate(model, test)["map"] or 0) for model in fitted]
            rows.append([*maps, 100 * fitted[0].forget_rate_, false])
        columns = zip(*rows, strict=True)
        output.print_row([name, *(output.mean_and_deviation(column, 1) for column in columns)])


if __name__ == "__main__":
    main()
