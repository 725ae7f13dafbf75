"""Samples that stay on storage: a reference each, loaded in batches where the work runs."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from raymiml.core.errors import InputError
from raymiml.core.progress import stage
from raymiml.data.kinds.base import SampleKind, digest
from raymiml.storage.location import Location
from raymiml.storage.prefetch import map_on_threads, prefetch

Decoded = TypeVar("Decoded")

_MAX_CHECKING_THREADS = 32


def load_samples(
    references: Iterable[str], decode: Callable[[bytes, str], Decoded], n_threads: int = 1
) -> Iterator[Decoded]:
    """Yield `decode(content, reference)` for each sample, in order.

    Each file costs one request, and the requests overlap. `n_threads` of them are decoded at once.
    """
    return map_on_threads(lambda f: decode(_read(f), f.shown), prefetch(references), n_threads)


def _read(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError as error:
        raise InputError(str(error)) from error


class StoredKind(SampleKind):
    """A kind whose samples are a list of references, each the path or URI of a file."""

    is_stored = True

    @abstractmethod
    def check_content(self, content: bytes, reference: str) -> None:
        """Decode one file, and raise an `InputError` that names it if that fails."""

    def fingerprint(self, X: Any) -> str:
        """Digest the files' names from the first one's folder, so that the folder can move."""
        return digest([], [os.path.relpath(path, os.path.dirname(X[0]) or ".") for path in X])

    def duplicate_keys(self, X: Any) -> list[str]:
        return X

    def for_workers(self, X: Any) -> list[str]:
        return [Location.of(path).absolute for path in X]

    def load_errors(self, X: Any) -> list[str]:
        def error_of(file: Location) -> str | None:
            try:
                self.check_content(_read(file), file.shown)
            except InputError as error:
                return str(error)
            return None

        distinct = list(dict.fromkeys(X))
        n_threads = min(_MAX_CHECKING_THREADS, 2 * (os.cpu_count() or 1))
        with stage(f"Checking {self.name}", total=len(distinct)) as progress:
            found = progress.track(map_on_threads(error_of, prefetch(distinct), n_threads))
            return list(filter(None, found))
