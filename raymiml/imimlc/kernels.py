"""Stage 1 of `recipe="auto"`: several descriptions of a bag, and two kernels that average them.

The first averages the Fisher vector with the bag's mean through each lens. The second
compares the bags' best matches to each landmark, which a lone instance is not diluted in.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raymiml.imimlc.fisher import Mixture, fisher_vectors
from raymiml.imimlc.nystroem import Lens
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.svm import closeness
from raymiml.storage.model_file import Arrays

# In the two kernels: of the Fisher vector, and then of a mean and a maximum per lens.
_SHARES = np.array([(0.5, 0), (0.25, 0), (0, 0.5), (0.25, 0), (0, 0.5)])


def compact(vectors: np.ndarray) -> np.ndarray:
    """Half precision, for the model file's sake. Training sees the same rounding."""
    return vectors.astype(np.float16)


def through_lens(lens: Lens, likeness: RaggedBags) -> list[np.ndarray]:
    return [compact(likeness.means() @ lens.basis), compact(likeness.reduce(np.maximum))]


def through_mixture(mixture: Mixture, lens: Lens, bags: RaggedBags) -> np.ndarray:
    return compact(fisher_vectors(mixture, bags.holding(lens.view(bags.values)).bags()))


@dataclass(frozen=True)
class Blend:
    """For each description: its gamma, and its (2,) weights in the two kernels."""

    gammas: np.ndarray
    weights: np.ndarray

    def kernels(self, nearness: Iterable[np.ndarray]) -> np.ndarray:
        """(2, n, m) from each description's `closeness`."""
        total = None
        for near, gamma, weights in zip(nearness, self.gammas, self.weights, strict=True):
            total = np.zeros((2, *near.shape)) if total is None else total
            total[weights.argmax()] += weights.max() * np.exp(gamma * near.astype(np.float64))
        assert total is not None
        return total

    def to_arrays(self) -> Arrays:
        return {"gammas": self.gammas, "weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Blend":
        return cls(arrays["gammas"], arrays["weights"])


def pairwise(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    return (closeness(a, b).astype(np.float32) for a, b in zip(first, second, strict=True))


def fit_blend(nearness: Iterable[np.ndarray], gamma: float) -> tuple[Blend, np.ndarray]:
    """The blend, and its (2, n, n) training kernels. Each part is scaled to unit variance.

    Descriptions come in the order of `_SHARES`. `gamma` is for unit vectors, whose mean squared
    distance is about 2, and is scaled to suit the others.
    """
    gammas, weights, total = [], [], None
    for number, (near, share) in enumerate(zip(nearness, _SHARES, strict=True)):
        spread = -float(near.mean(dtype=np.float64))
        gammas.append(gamma if number == 0 or spread < 1e-9 else 2 * gamma / spread)
        kernel = np.exp(gammas[-1] * near.astype(np.float64))
        weights.append(share / max(1 - kernel.mean(), 1e-3))
        total = np.zeros((2, *near.shape)) if total is None else total
        total[share.argmax()] += weights[-1].max() * kernel
    assert total is not None
    return Blend(np.array(gammas), np.array(weights)), total
