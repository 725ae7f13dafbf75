"""How well `raymiml audit` ranks injected errors, beside cleanlab, which has to be installed."""

import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
import pyarrow.csv
from cleanlab.multilabel_classification.rank import get_label_quality_scores_per_class
from scipy.special import expit
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold

from benchmarks import output
from raymiml import CoASL, LabeledData, run
from raymiml.config.job import load_job
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import fitted_model
from raymiml.estimators.context import FitContext
from tests.runs.helpers import load_splits


def by_audit(job: dict[str, object], data: LabeledData) -> np.ndarray:
    """Entries that suspects.csv does not list tie for last."""
    with tempfile.TemporaryDirectory() as folder:
        run(job, folder)
        as_text = pyarrow.csv.ConvertOptions(column_types={"id": "str"})
        rows = pyarrow.csv.read_csv(f"{folder}/suspects.csv", convert_options=as_text).to_pylist()
    place, doubt = {name: row for row, name in enumerate(data.ids)}, np.zeros(data.Y.shape)
    for rank, row in enumerate(rows):
        doubt[place[row["id"]], data.label_names.index(row["label"])] = len(rows) - rank
    return doubt


def by_cleanlab(data: LabeledData, seed: int) -> np.ndarray:
    """From one network with cross-entropy, dropout and early stopping, on as many folds."""
    plain = CoASL("none", gamma_neg=0, margin=0, random_state=seed)
    scores = np.empty(data.Y.shape)
    for train, held in KFold(5, shuffle=True, random_state=seed).split(data.X):
        predictor = fitted_model(plain.fit(data[train])).predictor
        scores[held] = expit(predictor.raw_scores(data[held], FitContext()))
    labels = [np.flatnonzero(row).tolist() for row in data.Y]
    return -np.asarray(get_label_quality_scores_per_class(labels, scores))


@click.command(help=__doc__)
@click.option("--data", type=Path, required=True, help="The folder with coco_train.parquet.")
@click.option("--seed", default=0, show_default=True)
def main(data: Path, seed: int) -> None:
    warnings.simplefilter("ignore", DataWarning)
    job = {
        "task": "audit",
        "seed": seed,
        "ray": "off",
        "data": {"train": data / "coco_train.parquet"},
        "split": {"validation": 0, "test": 0},
        "noise": {"kind": "weak", "rate": 0.5},
    }
    noisy = load_splits(load_job(job)).train
    wrong, given = noisy.origin.clean_Y != noisy.Y, noisy.Y == 1
    output.print_machine("torch", "cleanlab")
    output.print_header(["Ranking", "Average precision, all entries", "Among the labels given"])
    for name, doubt in (("audit", by_audit(job, noisy)), ("cleanlab", by_cleanlab(noisy, seed))):
        pairs = (wrong.ravel(), doubt.ravel()), (wrong[given], doubt[given])
        output.print_row([name, *(f"{average_precision_score(*pair):.3f}" for pair in pairs)])


if __name__ == "__main__":
    main()
