"""`Sweep`: choose a sweep's trials and its winner, and judge that against the defaults.

A trial's settings and cutoffs depend only on the seed and on the trials that are at least
`n_parallel` places before it, and it waits for those. So neither the workers' speed nor a resume
changes which trials are run or stopped. Tune's own searchers and schedulers go by arrival.

Trial 0 has the defaults: the job's settings without the search. It is never stopped early, and
the search learns nothing from it.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from raymiml.config.search_section import Range, SearchSection, Space, parse_space
from raymiml.core import progress
from raymiml.core.errors import RunError, counted, listing
from raymiml.evaluation.intervals import StandardError, difference_margin
from raymiml.evaluation.metrics import LOWER_IS_BETTER
from raymiml.runs.tuning.trial import RUNGS, Trial, TrialInputs, read_trials, write_trials
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_MAX_REDRAWS = 200
_MAX_CONCURRENT = 1000
# TPE needs some results to model. Until it has these, trials are drawn at random.
_N_STARTUP_TRIALS = 6
# A cutoff is the median of at least this many earlier trials at its rung.
_MIN_TRIALS_AT_RUNG = 3
Point = dict[str, Any]


class Sweep:
    """Suggests trials one by one, and records their outcomes in trials.parquet.

    `search` is resolved. The trials that `file` already holds are not run again.
    """

    def __init__(
        self, search: SearchSection, inputs: TrialInputs, file: Location, stage: progress.Stage
    ) -> None:
        self._search, self._inputs, self._file, self._stage = search, inputs, file, stage
        self.metric, self.space = inputs.metric, parse_space(search.space, inputs.spec.estimator)
        self._grid = product(*search.space.values() if search.algorithm == "grid" else ())
        self._stops_early = search.early_stopping and inputs.spec.has_epochs
        is_adaptive = self._stops_early or search.algorithm == "optuna"
        # Trials that learn nothing from each other need not wait for each other.
        self.max_concurrent = (search.n_parallel or 1) if is_adaptive else _MAX_CONCURRENT
        self._finished = read_trials(file)
        self._began = time.monotonic() - max((t.ended for t in self._finished.values()), default=0)
        self._first_with_key: dict[str, int] = {}
        self.trials: dict[int, Trial] = {}
        self.is_exhausted, self.is_timed = False, bool(search.seconds)
        # A sweep of release 0.1 had no trial 0. It gets none now, so that it keeps its winner.
        self._number = int(any(trial.jackknife is None for trial in self._finished.values()))
        given, effective = inputs.spec.settings, inputs.spec.effective_settings(inputs.train)
        self.defaults = {
            name: effective.get(name, "auto") if given[name] == "auto" else given[name]
            for name in self.space
        }
        if self._finished:
            log.info("Going on after %s.", counted(len(self._finished), "finished trial"))

    def next(self) -> Trial | None:
        """Suggest a trial, or None if there is no more or the next has to wait for others."""
        while not self.is_exhausted:
            number = self._number
            known = [self.trials[n] for n in range(1, number - self.max_concurrent + 1)]
            is_late = time.monotonic() - self._began >= (self._search.seconds or np.inf)
            is_late &= number > max([1, *self._finished])
            if is_late or number > (self._search.n_trials or np.inf):
                self.is_exhausted = True
            elif any(trial.status == "waiting" for trial in known):
                return None
            elif (point := self._suggest(number, known)) is None:
                self.is_exhausted = True
            else:
                cutoffs = _asha_cutoffs(known) if number and self._stops_early else []
                self.trials[number] = trial = Trial(number, point, cutoffs)
                self._number += 1
                first = self._first_with_key.setdefault(self._model_key(trial.changes), number)
                if number in self._finished:
                    self._publish(replace(self._finished[number], settings=point))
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

    def score(self, trial: Trial) -> float | None:
        """Give the validation score of a trial, or of the earlier one that fits the same model."""
        number = trial.number if trial.same_as is None else trial.same_as
        return self.trials[number].scores.get(self.metric)

    def objective(self, trial: Trial) -> float | None:
        """Give the trial's score, with the sign for which more is better."""
        value = self.score(trial)
        return -value if value and self.metric in LOWER_IS_BETTER else value

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """Sort those that have a score from the best down. Of equals, the first comes first."""
        scored = (trial for trial in trials if self.score(trial) is not None)
        return sorted(scored, key=lambda trial: self.objective(trial) or 0, reverse=True)

    def winner(self) -> Trial:
        """Find the best trial within the search space.

        A space may leave the defaults out on purpose, as one of thresholds that aim at a recall.
        """
        may_keep_defaults = all(self._holds_default(*item) for item in self.space.items())
        if ranked := self.ranked(t for t in self.trials.values() if t.number or may_keep_defaults):
            return ranked[0]
        errors = listing(dict.fromkeys(t.error for t in self.trials.values() if t.error), 3)
        cause = errors or f"the validation data does not define {self.metric}."
        raise RunError(f"No trial gave a score: {cause}")

    def count_ties(self, best: Trial) -> int:
        """Count the trials of other models that score the same."""
        done = (trial for trial in self.trials.values() if trial.status == "done")
        return max(0, sum(self.score(trial) == self.score(best) for trial in done) - 1)

    def describe_winner(self) -> str:
        if not (winner := self.winner()).number:
            return "The saved model has the default settings."
        settings = listing(f"{name} {value}" for name, value in winner.settings.items())
        said = f"The saved model has the settings of trial {winner.number}: {settings}."
        if not self.ranked(self.trials.values())[0].number:
            said += " The defaults lie outside search.space. For their model, run `raymiml train`."
        return said

    def _holds_default(self, name: str, values: list[Any] | Range) -> bool:
        if isinstance(values, list):
            return self._model_key({}) in (self._model_key({name: value}) for value in values)
        default: Any = self.defaults[name]
        return isinstance(default, Real) and values.low <= float(default) <= values.high

    def _publish(self, trial: Trial) -> None:
        """Keep a finished trial, and tell the terminal and the run's history of it."""
        self.trials[trial.number], metric = trial, self.metric
        details = {"trial": trial.number, **trial.settings, metric: trial.scores.get(metric)}
        details |= {"status": trial.status, "same_as": trial.same_as, "error": trial.error}
        details = {name: value for name, value in details.items() if value is not None}
        scores = {metric: None, **trial.scores, "rungs": trial.rungs}
        n_searched = self._stage.total and self._stage.total - 1
        progress.publish(progress.Stage("Trial", n_searched, 0, details, trial.seconds, scores))
        self._stage.advance()

    def _model_key(self, point: Point) -> str:
        """Make a key that is equal for points that would fit the same model."""
        settings = self._inputs.spec.with_settings(point).effective_settings(self._inputs.train)
        return json.dumps(settings, sort_keys=True)

    def _suggest(self, number: int, known: list[Trial]) -> Point | None:
        if not number:
            return self.defaults
        if self._search.algorithm == "grid":
            values = next(self._grid, None)
            return dict(zip(self.space, values, strict=True)) if values else None
        points, seen = self._sample_points(number, known), self._first_with_key
        return next((point for point in points if self._model_key(point) not in seen), None)

    def _sample_points(self, number: int, known: list[Trial]) -> Iterator[Point]:
        """Yield Optuna's suggestion if it has enough results, and then random points."""
        rng = np.random.default_rng([self._inputs.spec.random_state, number])
        values = [self.objective(trial) for trial in known]
        scored = [value for value in values if value is not None]
        if self._search.algorithm == "optuna" and scored and len(known) >= _N_STARTUP_TRIALS:
            # A trial that stopped or failed counts as worse than any other, to keep TPE away.
            worst = min(scored) - 1e-6
            pairs = zip(known, values, strict=True)
            results = [(t.settings, worst if value is None else value) for t, value in pairs]
            yield optuna_point(self.space, results, rng)
        for _ in range(_MAX_REDRAWS):
            yield random_point(self.space, rng)


