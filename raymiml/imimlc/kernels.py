"""The two bag kernels of `recipe="auto"`, each a weighted sum of RBF kernels on embeddings.

The mean kernel averages the Fisher vector's kernel with those of the two mean embeddings. The
best-match kernel compares the bags' highest similarity to each landmark, in which a lone instance
is not diluted. `_PROPORTIONS` has a column for each, and a row per embedding in the order of
`BagFeaturizer.transform`: the Fisher vector, then a mean and a best match per instance model.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.executor import thread_limit
from raymiml.core.progress import stage
from raymiml.imimlc.features.featurizer import BagFeatures
from raymiml.imimlc.svm import NystroemKernel, neg_sq_distances, rbf_kernel_float32, sq_norms

_PROPORTIONS = np.array([(0.5, 0), (0.25, 0), (0, 0.5), (0.25, 0), (0, 0.5)])
# Stand-ins express only a part of each kernel, so the SVMs would be regularised too much.
_VARIANCES = np.array([1.5, 3])
_N_BAGS = 512


@dataclass(frozen=True)
class KernelCombination:
    """Each embedding's RBF gamma, and its (2,) weights in the mean and best-match kernels."""

    gammas: np.ndarray
    weights: np.ndarray

    def kernels(
        self, A: list[np.ndarray], B: list[np.ndarray], B_norms: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Compute the mean and best-match kernels between two sets of bags' embeddings."""
        sums: list[Any] = [0, 0]
        B_norms = B_norms or [sq_norms(b.astype(np.float64)) for b in B]
        terms = zip(A, B, B_norms, self.gammas, self.weights, strict=True)
        for a, b, norms, gamma, weights in terms:
            neg_sq = neg_sq_distances(a, b, norms).astype(np.float32)
            sums[weights.argmax()] += weights.max() * np.exp(gamma * neg_sq.astype(np.float64))
        return sums

    def kernels_float32(self, A: list[np.ndarray], B: list[np.ndarray]) -> list[np.ndarray]:
        """Compute `kernels` quickly, for training."""
        sums: list[Any] = [0, 0]
        for a, b, gamma, weights in zip(A, B, self.gammas, self.weights, strict=True):
            sums[weights.argmax()] += np.float32(weights.max()) * rbf_kernel_float32(a, b, gamma)
        return sums


def fit_combination(embeddings: list[np.ndarray], gamma: float) -> KernelCombination:
    """Fit each embedding's gamma and weight, on at most `_N_BAGS` training bags.

    Each term gets its kernel's variance. `gamma` is for unit vectors, whose mean squared distance
    is about 2, and is scaled to suit the other embeddings.
    """
    gammas, weights = [], []
    for index, vectors in enumerate(embeddings):
        sample = vectors[:: -(-len(vectors) // _N_BAGS)]
        neg_sq = neg_sq_distances(sample, sample).astype(np.float32)
        mean_sq = -float(neg_sq.mean(dtype=np.float64))
        gammas.append(gamma if index == 0 or mean_sq < 1e-9 else 2 * gamma / mean_sq)
        variance = 1 - np.exp(gammas[-1] * neg_sq).mean(dtype=np.float64)
        weights.append(_VARIANCES * _PROPORTIONS[index] / max(variance, 1e-3))
    return KernelCombination(np.array(gammas), np.array(weights))


class BagKernels(NamedTuple):
    """The training bags' two kernels, as far as their stand-ins can express them."""

    combination: KernelCombination
    mean: NystroemKernel
    match: NystroemKernel


def fit_kernels(features: BagFeatures, gamma: float) -> BagKernels:
    """Fit the combination, and compute the training bags' two kernels."""
    with stage("Kernels"), thread_limit(1):
        combination = fit_combination(features.embeddings, gamma)
        to_support = combination.kernels_float32(features.embeddings, features.support)
        among_support = combination.kernels_float32(features.support, features.support)
        return BagKernels(combination, *map(NystroemKernel.of, to_support, among_support))
