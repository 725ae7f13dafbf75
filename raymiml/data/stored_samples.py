"""`StoredSamples`: bags or vectors that stay on storage, and are loaded where the work runs."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

# Per sample: its source, its row there, its number of instances, and its checksum.
INDEX_TYPE = np.dtype([("source", "i4"), ("row", "i4"), ("size", "i4"), ("key", "u8")])
_ROWS_PER_LOAD = 65_536

RowMap = Callable[[np.ndarray], np.ndarray]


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
