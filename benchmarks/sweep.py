"""The paper's 20-point k by d grid as one sweep, against 20 separate training commands."""

import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import click

from benchmarks import output, protocol


def seconds(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "raymiml", *map(str, arguments), "-o", f"{folder}/run"]
        started = time.perf_counter()
        subprocess.run([*command, "--set=model.recipe=paper"], check=True, capture_output=True)
        return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with msrc.parquet.")
def main(data: Path) -> None:
    file, n_labels = data / "msrc.parquet", len(protocol.load(data, "msrc").label_names)
    separate = sum(
        seconds("train", file, "--ray=off", f"--set=model.k={k}", f"--set=model.d={n * n_labels}")
        for k, n in product(range(2, 7), range(1, 5))
    )
    output.print_machine("ray")
    output.print_header(["Command", "Time", "Share"])
    output.print_row(["20 of `train --ray off`", f"{separate:.1f} s", 1])
    for where in ("local", "off", "auto"):
        sweep = seconds("tune", file, f"--ray={where}", "--set=search.algorithm=grid")
        output.print_row([f"`tune --ray {where}`", f"{sweep:.1f} s", f"{sweep / separate:.2f}"])


if __name__ == "__main__":
    main()
