"""Stand in for the training instances, so that a model file holds none of them.

A landmark is an instance, and the embedding of a small bag can be inverted, even after averaging
with a few others. So the instances themselves are averaged, in groups of neighbours, which is
known as microaggregation. Landmarks and support bags are built from those means alone.

No instance is in two groups, since the difference of overlapping means would give it back.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from raymiml.data.passes import split_rows
from raymiml.imimlc.ragged import Bags, RaggedBags, bag_batches
from raymiml.imimlc.sampling import shuffle_rare_first
from raymiml.imimlc.svm import neg_sq_distances

GROUP_SIZE, MIN_SHARING_BAGS = 3, 10
N_SAMPLED_INSTANCES = 4000
MAX_SUPPORT_BAGS = 1536
# Few training bags get several stand-ins each, for as long as those have few instances.
_MAX_REPEATS, _MAX_REPEATED_INSTANCES = 4, 30_000
_MAX_BAG_SIZE = 512
_MIN_MEANS = 16
# How often a stand-in's feature comes from the nearest mean, the second and the third.
_SHARES = (0.7, 0.15, 0.15)
# Instances are copies if they are nearer than this share of the median distance.
_COPY_DISTANCE = 0.01
_INSTANCES_PER_BATCH = 1024

Scale = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Codebook:
    """The (M, D) means of groups of instances, and the scaling under which those are neighbours."""

    means: np.ndarray
    scale: Scale

    def landmarks(self, n_landmarks: int, rng: np.random.Generator) -> np.ndarray:
        """Give the means, and stand-ins for them if they are too few."""
        means = self.means[rng.permutation(len(self.means))[:n_landmarks]]
        n_more = min(n_landmarks - len(means), _MAX_REPEATS * len(means))
        repeated = means[np.arange(n_more) % len(means)]
        return np.vstack([means, self._cross(repeated, self.scale(self.means), rng)])

    def stand_ins(self, bags: Bags, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
        """Yield batches of bags that resemble `bags`, and are made of the means."""
        scaled_means = self.scale(self.means)
        for rows in bag_batches(bags, _INSTANCES_PER_BATCH):
            drawn = [bag[rng.permutation(len(bag))[:_MAX_BAG_SIZE]] for bag in bags[rows]]
            crossed = self._cross(np.concatenate(drawn, dtype=np.float64), scaled_means, rng)
            yield split_rows(crossed, np.array([len(bag) for bag in drawn]))

    def _cross(
        self, instances: np.ndarray, scaled_means: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Replace each value by that of one of the instance's three nearest means, at random.

        The nearest mean alone would leave the SVMs too few directions among many features.
        """
        distances = -neg_sq_distances(self.scale(instances), scaled_means)
        nearest = distances.argpartition(range(len(_SHARES)), axis=1)
        ranks = rng.choice(len(_SHARES), instances.shape, p=_SHARES)
        return np.take_along_axis(self.means, np.take_along_axis(nearest, ranks, 1), 0)


def with_common_instances(codebook: Codebook, sample: np.ndarray, bags: RaggedBags) -> Codebook:
    """Add the instances that many different bags share, such as a stock sentence.

    Those are nobody's own, and where they are all there is, means would blur them together.
    """
    distinct, counts = np.unique(sample, axis=0, return_counts=True)
    if not len(repeated := distinct[counts >= MIN_SHARING_BAGS]):
        return codebook
    contents = {frozenset(instance.tobytes() for instance in bag) for bag in bags.bags()}
    n_bags = Counter(instance for content in contents for instance in content)
    is_common = [n_bags[instance.tobytes()] >= MIN_SHARING_BAGS for instance in repeated]
    return replace(codebook, means=np.vstack([codebook.means, repeated[is_common]]))


def fit_codebook(instances: np.ndarray, scale: Scale, rng: np.random.Generator) -> Codebook:
    """Average a sample of instances in groups of `GROUP_SIZE` neighbours.

    Too few means cannot span the data, so random points about them make up `_MIN_MEANS`.
    """
    distinct = rng.permutation(np.unique(instances.astype(np.float64), axis=0))
    groups = distinct[_group_neighbours(scale(distinct))]
    means, spread = groups.mean(axis=1), np.sqrt(groups.var(axis=1).mean(axis=0))
    repeated = means[np.arange(_MIN_MEANS - len(means)) % len(means)]
    return Codebook(np.vstack([means, rng.normal(repeated, spread)]), scale)


def _group_neighbours(X: np.ndarray) -> np.ndarray:
    """Give the rows of each group. Each row in turn takes its nearest free neighbours.

    Rows in dense places go first, before a stray one can split their group. Of rows that are all
    but copies, only the first is used. The last group is left out: with the stored mean of all
    instances, the groups would give away one or two that are left over.
    """
    X = (X - X.mean(axis=0)).astype(np.float32)
    distances = X @ X.T
    norms = distances.diagonal().copy()
    distances *= -2
    distances += norms
    distances += norms[:, None]
    limit = _COPY_DISTANCE**2 * np.median(distances[:100])
    is_free = np.ones(len(X), dtype=bool)
    for row in range(len(X)):
        if is_free[row]:
            is_free[row + 1 :] &= distances[row, row + 1 :] > limit
    rows, groups = np.flatnonzero(is_free), list[np.ndarray]()
    last = min(GROUP_SIZE, len(rows)) - 1
    reaches = [np.partition(distances[row, rows], last)[last] for row in rows]
    for row in rows[np.argsort(reaches, kind="stable")]:
        if is_free[row] and len(groups) < len(rows) // GROUP_SIZE - 1:
            to_free = np.where(is_free, distances[row], np.inf)
            groups.append(to_free.argpartition(GROUP_SIZE)[:GROUP_SIZE].copy())
            is_free[groups[-1]] = False
    return np.array(groups or [rows])


def choose_support_bags(bags: Bags, Y: np.ndarray, rng: np.random.Generator) -> Bags:
    """Choose the bags whose stand-ins are the exact path's support vectors."""
    n_repeats = np.clip(_MAX_REPEATED_INSTANCES // sum(map(len, bags)), 1, _MAX_REPEATS)
    rows = np.tile(shuffle_rare_first(Y, rng), n_repeats)[:MAX_SUPPORT_BAGS]
    return [bags[row] for row in rows]


def round_to_standard_error(means: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Round means that may share instances with other stored means.

    They lose little, and the difference of two sums is no longer the instance that one lacks.
    """
    return np.asarray(np.round(means / errors) * errors)
