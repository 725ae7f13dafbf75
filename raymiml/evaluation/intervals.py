"""The uncertainty of scores: standard errors, tests between models, and 95% intervals.

The intervals hold for few groups, and near 0 and 1. A jackknife over whole units gives each score's
standard error and its bias. `interval_around` makes an interval of those, and leaves room for the
errors that so few samples could all have missed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats
from scipy.special import betaincinv

from raymiml.evaluation import metrics
from raymiml.evaluation.metrics import Scorer

Values = Sequence[float | None]

LEVEL = 0.05
_N_RESAMPLES_RANGE, _MAX_ENTRIES = (25, 200), 10**7

Interval = tuple[float, float]
Intervals = dict[str, Interval | None]

# More units than this are left out in blocks.
_MAX_BLOCKS = 25
# The jackknife finds a bias that falls as 1/n. That of average precision falls more slowly.
_BIAS_FACTOR = 3
# How alike the samples of a group are taken to be, as to the errors that none of them shows.
_GROUP_CORRELATION = 0.3
_MAX_TRIALS = 1e10


class StandardError(NamedTuple):
    """A standard error, with its degrees of freedom `dof`."""

    value: float
    dof: int

    def p_value(self, difference: float) -> float:
        """Compute the two-sided t test's p-value, or the sign test's if there is no variance."""
        if self.value < 1e-12:
            return 0.5**self.dof if difference else 1.0
        return float(2 * stats.t.sf(abs(difference) / self.value, self.dof))


def corrected_resampled_error(
    values: Values, test_ratio: float, n_units: int
) -> StandardError | None:
    """Estimate the standard error of a mean over splits, as corrected by Nadeau and Bengio.

    Splits of one data set overlap, so more of them never bring it to 0. Nor do they count for more
    than the data's `n_units` groups. `test_ratio` is a test part's size over the rest's.
    """
    known = defined(values)
    if (n_splits := min(len(known), n_units)) < 2:
        return None
    variance = (1 / n_splits + test_ratio) * known.var(ddof=1)
    return StandardError(float(np.sqrt(variance)), n_splits - 1)


def bootstrap_error(values: Values, n_units: int) -> StandardError | None:
    """Estimate a standard error from a metric's values on bootstrap resamples of `n_units`."""
    known = defined(values)
    if (dof := min(n_units, len(known)) - 1) < 1:
        return None
    # Resamples of n units have (n - 1) / n of the variance of new ones.
    return StandardError(float(np.sqrt(known.var(ddof=1) * n_units / (n_units - 1))), dof)


