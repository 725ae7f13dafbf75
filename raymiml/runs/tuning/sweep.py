"""Which trial comes next.

A trial's settings and cutoffs depend only on the seed and on the trials that are at least
`n_parallel` places before it, and it waits for those. So neither the workers' speed nor a resume
changes which trials are run or stopped. Tune's own searchers and schedulers go by arrival.
"""

import json
import logging
import time
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from raymiml.config.search_section import SearchSection, parse_space
from raymiml.core import progress
from raymiml.core.errors import RunError
from raymiml.core.messages import counted, listing
from raymiml.evaluation.metrics import LOWER_IS_BETTER
from raymiml.runs.tuning import samplers
from raymiml.runs.tuning.samplers import Point
from raymiml.runs.tuning.trial import RUNGS, Trial, TrialInputs
from raymiml.runs.tuning.trials_file import read_trials, write_trials
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_REDRAWS = 200
_MANY = 1000
# A cutoff is the median of at least this many earlier trials at its rung.
_MIN_RIVALS = 3


class Sweep:
    """`search` is resolved. `file` is trials.parquet, whose trials are not run again."""

    def __init__(
        self, search: SearchSection, bench: TrialInputs, seed: int, file: Location
    ) -> None:
        self._search, self._bench, self._seed, self._file = search, bench, seed, file
        self._space = parse_space(search.space, type(bench.model))
        self._stops_early = search.early_stopping and bench.model._has_epochs
        self._is_adaptive = self._stops_early or search.algorithm == "optuna"
        # Trials that learn nothing from each other need not wait for each other.
        self.most_at_once = (search.n_parallel or 1) if self._is_adaptive else _MANY
        self._earlier = read_trials(file)
        self._began = time.monotonic() - max((t.ended for t in self._earlier.values()), default=0)
        self._first_with: dict[str, int] = {}
        self.trials: list[Trial] = []
        self.is_exhausted, self.is_timed = False, bool(search.seconds)
        self.on_finish: Callable[[], None] = lambda: None
        if self._earlier:
            log.info("Going on after %s.", counted(len(self._earlier), "finished trial"))

    def next(self) -> Trial | None:
        """A trial to run. None if there is no more, or if the next one has to wait for others."""
        while not self.is_exhausted:
            number = len(self.trials) + 1
            n_known = max(0, number - (self._search.n_parallel or 1)) if self._is_adaptive else 0
            known = self.trials[:n_known]
            is_late = self._age() >= (self._search.seconds or np.inf) and number > 1
            is_late &= number > max(self._earlier, default=0)
            if is_late or number > (self._search.n_trials or np.inf):
                self.is_exhausted = True
            elif any(trial.status == "waiting" for trial in known):
                return None
            elif (trial := self._propose(number, known)) is None:
                self.is_exhausted = True
            else:
                self.trials.append(trial)
                first = self._first_with.setdefault(self._identity(trial.settings), number)
                if number in self._earlier:
                    self._note(self._earlier[number])
                elif first != number:
                    self.finish(replace(trial, status="same", same_as=first))
                else:
                    return trial
        return None

    def finish(self, trial: Trial) -> None:
        self._earlier[trial.number] = trial = replace(trial, ended=self._age())
        write_trials(self._file, [trial for _, trial in sorted(self._earlier.items())])
        self._note(trial)

    def fail(self, trial: Trial, cause: str) -> None:
        self.finish(replace(trial, status="failed", error=cause))

    def best(self) -> Trial:
        """Of equals, the first."""
        scored = [trial for trial in self.trials if self._merit(trial) is not None]
        if not scored:
            errors = dict.fromkeys(trial.error for trial in self.trials if trial.error)
            cause = (
                listing(errors, 3) or f"the validation data does not define {self._search.metric}."
            )
            raise RunError(f"No trial gave a score: {cause}")
        return max(scored, key=lambda trial: self._merit(trial) or 0)

    def _age(self) -> float:
        return time.monotonic() - self._began

    def _merit(self, trial: Trial) -> float | None:
        value = trial.scores.get(str(self._search.metric))
        return -value if value and self._search.metric in LOWER_IS_BETTER else value

    def _note(self, trial: Trial) -> None:
        self.trials[trial.number - 1] = trial
        metric = str(self._search.metric)
        facts = {"trial": trial.number, **trial.settings, metric: trial.scores.get(metric)}
        facts |= {"status": trial.status, "same_as": trial.same_as, "error": trial.error}
        facts = {name: value for name, value in facts.items() if value is not None}
        progress.publish(progress.Stage("Trial", details=facts, seconds=trial.seconds))
        self.on_finish()

    def _identity(self, point: Point) -> str:
        model = copy(self._bench.model).set_params(**point)
        return json.dumps(model._effective_settings(self._bench.train), sort_keys=True)

    def _propose(self, number: int, known: list[Trial]) -> Trial | None:
        if self._search.algorithm == "grid":
            point = samplers.grid_point(self._space, number - 1)
        else:
            fresh = (
                p for p in self._draws(number, known) if self._identity(p) not in self._first_with
            )
            point = next(fresh, None)
        if point is None:
            return None
        return Trial(number, point, _cutoffs(known) if self._stops_early else [])

    def _draws(self, number: int, known: list[Trial]) -> Iterator[Point]:
        rng = np.random.default_rng([self._seed, number])
        merits = [self._merit(trial) for trial in known]
        scored = [merit for merit in merits if merit is not None]
        if self._search.algorithm == "optuna" and scored and len(known) >= samplers.RANDOM_TRIALS:
            # A trial that stopped or failed counts as worse than any other, to keep TPE away.
            worst = min(scored) - 1e-6
            pairs = zip(known, merits, strict=True)
            results = [(t.settings, worst if merit is None else merit) for t, merit in pairs]
            yield samplers.optuna_point(self._space, results, rng)
        for _ in range(_REDRAWS):
            yield samplers.random_point(self._space, rng)


def _cutoffs(known: list[Trial]) -> list[float | None]:
    """ASHA's stopping rule (Li et al. 2020) with a reduction factor of 2."""
    reached = ([v for t in known for v in t.rungs[rung:][:1] if v] for rung in range(len(RUNGS)))
    return [float(np.median(v)) if len(v) >= _MIN_RIVALS else None for v in reached]
