"""Standard errors of scores, and significance tests between models on the same splits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

Values = Sequence[float | None]

LEVEL = 0.05
_N_RESAMPLES_RANGE, _MAX_ENTRIES = (25, 200), 10**7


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
