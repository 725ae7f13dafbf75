"""Fill missing features with the medians of a training part, so that held-out rows do not teach."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raymiml.core.executor import Executor
from raymiml.data.dataset import Checked, LabeledData, as_read, is_on_storage, kind_of
from raymiml.data.outliers import N_SAMPLED_INSTANCES
from raymiml.data.passes import sample_instances
from raymiml.data.stored_samples import StoredSamples


def medians_of(values: np.ndarray) -> np.ndarray:
    """Give each column's median without its gaps, or 0 if it has nothing else."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.asarray(np.nan_to_num(np.nanmedian(values, axis=0)))


def filled(medians: np.ndarray, X: Any) -> Any:
    """Put the medians in the gaps of bags or vectors. Those on storage are filled as they load."""
    if isinstance(X, StoredSamples):
        return X.map_rows(partial(filled, medians))
    if isinstance(X, list):
        return [filled(medians, bag) for bag in X]
    return np.where(np.isnan(X), medians.astype(X.dtype), X) if X.size else X


def filled_from_first(parts: list[Any], executor: Executor) -> list[Any]:
    """Fill the gaps of these parts again, with the first one's medians. A part may be None."""
    if all(part.origin.with_gaps is None for part in filter(None, parts)):
        return parts
    X = as_read(parts[0])
    if is_on_storage(parts[0]):
        medians = medians_of(sample_instances(X, N_SAMPLED_INSTANCES, 0, executor))
    else:
        medians = medians_of(np.concatenate(kind_of(parts[0]).matrices(X)))

    def refilled(data: LabeledData) -> LabeledData:
        X = filled(medians, as_read(data))
        return replace(data, X=Checked(X), origin=replace(data.origin, with_gaps=None))

    return [part and refilled(part) for part in parts]
