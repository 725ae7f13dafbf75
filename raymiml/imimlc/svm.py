"""Many RBF SVMs over the same samples: one kernel matrix to fit, one pool of support vectors."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from raymiml.mapping import TaskMap
from raymiml.progress import Stage
from raymiml.storage.model_file import Arrays

# Above this share of non-zeros, a dense product is faster than a sparse one.
_DENSE_FROM = 0.02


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


class Problem(NamedTuple):
    """What all SVMs of a stage share. `targets` is (columns, n) of +1, -1 and 0 for left out."""

    kernel: np.ndarray
    targets: np.ndarray
    cost: float


class Solution(NamedTuple):
    support: np.ndarray
    coefficients: np.ndarray
    intercept: float


def fit_column(problem: Problem, column: int) -> Solution:
    """Equation 6 for one column. With only one class, it predicts that class at margin 1."""
    import sklearn
    from sklearn.svm import SVC

    target = problem.targets[column]
    rows = np.flatnonzero(target)
    if target.max() < 1 or target.min() > -1:
        return Solution(rows[:0], np.empty(0), 1.0 if target.max() == 1 else -1.0)
    whole = len(rows) == len(target)
    kernel = problem.kernel if whole else problem.kernel[np.ix_(rows, rows)]
    # Checking the kernel for NaN would take as long as fitting. The seed only keeps
    # scikit-learn off NumPy's global generator: the solver draws nothing.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        svm = SVC(kernel="precomputed", C=problem.cost, random_state=0).fit(kernel, target[rows])
    return Solution(rows[svm.support_], svm.dual_coef_[0], float(svm.intercept_[0]))


@dataclass(frozen=True)
class Machines:
    """Fitted SVMs as arrays.

    support: (S, F) every sample that any SVM leans on. coefficients: (U, S), a row per distinct
    SVM. intercepts: (U,). machine_of: for each column, the SVM that serves it.
    """

    support: np.ndarray
    gamma: float
    coefficients: sparse.csr_array
    intercepts: np.ndarray
    machine_of: np.ndarray

    def margins(self, features: np.ndarray) -> np.ndarray:
        """(n, columns) decision values: equation 7 plus the intercept."""
        return self.margins_from_kernel(rbf_kernel(features, self._support64, self.gamma))

    def margins_from_kernel(self, kernel: np.ndarray) -> np.ndarray:
        """The same from the (n, S) kernel between the samples and `support`."""
        return np.asarray((kernel @ self._weights + self.intercepts)[:, self.machine_of])

    @cached_property
    def _support64(self) -> np.ndarray:
        return self.support.astype(np.float64, copy=False)

    @cached_property
    def _weights(self) -> np.ndarray | sparse.csc_array:
        dense = self.coefficients.nnz >= _DENSE_FROM * np.prod(self.coefficients.shape)
        return self.coefficients.T.toarray() if dense else self.coefficients.T

    def to_arrays(self) -> Arrays:
        return {
            "support": self.support,
            "gamma": np.array(self.gamma),
            "coefficients": self.coefficients.data,
            "indices": self.coefficients.indices.astype(np.int32),
            "offsets": self.coefficients.indptr.astype(np.int64),
            "intercepts": self.intercepts,
            "machine_of": self.machine_of,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Machines":
        support, intercepts = arrays["support"], arrays["intercepts"]
        coefficients = sparse.csr_array(
            (arrays["coefficients"], arrays["indices"], arrays["offsets"]),
            shape=(len(intercepts), len(support)),
        )
        coefficients.check_format(full_check=True)
        return cls(support, float(arrays["gamma"]), coefficients, intercepts, arrays["machine_of"])


def fit_machines(
    features: np.ndarray,
    gamma: float,
    problem: Problem,
    task_map: TaskMap,
    progress: Stage,
    solved: dict[bytes, Solution] | None = None,
) -> tuple[Machines, np.ndarray]:
    """An SVM per row of `problem.targets`, and the samples that became `Machines.support`.

    Columns with the same targets are fitted once. `solved` holds earlier solutions for the same
    kernel and cost, and gains the new ones.
    """
    solved = {} if solved is None else solved
    keys = [hashlib.sha256(row.tobytes()).digest() for row in problem.targets]
    n_copies = Counter(keys)
    new = {key: column for column, key in enumerate(keys) if key not in solved}
    progress.facts["n_fitted"] = len(new)
    progress.advance(sum(key in solved for key in keys))
    for key, solution in zip(new, task_map(fit_column, problem, list(new.values())), strict=True):
        solved[key] = solution
        progress.advance(n_copies[key])
    solutions = [solved[key] for key in n_copies]
    place = {key: number for number, key in enumerate(n_copies)}
    machine_of = np.array([place[key] for key in keys])

    pool, indices = np.unique(np.concatenate([s.support for s in solutions]), return_inverse=True)
    offsets = np.cumsum([0, *(len(s.support) for s in solutions)])
    coefficients = sparse.csr_array(
        (np.concatenate([s.coefficients for s in solutions]), indices, offsets),
        shape=(len(solutions), len(pool)),
    )
    intercepts = np.array([s.intercept for s in solutions])
    return Machines(features[pool], gamma, coefficients, intercepts, machine_of), pool