def _asha_cutoffs(known: list[Trial]) -> list[float | None]:
    """Compute each rung's cutoff by ASHA's rule (Li et al. 2020), with a reduction factor of 2."""
    reached = ([v for t in known for v in t.rungs[rung:][:1] if v] for rung in range(len(RUNGS)))
    return [float(np.median(v)) if len(v) >= _MIN_TRIALS_AT_RUNG else None for v in reached]


def random_point(space: Space, rng: np.random.Generator) -> Point:
    return {
        name: values.sample(rng) if isinstance(values, Range) else values[rng.integers(len(values))]
        for name, values in space.items()
    }


def optuna_point(
    space: Space, results: Sequence[tuple[Point, float]], rng: np.random.Generator
) -> Point:
    """Ask TPE for a point, given earlier points with their objective, of which more is better."""
    import optuna
    from optuna import distributions

    def distribution(values: list[Any] | Range) -> distributions.BaseDistribution:
        if isinstance(values, list):
            return distributions.CategoricalDistribution(range(len(values)))
        if values.is_whole:
            return distributions.IntDistribution(int(values.low), int(values.high), values.log)
        return distributions.FloatDistribution(values.low, values.high, values.log)

    parameters = {name: distribution(values) for name, values in space.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=int(rng.integers(2**31)))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for point, objective in results:
        # Optuna takes only scalars for choices, and a threshold's aim may be a mapping.
        coded = {
            n: v.index(point[n]) if isinstance(v, list) else point[n] for n, v in space.items()
        }
        trial = optuna.trial.create_trial(params=coded, distributions=parameters, value=objective)
        study.add_trial(trial)
    asked = study.ask(parameters).params
    return {n: v.round(asked[n]) if isinstance(v, Range) else v[asked[n]] for n, v in space.items()}


