"""The large-data path's linear solvers: least-squares SVMs (Suykens and Vandewalle 1999).

Their cost is linear in the samples. Columns with the same rows share one Gram matrix, and leaving a
fold out only subtracts its part.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve

from raymiml.core.executor import Executor, batch_slices, single_threaded
from raymiml.core.progress import Stage
from raymiml.imimlc.svm import DualCoefficients, group_by_samples

RIDGE_TIMES_COST = 5.0
_MAX_NEWTON_STEPS = 6
_ROWS_PER_BATCH = 8192
_MAX_GRAM_TASKS = 32


class LinearProblem(NamedTuple):
    """The training inputs of many linear SVMs on the same features.

    features: (n, R). targets: (columns, n) of +1, -1 and 0 for left out. folds: (n,) from 0, or
    -1 for a sample that every fit learns from.
    """

    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    cost: float


class _GramSums(NamedTuple):
    """X'X and X't, over all rows and then per fold, where X ends in a column of ones."""

    grams: np.ndarray
    moments: np.ndarray


def _gram_sums(problem: LinearProblem, rows: np.ndarray, columns: Sequence[int] = ()) -> _GramSums:
    """Accumulate the normal equations over `rows`, for `columns` or by default for all."""
    columns = columns or range(len(problem.targets))
    n_parts, width = problem.folds.max() + 2, problem.features.shape[1] + 1
    grams, moments = np.zeros((n_parts, width, width)), np.zeros((n_parts, width, len(columns)))
    for part in range(n_parts):
        part_rows = rows[problem.folds[rows] == part - 1]
        for batch in (part_rows[s] for s in batch_slices(len(part_rows), _ROWS_PER_BATCH)):
            X = np.ones((len(batch), width), dtype=np.float32)
            X[:, :-1] = problem.features[batch]
            grams[part] += X.T @ X
            moments[part] += X.T @ problem.targets[np.ix_(columns, batch)].T.astype(np.float32)
    return _GramSums(*(np.concatenate([a.sum(0, keepdims=True), a[1:]]) for a in (grams, moments)))


def solve_ridge(grams: np.ndarray, moments: np.ndarray, cost: float) -> np.ndarray:
    """Solve the normal equations on all rows, and then without each fold.

    Returns (1 + folds, R + 1, columns) weights. The ridge is `RIDGE_TIMES_COST / cost`: a squared
    loss also charges for samples beyond the margin, so it needs more than 1 / cost.
    """
    penalty = np.diag(np.full(grams.shape[1], RIDGE_TIMES_COST / cost))
    penalty[-1, -1] = 1e-3
    pairs = [(0, 0), *zip(grams[1:], moments[1:], strict=True)]
    systems = ((grams[0] - gram + penalty, moments[0] - moment) for gram, moment in pairs)
    return np.array([solve(A, b, assume_a="sym") for A, b in systems])


def _fit_group(
    shared: tuple[LinearProblem, np.ndarray, _GramSums], columns: list[int]
) -> np.ndarray:
    """Fit columns that have the same rows. As with an SVM, one without rows predicts absent."""
    problem, is_common, common = shared
    rows = np.flatnonzero((problem.targets[columns[0]] != 0) & ~is_common)
    extra = _gram_sums(problem, rows, columns)
    grams, moments = extra.grams + common.grams, extra.moments + common.moments[..., columns]
    weights = solve_ridge(grams, moments, problem.cost).astype(np.float32)
    weights[:, -1] -= grams[0, -1, -1] == 0
    return weights


def fit_least_squares(problem: LinearProblem, executor: Executor, progress: Stage) -> np.ndarray:
    """Fit a least-squares SVM per column and fold, with weights shaped as by `solve_ridge`.

    The rows that all columns have are summed once, by several tasks.
    """
    is_common = problem.targets.all(axis=0)
    rows = np.flatnonzero(is_common)
    parts = np.array_split(rows, min(_MAX_GRAM_TASKS, 1 + len(rows) // _ROWS_PER_BATCH))
    common = _gram_sums(problem, rows[:0])
    for part in executor.map(single_threaded, (_gram_sums, problem), parts) if len(rows) else ():
        common = _GramSums(common.grams + part.grams, common.moments + part.moments)
    groups = group_by_samples(problem.targets, range(len(problem.targets)), len(problem.targets))
    weights = np.empty(common.moments.shape, dtype=np.float32)
    fits = executor.map(single_threaded, (_fit_group, (problem, is_common, common)), groups)
    for columns, group_weights in zip(groups, fits, strict=True):
        weights[..., columns] = group_weights
        progress.advance(len(columns))
    return weights


def fit_squared_hinge(problem: LinearProblem) -> tuple[np.ndarray, np.ndarray]:
    """Fit one column with a squared hinge loss, and return its weights and out-of-fold margins.

    Newton's method repeats least squares on the samples inside the margin. All folds use the same
    active set.
    """
    X, target = problem.features, problem.targets[0]
    active = target != 0
    for _ in range(_MAX_NEWTON_STEPS):
        weights = solve_ridge(*_gram_sums(problem, np.flatnonzero(active), [0]), problem.cost)
        previous, active = active, (target != 0) & (target * margins(X, weights[0])[:, 0] < 1)
        if (previous == active).all():
            break
    out_of_fold = np.zeros(len(X))
    out_of_fold[problem.folds >= 0] = out_of_fold_margins(X, weights, problem.folds)[:, 0]
    return weights[0, :, 0], out_of_fold


def margins(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute (n, columns) decision values in float32, from weights that end in the bias."""
    X = features.astype(np.float32, copy=False)
    return np.asarray(X @ np.float32(weights[:-1]) + weights[-1])


def out_of_fold_margins(features: np.ndarray, weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Compute the margins of the rows that are in a fold, by the weights fitted without it."""
    rows = np.flatnonzero(folds >= 0)
    result = np.empty((len(rows), weights.shape[2]), dtype=np.float32)
    for fold, fold_weights in enumerate(weights[1:]):
        result[folds[rows] == fold] = margins(features[folds == fold], fold_weights)
    return result


def to_duals(weights: np.ndarray, basis: np.ndarray) -> DualCoefficients:
    """Rewrite weights on Nystroem features as an SVM's dual coefficients over the landmarks."""
    coefficients = sparse.csr_array((basis.astype(np.float64) @ weights[:-1]).T)
    return DualCoefficients(
        coefficients, weights[-1].astype(np.float64), np.arange(weights.shape[1])
    )
