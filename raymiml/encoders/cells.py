"""Keep pictures' bags of cells in a temporary file, so that memory does not follow their number.

The file has no name, and goes with its process. A bag that is pickled, as for a Ray worker, takes
its numbers along.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core.errors import RunError
from raymiml.core.executor import batch_slices
from raymiml.data.passes import INDEX_TYPE, InstanceColumns, StoredSamples, sample_checksums
from raymiml.encoders.base import Encoded, Encoder
from raymiml.storage.location import cache_folder

_MAX_BYTES_IN_MEMORY = 2**25
# A loader holds some of these sources at a time, and shuffles within them.
_PICTURES_PER_SOURCE = 32


class _Spool:
    """A file that several threads may read. It lies beside the cache, since /tmp may be memory."""

    def __init__(self) -> None:
        folder = None
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=cache_folder()).close()
            folder = str(cache_folder())
        self._folder, self._lock = folder or tempfile.gettempdir(), threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, array: np.ndarray) -> "_SpooledArray":
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(array.tobytes())
                self._file.flush()
        except OSError as error:
            raise RunError(
                f"{self._folder}: the pictures' cells cannot be kept here ({error.strerror}). Make "
                "room, or set XDG_CACHE_HOME to a folder on a larger disk."
            ) from error
        return _SpooledArray(self, offset, array.shape, array.dtype)

    def read_into(self, array: np.ndarray, offset: int) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.view(np.uint8).data)


@dataclass(frozen=True, slots=True)
class _SpooledArray:
    spool: _Spool
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.spool.read_into(array := np.empty(self.shape, self.dtype), self.offset)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)


def spooled(entries: Iterable[tuple[Any, Encoded]]) -> Iterator[tuple[Any, Encoded]]:
    """Move each entry's arrays to the file. `np.asarray` reads one back."""
    spool = _Spool()
    for key, entry in entries:
        yield key, Encoded._make(map(spool.append, entry))


@dataclass(frozen=True, eq=False)
class _Source:
    """Some pictures' bags, as a `SampleSource`."""

    entries: Sequence[Encoded]
    place_columns: tuple[str, ...]
    files: Any = ()

    def load(self, rows: np.ndarray) -> np.ndarray:
        import torch

        halves = np.concatenate([np.asarray(self.entries[row].features) for row in rows])
        # torch converts halves with vector instructions.
        return torch.from_numpy(halves).float().numpy()

    def describe(self, rows: np.ndarray) -> InstanceColumns:
        places = [np.asarray(self.entries[row].places) for row in rows]
        ids = np.concatenate([np.arange(len(own)) + 1 for own in places])
        columns = dict(zip(self.place_columns, np.concatenate(places).T, strict=True))
        return InstanceColumns(ids, pa.table(columns))


def as_stored_bags(encoder: Encoder, entries: Sequence[Encoded]) -> StoredSamples:
    index = np.zeros(len(entries), INDEX_TYPE)
    index["source"], index["row"] = np.divmod(np.arange(len(entries)), _PICTURES_PER_SOURCE)
    index["size"], n_features = entries[0].features.shape
    index["key"] = sample_checksums(np.asarray(entry.features) for entry in entries)
    slices = batch_slices(len(entries), _PICTURES_PER_SOURCE)
    sources = tuple(_Source(entries[rows], encoder.place_columns) for rows in slices)
    return StoredSamples(sources, index, n_features, has_instances=True)