class Verdict(NamedTuple):
    """The answer, the figures behind it, and the `margin` of a lead that noise explains."""

    answer: str
    evidence: str
    margin: float | None = None


def judge(sweep: Sweep) -> Verdict:
    """Compare the best searched trial with trial 0, on the same validation samples.

    The best of many is likely to have been lucky. So the interval is Bonferroni's, which holds for
    all of them at once. A trial that was stopped early had its chance too.
    """
    tried = [t for t in sweep.trials.values() if t.number and t.status in ("done", "stopped")]
    defaults, ranked = sweep.trials.get(0), sweep.ranked(tried)
    if not defaults or (reference := sweep.score(defaults)) is None:
        cause = defaults and defaults.error
        return Verdict("The defaults have no score to judge the tuning by.", cause or "")
    if not ranked:
        return Verdict("Tuning did not beat the defaults.", "No other settings gave a score.")
    best, score = ranked[0], sweep.score(ranked[0]) or 0
    difference = score - reference
    margin = difference_margin(difference, _paired_error(best, defaults), len(tried))
    evidence = (
        f"On the validation part, the best of {counted(len(tried), 'trial')} with other settings "
        f"has {sweep.metric} {score:.3f}, and the defaults have {reference:.3f}."
    )
    if margin is not None:
        evidence += (
            f" The difference is {difference:+.3f} (95% interval {difference - margin:+.3f} to "
            f"{difference + margin:+.3f}, which allows for the number of trials)."
        )
    if sweep.ranked([defaults, best])[0] is defaults:
        answer = "Tuning did not beat the defaults."
    elif margin is None:
        answer = "The validation part is too small to tell whether tuning beat the defaults."
    elif abs(difference) <= margin:
        answer = "Tuning did not beat the defaults by more than noise."
    else:
        answer = "Tuning beat the defaults by more than noise."
    return Verdict(answer, evidence, margin)


def _paired_error(trial: Trial, defaults: Trial) -> StandardError | None:
    """Estimate the standard error of the difference between two trials' scores by the jackknife."""
    differences = np.array(trial.jackknife, float) - np.array(defaults.jackknife, float)
    if (dof := differences.size - 1) < 1 or np.isnan(differences).any():
        return None
    return StandardError(float(np.sqrt(dof * differences.var())), dof)
