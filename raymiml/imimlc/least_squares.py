"""Least-squares SVMs (Suykens and Vandewalle 1999), on a whole kernel or on Nystroem features.

All columns share one linear system, so a thousand of them cost little more than one. On features,
the normal equations are sums over the samples: each batch adds its part, and leaving a fold out
only subtracts one.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve

from raymiml.core.executor import Executor, batch_slices, single_threaded
from raymiml.core.progress import Stage
from raymiml.imimlc.svm import DualCoefficients

RIDGE_TIMES_COST = 5.0
_MAX_NEWTON_STEPS = 6
ROWS_PER_TASK = 4096
_MIN_COLUMNS_PER_TASK, _MAX_TASKS = 64, 32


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
    kernel: np.ndarray, Y: np.ndarray, cost: float, is_learned: np.ndarray
) -> DualCoefficients:
    """Fit every label on the marked rows of a whole kernel: the exact path's solver."""
    rows = np.flatnonzero(is_learned)
    targets = OneVsRestTargets.of(Y[rows])
    # The 1 is the kernel of a constant feature, whose weight adds to the intercept.
    system = kernel[np.ix_(rows, rows)] + 1
    system[np.diag_indices(len(rows))] += RIDGE_TIMES_COST / cost
    coefficients = np.zeros((Y.shape[1], len(Y)))
    coefficients[:, rows] = solve(system, targets(Y[rows]) - targets.means, overwrite_a=True).T
    intercepts = targets.means + coefficients.sum(axis=1)
    return DualCoefficients.of(coefficients, intercepts)


def normal_equations(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Compute X'X beside X'T: (R + 1, R + 1 + columns), where X is `features` and a column of 1."""
    width = features.shape[1] + 1
    sums = np.zeros((width, width + targets.shape[1]))
    for rows in batch_slices(len(features), ROWS_PER_TASK):
        X = np.ones((rows.stop - rows.start, width), dtype=np.float32)
        X[:, :-1] = features[rows]
        sums[:, :width] += X.T @ X
        sums[:, width:] += X.T @ targets[rows].astype(np.float32)
    return sums


def fold_tasks(folds: np.ndarray) -> list[list[np.ndarray]]:
    """Cut each fold's rows into parts of at most `ROWS_PER_TASK`."""
    by_fold = (np.flatnonzero(folds == fold) for fold in range(folds.max() + 1))
    return [np.array_split(rows, 1 + len(rows) // ROWS_PER_TASK) for rows in by_fold]


def equations_by_fold(
    features: np.ndarray, targets: np.ndarray, folds: np.ndarray, executor: Executor
) -> list[np.ndarray]:
    """Sum the normal equations of each fold's rows, in tasks."""

    def of_rows(rows: np.ndarray) -> np.ndarray:
        return normal_equations(features[rows], targets[rows])

    tasks = fold_tasks(folds)
    sums = executor.map(single_threaded, of_rows, [rows for own in tasks for rows in own])
    return [reduce(np.add, islice(sums, len(own))) for own in tasks]


def solve_ridge(equations: np.ndarray, cost: float, columns: slice = slice(None)) -> np.ndarray:
    """Solve `normal_equations` for (R + 1, columns) weights, which end in the bias.

    The ridge is `RIDGE_TIMES_COST / cost`: a squared loss also charges for samples beyond the
    margin, so it needs more than 1 / cost.
    """
    gram, moments = np.split(equations, [len(equations)], axis=1)
    penalties = np.append(np.full(len(gram) - 1, RIDGE_TIMES_COST / cost), 1e-3)
    return np.asarray(solve(gram + np.diag(penalties), moments[:, columns], assume_a="sym"))


def fit_least_squares(
    equations: Sequence[np.ndarray], cost: float, executor: Executor, progress: Stage
) -> np.ndarray:
    """Fit every column without each fold, and then on all rows: (folds + 1, R + 1, columns).

    `equations` are those of each fold, and last those of the rows that are in none.
    """
    total = np.sum(equations, axis=0)
    systems = np.array([*(total - fold for fold in equations[:-1]), total])
    n_columns = total.shape[1] - len(total)
    blocks = batch_slices(n_columns, max(_MIN_COLUMNS_PER_TASK, n_columns // _MAX_TASKS))
    tasks = list(product(range(len(systems)), blocks))
    weights = np.empty((len(systems), len(total), n_columns), dtype=np.float32)

    def solve_columns(task: tuple[int, slice]) -> np.ndarray:
        return solve_ridge(systems[task[0]], cost, task[1]).astype(np.float32)

    fits = executor.map(single_threaded, solve_columns, tasks)
    for (system, columns), fitted in zip(tasks, fits, strict=True):
        weights[system, :, columns] = fitted
        progress.advance(fitted.shape[1])
    return weights


def fit_squared_hinge(
    X: np.ndarray, target: np.ndarray, folds: np.ndarray, cost: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit one column with a squared hinge loss, and return its weights and out-of-fold margins.

    Newton's method repeats least squares on the samples inside the margin. All folds use the same
    active set.

    target: (n,) of +1, -1 and 0 for left out. folds: (n,), where fold -1 is never held out.
    """
    following = target != 0
    for _ in range(_MAX_NEWTON_STEPS):
        active = following
        total = normal_equations(X[active], target[active, None])
        weights = solve_ridge(total, cost)
        following = (target != 0) & (target * margins(X, weights)[:, 0] < 1)
        if (following == active).all():
            break
    out_of_fold = np.zeros(len(X))
    for fold in range(folds.max() + 1):
        rows = active & (folds == fold)
        own = solve_ridge(total - normal_equations(X[rows], target[rows, None]), cost)
        out_of_fold[folds == fold] = margins(X[folds == fold], own)[:, 0]
    return weights[:, 0], out_of_fold


def margins(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute (n, columns) decision values in float32, from weights that end in the bias."""
    X = features.astype(np.float32, copy=False)
    return np.asarray(X @ np.float32(weights[:-1]) + weights[-1])


def to_duals(weights: np.ndarray, basis: np.ndarray) -> DualCoefficients:
    """Rewrite weights on Nystroem features as an SVM's dual coefficients over the landmarks."""
    coefficients = (basis.astype(np.float64) @ weights[:-1]).T
    return DualCoefficients.of(coefficients, weights[-1].astype(np.float64))
