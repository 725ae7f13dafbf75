"""The Co-ASL paper's table, test mAP under weak noise, on frozen COCO features."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import coco_vectors, output
from raymiml import LabeledData
from raymiml.coasl import loop
from raymiml.coasl.inference import InferenceNetwork
from raymiml.coasl.inputs import build_inputs
from raymiml.coasl.loaders import WorkerDevice
from raymiml.core.executor import SerialExecutor
from raymiml.encoders.devices import default_device
from raymiml.estimators.coasl import CoASLSpec
from raymiml.evaluation.metrics import mean_average_precision
from raymiml.evaluation.splits import stratified_split

RATES = (0.25, 0.5, 1.0)
_PAPER = {"n_epochs": 80, "dropout": 0, "ramp_epochs": 10}
METHODS: dict[str, dict[str, Any]] = {
    "ASL": _PAPER | {"selection": "none"},
    "Co-ASL": _PAPER | {"selection": "sample", "forget_rate": 0.2},
    "Two peers, forget rate 0": _PAPER | {"selection": "sample", "forget_rate": 0},
    "ASL, dropout, 30 epochs": {"selection": "none"},
    "BCE, dropout, 30 epochs": {"selection": "none", "gamma_neg": 0, "margin": 0},
}


def train_and_score(
    settings: dict[str, Any], data: LabeledData, test: LabeledData, seed: int
) -> dict[tuple[str, str], float]:
    """Train once, and return the test mAP by network and by epoch."""
    held = stratified_split(data.Y, [0.9, 0.1], np.random.default_rng(seed)) == 1
    spec = CoASLSpec.create(**settings)
    inputs, compressor = build_inputs(
        data[~held], data[held], spec.settings, seed, SerialExecutor()
    )
    trained = loop.train(inputs, WorkerDevice(default_device(True)), lambda _: None)
    maps = {}
    for epoch in ("last", "best"):
        logits = InferenceNetwork(
            inputs.config.architecture, getattr(trained, epoch).weights
        ).outputs(compressor.transform(test.X))
        networks = {"": logits[0]}
        if len(logits) == 2:
            networks = {"peer 1": logits[0], "peer 2": logits[1], "pair": logits.mean(axis=0)}
        for name, network_logits in networks.items():
            maps[name, epoch] = 100 * (mean_average_precision(test.Y, network_logits) or 0)
    return maps


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with coco_train.parquet.")
@click.option("--seeds", default=3, show_default=True)
def main(data: Path, seeds: int) -> None:
    output.print_machine("torch")
    columns = [(rate, epoch) for epoch in ("last", "best") for rate in RATES]
    output.print_header(["Method", "", *(f"{rate:.0%}, {epoch}" for rate, epoch in columns)])
    for method, settings in METHODS.items():
        rows: dict[str, dict[tuple[float, str], list[float]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for rate in RATES:
            for seed in range(seeds):
                maps = train_and_score(settings, *coco_vectors.load(data, "weak", rate, seed), seed)
                for (network, epoch), value in maps.items():
                    rows[network][rate, epoch].append(value)
        for network, row in rows.items():
            cells = (output.mean_and_deviation(row[column], 1) for column in columns)
            output.print_row([method, network, *cells])


if __name__ == "__main__":
    main()
