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

from raymiml.imimlc.nystroem import NystroemKernel
from raymiml.imimlc.svm import neg_sq_distances, rbf_kernel_float32
from raymiml.storage.model_file import Arrays

_PROPORTIONS = np.array([(0.5, 0), (0.25, 0), (0, 0.5), (0.25, 0), (0, 0.5)])
# Stand-ins express only a part of each kernel, so the SVMs would be regularised too much.
_VARIANCES = np.array([1.5, 3])
_N_BAGS = 512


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


def fit_combination(embeddings: list[np.ndarray], gamma: float) -> KernelCombination:
    """Fit each embedding's gamma and weight, on at most `_N_BAGS` training bags.

    Each term gets its kernel's variance. `gamma` is for unit vectors, whose mean squared distance
    is about 2, and is scaled to suit the other embeddings.
    """
    sample = [vectors[:: -(-len(vectors) // _N_BAGS)] for vectors in embeddings]
    gammas, weights = [], []
    for index, neg_sq in enumerate(distances_per_embedding(sample, sample)):
        mean_sq = -float(neg_sq.mean(dtype=np.float64))
        gammas.append(gamma if index == 0 or mean_sq < 1e-9 else 2 * gamma / mean_sq)
        variance = 1 - np.exp(gammas[-1] * neg_sq).mean(dtype=np.float64)
        weights.append(_VARIANCES * _PROPORTIONS[index] / max(variance, 1e-3))
    return KernelCombination(np.array(gammas), np.array(weights))


def fit_kernels(
    embeddings: list[np.ndarray], support: list[np.ndarray], gamma: float
) -> tuple[KernelCombination, list[NystroemKernel]]:
    """Fit the combination, and compute the training bags' two kernels through `support`."""
    combination = fit_combination(embeddings, gamma)
    exact = (combination.kernels_float32(own, support) for own in (embeddings, support))
    return combination, list(map(NystroemKernel.of, *exact))
