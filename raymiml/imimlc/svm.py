"""Fit many SVMs on one kernel matrix, and predict from one set of support vectors.

Nystroem features approximate an RBF kernel through the similarities to some landmarks.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, solve_triangular

from raymiml.core.executor import Executor, batch_slices
from raymiml.core.progress import Stage

_MIN_DENSITY = 0.02
_MIN_EXPONENT = -28
# Far more than a fit takes. Rounding can keep libsvm from ever meeting its tolerance.
_MAX_STEPS_PER_SAMPLE = 2000
_CACHED_ENTRIES = 2**16
_MIN_GROUP_SIZE, _N_TARGET_TASKS = 6, 256
_MIN_EIGENVALUE = 1e-4
# Keeps the kernel of equal support vectors invertible, as a share of its diagonal.
_JITTER = 1e-3


def sq_norms(A: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", A, A))


def neg_sq_distances(A: np.ndarray, B: np.ndarray, B_norms: np.ndarray | None = None) -> np.ndarray:
    """Compute -|a - b|^2 for all pairs of rows, in float64.

    If A is B it stays one array, for which NumPy halves the work. B_norms: its `sq_norms`.
    """
    same = A is B
    A = A.astype(np.float64, copy=False)
    B = A if same else B.astype(np.float64, copy=False)
    result = A @ B.T
    result *= 2
    result -= sq_norms(A)[:, None]
    result -= sq_norms(B) if B_norms is None else B_norms
    return np.asarray(result)


def rbf_kernel(
    A: np.ndarray, B: np.ndarray, gamma: float, B_norms: np.ndarray | None = None
) -> np.ndarray:
    """Compute exp(-gamma |a - b|^2) for all pairs of rows. B_norms: the `sq_norms` of B."""
    kernel = neg_sq_distances(A, B, B_norms)
    kernel *= gamma
    return np.exp(kernel, out=kernel)


def scale_gamma(X: np.ndarray) -> float:
    """Choose an RBF kernel's gamma as scikit-learn's `gamma="scale"` does."""
    return 1 / (X.shape[1] * (float(X.var()) or 1))


def rbf_kernel_float32(A: np.ndarray, B: np.ndarray, gamma: float) -> np.ndarray:
    """Compute `rbf_kernel` three times as fast, to about five digits.

    The rows are centred first, so that their norms do not dwarf their distances. Values below
    exp(`_MIN_EXPONENT`) are raised to it, since denormal ones would slow every product with them.
    """
    B = B.astype(np.float32)
    center = B.mean(axis=0)
    A, B = np.subtract(A, center, dtype=np.float32), B - center
    kernel = A @ (np.float32(2 * gamma) * B).T
    kernel -= np.float32(gamma) * sq_norms(A)[:, None]
    kernel -= np.float32(gamma) * sq_norms(B)
    return np.asarray(np.exp(kernel.clip(_MIN_EXPONENT, 0, out=kernel), out=kernel))


class SVMProblem(NamedTuple):
    """The training inputs of many SVMs on the same kernel.

    targets: (n_svms, n) of +1, -1 and 0 for left out. An SVM is also called a column, after the
    code matrix. cost: scikit-learn's penalty C, and the paper's U.
    """

    kernel: np.ndarray
    targets: np.ndarray
    cost: float


class SVMSolution(NamedTuple):
    """One fitted SVM: its support vectors' rows, alpha * y for each, and its intercept."""

    support_indices: np.ndarray
    coefficients: np.ndarray
    intercept: float


def signed_targets(Y: np.ndarray) -> np.ndarray:
    """Turn labels into (L, n) one-vs-rest targets: +1, -1, and 0 for an unchecked entry."""
    return np.asarray((Y == 1).T.astype(np.int8) - (Y == 0).T)


def group_by_samples(targets: np.ndarray, columns: Iterable[int], max_size: int) -> list[list[int]]:
    """Group the columns that leave out the same samples, at most `max_size` to a group."""
    groups = defaultdict(list)
    for column in columns:
        groups[np.packbits(targets[column] != 0).tobytes()].append(column)
    return [same[part] for same in groups.values() for part in batch_slices(len(same), max_size)]


