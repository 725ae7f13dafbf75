"""The driver's resident less shared memory, while `train --ray local` fits shards of bags."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil

from benchmarks import output
from benchmarks.scale import write_shards


def peak_bytes(shards: Path) -> int:
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "raymiml", "train", shards, "-o", run, "--ray", "local"]
        driver, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
        while driver.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, (memory := driver.memory_info()).rss - memory.shared)
            time.sleep(0.05)
    assert driver.returncode == 0
    return peak


@click.command(help=__doc__)
@click.option("--samples", "sizes", multiple=True, type=int, default=[40_000, 400_000])
@click.option("--keep", type=Path, help="A folder in which the shards stay for the next time.")
def main(sizes: tuple[int, ...], keep: Path | None) -> None:
    output.print_machine("ray")
    output.print_header(["Bags", "Peak"])
    with tempfile.TemporaryDirectory() as temporary:
        for n_bags in sizes:
            write_shards(folder := (keep or Path(temporary)) / f"imimlc-{n_bags}", "imimlc", n_bags)
            output.print_row([f"{n_bags:,}", f"{peak_bytes(folder) / 1e9:.2f} GB"])


if __name__ == "__main__":
    main()
