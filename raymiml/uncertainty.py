"""How far a score can be trusted: intervals, and tests between models on the same splits."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from raymiml import metrics

Interval = tuple[float, float]

LEVEL = 0.05
_MOST_DRAWS, _LEAST_DRAWS, _MOST_ENTRIES = 200, 25, 10**7


def bootstrap_intervals(
    Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray, units: Sequence[object]
) -> dict[str, Interval | None]:
    """Each metric, give or take t times its deviation when the units are drawn again.

    Percentiles would be biased for averages over labels, since a draw loses rare ones.
    """
    unit_of = np.unique(np.array(units), return_inverse=True)[1]
    n_units, rng = int(unit_of.max()) + 1, np.random.default_rng(0)
    draws = []
    for _ in range(int(np.clip(_MOST_ENTRIES // Y.size, _LEAST_DRAWS, _MOST_DRAWS))):
        n_copies = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
        rows = np.repeat(np.arange(len(Y)), n_copies[unit_of])
        draws.append(metrics.overall(Y[rows], scores[rows], predicted[rows]))
    intervals: dict[str, Interval | None] = {}
    for name, value in metrics.overall(Y, scores, predicted).items():
        values = defined([draw[name] for draw in draws])
        n_free = min(n_units, len(values)) - 1
        is_known = value is not None and n_free > 0
        intervals[name] = _around(value or 0, values.std(ddof=1), n_free) if is_known else None
    return intervals


def split_interval(values: Sequence[float | None], test_ratio: float) -> Interval | None:
    """Of the mean score over splits. `test_ratio` is a test part's size over the rest's."""
    known = defined(values)
    if len(known) < 2:
        return None
    return _around(float(known.mean()), _corrected_error(known, test_ratio), len(known) - 1)


def paired_p_value(differences: Sequence[float | None], test_ratio: float) -> float | None:
    """The corrected resampled t-test of Nadeau and Bengio, two-sided."""
    known = defined(differences)
    if len(known) < 2:
        return None
    if not (error := _corrected_error(known, test_ratio)):
        return float(known.mean() == 0)
    return float(2 * stats.t.sf(abs(known.mean()) / error, len(known) - 1))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjusted for there being several tests, by Holm's step-down rule."""
    adjusted, highest = list(p_values), 0.0
    known = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    for rank, (p, place) in enumerate(known):
        adjusted[place] = highest = min(1, max(highest, (len(known) - rank) * p))
    return adjusted


def defined(values: Sequence[float | None]) -> np.ndarray:
    return np.array([value for value in values if value is not None])


def _corrected_error(values: np.ndarray, test_ratio: float) -> float:
    """Splits of one data set overlap, so more of them never bring the error down to 0."""
    return float(np.sqrt((1 / len(values) + test_ratio) * values.var(ddof=1)))


def _around(value: float, error: float, n_free: int) -> Interval:
    reach = float(stats.t.isf(LEVEL / 2, n_free) * error)
    return max(0, value - reach), min(1, value + reach)
