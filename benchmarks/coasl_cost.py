"""What `CoASL()` costs on COCO's features.

blend: its CPU time on one thread, against one network with cross-entropy, at weak noise of 0.5.
ray: `raymiml train` on two workers of Ray Train against one process, as whole commands.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import torch

from benchmarks import output, real_noise
from benchmarks.coasl_real import cross_entropy
from raymiml import CoASL, evaluate

_WAYS = {"off": ["--ray", "off"], "two": ["--ray", "local", "--set", "resources.n_workers=2"]}


def blend(data: Path, seed: int) -> list[float]:
    torch.set_num_threads(1)
    train, _, test = real_noise.coco("weak 0.5", data, seed)
    # The first step of an optimizer imports much.
    CoASL(n_epochs=1).fit(train[:500])
    started = time.process_time()
    plain, between = cross_entropy(train, seed), time.process_time()
    model, ended = CoASL(random_state=seed).fit(train), time.process_time()
    maps = [100 * (evaluate(own, test)["map"] or 0) for own in (plain, model)]
    return [between - started, ended - between, *maps]


def on_ray(data: Path, seed: int) -> list[float]:
    seconds, maps = [], []
    for flags in _WAYS.values():
        with tempfile.TemporaryDirectory() as run:
            file, started = data / "vectors/coco_train.parquet", time.perf_counter()
            command = [sys.executable, "-m", "raymiml", "train", str(file), "-o", run, *flags]
            subprocess.run([*command, "--set", f"seed={seed}"], check=True, capture_output=True)
            seconds.append(time.perf_counter() - started)
            maps.append(100 * json.loads(Path(run, "metrics.json").read_text())["test"]["map"])
    return [*seconds, *maps]


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with vectors/.")
@click.option("--part", type=click.Choice(["blend", "ray"]), required=True)
@click.option("--seeds", default=3, show_default=True)
def main(data: Path, part: str, seeds: int) -> None:
    output.print_machine("torch", "ray")
    output.print_header(["Seed", "Seconds", "Against", "Ratio", "mAP", "Against", "Lead"])
    rows = []
    for seed in range(seeds):
        first, second, first_map, second_map = (blend if part == "blend" else on_ray)(data, seed)
        rows.append([second, first, second / first, second_map, first_map, second_map - first_map])
        output.print_row([seed, *(f"{value:.2f}" for value in rows[-1])])
    output.print_row(["Mean", *map(output.mean_and_deviation, zip(*rows, strict=True))])


if __name__ == "__main__":
    main()
