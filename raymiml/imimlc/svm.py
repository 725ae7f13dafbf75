"""Many SVMs over the same samples: one kernel matrix to fit, one pool of support vectors."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from raymiml.core.executor import Executor, batch_slices
from raymiml.core.progress import Stage
from raymiml.storage.model_file import Arrays

# Above this share of non-zeros, a dense product is faster than a sparse one.
_DENSE_FROM = 0.02
_CACHED_ENTRIES = 2**16
_MIN_TOGETHER, _ENOUGH_TASKS = 6, 256


def closeness(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """-|a - b|^2 for all pairs of rows, in float64."""
    same = A is B
    A = A.astype(np.float64, copy=False)
    # NumPy halves the work when it sees one array on both sides.
    B = A if same else B.astype(np.float64, copy=False)
    kernel = A @ B.T
    kernel *= 2
    kernel -= np.einsum("ij,ij->i", A, A)[:, None]
    kernel -= np.einsum("ij,ij->i", B, B)
    return np.asarray(kernel)


def rbf_kernel(A: np.ndarray, B: np.ndarray, gamma: float) -> np.ndarray:
    """exp(-gamma |a - b|^2) for all pairs of rows."""
    kernel = closeness(A, B)
    kernel *= gamma
    return np.exp(kernel, out=kernel)


class SVMProblem(NamedTuple):
    """What all SVMs of a stage share. `targets` is (columns, n) of +1, -1 and 0 for left out."""

    kernel: np.ndarray
    targets: np.ndarray
    cost: float


class Solution(NamedTuple):
    support: np.ndarray
    coefficients: np.ndarray
    intercept: float


def signed_targets(Y: np.ndarray) -> np.ndarray:
    """The targets of a column per label."""
    return np.asarray((Y == 1).T.astype(np.int8) - (Y == 0).T)


def group_by_rows(targets: np.ndarray, columns: Iterable[int], most: int) -> list[list[int]]:
    """The columns in groups of at most `most` that leave out the same samples."""
    groups = defaultdict(list)
    for column in columns:
        groups[np.packbits(targets[column] != 0).tobytes()].append(column)
    return [group[part] for group in groups.values() for part in batch_slices(len(group), most)]


def fit_columns(problem: SVMProblem, columns: Sequence[int]) -> list[Solution]:
    """Equation 6 for columns with the same rows. Gathering those rows' kernel takes longer than a
    fit does, so they share it."""
    kernel, rows = problem.kernel, np.flatnonzero(problem.targets[columns[0]])
    if len(rows) < len(kernel):
        kernel = np.empty((len(rows), len(rows)))
        for part in batch_slices(len(rows), 1 + _CACHED_ENTRIES // len(problem.kernel)):
            problem.kernel[rows[part]].take(rows, axis=1, out=kernel[part], mode="clip")
    return [_fit(kernel, rows, problem.targets[column, rows], problem.cost) for column in columns]


def _fit(kernel: np.ndarray, rows: np.ndarray, target: np.ndarray, cost: float) -> Solution:
    """With only one class, it predicts that class at margin 1."""
    import sklearn
    from sklearn.svm import SVC

    if not (target == 1).any() or not (target == -1).any():
        return Solution(rows[:0], np.empty(0), 1.0 if (target == 1).any() else -1.0)
    # Checking the kernel for NaN would take as long as fitting. The seed only keeps
    # scikit-learn off NumPy's global generator: the solver draws nothing.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        svm = SVC(kernel="precomputed", C=cost, random_state=0).fit(kernel, target)
    return Solution(rows[svm.support_], svm.dual_coef_[0], float(svm.intercept_[0]))


@dataclass(frozen=True)
class Duals:
    """Fitted SVMs over S samples.

    coefficients: (U, S), a row per distinct SVM. intercepts: (U,). machine_of: for each column,
    the SVM that serves it.
    """

    coefficients: sparse.csr_array
    intercepts: np.ndarray
    machine_of: np.ndarray

    def margins(self, kernel: np.ndarray) -> np.ndarray:
        """(n, columns) from an (n, S) kernel: equation 7 plus the intercept."""
        return np.asarray((kernel @ self._weights + self.intercepts)[:, self.machine_of])

    def of_columns(self, columns: slice) -> "Duals":
        used, machine_of = np.unique(self.machine_of[columns], return_inverse=True)
        return Duals(self.coefficients[used], self.intercepts[used], machine_of)

    @cached_property
    def _weights(self) -> np.ndarray | sparse.csc_array:
        dense = self.coefficients.nnz >= _DENSE_FROM * np.prod(self.coefficients.shape)
        return self.coefficients.T.toarray() if dense else self.coefficients.T

    def to_arrays(self) -> Arrays:
        return {
            "coefficients": self.coefficients.data,
            "indices": self.coefficients.indices.astype(np.int32),
            "offsets": self.coefficients.indptr.astype(np.int64),
            "intercepts": self.intercepts,
            "machine_of": self.machine_of,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, n_samples: int) -> "Duals":
        coefficients = sparse.csr_array(
            (arrays["coefficients"], arrays["indices"], arrays["offsets"]),
            shape=(len(arrays["intercepts"]), n_samples),
        )
        coefficients.check_format(full_check=True)
        return cls(coefficients, arrays["intercepts"], arrays["machine_of"])


def sparse_rows(solutions: Sequence[Solution], n_samples: int) -> sparse.csr_array:
    offsets = np.cumsum([0, *(len(s.support) for s in solutions)])
    values, columns = zip(*((s.coefficients, s.support) for s in solutions), strict=True)
    parts = np.concatenate(values), np.concatenate(columns), offsets
    return sparse.csr_array(parts, shape=(len(solutions), n_samples))


def fit_svms(
    problem: SVMProblem,
    executor: Executor,
    progress: Stage,
    solved: dict[bytes, Solution] | None = None,
) -> Duals:
    """An SVM per row of `problem.targets`. Columns with the same targets are fitted once.

    `solved` holds earlier solutions for the same kernel and cost, and gains the new ones.
    """
    solved = {} if solved is None else solved
    keys = [hashlib.sha256(row.tobytes()).digest() for row in problem.targets]
    n_copies = Counter(keys)
    new: dict[bytes, int] = {}
    for column, key in enumerate(keys):
        if key not in solved:
            new.setdefault(key, column)
    progress.details["n_fitted"] = progress.details.get("n_fitted", 0) + len(new)
    progress.advance(sum(key in solved for key in keys))
    most = max(_MIN_TOGETHER, len(new) // _ENOUGH_TASKS)
    groups = group_by_rows(problem.targets, new.values(), most)
    for group, found in zip(groups, executor.map(fit_columns, problem, groups), strict=True):
        solved.update(zip((keys[column] for column in group), found, strict=True))
        progress.advance(sum(n_copies[keys[column]] for column in group))
    solutions = [solved[key] for key in n_copies]
    place = {key: number for number, key in enumerate(n_copies)}
    return Duals(
        sparse_rows(solutions, len(problem.kernel)),
        np.array([solution.intercept for solution in solutions]),
        np.array([place[key] for key in keys]),
    )


@dataclass(frozen=True)
class KernelSVMs:
    """RBF SVMs with their (S, F) `support`: every sample that any of them leans on."""

    support: np.ndarray
    gamma: float
    duals: Duals

    @classmethod
    def of(cls, features: np.ndarray, gamma: float, duals: Duals) -> "KernelSVMs":
        pool = np.unique(duals.coefficients.indices)
        return cls(features[pool], gamma, replace(duals, coefficients=duals.coefficients[:, pool]))

    def margins(self, features: np.ndarray) -> np.ndarray:
        return self.duals.margins(rbf_kernel(features, self._support64, self.gamma))

    @cached_property
    def _support64(self) -> np.ndarray:
        return self.support.astype(np.float64, copy=False)

    def to_arrays(self) -> Arrays:
        return {"support": self.support, "gamma": np.array(self.gamma), **self.duals.to_arrays()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "KernelSVMs":
        support = arrays["support"]
        return cls(support, float(arrays["gamma"]), Duals.from_arrays(arrays, len(support)))
