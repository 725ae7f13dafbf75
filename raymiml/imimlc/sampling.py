"""Choose the bags and the labels that a part of the fit learns from, if it cannot take all."""

import numpy as np

from raymiml.core.executor import batch_slices

# The labels that the instance models cover, and on the large-data path the instances that stage 1
# learns from, and the bags that stage 3 does.
MAX_MODELLED_LABELS = 200
MAX_SAMPLED_INSTANCES = 100_000
MAX_HELD_OUT = 20_000
N_FOLDS = 3
MIN_BAGS_FOR_THRESHOLD_SVM = 3
_MIN_HELD_OUT, _HELD_OUT_SHARE = 1500, 0.2
_ROWS_PER_BATCH = 8192


def commonest_labels(Y: np.ndarray) -> np.ndarray:
    """Mark the `MAX_MODELLED_LABELS` labels that are present most often."""
    ranks = np.argsort(np.argsort(-(Y == 1).sum(axis=0), kind="stable"))
    return np.asarray(ranks < MAX_MODELLED_LABELS)


def shuffle_rare_first(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a random order of the bags in which those with rare labels tend to come early."""
    batches = batch_slices(len(Y), _ROWS_PER_BATCH)
    counts = sum((Y[rows] == 1).sum(axis=0) for rows in batches)
    rarity = 1 / np.sqrt(np.maximum(counts, 1), dtype=np.float32)
    weights = np.concatenate([((Y[rows] == 1) * rarity).max(axis=1) for rows in batches])
    return np.argsort(rng.exponential(size=len(Y)) / np.maximum(weights, len(Y) ** -0.5))


def n_held_out(n_bags: int) -> int:
    """Count the bags of the large-data path's one fold, or give 0 if they are too few for that."""
    wanted = int(min(max(_HELD_OUT_SHARE * n_bags, _MIN_HELD_OUT), MAX_HELD_OUT))
    return wanted if n_bags >= N_FOLDS * wanted else 0
