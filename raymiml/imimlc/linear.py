"""The large-data path's solvers: least-squares SVMs (Suykens and Vandewalle 1999).

Their cost is linear in the samples. Columns with the same rows share one Gram matrix, and leaving a
fold out only takes its part off again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve

from raymiml.core.executor import Executor, batch_slices, single_threaded
from raymiml.core.progress import Stage
from raymiml.imimlc.svm import Duals, group_by_rows

# A squared loss also charges for samples beyond the margin, so it needs more than 1 / cost.
RIDGE_TIMES_COST = 5.0
_NEWTON_STEPS = 6
_ROWS_PER_BLOCK = 8192
_MAX_SHARED_TASKS = 32


class LinearProblem(NamedTuple):
    """features: (n, R). targets: (columns, n) of +1, -1 and 0 for left out. folds: (n,) from 0, or
    -1 for a sample that every fit learns from."""

    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray
    cost: float


class _Sums(NamedTuple):
    """Over all rows and then per fold: X'X and X't, where X ends in a column of ones."""

    grams: np.ndarray
    moments: np.ndarray


def _sums(problem: LinearProblem, rows: np.ndarray, columns: Sequence[int]) -> _Sums:
    n_parts, width = problem.folds.max() + 2, problem.features.shape[1] + 1
    grams, moments = np.zeros((n_parts, width, width)), np.zeros((n_parts, width, len(columns)))
    for part in range(n_parts):
        own = rows[problem.folds[rows] == part - 1]
        for block in batch_slices(len(own), _ROWS_PER_BLOCK):
            X = np.ones((len(own[block]), width), dtype=np.float32)
            X[:, :-1] = problem.features[own[block]]
            grams[part] += X.T @ X
            moments[part] += X.T @ problem.targets[np.ix_(columns, own[block])].T.astype(np.float32)
    return _Sums(*(np.concatenate([a.sum(0, keepdims=True), a[1:]]) for a in (grams, moments)))


def _sums_for_all(problem: LinearProblem, rows: np.ndarray) -> _Sums:
    return _sums(problem, rows, range(len(problem.targets)))


def ridge_weights(grams: np.ndarray, moments: np.ndarray, cost: float) -> np.ndarray:
    """(1 + folds, R + 1, columns): from all rows, and then without each fold."""
    penalty = np.diag(np.full(grams.shape[1], RIDGE_TIMES_COST / cost))
    penalty[-1, -1] = 1e-3
    pairs = [(0, 0), *zip(grams[1:], moments[1:], strict=True)]
    return np.array(
        [solve(grams[0] - g + penalty, moments[0] - m, assume_a="sym") for g, m in pairs]
    )


def _fit_group(shared: tuple[LinearProblem, np.ndarray, _Sums], columns: list[int]) -> np.ndarray:
    problem, is_common, common = shared
    own = _sums(problem, np.flatnonzero((problem.targets[columns[0]] != 0) & ~is_common), columns)
    grams, moments = own.grams + common.grams, own.moments + common.moments[..., columns]
    weights = ridge_weights(grams, moments, problem.cost).astype(np.float32)
    # As with an SVM, a column that has no sample says absent.
    weights[:, -1] -= grams[0, -1, -1] == 0
    return weights


def solve_linear(problem: LinearProblem, executor: Executor, progress: Stage) -> np.ndarray:
    """As `ridge_weights`. The rows that all columns have are summed once, by several tasks."""
    is_common = problem.targets.all(axis=0)
    rows = np.flatnonzero(is_common)
    parts = np.array_split(rows, min(_MAX_SHARED_TASKS, 1 + len(rows) // _ROWS_PER_BLOCK))
    common = _sums_for_all(problem, rows[:0])
    for part in executor.map(single_threaded, (_sums_for_all, problem), parts) if len(rows) else ():
        common = _Sums(common.grams + part.grams, common.moments + part.moments)
    groups = group_by_rows(problem.targets, range(len(problem.targets)), most=len(problem.targets))
    weights = np.empty(common.moments.shape, dtype=np.float32)
    fits = executor.map(single_threaded, (_fit_group, (problem, is_common, common)), groups)
    for columns, found in zip(groups, fits, strict=True):
        weights[..., columns] = found
        progress.advance(len(columns))
    return weights


def squared_hinge(problem: LinearProblem) -> tuple[np.ndarray, np.ndarray]:
    """One column's weights and out-of-fold margins, by Newton's method: least squares again and
    again, on the samples inside the margin. All folds use the same ones."""
    X, target = problem.features, problem.targets[0]
    inside = target != 0
    for _ in range(_NEWTON_STEPS):
        weights = ridge_weights(*_sums(problem, np.flatnonzero(inside), [0]), problem.cost)
        before, inside = inside, (target != 0) & (target * margins(X, weights[0])[:, 0] < 1)
        if (before == inside).all():
            break
    held = np.zeros(len(X))
    held[problem.folds >= 0] = held_margins(X, weights, problem.folds)[:, 0]
    return weights[0, :, 0], held


def margins(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.asarray(
        features.astype(np.float32, copy=False) @ np.float32(weights[:-1]) + weights[-1]
    )


def held_margins(features: np.ndarray, weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """For the rows that are in a fold, by the weights that did not see it."""
    rows = np.flatnonzero(folds >= 0)
    found = np.empty((len(rows), weights.shape[2]), dtype=np.float32)
    for fold, own in enumerate(weights[1:]):
        found[folds[rows] == fold] = margins(features[folds == fold], own)
    return found


def as_duals(weights: np.ndarray, basis: np.ndarray) -> Duals:
    """The same machines over the landmarks' kernel, which is the form that an SVM has."""
    coefficients = sparse.csr_array((basis.astype(np.float64) @ weights[:-1]).T)
    return Duals(coefficients, weights[-1].astype(np.float64), np.arange(weights.shape[1]))
