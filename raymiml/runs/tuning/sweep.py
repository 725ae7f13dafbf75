"""`Sweep`: the search algorithm and the early stopping that choose a sweep's trials.

A trial's settings and cutoffs depend only on the seed and on the trials that are at least
`n_parallel` places before it, and it waits for those. So neither the workers' speed nor a resume
changes which trials are run or stopped. Tune's own searchers and schedulers go by arrival.
"""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raymiml.config.search_section import SearchSection, parse_space
from raymiml.core import progress
from raymiml.core.errors import RunError
from raymiml.core.messages import counted, listing
from raymiml.evaluation.metrics import LOWER_IS_BETTER
from raymiml.runs.tuning import samplers
from raymiml.runs.tuning.samplers import Point
from raymiml.runs.tuning.trial import RUNGS, Trial, TrialInputs, read_trials, write_trials
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_MAX_REDRAWS = 200
_MAX_CONCURRENT = 1000
# A cutoff is the median of at least this many earlier trials at its rung.
_MIN_TRIALS_AT_RUNG = 3


class Sweep:
    """Suggests trials one by one, and records their outcomes in trials.parquet.

    `search` is resolved. The trials that `file` already holds are not run again.
    """

    def __init__(
        self, search: SearchSection, inputs: TrialInputs, file: Location, stage: progress.Stage
    ) -> None:
        self._search, self._inputs, self._file, self._stage = search, inputs, file, stage
        self._space = parse_space(search.space, inputs.spec.estimator)
        self._stops_early = search.early_stopping and inputs.spec.has_epochs
        self._is_adaptive = self._stops_early or search.algorithm == "optuna"
        # Trials that learn nothing from each other need not wait for each other.
        self.max_concurrent = (search.n_parallel or 1) if self._is_adaptive else _MAX_CONCURRENT
        self._finished = read_trials(file)
        self._began = time.monotonic() - max((t.ended for t in self._finished.values()), default=0)
        self._first_with_key: dict[str, int] = {}
        self.trials: list[Trial] = []
        self.is_exhausted, self.is_timed = False, bool(search.seconds)
        if self._finished:
            log.info("Going on after %s.", counted(len(self._finished), "finished trial"))

    def next(self) -> Trial | None:
        """Suggest a trial, or None if there is no more or the next has to wait for others."""
        while not self.is_exhausted:
            number = len(self.trials) + 1
            n_known = max(0, number - (self._search.n_parallel or 1)) if self._is_adaptive else 0
            known = self.trials[:n_known]
            is_late = time.monotonic() - self._began >= (self._search.seconds or np.inf)
            is_late &= number > max(self._finished, default=1)
            if is_late or number > (self._search.n_trials or np.inf):
                self.is_exhausted = True
            elif any(trial.status == "waiting" for trial in known):
                return None
            elif (trial := self._suggest(number, known)) is None:
                self.is_exhausted = True
            else:
                self.trials.append(trial)
                first = self._first_with_key.setdefault(self._model_key(trial.settings), number)
                if number in self._finished:
                    self._publish(replace(self._finished[number], settings=trial.settings))
                elif first != number:
                    self.finish(replace(trial, status="same", same_as=first))
                else:
                    return trial
        return None

    def finish(self, trial: Trial) -> None:
        self._finished[trial.number] = trial = replace(trial, ended=time.monotonic() - self._began)
        write_trials(self._file, [trial for _, trial in sorted(self._finished.items())])
        self._publish(trial)

    def fail(self, trial: Trial, cause: str) -> None:
        self.finish(replace(trial, status="failed", error=cause))

    def best_trial(self) -> Trial:
        """Find the trial with the best validation score; of equals, the first."""
        scored = [trial for trial in self.trials if self._objective(trial) is not None]
        if not scored:
            errors = listing(dict.fromkeys(trial.error for trial in self.trials if trial.error), 3)
            cause = errors or f"the validation data does not define {self._search.metric}."
            raise RunError(f"No trial gave a score: {cause}")
        return max(scored, key=lambda trial: self._objective(trial) or 0)

    def count_ties(self, best: Trial) -> int:
        """Count the other trials that score the same."""
        return sum(self._objective(trial) == self._objective(best) for trial in self.trials) - 1

    def _objective(self, trial: Trial) -> float | None:
        """Give the trial's score, with the sign for which more is better."""
        value = trial.scores.get(str(self._search.metric))
        return -value if value and self._search.metric in LOWER_IS_BETTER else value

    def _publish(self, trial: Trial) -> None:
        """Keep a finished trial, and tell the terminal and the run's history of it."""
        self.trials[trial.number - 1] = trial
        metric = str(self._search.metric)
        details = {"trial": trial.number, **trial.settings, metric: trial.scores.get(metric)}
        details |= {"status": trial.status, "same_as": trial.same_as, "error": trial.error}
        details = {name: value for name, value in details.items() if value is not None}
        scores = {metric: None, **trial.scores, "rungs": trial.rungs}
        progress.publish(
            progress.Stage("Trial", self._stage.total, 0, details, trial.seconds, scores)
        )
        self._stage.advance()

    def _model_key(self, point: Point) -> str:
        """Make a key that is equal for points that would fit the same model."""
        settings = self._inputs.spec.with_settings(point).effective_settings(self._inputs.train)
        return json.dumps(settings, sort_keys=True)

    def _suggest(self, number: int, known: list[Trial]) -> Trial | None:
        if self._search.algorithm == "grid":
            point = samplers.grid_point(self._space, number - 1)
        else:
            points, seen = self._sample_points(number, known), self._first_with_key
            point = next((p for p in points if self._model_key(p) not in seen), None)
        if point is None:
            return None
        return Trial(number, point, _asha_cutoffs(known) if self._stops_early else [])

    def _sample_points(self, number: int, known: list[Trial]) -> Iterator[Point]:
        """Yield Optuna's suggestion if it has enough results, and then random points."""
        rng = np.random.default_rng([self._inputs.spec.random_state, number])
        values = [self._objective(trial) for trial in known]
        scored = [value for value in values if value is not None]
        if (
            self._search.algorithm == "optuna"
            and scored
            and len(known) >= samplers.N_STARTUP_TRIALS
        ):
            # A trial that stopped or failed counts as worse than any other, to keep TPE away.
            worst = min(scored) - 1e-6
            pairs = zip(known, values, strict=True)
            results = [(t.settings, worst if value is None else value) for t, value in pairs]
            yield samplers.optuna_point(self._space, results, rng)
        for _ in range(_MAX_REDRAWS):
            yield samplers.random_point(self._space, rng)


def _asha_cutoffs(known: list[Trial]) -> list[float | None]:
    """Compute each rung's cutoff by ASHA's rule (Li et al. 2020), with a reduction factor of 2."""
    reached = ([v for t in known for v in t.rungs[rung:][:1] if v] for rung in range(len(RUNGS)))
    return [float(np.median(v)) if len(v) >= _MIN_TRIALS_AT_RUNG else None for v in reached]
