"""The instances of many bags as one array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

_BAGS_PER_SPAN, _INSTANCES_PER_SPAN = 1024, 16_384


@dataclass(frozen=True)
class RaggedBags:
    """values: (N, F), bag after bag. sizes: (n,), none of which is 0."""

    values: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, bags: Sequence[np.ndarray]) -> "RaggedBags":
        return cls(np.concatenate(bags, dtype=np.float64), np.array([len(bag) for bag in bags]))

    def holding(self, values: np.ndarray) -> "RaggedBags":
        other = RaggedBags(values, self.sizes)
        vars(other)["_by_size"] = self._by_size
        return other

    def __getitem__(self, mask: np.ndarray) -> "RaggedBags":
        return RaggedBags(self.values[np.repeat(mask, self.sizes)], self.sizes[mask])

    def bags(self) -> list[np.ndarray]:
        return np.split(self.values, np.cumsum(self.sizes)[:-1])

    def reduce(self, operation: np.ufunc) -> np.ndarray:
        """Bags of one size go together, since `reduceat` is slow along rows."""
        found = np.empty((len(self.sizes), self.values.shape[1]), dtype=self.values.dtype)
        for bags, rows in self._by_size:
            found[bags] = operation.reduce(self.values[rows], axis=0)
        return found

    @cached_property
    def _by_size(self) -> list[tuple[np.ndarray, np.ndarray]]:
        starts = np.cumsum(self.sizes) - self.sizes
        alike = ((size, np.flatnonzero(self.sizes == size)) for size in np.unique(self.sizes))
        return [(bags, starts[bags] + np.arange(size)[:, None]) for size, bags in alike]

    def means(self) -> np.ndarray:
        return np.asarray(self.reduce(np.add) / self.sizes[:, None])


def spans(bags: Sequence[np.ndarray], n_instances: int = _INSTANCES_PER_SPAN) -> list[slice]:
    """Runs of bags that are small enough to work on at once."""
    weights = np.maximum([len(bag) for bag in bags], n_instances // _BAGS_PER_SPAN)
    starts = np.flatnonzero(np.diff((np.cumsum(weights) - weights) // n_instances, prepend=-1))
    return [slice(*ends) for ends in pairwise([*starts.tolist(), len(bags)])]
