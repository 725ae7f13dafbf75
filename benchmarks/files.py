"""Reading a long and a wide table, predicting a long file, and starting the program."""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import output, synthetic
from benchmarks.measure import measured
from raymiml import IMIMLC, LabeledData

# A fresh process prints the time of one call, and how far that raised its peak memory.
_PROBE = """
import sys, time, pyarrow.csv, pyarrow.parquet
from raymiml import read_dataset
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before, started = peak(), time.perf_counter()
{}
print(time.perf_counter() - started, peak() - before, peak())
"""


def probe(call: str) -> list[float]:
    done = subprocess.run(
        [sys.executable, "-c", _PROBE.format(call)], capture_output=True, check=True
    )
    return [float(word) for word in done.stdout.split()[-3:]]


def as_rows(data: LabeledData, n_labels: int) -> pa.Table:
    sizes, X = [len(bag) for bag in data.X], np.concatenate(data.X).round(5)
    columns = {"bag": pa.array(data.ids).take(np.repeat(np.arange(len(data)), sizes))}
    columns |= {f"f{n}": column for n, column in enumerate(X.T)}
    marks = np.repeat(data.Y[:, :n_labels].astype(np.int8), sizes, axis=0)
    return pa.table(columns | dict(zip(data.label_names, marks.T, strict=False)))


def reading(folder: Path) -> None:
    table = as_rows(synthetic.long_tailed(synthetic.WIDE, 200_000, seed=0), n_labels=10)
    pq.write_table(table, folder / "d.parquet")
    pyarrow.csv.write_csv(table, folder / "d.csv")
    n_bytes = len(table) * synthetic.WIDE.n_features * 8
    del table
    output.print_header(["File", "pyarrow", "raymiml", "Ratio", "Peak memory / the array's"])
    for name, plain in (("d.csv", "csv.read_csv"), ("d.parquet", "parquet.read_table")):
        theirs, ours = (
            min(probe(f"{call}({str(folder / name)!r})") for _ in range(2))
            for call in (f"pyarrow.{plain}", "read_dataset")
        )
        ratios = f"{ours[0] / theirs[0]:.1f}", f"{ours[1] / n_bytes:.1f}"
        output.print_row([name[2:], f"{theirs[0]:.2f} s", f"{ours[0]:.2f} s", *ratios])


def reading_wide(folder: Path) -> None:
    rng, shape = np.random.default_rng(0), (200, 20_000)
    output.print_header(["Features", "pyarrow", "raymiml", "Ratio"])
    for kind, X in (
        ("Decimals", rng.normal(size=shape).round(5)),
        ("Counts", rng.poisson(30, shape)),
    ):
        columns = {f"f{n}": column for n, column in enumerate(X.T)}
        columns |= {name: rng.integers(2, size=len(X)) for name in ("owl", "wren")}
        pyarrow.csv.write_csv(pa.table(columns), folder / "d.csv")
        theirs, ours = (
            min(probe(f"{call}({str(folder / 'd.csv')!r})")[0] for _ in range(2))
            for call in ("pyarrow.csv.read_csv", "read_dataset")
        )
        output.print_row([kind, f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.1f}"])


def predicting(folder: Path) -> None:
    train = synthetic.long_tailed(synthetic.WIDE, 500, seed=0)
    IMIMLC(random_state=0).fit(train).save(folder / "model")
    output.print_header(["Bags", "Time", "Peak memory", "Ratio of peaks"])
    peaks = []
    for n_bags in (10_000, 100_000):
        pq.write_table(
            as_rows(synthetic.long_tailed(synthetic.WIDE, n_bags, 1), 0), folder / "d.parquet"
        )
        words = ["predict", f"{folder}/model", f"{folder}/d.parquet", "-o", f"{folder}/out.parquet"]
        seconds, _, peak = probe(
            f"import raymiml.cli; raymiml.cli.main({words}, standalone_mode=False)"
        )
        peaks.append(peak)
        output.print_row(
            [f"{n_bags:,}", f"{seconds:.0f} s", f"{peak / 1e6:.0f} MB", f"{peak / peaks[0]:.2f}"]
        )


def starting(folder: Path) -> None:
    seconds = np.empty((9, 2))
    commands = (["-c", "import numpy, click"], ["-m", "raymiml", "--help"])
    for turn in np.ndindex(seconds.shape):
        with measured() as cost:
            subprocess.run([sys.executable, *commands[turn[1]]], capture_output=True, check=True)
        seconds[turn] = cost.seconds
    plain, ours = np.median(seconds, axis=0)
    output.print_header(["Importing NumPy and click", "`raymiml --help`", "Ratio"])
    output.print_row([f"{plain:.3f} s", f"{ours:.3f} s", f"{ours / plain:.2f}"])


PARTS = {"read": reading, "wide": reading_wide, "predict": predicting, "start": starting}


@click.command(help=__doc__)
@click.argument("part", type=click.Choice(list(PARTS)))
def main(part: str) -> None:
    output.print_machine("pyarrow")
    with tempfile.TemporaryDirectory() as folder:
        PARTS[part](Path(folder))


if __name__ == "__main__":
    main()
