"""A trial, and trials.parquet, which has a row per finished one. A resume starts from that file.

A trial fits on the training data, and scores on the validation data. It never sees the test.
"""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pyarrow as pa

from raymiml.core.errors import InputError, RunError
from raymiml.core.progress import run_silently
from raymiml.data.dataset import LabeledData
from raymiml.estimators.context import FitContext
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation.metrics import METRICS, Scores
from raymiml.storage.documents import parquet_table, parse_json
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table

# ASHA's rungs: the shares of its epochs after which a trial may be stopped.
RUNGS = (0.25, 0.5)
_OUTCOME_COLUMNS = ("cutoffs", "status", "same_as", "rungs", "error", "seconds", "ended")


@dataclass(frozen=True)
class Trial:
    """One point of the search space, and what came of it.

    settings: the searched ones. Trial 0 lists the defaults, with what each "auto" stands for.
    cutoffs, rungs: per rung, the validation mAP that it needed to go on, and the one that it had.
    same_as: the earlier trial that fits the same model, so that this one is not run.
    ended: the seconds that the sweep had run by the end of this trial.
    jackknife: the sweep's metric without each block of validation samples. Release 0.1 had None.
    """

    number: int
    settings: dict[str, Any]
    cutoffs: list[float | None] = field(default_factory=list)
    status: Literal["waiting", "done", "stopped", "failed", "same"] = "waiting"
    same_as: int | None = None
    scores: Scores = field(default_factory=dict)
    rungs: list[float | None] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0.0
    ended: float = 0.0
    jackknife: list[float | None] | None = field(default_factory=list)

    @property
    def changes(self) -> dict[str, Any]:
        """What it changes in the job's settings."""
        return self.settings if self.number else {}


@dataclass(frozen=True)
class TrialInputs:
    """What all trials of a sweep have in common. The context holds their precomputed work."""

    spec: MethodSpec
    train: LabeledData
    validation: LabeledData
    context: FitContext
    metric: str


class _EarlyStopError(Exception):
    """Raised from an epoch's callback, to end a fit that has missed a cutoff."""


def run_trial(
    inputs: TrialInputs, trial: Trial, report_epoch: Callable[[dict[str, Any]], None] | None = None
) -> Trial:
    """Run a trial and fill in its outcome. `report_epoch` gets each epoch's metrics.

    It is silent: the refit of the best trial gives the notes and warnings.
    """
    started, rungs = time.perf_counter(), []

    def stop_if_behind(record: dict[str, Any], n_epochs: int) -> None:
        if report_epoch:
            report_epoch(record)
        for rung, share in enumerate(RUNGS):
            if record["epoch"] == math.ceil(share * n_epochs):
                rungs.append(value := record.get("map"))
                cutoff = trial.cutoffs[rung] if trial.cutoffs else None
                if cutoff and value and value < cutoff and record["epoch"] < n_epochs:
                    raise _EarlyStopError

    def fit_and_score() -> Trial:
        context = replace(inputs.context, callbacks=[stop_if_behind])
        spec = inputs.spec.with_settings(trial.changes)
        model = spec.fit(inputs.train, inputs.validation, context)
        scored = Evaluation.of(model, inputs.validation, context)
        jackknife = _score_without_each_block(scored, inputs.metric)
        return replace(trial, status="done", scores=scored.overall, jackknife=jackknife)

    try:
        outcome = run_silently(fit_and_score)
    except _EarlyStopError:
        outcome = replace(trial, status="stopped")
    except Exception as error:  # Whatever went wrong with these settings, others may work.
        message = str(error) if isinstance(error, InputError | RunError) else repr(error)
        outcome = replace(trial, status="failed", error=message)
    return replace(outcome, rungs=rungs, seconds=time.perf_counter() - started)


def _score_without_each_block(scored: Evaluation, metric: str) -> list[float | None]:
    Y, kept = scored.data.Y, scored.jackknife.without_each_block()
    return [scored.predictions.take(rows).metrics(Y[rows])[metric] for rows in kept]


def write_trials(file: Location, trials: list[Trial]) -> None:
    def column(name: str) -> list[Any]:
        """The searched values decide the type. A default of another, such as "auto", is null."""
        values = [trial.settings[name] for trial in trials]
        kinds = {type(trial.settings[name]) for trial in trials if trial.number}
        if len(kinds) > 1 or dict in kinds:
            return list(map(str, values))
        return [value if type(value) in kinds else None for value in values]

    numbers = pa.list_(pa.float64())
    types = {"same_as": pa.int64(), "error": pa.string(), "rungs": numbers, "cutoffs": numbers}
    columns: dict[str, Any] = {"trial": [trial.number for trial in trials]}
    columns |= {name: column(name) for name in trials[0].settings}
    columns |= {m: pa.array([t.scores.get(m) for t in trials], pa.float64()) for m in METRICS}
    for name in _OUTCOME_COLUMNS:
        columns[name] = pa.array([getattr(trial, name) for trial in trials], types.get(name))
    columns["jackknife"] = pa.array([trial.jackknife for trial in trials], numbers)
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
                jackknife=row.get("jackknife"),
                **{name: row[name] for name in _OUTCOME_COLUMNS},
            )
            for row in rows
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file}: this file is damaged. Delete it to start over.") from error
