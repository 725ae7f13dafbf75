"""A rough forecast of the SVM stages' work, good enough to tell seconds from minutes."""

import numpy as np

_SECONDS_PER_FIT = 1.5e-3
_SECONDS_PER_KERNEL_ENTRY = 1e-8
_SECONDS_PER_INSTANCE_AND_LABEL = 4e-6


def svm_seconds(Y: np.ndarray, k: int, d: int) -> float:
    """One-core time of the k*d base SVMs and the C threshold SVMs."""
    n_bags, n_labels = Y.shape
    present = Y == 1
    share_in_column = min(1.0, k * present.mean() + (~present.any(axis=1)).mean())
    entries = n_bags**2 * (k * d * share_in_column**2 + n_labels)
    return float((k * d + n_labels) * _SECONDS_PER_FIT + entries * _SECONDS_PER_KERNEL_ENTRY)


def auto_seconds(Y: np.ndarray, n_instances: int) -> float:
    """What one fold of `recipe="auto"` adds: the instance models, and two more SVMs per label."""
    n_bags, n_labels = Y.shape
    svms = 2 * n_labels * (_SECONDS_PER_FIT + n_bags**2 * _SECONDS_PER_KERNEL_ENTRY)
    return float(svms + n_instances * (n_labels + 20) * _SECONDS_PER_INSTANCE_AND_LABEL)
