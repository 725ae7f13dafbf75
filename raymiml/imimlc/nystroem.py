"""Nystroem features: approximate an RBF kernel through the similarities to some landmarks."""

from dataclasses import dataclass

import numpy as np

from raymiml.core.executor import batch_slices
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.scalers import Scaler
from raymiml.imimlc.svm import rbf_kernel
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

    def similarities(self, bags: RaggedBags) -> RaggedBags:
        """Replace each instance by its M float32 kernel values against the landmarks.

        Tiny values become 0. They would be denormal, which slows every product with them.
        """
        values = np.empty((len(bags.values), len(self.landmarks)), dtype=np.float32)
        landmarks = self.landmarks.astype(np.float64)
        for batch in batch_slices(len(values), 512):
            kernel = rbf_kernel(self.scaler(bags.values[batch]), landmarks, float(self.gamma))
            np.multiply(kernel, kernel > 1e-12, out=values[batch])
        return bags.with_values(values)

    def to_arrays(self) -> Arrays:
        arrays = {"landmarks": self.landmarks, "gamma": self.gamma, "basis": self.basis}
        return arrays | add_prefix("view", self.scaler.to_arrays())

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "NystroemMap":
        scaler = Scaler.from_arrays(strip_prefix("view", arrays))
        return cls(scaler, arrays["landmarks"], arrays["gamma"], arrays["basis"])


def fit_nystroem(
    scaler: Scaler, sample: np.ndarray, n_landmarks: int, gamma_scale: float
) -> NystroemMap:
    """Build a map whose landmarks are the first of `sample`, which is instances in random order.

    Gamma is `gamma_scale` over twice the scaled instances' total variance.
    """
    scaled = scaler(sample)
    landmarks = scaled[:n_landmarks].astype(np.float32)
    gamma = gamma_scale / (2 * (float(scaled.var(axis=0).sum()) or 1))
    basis = nystroem_basis(rbf_kernel(landmarks, landmarks, gamma))
    return NystroemMap(scaler, landmarks, np.array(gamma), basis)


def nystroem_basis(kernel: np.ndarray) -> np.ndarray:
    """Compute the (M, R) inverse square root of the landmarks' kernel, less its null space."""
    values, vectors = np.linalg.eigh(kernel)
    kept = values > _MIN_EIGENVALUE
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]), dtype=np.float32)
