"""Nystroem features: approximate an RBF kernel through the similarities to some landmarks."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, solve_triangular

from raymiml.imimlc.svm import DualCoefficients

_MIN_EIGENVALUE = 1e-4
# Keeps the kernel of equal support vectors invertible, as a share of its diagonal.
_JITTER = 1e-3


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
