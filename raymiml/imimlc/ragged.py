"""Store the instances of many bags in one array, and cut lists of bags into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from raymiml.data.passes import split_rows

_BAGS_PER_BATCH, _INSTANCES_PER_BATCH = 1024, 16_384
# So many instances' similarities to the landmarks fit in a CPU's cache.
_INSTANCES_PER_PIECE = 2048

Bags = Sequence[np.ndarray]


@dataclass(frozen=True)
class RaggedBags:
    """Bags of different sizes, with all their instances in one array.

    values: (N, F), bag after bag. sizes: (n,), none of which is 0.
    """

    values: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, bags: Bags) -> "RaggedBags":
        """Concatenate non-empty bags, as float64."""
        return cls(np.concatenate(bags, dtype=np.float64), np.array([len(bag) for bag in bags]))

    def with_values(self, values: np.ndarray) -> "RaggedBags":
        """Return the same bags with another row for each instance, reusing the index by size."""
        other = RaggedBags(values, self.sizes)
        vars(other)["_size_groups"] = self._size_groups
        return other

    def __getitem__(self, mask: np.ndarray) -> "RaggedBags":
        """Select bags by a boolean mask."""
        return RaggedBags(self.values[np.repeat(mask, self.sizes)], self.sizes[mask])

    def bags(self) -> list[np.ndarray]:
        """Split the values into one array per bag."""
        return split_rows(self.values, self.sizes)

    def cut(self) -> tuple["RaggedBags", np.ndarray]:
        """Cut large bags into pieces, and give all pieces as bags, and their number per bag."""
        n_pieces = -(-self.sizes // _INSTANCES_PER_PIECE)
        sizes = np.full(n_pieces.sum(), _INSTANCES_PER_PIECE)
        sizes[np.cumsum(n_pieces) - 1] = self.sizes - (n_pieces - 1) * _INSTANCES_PER_PIECE
        return RaggedBags(self.values, sizes), n_pieces

    def batches(
        self, n_instances: int = _INSTANCES_PER_PIECE
    ) -> Iterator[tuple[slice, "RaggedBags"]]:
        """Yield consecutive slices of the bags, of about `n_instances` each, with those bags."""
        offsets = np.append(0, np.cumsum(self.sizes))
        for rows in _slices(self.sizes, n_instances):
            values = self.values[offsets[rows.start] : offsets[rows.stop]]
            yield rows, RaggedBags(values, self.sizes[rows])

    def reduce(self, operation: np.ufunc) -> np.ndarray:
        """Reduce each bag's instances to one row with a ufunc.

        Bags of one size go together, since `reduceat` is slow along rows.
        """
        reduced = np.empty((len(self.sizes), self.values.shape[1]), dtype=self.values.dtype)
        for bags, rows in self._size_groups:
            reduced[bags] = operation.reduce(self.values[rows], axis=0)
        return reduced

    @cached_property
    def _size_groups(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each size: the bags that have it, and the (size, bags) rows of their instances."""
        starts = np.cumsum(self.sizes) - self.sizes
        groups = ((size, np.flatnonzero(self.sizes == size)) for size in np.unique(self.sizes))
        return [(bags, starts[bags] + np.arange(size)[:, None]) for size, bags in groups]

    def means(self) -> np.ndarray:
        return np.asarray(self.reduce(np.add) / self.sizes[:, None])


def bag_batches(bags: Bags, n_instances: int = _INSTANCES_PER_BATCH) -> list[slice]:
    """Cut the bags into consecutive slices of about `n_instances` instances or fewer."""
    weights = np.maximum([len(bag) for bag in bags], n_instances // _BAGS_PER_BATCH)
    return _slices(weights, n_instances)


def _slices(weights: np.ndarray, limit: int) -> list[slice]:
    starts = np.flatnonzero(np.diff((np.cumsum(weights) - weights) // limit, prepend=-1))
    return [slice(*ends) for ends in pairwise([*starts.tolist(), len(weights)])]
