"""The instances of many bags as one array."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Stacked:
    """values: (N, F), bag after bag. sizes: (n,), none of which is 0."""

    values: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, bags: Sequence[np.ndarray]) -> "Stacked":
        return cls(np.concatenate(bags, dtype=np.float64), np.array([len(bag) for bag in bags]))

    def holding(self, values: np.ndarray) -> "Stacked":
        return Stacked(values, self.sizes)

    def __getitem__(self, mask: np.ndarray) -> "Stacked":
        return Stacked(self.values[np.repeat(mask, self.sizes)], self.sizes[mask])

    def bags(self) -> list[np.ndarray]:
        return np.split(self.values, np.cumsum(self.sizes)[:-1])

    def reduce(self, operation: np.ufunc) -> np.ndarray:
        return np.asarray(operation.reduceat(self.values, np.cumsum(self.sizes) - self.sizes))

    def means(self) -> np.ndarray:
        return np.asarray(self.reduce(np.add) / self.sizes[:, None])
