"""Score a long recording or text in overlapping stretches of about training's length.

A bag's embedding is a mean over its instances, and a noisy-OR a product over them, so neither means
in an hour what it did in a clip.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raymiml.data.dataset import Checked, LabeledData

# A bag is far larger than training's from this many times their largest, and this many more.
_FAR_LARGER, _MIN_EXCESS = 4, 20
# Of the median length. A training clip is cut around its calls, and a stretch is not.
_STRETCH_SHARE = 2 / 3


class BagSizes(NamedTuple):
    """The median and the largest number of instances among the training bags."""

    median: int
    largest: int

    @classmethod
    def of(cls, sizes: np.ndarray) -> "BagSizes":
        return cls(int(np.ceil(np.median(sizes[sizes > 0]))), int(sizes.max()))

    def is_far_exceeded(self, sizes: np.ndarray) -> np.ndarray:
        return np.asarray(sizes > max(_FAR_LARGER * self.largest, self.largest + _MIN_EXCESS))


@dataclass(frozen=True)
class Stretches:
    """Bags as stretches. A bag that is not much longer than any of training's is one.

    data: the stretches as a data set. owners, starts: each one's bag, and its first instance there.
    """

    data: LabeledData
    owners: np.ndarray
    starts: np.ndarray

    @classmethod
    def whole(cls, data: LabeledData) -> "Stretches":
        return cls(data, np.arange(len(data)), np.zeros(len(data), dtype=int))

    @classmethod
    def of(cls, data: LabeledData, trained: BagSizes) -> "Stretches":
        size, found = max(1, round(_STRETCH_SHARE * trained.median)), []
        for owner, bag in enumerate(data.X):
            if len(bag) <= 1.5 * trained.largest:
                found.append((owner, 0, bag))
                continue
            starts = [*range(0, len(bag) - size, max(1, size // 2)), len(bag) - size]
            found += [(owner, start, bag[start : start + size]) for start in starts]
        if len(found) == len(data):
            return cls.whole(data)
        owners, firsts, X = map(list, zip(*found, strict=True))
        return cls(LabeledData(Checked(X)), np.array(owners), np.array(firsts))

    def highest(self, scores: np.ndarray) -> np.ndarray:
        """Give each bag its stretches' highest score for each label."""
        return np.maximum.reduceat(scores, np.flatnonzero(np.diff(self.owners, prepend=-1)))

    def mean(self, scores: Iterable[np.ndarray], sizes: np.ndarray) -> list[np.ndarray]:
        """Give each instance the mean of its (n_i, L) scores in the stretches that hold it."""
        sums: dict[int, np.ndarray] = {}
        counts = [np.zeros((size, 1)) for size in sizes]
        for owner, start, own in zip(self.owners, self.starts, scores, strict=True):
            if owner not in sums:
                sums[owner] = np.zeros((sizes[owner], own.shape[1]))
            sums[owner][start : start + len(own)] += own
            counts[owner][start : start + len(own)] += 1
        return [np.divide(sums[n], count, out=sums[n]) for n, count in enumerate(counts)]
