"""The share of a Co-ASL epoch on pictures that goes to decoding and augmenting them."""

from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import output
from benchmarks.measure import measured
from raymiml import read_dataset
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.inputs import build_inputs
from raymiml.coasl.loaders import WorkerDevice, make_loader
from raymiml.coasl.train_state import TrainState
from raymiml.core.executor import SerialExecutor
from raymiml.encoders.devices import default_device
from raymiml.estimators.coasl import CoASLSpec
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import open_encoder

_BATCH_SIZE, _N_BATCHES = 16, 4


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="A list of pictures with labels.")
@click.option("--backbone", default="resnet18", show_default=True)
def main(data: Path, backbone: str) -> None:
    device, some = default_device(), read_dataset(data)[: _BATCH_SIZE * _N_BATCHES]
    shards = np.split(np.arange(len(some)), _N_BATCHES)
    output.print_machine("torch", "pillow")
    output.print_header(["Size", "Input, per picture", f"Peers on {device.type}", "Input's share"])
    for size in (96, 224):
        spec = CoASLSpec.create(backbone=backbone, image_size=size, pretrained=False)
        inputs, _ = build_inputs(
            some, None, spec.settings, 0, SerialExecutor(), open_encoder(spec, some, FitContext())
        )
        loader = make_loader(inputs.train.X, inputs.config, WorkerDevice(device))
        state = TrainState(inputs, DataParallelGroup(0, 1), device)
        state.selection_rule.begin_epoch(0)
        state.step(next(loader(shards, 0)), torch.tensor(shards[0], device=device))
        with measured() as loading:
            batches = list(loader(shards, 1))
        with measured() as learning:
            for batch, rows in zip(batches, shards, strict=True):
                state.step(batch, torch.tensor(rows, device=device))[0].losses.cpu()
        times = (f"{1000 * cost.seconds / len(some):.1f} ms" for cost in (loading, learning))
        share = loading.seconds / (loading.seconds + learning.seconds)
        output.print_row([f"{size} px", *times, f"{share:.0%}"])


if __name__ == "__main__":
    main()
