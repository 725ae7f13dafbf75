"""Estimate a fit's time and memory by fixed formulas, and choose the exact or the large-data path.

The seconds are those of one core of a server, to within a factor of about two. No clock is read,
so the same data takes the same path on a fast machine and on a slow one.
"""

from typing import NamedTuple

import numpy as np

from raymiml.core.memory import machine_bytes
from raymiml.imimlc import sampling

DEFAULT_RANK = 1024
_MAX_EXACT_BYTES = 6e9
# The large-data path is a little less accurate on few bags, so it has to save this much.
_MIN_SPEED_UP, _MIN_BAGS_PER_LANDMARK = 2, 2.5
# An instance's features for the instance model, in the driver and in Ray's object store.
_BYTES_PER_INSTANCE = 5000
_SECONDS_PER_FIT, _SECONDS_PER_KERNEL_ENTRY = 1.2e-3, 1e-8
# What the fits without each fold multiply an SVM's time by: 1 + 3 (2/3)^2.
_FOLD_FACTOR = 2.3


class ProblemSize(NamedTuple):
    """The counts that decide a fit's cost.

    n_instances: after large bags have been reduced, if they are. n_columns: the coded SVMs.
    column_share: the share of the bags that such an SVM learns from.
    n_common_labels: the labels that are common enough for a threshold SVM of `recipe="auto"`.
    """

    n_bags: int
    n_instances: int
    n_features: int
    n_labels: int
    n_columns: int
    column_share: float
    n_common_labels: int

    @classmethod
    def of(cls, Y: np.ndarray, n_instances: int, n_features: int, k: int, d: int) -> "ProblemSize":
        present = Y == 1
        counts = np.count_nonzero(present, axis=0)
        share = min(1.0, k * counts.sum() / Y.size + 1 - present.any(axis=1).mean())
        n_common = int((counts >= sampling.MIN_BAGS_FOR_THRESHOLD_SVM).sum())
        return cls(len(Y), n_instances, n_features, Y.shape[1], k * d, float(share), n_common)


def _svm_seconds(n_svms: int, n_bags: float) -> float:
    return n_svms * (_SECONDS_PER_FIT + n_bags**2 * _SECONDS_PER_KERNEL_ENTRY)


def _instance_model_seconds(size: ProblemSize, n_instances: int, n_fits: int) -> float:
    n_outputs = n_fits * min(size.n_labels, sampling.MAX_MODELLED_LABELS)
    return 1 + 4e-3 * n_outputs + n_instances * (1e-4 + 2e-7 * size.n_features + 2.3e-6 * n_outputs)


def estimate_seconds(size: ProblemSize, recipe: str, rank: int | None) -> float:
    """Estimate a fit's time on one core, for one mixture. `rank` is None on the exact path."""
    n = size.n_bags
    if rank is None:
        coded = _svm_seconds(size.n_columns, size.column_share * n)
        if recipe == "paper":
            return coded + _svm_seconds(size.n_labels, n)
        # The kernels, and the solves of the one-vs-rest block.
        algebra = 2e-7 * n**2 + 5e-11 * n**3
        svms = _FOLD_FACTOR * coded + 1.5 * _svm_seconds(size.n_common_labels, n)
        n_fits = 1 + sampling.N_FOLDS
        return _instance_model_seconds(size, size.n_instances, n_fits) + algebra + svms
    per_feature = 3e-11 * (3 * rank + 2 * size.n_columns + 8 * size.n_features)
    seconds = 2e-9 * rank**3 + n * rank * per_feature + 2e-8 * size.n_instances * size.n_features
    if recipe == "paper":
        return seconds
    n_held_out = sampling.n_held_out(n)
    n_sampled = min(size.n_instances, sampling.MAX_SAMPLED_INSTANCES)
    seconds += _instance_model_seconds(size, n_sampled, 2 if n_held_out else 1 + sampling.N_FOLDS)
    threshold = size.n_common_labels * (0.02 + 1e-5 * (n_held_out or n))
    return seconds + 2e-7 * n * rank + 2e-5 * size.n_instances + threshold


def estimate_bytes(size: ProblemSize, recipe: str, rank: int | None) -> float:
    """Estimate what a fit adds to the driver's memory, with one copy in Ray's object store."""
    n, n_entries = size.n_bags, size.n_bags * size.n_labels
    if rank is None:
        base = 24 * size.n_instances * size.n_features + 4 * n * size.n_columns
        if recipe == "paper":
            return base + 40 * n_entries + 24 * n**2
        return base + 48 * n**2 + _BYTES_PER_INSTANCE * size.n_instances + 400 * n_entries
    n_sampled = min(size.n_instances, sampling.MAX_SAMPLED_INSTANCES)
    n_kept = min(n, sampling.MAX_HELD_OUT) if recipe == "paper" else sampling.n_held_out(n) or n
    sample = n_sampled * (24 * size.n_features + _BYTES_PER_INSTANCE * (recipe == "auto"))
    kept = n_kept * (8 * rank + 8 * size.n_columns + 400 * size.n_labels)
    return 2 * n_entries + max(sample, kept + 100 * rank * (rank + size.n_columns))


def resolve_rank(size: ProblemSize, recipe: str, rank: int | str) -> int | None:
    """Choose the number of landmarks, or None for the exact path.

    The memory budget is fixed, so that most machines choose alike. The paper's recipe stays exact
    for as long as that lasts, since the other path departs from the paper.
    """
    if rank != "auto":
        return min(size.n_bags, rank) if isinstance(rank, int) else None
    rank = min(size.n_bags, DEFAULT_RANK)
    if estimate_bytes(size, recipe, None) > min(_MAX_EXACT_BYTES, machine_bytes() / 2):
        return rank
    if recipe == "paper" or size.n_bags < _MIN_BAGS_PER_LANDMARK * rank:
        return None
    exact, low_rank = (estimate_seconds(size, recipe, each) for each in (None, rank))
    return rank if exact > _MIN_SPEED_UP * low_rank else None
