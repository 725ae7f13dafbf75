"""The cost of a Co-ASL step, against an ordinary PyTorch step of one network on the same batch."""

import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np
import torch

from benchmarks import output
from raymiml import LabeledData
from raymiml.coasl.config import TrainingInputs
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.inputs import build_inputs
from raymiml.coasl.loop import EpochMetrics
from raymiml.coasl.networks import PeerNetwork
from raymiml.coasl.train_state import TrainState
from raymiml.core.executor import SerialExecutor
from raymiml.encoders.devices import default_device
from raymiml.encoders.torch_network import to_device
from raymiml.estimators.coasl import CoASLSpec
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import open_encoder

Step = Callable[[], None]


def make_steps(
    inputs: TrainingInputs, batch: torch.Tensor, device: torch.device
) -> tuple[Step, Step]:
    """Build a plain step and a Co-ASL step on the same batch.

    The plain step gets the same precision and memory layout, cross-entropy, and AdamW.
    """
    state, metrics = TrainState(inputs, DataParallelGroup(0, 1), device), EpochMetrics(None, device)
    state.selection_rule.begin_epoch(inputs.config.n_epochs - 1)
    rows = torch.arange(len(batch), device=device)
    network = to_device(PeerNetwork(inputs.config.architecture), device)
    optimizer = torch.optim.AdamW(network.parameters(), inputs.config.learning_rate)

    def plain() -> None:
        with state.autocast():
            logits = network(batch)
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), state.Y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return plain, lambda: metrics.update(*state.step(batch, rows))


def median_seconds(steps: tuple[Step, ...], n_rounds: int) -> np.ndarray:
    """Time each step. They take turns, so that a busy moment slows all of them."""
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
    for name, (X, batch, n_rounds) in cases.items():
        for selection in ("sample", "entry"):
            spec = CoASLSpec.create(
                selection=selection,
                forget_rate=0.3,
                backbone=backbone,
                image_size=image_size,
                pretrained=False,
                n_epochs=1000,
            )
            data = LabeledData(X, rng.random((len(X), 80)) < 0.04)
            inputs, _ = build_inputs(
                data,
                None,
                spec.settings,
                0,
                SerialExecutor(),
                open_encoder(spec, data, FitContext()),
            )
            plain, ours = median_seconds(make_steps(inputs, batch.to(device), device), n_rounds)
            times = (f"{1000 * seconds:.1f} ms" for seconds in (plain, ours))
            output.print_row([name, selection, *times, f"{ours / plain:.2f}"])


if __name__ == "__main__":
    main()
