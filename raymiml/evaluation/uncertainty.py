"""How far a score can be trusted: intervals, and tests between models on the same splits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from raymiml.evaluation import metrics

Interval = tuple[float, float]
Values = Sequence[float | None]

LEVEL = 0.05
_MAX_DRAWS, _MIN_DRAWS, _MAX_ENTRIES = 200, 25, 10**7


class StandardError(NamedTuple):
    """A standard error, with its degrees of freedom."""

    size: float
    n_free: int

    def around(self, score: float) -> Interval:
        reach = float(stats.t.isf(LEVEL / 2, self.n_free) * self.size)
        return max(0, score - reach), min(1, score + reach)

    def p_value(self, difference: float) -> float:
        """Two-sided. Differences that are all the same get that of the sign test."""
        if self.size < 1e-12:
            return 0.5**self.n_free if difference else 1.0
        return float(2 * stats.t.sf(abs(difference) / self.size, self.n_free))


def corrected_resampled_error(
    values: Values, test_ratio: float, n_units: int
) -> StandardError | None:
    """Of their mean, as corrected by Nadeau and Bengio: splits of one data set overlap, so more of
    them never bring it to 0. Nor do they count for more than the data has groups.

    test_ratio: a test part's size over the rest's.
    """
    known = defined(values)
    if (n_splits := min(len(known), n_units)) < 2:
        return None
    variance = (1 / n_splits + test_ratio) * known.var(ddof=1)
    return StandardError(float(np.sqrt(variance)), n_splits - 1)


def bootstrap_error(values: Values, n_units: int) -> StandardError | None:
    """The bootstrap's. Percentiles would be biased for averages over labels, since a draw loses
    rare ones."""
    known = defined(values)
    n_free = min(n_units, len(known)) - 1
    return StandardError(float(known.std(ddof=1)), n_free) if n_free > 0 else None


def bootstrap_rows(units: Sequence[object], n_labels: int) -> Iterator[np.ndarray]:
    """Bootstrap draws of whole units. There are fewer of a large set."""
    unit_of = np.unique(np.array(units), return_inverse=True)[1]
    n_units, rng = int(unit_of.max()) + 1, np.random.default_rng(0)
    for _ in range(np.clip(_MAX_ENTRIES // (len(units) * n_labels), _MIN_DRAWS, _MAX_DRAWS)):
        n_copies = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
        yield np.repeat(np.arange(len(units)), n_copies[unit_of])


def bootstrap_intervals(
    Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray, units: Sequence[object]
) -> dict[str, Interval | None]:
    resamples = bootstrap_rows(units, Y.shape[1])
    draws = [metrics.overall(Y[rows], scores[rows], predicted[rows]) for rows in resamples]
    intervals: dict[str, Interval | None] = {}
    for name, value in metrics.overall(Y, scores, predicted).items():
        error = bootstrap_error([draw[name] for draw in draws], len(set(units)))
        intervals[name] = error.around(value) if error and value is not None else None
    return intervals


def holm(p_values: Values) -> list[float | None]:
    """Adjusted for there being several tests, by Holm's step-down rule."""
    adjusted, highest = list(p_values), 0.0
    known = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    for rank, (p, place) in enumerate(known):
        adjusted[place] = highest = min(1, max(highest, (len(known) - rank) * p))
    return adjusted


def defined(values: Values) -> np.ndarray:
    return np.array([value for value in values if value is not None])
