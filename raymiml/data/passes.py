"""Bags or vectors, in memory or on storage, and the passes that take them a batch at a time."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage

# Per sample: its source, its row there, its number of instances, and its checksum.
INDEX_TYPE = np.dtype([("source", "i4"), ("row", "i4"), ("size", "i4"), ("key", "u8")])
_ROWS_PER_LOAD = 65_536

RowMap = Callable[[np.ndarray], np.ndarray]

# A batch has at least so many instances, or more if there would be too many batches. Neither
# depends on the workers, so sums over the batches round alike however many there are.
_MIN_INSTANCES, _MAX_BATCHES = 16_384, 2048
# A sample costs at least as much as this many instances.
_MIN_WEIGHT = 4


class InstanceColumns(NamedTuple):
    """What a file says of instances beside their features: an id each, and the carried columns."""

    ids: np.ndarray
    carried: pa.Table | None


class SampleSource(Protocol):
    """One file of samples, such as a shard. It is small, and can be sent to a worker."""

    @property
    def files(self) -> list[str]:
        """The absolute paths or URIs that `load` opens."""

    def load(self, rows: np.ndarray) -> np.ndarray:
        """Load the instances of these samples, one sample after the other."""

    def describe(self, rows: np.ndarray) -> InstanceColumns | None:
        """Load the same instances' other columns, if the file has any."""


@dataclass(frozen=True, eq=False)
class _InMemory:
    """Samples that have been joined to stored ones."""

    samples: Any
    files: Any = ()

    def load(self, rows: np.ndarray) -> np.ndarray:
        return np.vstack([self.samples[row] for row in rows])

    def describe(self, rows: np.ndarray) -> None:
        return None


@dataclass(frozen=True, eq=False)
class _Mapped:
    """A source whose instances go through a function as they are loaded."""

    source: SampleSource
    function: RowMap

    @property
    def files(self) -> list[str]:
        return self.source.files

    def load(self, rows: np.ndarray) -> np.ndarray:
        return self.function(self.source.load(rows))

    def describe(self, rows: np.ndarray) -> InstanceColumns | None:
        return self.source.describe(rows)


@dataclass(frozen=True, eq=False, repr=False)
class StoredSamples(Sequence[Any]):
    """The `X` of a data set whose bags or vectors stay on storage.

    It holds 20 bytes a sample. A position gives that sample's array, which reads its whole file.
    A slice, a mask or an array of positions gives a `StoredSamples`, and reads nothing.
    """

    sources: tuple[SampleSource, ...]
    entries: np.ndarray
    n_features: int
    has_instances: bool

    @classmethod
    def of(cls, X: Any) -> "StoredSamples":
        """Give bags or vectors this form, also if they are in memory."""
        if isinstance(X, StoredSamples):
            return X
        entries, has_instances = np.zeros(len(X), INDEX_TYPE), isinstance(X, list)
        entries["row"], entries["key"] = np.arange(len(X)), sample_checksums(X)
        entries["size"] = [len(bag) for bag in X] if has_instances else 1
        return cls((_InMemory(X),), entries, X[0].shape[-1], has_instances)

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> "StoredSamples":
        """Join sets of samples with the same features. A source that several have is kept once."""
        stored = [cls.of(part) for part in parts]
        sources = {id(source): source for part in stored for source in part.sources}
        number_of = {key: number for number, key in enumerate(sources)}
        entries = np.concatenate([part.entries for part in stored])
        entries["source"] = np.concatenate(
            [np.array([number_of[id(s)] for s in p.sources])[p.entries["source"]] for p in stored]
        )
        return replace(stored[0], sources=tuple(sources.values()), entries=entries)

    def __repr__(self) -> str:
        kind = "bags" if self.has_instances else "vectors"
        return f"<{len(self):,} {kind} in {len(self.files):,} files>"

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self[[rows]].load()[0]
        entries = np.array(self.entries[rows])
        used, entries["source"] = np.unique(entries["source"], return_inverse=True)
        return replace(self, sources=tuple(self.sources[n] for n in used), entries=entries)

    def __iter__(self) -> Iterator[np.ndarray]:
        ends = np.cumsum(np.maximum(self.sizes, 1), dtype=np.int64) // _ROWS_PER_LOAD
        starts = np.flatnonzero(np.diff(ends, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(self)]):
            yield from self[start:stop].load()

    @property
    def sizes(self) -> np.ndarray:
        return np.asarray(self.entries["size"])

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for source in self.sources for file in source.files))

    def rows_by_source(self) -> list[np.ndarray]:
        """List the positions of each source's samples."""
        numbers = self.entries["source"]
        counts = np.bincount(numbers, minlength=len(self.sources))
        return np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts)[:-1])

    def map_rows(self, function: RowMap, n_features: int | None = None) -> "StoredSamples":
        """Apply a function to each (instances, features) array that is loaded from now on."""
        sources = tuple(_Mapped(source, function) for source in self.sources)
        return replace(self, sources=sources, n_features=n_features or self.n_features)

    def load(self) -> Any:
        """Load all samples: as a list of bags, or as one array of vectors."""
        positions = self.rows_by_source()
        pairs = zip(self.sources, positions, strict=True)
        parts = [(source.load(self.entries["row"][rows]), rows) for source, rows in pairs]
        order = np.argsort(np.concatenate(positions))
        if not self.has_instances:
            return np.concatenate([values for values, _ in parts])[order]
        bags = [bag for values, rows in parts for bag in split_rows(values, self.sizes[rows])]
        return [bags[number] for number in order.tolist()]

    def describe(self) -> list[InstanceColumns | None]:
        """Load what the files say of each sample's instances, beside their features."""
        found: list[InstanceColumns | None] = [None] * len(self)
        for source, rows in zip(self.sources, self.rows_by_source(), strict=True):
            if columns := source.describe(self.entries["row"][rows]):
                sizes = self.sizes[rows]
                for row, end, size in zip(rows, np.cumsum(sizes), sizes, strict=True):
                    carried = columns.carried and columns.carried.slice(end - size, size)
                    found[row] = InstanceColumns(columns.ids[end - size : end], carried)
        return found


def load_if_stored(X: Any) -> Any:
    """Load samples if they are on storage."""
    return X.load() if isinstance(X, StoredSamples) else X


def split_rows(values: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Cut an array into views of so many rows each. It is five times as quick as `np.split`."""
    return [values[start:end] for start, end in pairwise([0, *np.cumsum(sizes).tolist()])]


def sample_checksums(X: Any) -> np.ndarray:
    """Hash the very bytes of each bag or vector to 64 bits. An empty bag gets 0."""
    keys = (hashlib.sha256(x.tobytes()).digest()[:8] if x.size else bytes(8) for x in X)
    return np.frombuffer(b"".join(keys), dtype="<u8")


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
