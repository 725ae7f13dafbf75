"""The pass over all bags, which sums the base SVMs' normal equations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from raymiml.core.executor import Executor, batch_slices
from raymiml.data.passes import map_samples
from raymiml.imimlc.least_squares import ROWS_PER_TASK, normal_equations
from raymiml.imimlc.ragged import Bags, bag_batches
from raymiml.imimlc.svm import signed_targets

# Some bags' features for each kernel, and any further arrays with a row per bag.
BagArrays = tuple[list[np.ndarray], list[np.ndarray]]
# Gives those from the bags and their folds.
FeatureMap = Callable[[Bags, np.ndarray], BagArrays]
# Gives some bags' (n, columns) targets for each kernel, from their marks.
TargetMap = Callable[[np.ndarray], list[np.ndarray]]


class Sums(NamedTuple):
    """What a pass leaves of the bags.

    equations: for each kernel, the normal equations of the bags in no fold.
    kept: of the other bags, each kernel's features in float16, and then the further arrays.
    """

    equations: list[np.ndarray]
    kept: list[np.ndarray]


def sum_over_bags(
    maps: tuple[FeatureMap, TargetMap],
    bags: Bags,
    Y: np.ndarray,
    folds: np.ndarray,
    executor: Executor,
) -> Sums:
    """Make the pass, a batch to a task."""
    signs = np.empty(Y.shape, dtype=np.int8)
    for rows in batch_slices(len(Y), ROWS_PER_TASK):
        signs[rows] = signed_targets(Y[rows]).T
    held_out, total = np.flatnonzero(folds >= 0), Sums([], [])
    batches = map_samples("Kernel features", _sum_batch, maps, bags, executor, signs, folds)
    for own_rows, own in batches:
        if not total.kept:
            total.equations.extend(np.zeros(part.shape) for part in own.equations)
            total.kept.extend(np.empty((len(held_out), *a.shape[1:]), a.dtype) for a in own.kept)
        for whole, part in zip(total.equations, own.equations, strict=True):
            whole += part
        for whole, part in zip(total.kept, own.kept, strict=True):
            whole[np.searchsorted(held_out, own_rows[folds[own_rows] >= 0])] = part
    return total


def _sum_batch(
    maps: tuple[FeatureMap, TargetMap], bags: Bags, signs: np.ndarray, folds: np.ndarray
) -> Sums:
    (features_of, targets_of), sums, kept = maps, list[np.ndarray](), []
    for rows in bag_batches(bags):
        (features, others), is_kept = features_of(bags[rows], folds[rows]), folds[rows] >= 0
        targets = targets_of(np.where(signs[rows], signs[rows] > 0, np.nan)[~is_kept])
        own = map(normal_equations, (X[~is_kept] for X in features), targets)
        sums = list(map(np.add, sums, own) if sums else own)
        halved = [X[is_kept].astype(np.float16) for X in features]
        kept.append(halved + [array[is_kept] for array in others])
    equations = [total.astype(np.float32) for total in sums]
    return Sums(equations, [np.concatenate(parts) for parts in zip(*kept, strict=True)])
