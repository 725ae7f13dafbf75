"""The test AUC on random labels, where a split that leaks would score well above one half."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import output
from raymiml import run
from raymiml.core.errors import DataWarning

N_FEATURES, N_LABELS = 20, 4


def table(X: np.ndarray, Y: np.ndarray, **columns: Any) -> pa.Table:
    features = {f"f{number}": values for number, values in enumerate(X.T)}
    labels = {f"label_{number}": marks for number, marks in enumerate(Y.T)}
    return pa.table({"id": [f"s{row}" for row in range(len(X))], **columns, **features, **labels})


def cases(seed: int) -> dict[str, dict[str, pa.Table]]:
    """Give each case's files. None holds anything that predicts the labels of a new sample."""
    rng = np.random.default_rng(seed)
    X, Y = rng.normal(size=(360, N_FEATURES)), rng.integers(2, size=(360, N_LABELS))
    patient, twice = np.arange(300) // 5, np.arange(300) // 2
    samples = X[patient] + 0.3 * rng.normal(size=(300, N_FEATURES))
    return {
        "60 patients of five samples": {"train": table(samples, Y[patient], patient=patient)},
        "Each of 150 rows twice": {"train": table(X[twice], Y[twice])},
        "Half of the test file is in the training file": {
            "train": table(X[:300], Y[:300]),
            "test": table(X[240:], Y[240:]),
        },
    }


def auc_on_test(files: dict[str, pa.Table], method: str, seed: int) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {part: Path(folder, f"{part}.csv") for part in files}
        for part, path in paths.items():
            pyarrow.csv.write_csv(files[part], path)
        job = {"seed": seed, "ray": "off", "data": paths, "model": {"method": method}}
        return run(job, Path(folder, "run"))["test"]["auc_macro"]


@click.command(help=__doc__)
@click.option("--n-seeds", default=10, show_default=True)
def main(n_seeds: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    output.print_header(["Data", "IMIMLC", "Co-ASL"])
    for name in cases(0):
        by_method = (
            [auc_on_test(cases(seed)[name], method, seed) for seed in range(n_seeds)]
            for method in ("imimlc", "coasl")
        )
        output.print_row([name, *map(output.mean_and_deviation, by_method)])


if __name__ == "__main__":
    main()
