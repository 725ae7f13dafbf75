"""Bags as their distances to a few typical ones, as MIMLSVM and MIMLNN describe them."""

from collections.abc import Sequence

import numpy as np

from raymiml.imimlc.ragged import RaggedBags, spans
from raymiml.imimlc.svm import closeness

_MAX_STEPS = 100
_SPAN = 2048


def hausdorff(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    """For each pair of bags, the farthest that an instance of either is from the other bag."""
    lefts, rights = (
        [RaggedBags.of(bags[s]) for s in spans(bags, _SPAN)] for bags in (first, second)
    )
    return np.block([[_between(left, right) for right in rights] for left in lefts])


def _between(left: RaggedBags, right: RaggedBags) -> np.ndarray:
    def one_way(A: RaggedBags, B: RaggedBags, near: np.ndarray) -> np.ndarray:
        return B.holding(A.holding(near).reduce(np.maximum).T).reduce(np.minimum)

    near = closeness(left.values, right.values)
    worst = np.minimum(one_way(left, right, near).T, one_way(right, left, near.T))
    return np.asarray(np.sqrt(np.maximum(-worst, 0)))


def k_medoids(distances: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """From a random start, each medoid moves to its cluster's most central member."""
    medoids = rng.choice(len(distances), k, replace=False)
    for _ in range(_MAX_STEPS):
        cluster_of = distances[:, medoids].argmin(axis=1)
        # A medoid keeps its own cluster even where bags are identical.
        cluster_of[medoids] = range(k)
        clusters = (np.flatnonzero(cluster_of == cluster) for cluster in range(k))
        moved = np.array([c[distances[np.ix_(c, c)].sum(axis=1).argmin()] for c in clusters])
        if (moved == medoids).all():
            break
        medoids = moved
    return medoids
