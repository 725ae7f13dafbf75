"""Choose the inner folds, and what a part of the fit learns from if it cannot take everything."""

import numpy as np

from raymiml.core.executor import batch_slices
from raymiml.data.dataset import LabeledData, is_nonempty
from raymiml.evaluation.splits import split_groups, stratified_folds, stratified_split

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


def assign_folds(
    data: LabeledData, seed: int, is_validation: np.ndarray | None = None, n_held_out: int = 0
) -> tuple[LabeledData, np.ndarray]:
    """Drop the bags without instances, and return the rest with their inner folds.

    The bags in `is_validation` are fold 0, which others join if it would be less than half a fold.

    n_held_out: make only that one fold, of about so many bags. The others get -1.
    """
    is_kept, rng = is_nonempty(data), np.random.default_rng(seed)
    is_fixed = np.zeros(len(data), dtype=bool) if is_validation is None else is_validation
    data, is_fixed = data if is_kept.all() else data[is_kept], is_fixed[is_kept]
    rest, folds = data[~is_fixed] if is_fixed.any() else data, np.zeros(len(data), dtype=int)
    groups = split_groups(rest)
    if n_held_out:
        share = max(0, n_held_out - is_fixed.sum()) / len(rest)
        # A few large groups are better cut than left to fill the fold, or to leave it empty.
        groups = groups if len(set(groups or ())) >= N_FOLDS else None
        folds[~is_fixed] = stratified_split(rest.Y, [1 - share, share], rng, groups) - 1
        return data, folds
    first = int(is_fixed.mean() >= 0.5 / N_FOLDS)
    rest_folds = stratified_folds(rest.Y, N_FOLDS - first, rng, groups)
    folds[~is_fixed] = np.maximum(rest_folds, 0) + 1 if first else rest_folds
    return data, folds
