"""Make a pass over bags or vectors, a batch at a time, whether they are in memory or on storage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage
from raymiml.data.stored_samples import RowMap, StoredSamples, load_if_stored

# A batch has at least so many instances, or more if there would be too many batches. Neither
# depends on the workers, so sums over the batches round alike however many there are.
_MIN_INSTANCES, _MAX_BATCHES = 16_384, 2048
# A sample costs at least as much as this many instances.
_MIN_WEIGHT = 4


def sizes_of(X: Any) -> np.ndarray:
    """Count the instances of each bag. A vector counts as one."""
    if isinstance(X, StoredSamples):
        return X.sizes
    return np.ones(len(X), int) if isinstance(X, np.ndarray) else np.array([len(bag) for bag in X])


def stacked(X: Any) -> np.ndarray:
    """Give the vectors, or all bags' instances, as one matrix."""
    return X if isinstance(X, np.ndarray) else np.concatenate(X)


def take(X: Any, rows: np.ndarray) -> Any:
    """Pick some samples, or values that each sample has. None stays None."""
    if isinstance(X, list | tuple):
        return [X[row] for row in rows.tolist()]
    return None if X is None else X[rows]


def join(parts: Sequence[Any]) -> Any:
    """Put samples, or values that each sample has, one after the other. None if any part is."""
    if any(part is None for part in parts):
        return None
    if any(isinstance(part, StoredSamples) for part in parts):
        return StoredSamples.concatenate(parts)
    is_array = isinstance(parts[0], np.ndarray)
    return np.concatenate(parts) if is_array else [item for part in parts for item in part]


def map_instances(X: Any, function: RowMap, n_features: int | None = None) -> Any:
    """Apply a function to each matrix of instances or vectors: on storage, as it is loaded."""
    if isinstance(X, StoredSamples):
        return X.map_rows(function, n_features)
    return list(map(function, X)) if isinstance(X, list) else function(X)


def batch_rows(X: Any) -> list[np.ndarray]:
    """Divide the samples' positions into batches. Those of one file stay together."""
    weights = np.maximum(sizes_of(X), _MIN_WEIGHT, dtype=np.int64)
    limit = max(_MIN_INSTANCES, int(weights.sum()) // _MAX_BATCHES)
    order, counts = np.arange(len(X)), np.ones(len(X), dtype=np.int32)
    if isinstance(X, StoredSamples):
        by_source = X.rows_by_source()
        order, counts = np.concatenate(by_source), np.array([len(rows) for rows in by_source])
        weights = np.array([weights[rows].sum() for rows in by_source])
    starts = np.flatnonzero(np.diff((np.cumsum(weights) - weights) // limit)) + 1
    return np.split(order, np.cumsum(counts)[starts - 1])


@dataclass(frozen=True)
class _Batches:
    """Each batch's samples with their rows of some arrays. It is taken only when it is sent."""

    X: Any
    arrays: Sequence[Any]
    rows: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Any, list[Any]]]:
        return ((take(self.X, own), [array[own] for array in self.arrays]) for own in self.rows)


def _load_and_apply(function: Callable[..., Any], shared: Any, batch: tuple[Any, list[Any]]) -> Any:
    return function(shared, load_if_stored(batch[0]), *batch[1])


def map_samples(
    name: str, function: Callable[..., Any], shared: Any, X: Any, executor: Executor, *arrays: Any
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield each batch's positions with `function(shared, samples, *their_rows_of_arrays)`.

    The pass is a stage called `name`. Stored samples are loaded by whoever runs the function.
    """
    batches = _Batches(X, arrays, batch_rows(X))
    with stage(name, total=len(batches)) as progress:
        apply = partial(_load_and_apply, function, shared)
        results = executor.map(single_threaded, apply, batches)
        yield from zip(batches.rows, progress.track(results), strict=True)


def map_to_rows(
    name: str, function: Callable[..., Any], shared: Any, X: Any, executor: Executor, *arrays: Any
) -> np.ndarray:
    """Make a pass whose function gives a row per sample, and put all rows in the samples' order."""
    joined = None
    for rows, result in map_samples(name, function, shared, X, executor, *arrays):
        if joined is None:
            joined = np.empty((len(X), *result.shape[1:]), result.dtype)
        joined[rows] = result
    assert joined is not None
    return joined


def sample_instances(X: Any, n_instances: int, seed: int, executor: Executor) -> np.ndarray:
    """Draw about `n_instances` instances or vectors, or take all if there are no more.

    Every bag has the same chance to give some, so a huge one does not crowd out the others.
    """
    sizes, rng = sizes_of(X), np.random.default_rng(seed)
    rows = np.flatnonzero(sizes)
    if len(rows) > n_instances:
        rows = np.sort(rng.choice(rows, n_instances, replace=False))
    counts = np.minimum(sizes[rows], _largest_cap(sizes[rows], n_instances))
    seeds = rng.integers(2**31, size=len(rows))
    drawn = map_samples("Sampling", _draw, None, take(X, rows), executor, counts, seeds)
    return np.concatenate([instances for _, instances in drawn])


def _largest_cap(sizes: np.ndarray, total: int) -> int:
    """Find the most instances that each bag may give, if all together may give `total`."""
    ascending = np.sort(sizes).astype(np.int64)
    caps = (total - np.cumsum(ascending) + ascending) // np.arange(len(sizes), 0, -1)
    return max(1, int(caps.max()))


def _draw(_: None, X: Any, counts: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    if isinstance(X, np.ndarray):
        return X
    rng = np.random.default_rng(seeds[0])
    pairs = zip(X, counts.tolist(), strict=True)
    drawn = [bag if n == len(bag) else bag[rng.permutation(len(bag))[:n]] for bag, n in pairs]
    return np.concatenate(drawn)
