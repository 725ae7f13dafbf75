"""Estimate a fit's time and memory roughly, and choose the exact or the large-data path."""

from typing import NamedTuple

import numpy as np

from raymiml.core.memory import machine_bytes
from raymiml.imimlc.low_rank import MAX_SAMPLED_INSTANCES

DEFAULT_RANK = 1024
_MAX_EXACT_BYTES = 6e9
_BYTES_PER_INSTANCE = 17_000
_SECONDS_PER_FIT = 1.5e-3
_SECONDS_PER_KERNEL_ENTRY = 1e-8
_SECONDS_PER_INSTANCE_AND_LABEL = 4e-6


class ProblemSize(NamedTuple):
    """The counts that decide a fit's memory. `n_columns` counts the base SVMs."""

    n_bags: int
    n_instances: int
    n_features: int
    n_labels: int
    n_columns: int


def estimate_svm_seconds(Y: np.ndarray, k: int, d: int) -> float:
    """Estimate the one-core time of the k*d base SVMs and the L threshold SVMs."""
    n_bags, n_labels = Y.shape
    present = Y == 1
    column_fraction = min(1.0, k * present.mean() + (~present.any(axis=1)).mean())
    n_entries = n_bags**2 * (k * d * column_fraction**2 + n_labels)
    return float((k * d + n_labels) * _SECONDS_PER_FIT + n_entries * _SECONDS_PER_KERNEL_ENTRY)


def estimate_auto_seconds(Y: np.ndarray, n_instances: int) -> float:
    """Estimate the time that a fold of `recipe="auto"` adds: instance models and 2L more SVMs."""
    n_bags, n_labels = Y.shape
    svms = 2 * n_labels * (_SECONDS_PER_FIT + n_bags**2 * _SECONDS_PER_KERNEL_ENTRY)
    return float(svms + n_instances * (n_labels + 20) * _SECONDS_PER_INSTANCE_AND_LABEL)


def estimate_bytes(shape: ProblemSize, recipe: str, rank: int | None) -> float:
    """Estimate the driver's peak memory, with one copy in Ray's object store.

    `rank` is None on the exact path.
    """
    n, n_entries = shape.n_bags, shape.n_bags * shape.n_labels
    base = 24 * shape.n_instances * shape.n_features + 4 * n * shape.n_columns
    if recipe == "paper":
        return base + 40 * n_entries + (24 * n**2 if rank is None else 8 * n * rank + 64 * rank**2)
    if rank is None:
        return base + 48 * n**2 + _BYTES_PER_INSTANCE * shape.n_instances + 400 * n_entries
    sampled = _BYTES_PER_INSTANCE * min(shape.n_instances, MAX_SAMPLED_INSTANCES)
    return base + max(sampled, 8 * n * rank + 100 * n_entries + 400 * rank**2)


def resolve_rank(shape: ProblemSize, recipe: str, rank: int | str) -> int | None:
    """Choose the number of landmarks, or None for the exact path.

    The memory budget is fixed, so that most machines choose alike.
    """
    exact_fits = estimate_bytes(shape, recipe, None) <= min(_MAX_EXACT_BYTES, machine_bytes() / 2)
    if rank == "exact" or (rank == "auto" and exact_fits):
        return None
    return min(shape.n_bags, rank if isinstance(rank, int) else DEFAULT_RANK)
