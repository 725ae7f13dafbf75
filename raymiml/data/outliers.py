"""Compress outlying feature values, so that they do not decide how a method scales the rest."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raymiml.core.executor import Executor, batch_slices
from raymiml.data.dataset import Checked, LabeledData
from raymiml.data.passes import StoredSamples, sample_instances, sizes_of, split_rows, stacked

# A value is an outlier if it lies this many times as far from the median as the one before it.
_MIN_GAP = 5
# From this ratio of median to radius, float32 would lose three of a feature's seven digits.
_MAX_OFFSET = 1000
# Values that differ by no more than this many units in the last place are one value.
_ROUNDING_ULPS = 4
_FEATURES_PER_BLOCK = 16
N_SAMPLED_INSTANCES = 50_000


@dataclass(frozen=True)
class OutlierCompressor:
    """A monotone map of each feature that leaves its ordinary values as they are.

    Outliers are moved to between two and three radii from the median, in their order. Without any
    in training, later values are clipped at two radii, so a constant feature stays constant.

    All fields are (n_features,).
    radius: no training value that is no outlier lies farther from the median.
    nearest, farthest: the outliers' distances lie between them. Without any, twice the radius.
    offset: subtracted in float64. It is the median where that dwarfs the radius, and else 0.
    """

    median: np.ndarray
    radius: np.ndarray
    nearest: np.ndarray
    farthest: np.ndarray
    offset: np.ndarray

    @classmethod
    def fit(cls, X: Any) -> "OutlierCompressor":
        """Find the outliers among vectors, or among all instances of a list of bags."""
        values = stacked(X)
        blocks = batch_slices(values.shape[1], _FEATURES_PER_BLOCK)
        features = (feature for block in blocks for feature in values[:, block].T.copy())
        median, radius, nearest, farthest = np.array([_measure(f) for f in features]).T
        offset = np.where(abs(median) > _MAX_OFFSET * radius, median, 0)
        return cls(median, radius, nearest, farthest, offset)

    @classmethod
    def fit_sample(cls, X: Any, seed: int, executor: Executor) -> "OutlierCompressor":
        """Do as `fit` does, on a sample of at most `N_SAMPLED_INSTANCES` instances."""
        if not isinstance(X, StoredSamples) and sizes_of(X).sum() <= N_SAMPLED_INSTANCES:
            return cls.fit(X)
        return cls.of_sample(sample_instances(X, N_SAMPLED_INSTANCES, seed, executor), X)

    @classmethod
    def of_sample(cls, sample: np.ndarray, X: Any) -> "OutlierCompressor":
        """Fit to some instances of `X`. A feature that is constant only in those is left alone."""
        fitted = cls.fit(sample)
        if len(sample) < sizes_of(X).sum():
            is_constant = fitted.radius == 0
            for distances in (fitted.radius, fitted.nearest, fitted.farthest):
                distances[is_constant] = np.inf
        return fitted

    @property
    def is_identity(self) -> bool:
        return not np.isfinite(self.radius).any()

    @property
    def has_outliers(self) -> np.ndarray:
        """Mark the features that had outliers in training."""
        return np.asarray(self.nearest > 2 * self.radius)

    def transform(self, X: Any) -> Any:
        """Map vectors or a list of bags. If no value changes, the result is `X` itself."""
        if self.is_identity:
            return X
        if isinstance(X, StoredSamples):
            return X.map_rows(self.transform)
        values = stacked(X)
        limit = np.where(self.has_outliers, self.radius, self.nearest)
        is_far = (values < self.median - limit) | (values > self.median + limit)
        changed = np.flatnonzero(is_far.any(axis=0) | (self.offset != 0))
        if not len(changed):
            return X
        values = values.copy() if values is X else values
        for feature in changed:
            mapped, far = values[:, feature].astype(np.float64), is_far[:, feature]
            median, radius = self.median[feature], self.radius[feature]
            knots = radius, self.nearest[feature], self.farthest[feature]
            steps = 1, 2, 3 if knots[2] > knots[1] else 2
            deviations = mapped[far] - median
            distances = radius * np.interp(abs(deviations), knots, steps)
            mapped[far] = median + np.copysign(distances, deviations)
            values[:, feature] = mapped - self.offset[feature]
        return values if isinstance(X, np.ndarray) else split_rows(values, sizes_of(X))

    def apply(self, data: LabeledData) -> LabeledData:
        """Transform a data set's samples."""
        X = self.transform(data.X)
        return data if X is data.X else replace(data, X=Checked(X))


IDENTITY = OutlierCompressor(*np.array([[0], [np.inf], [np.inf], [np.inf], [0]]))


def _measure(values: np.ndarray) -> tuple[float, float, float, float]:
    """Give one feature's median, radius, and nearest and farthest outlier.

    Only the farther half of the values can be outliers. Those equal to the median do not count,
    so the non-zero values of a sparse feature are ordinary.

    The distances are rounded outward, to a power of √2 times a typical one. Exact ones would spell
    out a sample that is extreme in every feature.
    """
    median = float(np.median(values))
    distances = np.sort(abs(values.astype(np.float64) - median))
    distances = distances[distances > _ROUNDING_ULPS * np.finfo(values.dtype).eps * abs(median)]
    if not len(distances):
        return median, 0, 0, 0
    distances = distances[(len(distances) - 1) // 2 :]
    steps = 2 * np.log2(distances / distances[0])
    lower, upper = (distances[0] * 2 ** (whole / 2) for whole in (np.floor(steps), np.ceil(steps)))
    if len(gaps := np.flatnonzero(distances[1:] > _MIN_GAP * distances[:-1])):
        return median, upper[gaps[0]], lower[gaps[0] + 1], upper[-1]
    return median, upper[-1], 2 * upper[-1], 2 * upper[-1]
