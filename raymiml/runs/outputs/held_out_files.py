"""A run's predictions.parquet and confusion.json: what it predicted for its held-out samples.

Runs of the first release lack both, so `--resume` asks only for those that run.json lists.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

from raymiml.estimators.evaluation import Evaluation
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.runs.outputs.result_files import CONFUSION, PREDICTIONS
from raymiml.runs.prediction.prediction_tables import probability_columns
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table

# For each true class, the number of samples by their predicted class.
Confusion = dict[str, dict[str, int]]


def write_held_out(
    directory: RunDirectory,
    scored: Mapping[str, Evaluation],
    ids: Sequence[str],
    splits: Sequence[str],
) -> None:
    """Write both files. `ids` and `splits` run through all parts of `scored` in turn."""
    parts = [
        pa.table(probability_columns(expit(own.predictions.logits), own.data.label_names))
        for own in scored.values()
    ]
    if not parts:
        return
    table = pa.concat_tables(parts, promote_options="permissive")
    table = table.add_column(0, "id", [ids]).add_column(1, "split", [splits])
    if (directory / PREDICTIONS).is_file() and not _is_held_out(directory / PREDICTIONS):
        directory.set_aside([PREDICTIONS])
    write_table(directory / PREDICTIONS, table)
    if matrices := {name: own.confusion for name, own in scored.items() if own.scorer.classes}:
        directory.write_json(CONFUSION, matrices)


def read_confusion(directory: RunDirectory) -> dict[str, Confusion]:
    return directory.read_json(CONFUSION) if (directory / CONFUSION).is_file() else {}


def _is_held_out(file: Location) -> bool:
    try:
        with file.open() as stream:
            return bool(pq.read_schema(stream).names[:2] == ["id", "split"])
    except pa.ArrowException:
        return False
