"""One trial: fit on the training part, and score on the validation part. It never sees the test."""

import math
import time
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from raymiml.core import progress
from raymiml.core.errors import InputError, RunError
from raymiml.data.dataset import LabeledData
from raymiml.estimators.base import Estimator
from raymiml.estimators.callbacks import EPOCH
from raymiml.estimators.evaluation import assess
from raymiml.evaluation import metrics

# The shares of its epochs after which a trial may be stopped.
RUNGS = (0.25, 0.5)


@dataclass(frozen=True)
class Trial:
    """`settings` are the searched ones. `cutoffs` and `rungs` hold a validation mAP per rung:
    what the trial needs in order to go on, and what it had. `ended` is the sweep's age then."""

    number: int
    settings: dict[str, Any]
    cutoffs: list[float | None] = field(default_factory=list)
    status: Literal["waiting", "done", "stopped", "failed", "same"] = "waiting"
    same_as: int | None = None
    scores: metrics.Scores = field(default_factory=dict)
    rungs: list[float | None] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0.0
    ended: float = 0.0


@dataclass(frozen=True)
class TrialInputs:
    """What all trials have in common. `model` is unfitted, and holds the work that they share."""

    model: Estimator
    train: LabeledData
    validation: LabeledData


class _FallenBehindError(Exception):
    pass


class _Referee:
    """Notes the validation mAP at each rung, and stops the fit if that is below the cutoff."""

    def __init__(self, cutoffs: list[float | None], report_epoch: Any) -> None:
        self._report_epoch = report_epoch
        self._cutoffs, self._n_epochs = cutoffs, 0
        self.rungs: list[float | None] = []

    def __call__(self, stage: progress.Stage) -> None:
        self._n_epochs = stage.details.get("n_epochs", self._n_epochs)
        if stage.name != EPOCH:
            return
        if self._report_epoch:
            self._report_epoch(stage.details)
        epoch, value = stage.details["epoch"], stage.details.get("map")
        for rung, share in enumerate(RUNGS):
            if epoch == math.ceil(share * self._n_epochs):
                self.rungs.append(value)
                cutoff = self._cutoffs[rung] if self._cutoffs else None
                if cutoff and value and value < cutoff and epoch < self._n_epochs:
                    raise _FallenBehindError


def run_trial(bench: TrialInputs, trial: Trial, report_epoch: Any = None) -> Trial:
    """The trial with its outcome. It is silent: the winner's refit gives the notes and warnings."""
    started = time.perf_counter()
    with progress.silenced() as context:
        trial = context.run(_fit_and_score, bench, trial, report_epoch)
    return replace(trial, seconds=time.perf_counter() - started)


def _fit_and_score(bench: TrialInputs, trial: Trial, report_epoch: Any) -> Trial:
    referee = _Referee(trial.cutoffs, report_epoch)
    try:
        model = copy(bench.model).set_params(**trial.settings)
        with progress.listening(referee):
            model.fit(bench.train, validation=bench.validation)
        trial = replace(trial, status="done", scores=assess(model, bench.validation).overall)
    except _FallenBehindError:
        trial = replace(trial, status="stopped")
    except Exception as error:  # Whatever went wrong with these settings, others may work.
        message = str(error) if isinstance(error, InputError | RunError) else repr(error)
        trial = replace(trial, status="failed", error=message)
    return replace(trial, rungs=referee.rungs)
