"""Fill missing features with the medians of a training part, so that held-out rows do not teach."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raymiml.core.executor import Executor
from raymiml.data.dataset import Checked, LabeledData, as_read
from raymiml.data.outliers import N_SAMPLED_INSTANCES
from raymiml.data.passes import StoredSamples, map_instances, sample_instances, stacked


def medians_of(values: np.ndarray) -> np.ndarray:
    """Give each column's median without its gaps, or 0 if it has nothing else."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.asarray(np.nan_to_num(np.nanmedian(values, axis=0)))


def feature_medians(X: Any, executor: Executor) -> np.ndarray:
    """Give the medians of all bags or vectors, or of a sample of those that are on storage."""
    if isinstance(X, StoredSamples):
        return medians_of(sample_instances(X, N_SAMPLED_INSTANCES, 0, executor))
    return medians_of(stacked(X))


def filled(medians: np.ndarray, X: Any) -> Any:
    """Put the medians in the gaps of bags or vectors."""
    return map_instances(X, partial(_fill, medians))


def _fill(medians: np.ndarray, values: np.ndarray) -> np.ndarray:
    if not values.size:
        return values
    return np.where(np.isnan(values), medians.astype(values.dtype), values)


def filled_from_first(parts: list[Any], executor: Executor) -> list[Any]:
    """Fill the gaps of these parts again, with the first one's medians. A part may be None."""
    if all(part.origin.with_gaps is None for part in filter(None, parts)):
        return parts
    medians = feature_medians(as_read(parts[0]), executor)

    def refilled(data: LabeledData) -> LabeledData:
        X = filled(medians, as_read(data))
        return replace(data, X=Checked(X), origin=replace(data.origin, with_gaps=None))

    return [part and refilled(part) for part in parts]
