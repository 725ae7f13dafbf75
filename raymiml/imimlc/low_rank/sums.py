"""The pass over all bags, which sums the base SVMs' normal equations."""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np

from raymiml.core.executor import Executor, batch_slices, single_threaded
from raymiml.data.passes import map_samples
from raymiml.imimlc import least_squares
from raymiml.imimlc.ragged import Bags, bag_batches
from raymiml.imimlc.svm import signed_targets
from raymiml.storage.model_file import Arrays

ROWS_PER_TASK = 4096

# Gives some bags' features for each kernel, from the bags and their folds, and any further arrays.
FeatureMap = Callable[[Bags, np.ndarray], tuple[list[np.ndarray], Arrays]]
# Gives some bags' (n, columns) targets for each kernel, from their marks.
TargetMap = Callable[[np.ndarray], list[np.ndarray]]


def _sum_batch(
    shared: tuple[FeatureMap, TargetMap], bags: Bags, signs: np.ndarray, folds: np.ndarray
) -> tuple[list[np.ndarray], list[Arrays]]:
    """Sum the normal equations of the bags in no fold, and keep the features of the others."""
    (features_of, targets_of), sums, kept = shared, list[np.ndarray](), []
    for rows in bag_batches(bags):
        (features, others), is_kept = features_of(bags[rows], folds[rows]), folds[rows] >= 0
        targets = targets_of(np.where(signs[rows], signs[rows] > 0, np.nan)[~is_kept])
        own = map(least_squares.normal_equations, (X[~is_kept] for X in features), targets)
        sums = list(map(np.add, sums, own) if sums else own)
        kept.append({name: array[is_kept] for name, array in others.items()})
        kept[-1] |= {f"features.{n}": X[is_kept].astype(np.float16) for n, X in enumerate(features)}
    return [equations.astype(np.float32) for equations in sums], kept


def sum_over_bags(
    maps: tuple[FeatureMap, TargetMap],
    bags: Bags,
    Y: np.ndarray,
    folds: np.ndarray,
    executor: Executor,
) -> Arrays:
    """Make the pass over all bags. It gives each kernel's equations, and the kept bags' arrays."""
    signs = np.empty(Y.shape, dtype=np.int8)
    for rows in batch_slices(len(Y), ROWS_PER_TASK):
        signs[rows] = signed_targets(Y[rows]).T
    result: Arrays = {}
    held_out = np.flatnonzero(folds >= 0)
    batches = map_samples("Kernel features", _sum_batch, maps, bags, executor, signs, folds)
    for own_rows, (sums, kept) in batches:
        for number, equations in enumerate(sums):
            total = result.setdefault(f"equations.{number}", np.zeros(equations.shape))
            total += equations
        places = np.searchsorted(held_out, own_rows[folds[own_rows] >= 0])
        for name, first in kept[0].items():
            if name not in result:
                result[name] = np.empty((len(held_out), *first.shape[1:]), first.dtype)
            result[name][places] = np.concatenate([part[name] for part in kept])
    return result


def _equations_of_rows(shared: tuple[np.ndarray, np.ndarray], rows: np.ndarray) -> np.ndarray:
    return least_squares.normal_equations(shared[0][rows], shared[1][rows])


def equations_by_fold(
    features: np.ndarray, targets: np.ndarray, folds: np.ndarray, executor: Executor
) -> list[np.ndarray]:
    """Sum the normal equations of each fold's rows, in tasks."""
    by_fold = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
    parts = [np.array_split(rows, 1 + len(rows) // ROWS_PER_TASK) for rows in by_fold]
    shared = _equations_of_rows, (features, targets)
    sums: Iterator[Any] = executor.map(single_threaded, shared, [r for own in parts for r in own])
    return [reduce(np.add, islice(sums, len(own))) for own in parts]
