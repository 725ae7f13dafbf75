"""Write and read trials.parquet: a row per finished trial. A resume starts from it."""

import json
from typing import Any

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.evaluation.metrics import METRICS
from raymiml.runs.tuning.trial import Trial
from raymiml.storage.documents import parse_json
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table
from raymiml.storage.tables import write_table

_OUTCOME_COLUMNS = ("cutoffs", "status", "same_as", "rungs", "error", "seconds", "ended")


def write_trials(file: Location, trials: list[Trial]) -> None:
    def column(values: list[Any]) -> list[Any]:
        is_mixed = len({type(value) for value in values}) > 1 or isinstance(values[0], dict)
        return [str(value) for value in values] if is_mixed else values

    numbers = pa.list_(pa.float64())
    types = {"same_as": pa.int64(), "error": pa.string(), "rungs": numbers, "cutoffs": numbers}
    columns: dict[str, Any] = {"trial": [trial.number for trial in trials]}
    columns |= {name: column([t.settings[name] for t in trials]) for name in trials[0].settings}
    columns |= {m: pa.array([t.scores.get(m) for t in trials], pa.float64()) for m in METRICS}
    for name in _OUTCOME_COLUMNS:
        columns[name] = pa.array([getattr(trial, name) for trial in trials], types.get(name))
    columns["settings"] = [json.dumps(trial.settings) for trial in trials]
    write_table(file, pa.table(columns))


def read_trials(file: Location) -> dict[int, Trial]:
    if not file.is_file():
        return {}
    try:
        rows = parquet_table(file).to_pylist()
        return {
            row["trial"]: Trial(
                row["trial"],
                dict(parse_json(row["settings"], file)),
                scores={metric: row[metric] for metric in METRICS},
                **{name: row[name] for name in _OUTCOME_COLUMNS},
            )
            for row in rows
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file}: this file is damaged. Delete it to start over.") from error