def bootstrap_rows(units: np.ndarray, n_labels: int) -> Iterator[np.ndarray]:
    """Yield the row numbers of bootstrap resamples of whole units, and fewer for a large set."""
    unit_of = np.unique(units, return_inverse=True)[1]
    n_units, rng = int(unit_of.max()) + 1, np.random.default_rng(0)
    for _ in range(np.clip(_MAX_ENTRIES // (len(units) * n_labels), *_N_RESAMPLES_RANGE)):
        n_copies = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
        yield np.repeat(np.arange(len(units)), n_copies[unit_of])


def holm(p_values: Values) -> list[float | None]:
    """Adjust p-values for multiple tests, by Holm's step-down method."""
    adjusted, highest = list(p_values), 0.0
    known = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    for rank, (p, index) in enumerate(known):
        adjusted[index] = highest = min(1, max(highest, (len(known) - rank) * p))
    return adjusted


def defined(values: Values) -> np.ndarray:
    return np.array([value for value in values if value is not None])


def difference_margin(
    difference: float, error: StandardError | None, n_tests: float
) -> float | None:
    """Give half the width of a difference's 95% interval, if it is one of `n_tests` that all hold.

    There is none if the difference never varied, and was seen too seldom to go by that.
    """
    if not error or (error.value < 1e-12 and n_tests * error.p_value(difference) >= LEVEL):
        return None
    return float(error.value * stats.t.isf(LEVEL / 2 / n_tests, error.dof))


def interval_around(score: Any, unbiased: Any, error: StandardError, n_trials: Any) -> np.ndarray:
    """Compute the lower and the upper ends for scores that rest on `n_trials` independent samples.

    It is Jeffreys' interval for a share with the same standard error, widened to Student's t, and
    it reaches as far from the `unbiased` score. A perfect score has no standard error, so each side
    adds in quadrature the share of samples of another kind that all trials could have missed.
    """
    tail = LEVEL / 2
    deviation = error.value * stats.t.isf(tail, error.dof) / stats.norm.isf(tail)
    with np.errstate(divide="ignore", invalid="ignore"):
        size = np.fmin(np.divide(score * (1 - score), deviation**2), _MAX_TRIALS)
        unseen = 1 - tail ** np.divide(1, n_trials)

    def lower_end(share: Any) -> Any:
        jeffreys = betaincinv(size * share + 0.5, size * (1 - share) + 0.5, tail)
        return np.maximum(0, share - np.hypot(share - jeffreys, share * unseen))

    low, high = np.clip([np.minimum(score, unbiased), np.maximum(score, unbiased)], 0, 1)
    return np.array([lower_end(low), 1 - lower_end(1 - high)])


def format_interval(interval: Interval, digits: int = 3) -> str:
    """Round the ends outward, so that a narrow interval keeps a width."""
    low, high = (end * 10**digits for end in interval)
    return f"{math.floor(low) / 10**digits:.{digits}f} to {math.ceil(high) / 10**digits:.{digits}f}"


@dataclass(frozen=True)
class Jackknife:
    """Scored samples, of which whole units are left out in turn.

    units: each sample's group, as a number.
    is_first: false for the rows that score a sample again, as a comparison's splits do.
    """

    Y: np.ndarray
    scores: np.ndarray
    predicted: np.ndarray
    units: np.ndarray
    is_first: np.ndarray

    @cached_property
    def _is_scored(self) -> np.ndarray:
        return np.asarray(self.is_first & ~np.isnan(self.Y).all(axis=1))

    @property
    def n_samples(self) -> int:
        """The number of samples with a checked entry. The others add nothing to any metric."""
        return int(self._is_scored.sum())

    @property
    def n_units(self) -> int:
        return len(np.unique(self.units[self._is_scored]))

    def overall(self, scorer: Scorer) -> Intervals:
        """Compute each metric's interval, or None where it depends on one unit to be defined."""

        def score(Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> list[float | None]:
            supported = metrics.f1(Y, predicted, axis=0)[(Y == 1).any(axis=0)]
            macro = supported.mean() if len(supported) else None
            return [*scorer(Y, scores, predicted).values(), macro]

        n_trials = self.n_trials(scorer)
        names = list(scorer(self.Y[:1], self.scores[:1], self.predicted[:1]))
        *ends, of_supported = self._ends(score, [n_trials[n] for n in [*names, "f1_macro"]]).T
        # A label that these samples lack scores an F1 of 0 by one false alarm, whatever the model.
        f1_macro = ends[names.index("f1_macro")]
        f1_macro[1] = np.maximum(f1_macro[1], of_supported[1])
        return dict(zip(names, map(_or_none, ends), strict=True))

    def by_label(self) -> list[Intervals]:
        """Compute the intervals of each label's metrics."""
        present, absent = self._n_independent(self.Y == 1), self._n_independent(self.Y == 0)
        n_trials = {
            "precision": self._n_independent(self._is_named),
            "recall": present,
            "f1": present,
            "auc": 2 * np.minimum(present, absent),
            "average_precision": present,
        }

        def score(*part: np.ndarray) -> list[list[float | None]]:
            return [[row[name] for name in n_trials] for row in metrics.by_label(*part)]

        ends = np.moveaxis(self._ends(score, np.column_stack(list(n_trials.values()))), 0, -1)
        return [dict(zip(n_trials, map(_or_none, own), strict=True)) for own in ends]

    def n_trials(self, scorer: Scorer) -> dict[str, float]:
        """Count the independent samples that each metric rests on.

        A sample that the model gets wrong loses only about half of its pairs, or of its several
        entries. So it counts twice for the metrics of those.
        """
        present, absent = self._n_independent(self.Y == 1), self._n_independent(self.Y == 0)
        aimed = [scorer.positive] if len(scorer.classes) == self.Y.shape[1] else slice(None)
        checked, labelled, lacking, wanted, unwanted, named = (
            float(self._n_independent(entries.any(axis=1, keepdims=True))[0])
            for entries in (
                ~np.isnan(self.Y),
                self.Y == 1,
                self.Y == 0,
                self.Y[:, aimed] == 1,
                self.Y[:, aimed] == 0,
                self._is_named[:, aimed],
            )
        )
        entries = checked * min(2, self.Y.shape[1])
        macro = min(labelled, _of_mean(present))
        by_class = _of_mean(np.append(present, absent)) if self.Y.shape[1] == 1 else macro
        return {
            "auc_macro": 2 * min(labelled, _of_mean(np.minimum(present, absent))),
            "auc_micro": 2 * min(labelled, lacking),
            "f1_macro": macro,
            "f1_micro": labelled,
            "f1_samples": labelled,
            "accuracy": entries,
            "hamming_loss": entries,
            "one_error": labelled,
            "ranking_loss": 2 * labelled,
            "map": macro,
            "class_accuracy": checked,
            "balanced_accuracy": by_class,
            "sensitivity": wanted,
            "specificity": unwanted,
            "precision": named,
            "recall": wanted,
        }

    @property
    def _is_named(self) -> np.ndarray:
        return np.asarray((self.predicted == 1) & ~np.isnan(self.Y))

    def _n_independent(self, entries: Any) -> np.ndarray:
        """Count each column's entries, divided by Kish's design effect for their groups."""
        rows = np.flatnonzero(self.is_first)
        shape = self.units.max() + 1, len(entries)
        membership = sparse.csr_array((np.ones(len(rows)), (self.units[rows], rows)), shape)
        by_unit = membership @ sparse.csr_array(entries)
        n_entries = by_unit.sum(axis=0)
        n_pairs = (by_unit**2).sum(axis=0) - n_entries
        return np.asarray(n_entries**2 / np.maximum(1, n_entries + _GROUP_CORRELATION * n_pairs))

    def without_each_block(self) -> Iterator[np.ndarray]:
        """Mark the rows that stay as each block of units is left out. The blocks never change."""
        order = np.random.default_rng(0).permutation(np.unique(self.units[self._is_scored]))
        for block in np.array_split(order, min(len(order), _MAX_BLOCKS)) if len(order) > 1 else ():
            yield ~np.isin(self.units, block)

    def _ends(self, score: Callable[..., Any], n_trials: Any) -> np.ndarray:
        """Compute the ends for each value that `score` gives, with NaN where there are none."""
        if self.n_units < 2:
            return np.full((2, *np.shape(n_trials)), np.nan)
        arrays, kept = (self.Y, self.scores, self.predicted), self.without_each_block()
        left = np.array([score(*(array[rows] for array in arrays)) for rows in kept], dtype=float)
        whole, dof = np.array(score(*arrays), dtype=float), len(left) - 1
        bias = dof * (left.mean(axis=0) - whole)
        error = StandardError(np.sqrt(dof * left.var(axis=0)), dof)
        return interval_around(whole, whole - _BIAS_FACTOR * bias, error, np.array(n_trials))


def _of_mean(n_trials: np.ndarray) -> float:
    """Count the trials that would be as sure as a mean over shares with these numbers of trials."""
    known = n_trials[n_trials > 0]
    return float(len(known) ** 2 / (1 / known).sum()) if len(known) else 0


def _or_none(ends: np.ndarray) -> Interval | None:
    return None if np.isnan(ends).any() else (float(ends[0]), float(ends[1]))