def fit_columns(problem: SVMProblem, columns: Sequence[int]) -> list[SVMSolution]:
    """Fit an SVM for each of some columns that have the same rows.

    Gathering those rows' kernel takes longer than a fit does, so they share it.
    """
    kernel, rows = problem.kernel, np.flatnonzero(problem.targets[columns[0]])
    if len(rows) < len(kernel):
        kernel = np.empty((len(rows), len(rows)))
        for part in batch_slices(len(rows), 1 + _CACHED_ENTRIES // len(problem.kernel)):
            problem.kernel[rows[part]].take(rows, axis=1, out=kernel[part], mode="clip")
    return [solve_dual(kernel, rows, problem.targets[c, rows], problem.cost) for c in columns]


def solve_dual(
    kernel: np.ndarray, rows: np.ndarray, target: np.ndarray, cost: float
) -> SVMSolution:
    """Fit one SVM by solving equation 6 with libsvm's SMO.

    Equation 6 is the dual of equation 4, by the Lagrangian of equation 5, and `cost` is its bound
    U. The intercept stands for equation 8. With only one class, the SVM predicts that class at
    margin 1. `rows` are the samples that `kernel` and `target` cover.

    The kernel is not checked for NaN, which would take as long as fitting. The seed only keeps
    scikit-learn off NumPy's global generator: the solver draws nothing.
    """
    import sklearn
    from sklearn.svm import SVC

    if not (target == 1).any() or not (target == -1).any():
        return SVMSolution(rows[:0], np.empty(0), 1.0 if (target == 1).any() else -1.0)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        max_iter = _MAX_STEPS_PER_SAMPLE * len(rows)
        svm = SVC(kernel="precomputed", C=cost, max_iter=max_iter, random_state=0)
        svm.fit(kernel, target)
    return SVMSolution(rows[svm.support_], svm.dual_coef_[0], float(svm.intercept_[0]))


@dataclass(frozen=True)
class DualCoefficients:
    """The dual coefficients and intercepts of many SVMs over the same S samples.

    coefficients: (n_distinct, S) of alpha * y, a row per distinct SVM. intercepts: (n_distinct,).
    svm_index: for each column, the SVM that serves it.
    """

    coefficients: sparse.csr_array
    intercepts: np.ndarray
    svm_index: np.ndarray

    @classmethod
    def of(cls, coefficients: np.ndarray, intercepts: np.ndarray) -> "DualCoefficients":
        """Make one SVM for each column, from a dense row of coefficients."""
        return cls(sparse.csr_array(coefficients), intercepts, np.arange(len(intercepts)))

    def margins(self, kernel: np.ndarray) -> np.ndarray:
        """Compute (n, columns) decision values from an (n, S) kernel: equation 7.

        The weight vector of equation 7 is never formed. Its product with phi(x) is the sum of
        alpha * y * kernel(x_i, x), to which the intercept is added.
        """
        return np.asarray((kernel @ self._transposed + self.intercepts)[:, self.svm_index])

    def select_columns(self, columns: slice) -> "DualCoefficients":
        """Keep a slice of the columns, and only the SVMs that serve them."""
        used, svm_index = np.unique(self.svm_index[columns], return_inverse=True)
        return DualCoefficients(self.coefficients[used], self.intercepts[used], svm_index)

    def followed_by(self, other: "DualCoefficients") -> "DualCoefficients":
        """Append the columns of other SVMs over the same samples."""
        return DualCoefficients(
            sparse.vstack([self.coefficients, other.coefficients], format="csr"),
            np.append(self.intercepts, other.intercepts),
            np.append(self.svm_index, other.svm_index + len(self.intercepts)),
        )

    @cached_property
    def _transposed(self) -> np.ndarray | sparse.csc_array:
        """The transposed coefficients: dense from `_MIN_DENSITY` on, where that is faster."""
        dense = self.coefficients.nnz >= _MIN_DENSITY * np.prod(self.coefficients.shape)
        return self.coefficients.T.toarray() if dense else self.coefficients.T


def fit_svms(
    problem: SVMProblem,
    executor: Executor,
    progress: Stage,
    cache: dict[bytes, SVMSolution] | None = None,
) -> DualCoefficients:
    """Fit each SVM of `problem`. Those with the same targets are fitted once.

    `cache` holds earlier solutions for the same kernel and cost, and gains the new ones.
    """
    cache = {} if cache is None else cache
    keys = [hashlib.sha256(row.tobytes()).digest() for row in problem.targets]
    n_copies = Counter(keys)
    to_fit: dict[bytes, int] = {}
    for column, key in enumerate(keys):
        if key not in cache:
            to_fit.setdefault(key, column)
    progress.details["n_fitted"] = progress.details.get("n_fitted", 0) + len(to_fit)
    progress.advance(sum(key in cache for key in keys))
    max_size = max(_MIN_GROUP_SIZE, len(to_fit) // _N_TARGET_TASKS)
    groups = group_by_samples(problem.targets, to_fit.values(), max_size)
    for group, fits in zip(groups, executor.map(fit_columns, problem, groups), strict=True):
        cache.update(zip((keys[column] for column in group), fits, strict=True))
        progress.advance(sum(n_copies[keys[column]] for column in group))
    solutions = [cache[key] for key in n_copies]
    row_of = {key: row for row, key in enumerate(n_copies)}
    supports, values, intercepts = zip(*solutions, strict=True)
    csr = np.concatenate(values), np.concatenate(supports), np.cumsum([0, *map(len, supports)])
    coefficients = sparse.csr_array(csr, shape=(len(solutions), len(problem.kernel)))
    svm_index = np.array([row_of[key] for key in keys])
    return DualCoefficients(coefficients, np.array(intercepts), svm_index)


@dataclass(frozen=True)
class KernelSVMs:
    """Many RBF SVMs that share one (S, F) array of support vectors."""

    support_vectors: np.ndarray
    gamma: float
    duals: DualCoefficients

    @classmethod
    def of(cls, features: np.ndarray, gamma: float, duals: DualCoefficients) -> "KernelSVMs":
        """Build the SVMs from their training features, keeping only the support vectors."""
        used = np.unique(duals.coefficients.indices)
        return cls(features[used], gamma, replace(duals, coefficients=duals.coefficients[:, used]))

    def margins(self, features: np.ndarray) -> np.ndarray:
        """Compute (n, columns) decision values for (n, F) features."""
        return self.duals.margins(rbf_kernel(features, self._support64, self.gamma))

    @cached_property
    def _support64(self) -> np.ndarray:
        return self.support_vectors.astype(np.float64, copy=False)


def nystroem_basis(kernel: np.ndarray) -> np.ndarray:
    """Compute the (M, R) inverse square root of the landmarks' kernel, less its null space."""
    values, vectors = np.linalg.eigh(kernel)
    kept = values > _MIN_EIGENVALUE
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]), dtype=np.float32)


