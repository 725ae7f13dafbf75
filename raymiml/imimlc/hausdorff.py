"""Hausdorff distances between bags, and k-medoids on them, for MIMLSVM and MIMLNN."""

import numpy as np

from raymiml.imimlc.ragged import Bags, RaggedBags, bag_batches
from raymiml.imimlc.svm import neg_sq_distances

_MAX_ITER = 100
_INSTANCES_PER_BATCH = 2048


def hausdorff(first: Bags, second: Bags) -> np.ndarray:
    """Compute the Hausdorff distance for each pair of a bag of `first` and one of `second`.

    That is the farthest that an instance of either is from the other bag.
    """
    lefts = [RaggedBags.of(first[rows]) for rows in bag_batches(first, _INSTANCES_PER_BATCH)]
    rights = [RaggedBags.of(second[rows]) for rows in bag_batches(second, _INSTANCES_PER_BATCH)]
    return np.block([[_hausdorff_block(left, right) for right in rights] for left in lefts])


def _hausdorff_block(left: RaggedBags, right: RaggedBags) -> np.ndarray:
    """Compute the distances between two batches of bags, as the larger of the directed ones."""

    def directed(A: RaggedBags, B: RaggedBags, neg_sq: np.ndarray) -> np.ndarray:
        return B.with_values(A.with_values(neg_sq).reduce(np.maximum).T).reduce(np.minimum)

    neg_sq = neg_sq_distances(left.values, right.values)
    farthest = np.minimum(directed(left, right, neg_sq).T, directed(right, left, neg_sq.T))
    return np.asarray(np.sqrt(np.maximum(-farthest, 0)))


def k_medoids(distances: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster by a distance matrix, and return the rows of the k medoids.

    From a random start, each medoid moves to its cluster's most central member.
    """
    medoids = rng.choice(len(distances), k, replace=False)
    for _ in range(_MAX_ITER):
        cluster_of = distances[:, medoids].argmin(axis=1)
        # A medoid keeps its own cluster even where bags are identical.
        cluster_of[medoids] = range(k)
        clusters = (np.flatnonzero(cluster_of == cluster) for cluster in range(k))
        updated = np.array([c[distances[np.ix_(c, c)].sum(axis=1).argmin()] for c in clusters])
        if (updated == medoids).all():
            break
        medoids = updated
    return medoids
