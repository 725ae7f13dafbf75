"""Nystroem features: approximate an RBF kernel through the similarities to some landmarks."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.scalers import Scaler
from raymiml.imimlc.svm import rbf_kernel, rbf_kernel_float32
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

_MIN_EIGENVALUE = 1e-4


@dataclass(frozen=True)
class NystroemMap:
    """Maps instances to features whose dot products approximate an RBF kernel.

    landmarks: (M, D) scaled training instances. basis: (M, R), which turns similarities to the
    landmarks into those features.
    """

    scaler: Scaler
    landmarks: np.ndarray
    gamma: np.ndarray
    basis: np.ndarray

    def similarities(self, bags: RaggedBags, dtype: Any = np.float64) -> RaggedBags:
        """Replace each instance by its M kernel values against the landmarks."""
        return self.scaled_similarities(bags.with_values(self.scaler(bags.values)), dtype)

    def scaled_similarities(self, bags: RaggedBags, dtype: Any) -> RaggedBags:
        """Compute `similarities` for instances that have been scaled already."""
        kernel = rbf_kernel if dtype == np.float64 else rbf_kernel_float32
        return bags.with_values(kernel(bags.values, self.landmarks, float(self.gamma)))

    def to_arrays(self) -> Arrays:
        arrays = {"landmarks": self.landmarks, "gamma": self.gamma, "basis": self.basis}
        return arrays | add_prefix("view", self.scaler.to_arrays())

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "NystroemMap":
        scaler = Scaler.from_arrays(strip_prefix("view", arrays))
        return cls(scaler, arrays["landmarks"], arrays["gamma"], arrays["basis"])


def fit_nystroem(
    scaler: Scaler, scaled: np.ndarray, n_landmarks: int, gamma_scale: float
) -> NystroemMap:
    """Build a map whose landmarks are the first of some `scaled` instances in random order.

    Gamma is `gamma_scale` over twice the scaled instances' total variance.
    """
    landmarks = scaled[:n_landmarks].astype(np.float32)
    gamma = gamma_scale / (2 * (float(scaled.var(axis=0).sum()) or 1))
    basis = nystroem_basis(rbf_kernel(landmarks, landmarks, gamma))
    return NystroemMap(scaler, landmarks, np.array(gamma), basis)


def nystroem_basis(kernel: np.ndarray) -> np.ndarray:
    """Compute the (M, R) inverse square root of the landmarks' kernel, less its null space."""
    values, vectors = np.linalg.eigh(kernel)
    kept = values > _MIN_EIGENVALUE
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]), dtype=np.float32)