@dataclass(frozen=True)
class NystroemKernel:
    """The training bags' kernel, as far as M support vectors can express it.

    An SVM that is fitted on it can be written over those, so no training bag has to be stored.

    matrix: (n, n). features: (M, n), whose dot products it holds. factor: (M, M), the lower
    Cholesky factor of the support vectors' own kernel.
    """

    matrix: np.ndarray
    features: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, to_support: np.ndarray, among_support: np.ndarray) -> "NystroemKernel":
        """Build it from the exact (n, M) and (M, M) kernels."""
        own = among_support.astype(np.float64)
        own[np.diag_indices(len(own))] *= 1 + _JITTER
        factor = cholesky(own, lower=True, overwrite_a=True)
        features = solve_triangular(factor, to_support.T, lower=True)
        matrix = features.T @ features
        # libsvm keeps the diagonal in float64 and the rest in float32. If they round differently,
        # it can step back and forth between two equal bags for ever.
        matrix[:] = matrix.astype(np.float32)
        return cls(matrix, features, factor)

    def over_support(self, duals: DualCoefficients) -> DualCoefficients:
        """Rewrite coefficients over the training bags as ones over the support vectors."""
        weights = duals.coefficients @ self.features.T
        coefficients = solve_triangular(self.factor, weights.T, lower=True, trans="T").T
        return replace(duals, coefficients=sparse.csr_array(coefficients))
