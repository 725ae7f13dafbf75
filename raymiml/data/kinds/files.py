"""Samples that are files: a reference each, loaded in batches where the work runs."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from raymiml.core.errors import InputError
from raymiml.core.progress import stage
from raymiml.data.kinds.base import LoadCheck, SampleKind, digest
from raymiml.storage.location import Location
from raymiml.storage.prefetch import in_memory, map_on_threads, prefetch

Decoded = TypeVar("Decoded")

N_CORES = min(16, os.cpu_count() or 1)


def load_samples(
    references: Sequence[Any], decode: Callable[[bytes, str], Decoded], n_threads: int = 1
) -> Iterator[Decoded]:
    """Yield `decode(content, reference)` for each sample, in order.

    Each file costs one request, and the requests overlap. `n_threads` of them are decoded at once.
    A sample that is in memory is its content.
    """
    return map_on_threads(lambda f: decode(_read(f), f.shown), _files(references), n_threads)


def _files(references: Sequence[Any], name: str = "a picture") -> Iterator[Location]:
    return prefetch(in_memory(own, name) if isinstance(own, bytes) else own for own in references)


def _read(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError as error:
        raise InputError(str(error)) from error


def as_paths(X: Any) -> list[str] | None:
    """Give a list of paths as strings, or None if it is anything else."""
    are_paths = isinstance(X, list) and all(isinstance(item, str | os.PathLike) for item in X)
    return list(map(os.fspath, X)) if are_paths else None


class FileKind(SampleKind):
    """A kind whose samples are a list of references, each the path or URI of a file."""

    is_file, batch_size = True, 256

    def check(self, X: Any, ids: list[str]) -> Any:
        paths = as_paths(X)
        return paths if paths and self.has_name(paths[0]) else None

    def check_content(self, content: bytes, reference: str) -> None:
        """Decode one file, and raise an `InputError` that names it if that fails."""

    def fingerprint(self, X: Any) -> str:
        """Digest the files' names from the first one's folder, so that the folder can move.

        Their content is digested by `check_loading`, which has to read it anyway.
        """
        return digest([], [os.path.relpath(path, os.path.dirname(X[0]) or ".") for path in X])

    def for_workers(self, X: Any) -> list[str]:
        return [Location.of(path).absolute for path in X]

    def files(self, X: Any) -> list[str]:
        return self.for_workers(X)

    def check_loading(self, X: Any) -> LoadCheck:
        def digest_of(file: Location) -> str:
            self.check_content(content := _read(file), file.shown)
            return hashlib.sha256(content).hexdigest()

        references = list(dict.fromkeys(X))
        files = _files(references, "its picture")
        return self._check_each(digest_of, files, references, 2 * N_CORES)

    def _check_each(
        self, check: Callable[[Any], Any], files: Iterable[Any], keys: list[Any], n_threads: int
    ) -> LoadCheck:
        """Put what `check` gives for each file, or else its problem, under that file's key."""

        def attempt(file: Any) -> Any:
            try:
                return check(file)
            except InputError as error:
                return error

        found = LoadCheck({}, {})
        with stage(f"Checking {self.name}", total=len(keys)) as progress:
            results = map_on_threads(attempt, files, n_threads)
            for key, result in zip(keys, progress.track(results), strict=True):
                if isinstance(result, InputError):
                    found.problems[key] = str(result)
                else:
                    found.digests[key] = result
        return found
