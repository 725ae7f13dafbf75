"""The two bag kernels of `recipe="auto"`, each a weighted sum of RBF kernels on embeddings.

The mean kernel averages the Fisher vector's kernel with those of the two mean embeddings. The
best-match kernel compares the bags' highest similarity to each landmark, in which a lone instance
is not diluted. `_PROPORTIONS` has a column for each, and a row per embedding in the order of
`BagFeaturizer.transform`: the Fisher vector, then a mean and a best match per instance model.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.imimlc.svm import neg_sq_distances, rbf_kernel_float32
from raymiml.storage.model_file import Arrays

_PROPORTIONS = np.array([(0.5, 0), (0.25, 0), (0, 0.5), (0.25, 0), (0, 0.5)])


@dataclass(frozen=True)
class KernelCombination:
    """Each embedding's RBF gamma, and its (2,) weights in the mean and best-match kernels."""

    gammas: np.ndarray
    weights: np.ndarray

    def kernels(self, distances: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Compute the mean and best-match kernels from `distances_per_embedding`."""
        sums: list[Any] = [0, 0]
        for neg_sq, gamma, weights in zip(distances, self.gammas, self.weights, strict=True):
            sums[weights.argmax()] += weights.max() * np.exp(gamma * neg_sq.astype(np.float64))
        return sums

    def kernels_float32(self, A: list[np.ndarray], B: list[np.ndarray]) -> list[np.ndarray]:
        """Compute `kernels` between two sets of bags quickly, for training."""
        sums: list[Any] = [0, 0]
        for a, b, gamma, weights in zip(A, B, self.gammas, self.weights, strict=True):
            sums[weights.argmax()] += np.float32(weights.max()) * rbf_kernel_float32(a, b, gamma)
        return sums

    def to_arrays(self) -> Arrays:
        return {"gammas": self.gammas, "weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "KernelCombination":
        return cls(arrays["gammas"], arrays["weights"])


def distances_per_embedding(A: list[np.ndarray], B: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield, for each embedding, the negative squared distances between two sets of bags."""
    return (neg_sq_distances(a, b).astype(np.float32) for a, b in zip(A, B, strict=True))


def training_distances(embeddings: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield `distances_per_embedding` among one set of bags, computed in float32."""
    for vectors in embeddings:
        centered = vectors.astype(np.float32)
        centered -= centered.mean(axis=0)
        neg_sq = centered @ centered.T
        halves = neg_sq.diagonal() / 2
        neg_sq -= np.add.outer(halves, halves)
        yield np.multiply(neg_sq, 2, out=neg_sq)


def fit_combination(
    distances: Iterable[np.ndarray], gamma: float
) -> tuple[KernelCombination, list[np.ndarray]]:
    """Fit each embedding's gamma and weight, and return them with the two (n, n) training kernels.

    Each term is scaled to unit variance. `gamma` is for unit vectors, whose mean squared distance
    is about 2, and is scaled to suit the other embeddings.
    """
    gammas, weights = [], []
    sums: list[Any] = [0, 0]
    for index, (neg_sq, proportions) in enumerate(zip(distances, _PROPORTIONS, strict=True)):
        mean_sq = -float(neg_sq.mean(dtype=np.float64))
        gammas.append(gamma if index == 0 or mean_sq < 1e-9 else 2 * gamma / mean_sq)
        kernel = np.exp(np.float32(gammas[-1]) * neg_sq)
        weights.append(proportions / max(1 - kernel.mean(dtype=np.float64), 1e-3))
        sums[proportions.argmax()] += np.multiply(kernel, np.float32(weights[-1].max()), out=kernel)
    kernels = [kernel.astype(np.float64) for kernel in sums]
    return KernelCombination(np.array(gammas), np.array(weights)), kernels
