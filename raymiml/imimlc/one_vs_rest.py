"""The one-vs-rest block of `recipe="auto"`: a least-squares SVM per label (Suykens and Vandewalle).

All labels share one linear system, so a thousand of them cost little more than one.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve

from raymiml.imimlc.least_squares import RIDGE_TIMES_COST
from raymiml.imimlc.svm import DualCoefficients

# With more of any label's entries unchecked, the exact path fits SVMs that can leave them out.
MAX_UNCHECKED_SHARE = 0.1


class OneVsRestTargets(NamedTuple):
    """Turns marks into targets of +1 and -1 for a least-squares fit that leaves no row out.

    An unchecked entry counts as its label's mean, and a checked one's distance from that mean is
    stretched to make up for those.
    """

    means: np.ndarray
    stretch: np.ndarray

    @classmethod
    def of(cls, Y: np.ndarray) -> "OneVsRestTargets":
        n_present, n_absent = (np.count_nonzero(mark == Y, axis=0) for mark in (1, 0))
        n_checked = np.maximum(n_present + n_absent, 1)
        return cls(2 * n_present / n_checked - 1, len(Y) / n_checked)

    def __call__(self, Y: np.ndarray) -> np.ndarray:
        targets = self.means + self.stretch * np.nan_to_num(2 * Y - 1 - self.means)
        return np.asarray(targets, dtype=np.float32)


def fit_kernel_least_squares(
    problem: tuple[np.ndarray, np.ndarray, float], is_learned: np.ndarray
) -> DualCoefficients:
    """Fit every label on the marked rows of `problem`: a kernel, the marks and the cost."""
    (kernel, Y, cost), rows = problem, np.flatnonzero(is_learned)
    targets = OneVsRestTargets.of(Y[rows])
    # The 1 is the kernel of a constant feature, whose weight adds to the intercept.
    system = kernel[np.ix_(rows, rows)] + 1
    system[np.diag_indices(len(rows))] += RIDGE_TIMES_COST / cost
    coefficients = np.zeros((Y.shape[1], len(Y)))
    coefficients[:, rows] = solve(system, targets(Y[rows]) - targets.means, overwrite_a=True).T
    intercepts = targets.means + coefficients.sum(axis=1)
    return DualCoefficients(sparse.csr_array(coefficients), intercepts, np.arange(Y.shape[1]))
