"""Read many small files in order, with the requests to an object store in flight together."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from raymiml.core.errors import InputError
from raymiml.storage.location import Location

Item = TypeVar("Item")
Result = TypeVar("Result")

N_IN_FLIGHT = 32


@dataclass(frozen=True, repr=False)
class _FetchedFile(Location):
    """A file that has been requested already. It answers from its content, or from the error."""

    answer: bytes | InputError | FileNotFoundError

    def is_file(self) -> bool:
        return not isinstance(self.answer, FileNotFoundError)

    def open(self) -> pa.NativeFile:
        return pa.BufferReader(self.read_bytes())

    def read_bytes(self) -> bytes:
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


def prefetch(files: Iterable[str | Location]) -> Iterator[Location]:
    """Yield each file in order, to be read without a further request.

    Up to `N_IN_FLIGHT` files are requested ahead, once each. Local files are left on the disk. A
    file that could not be fetched raises when it is read, so that the others still arrive.
    """

    @cache
    def names_in(folder: str) -> set[str] | None:
        with suppress(InputError, OSError):
            return set(Location.of(folder).names())
        return None

    for file in map_on_threads(_fetch, map(_locate, files), N_IN_FLIGHT, lambda f: not f.is_local):
        # S3 may refuse a missing key as it does a forbidden one. A listing tells them apart.
        names = names_in(file.parent.shown) if _was_denied(file) else None
        if names is not None and file.name not in names:
            file = _answered(file, FileNotFoundError(f"{file}: there is no such file."))
        yield file


def in_memory(content: bytes, reference: str) -> Location:
    """Wrap content that has been read, for a reader that takes a file."""
    return _answered(Location.of(reference), content)


def map_on_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    n_threads: int,
    needs_thread: Callable[[Item], bool] = lambda item: True,
) -> Iterator[Result]:
    """Yield `function(item)` in order, holding at most `n_threads` items and results ahead.

    `ThreadPoolExecutor.map` would take all items at once, and keep all results.
    """
    pool = ThreadPoolExecutor(n_threads)

    def start(item: Item) -> Callable[[], Result]:
        if n_threads > 1 and needs_thread(item):
            return pool.submit(function, item).result
        return lambda: function(item)

    started = map(start, items)
    try:
        pending = deque(islice(started, n_threads))
        while pending:
            result = pending.popleft()()
            pending.extend(islice(started, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, while a thread already makes the next one. An item of None ends them."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _locate(file: str | Location) -> Location:
    try:
        return Location.of(file)
    except InputError as error:
        return _FetchedFile(fs.LocalFileSystem(), str(file), str(file), error)


def _fetch(file: Location) -> Location:
    try:
        return file if file.is_local else _answered(file, file.read_bytes())
    except (InputError, FileNotFoundError) as error:
        return _answered(file, error)


def _answered(file: Location, answer: bytes | InputError | FileNotFoundError) -> Location:
    return _FetchedFile(file.filesystem, file.path, file.shown, answer)


def _was_denied(file: Location) -> bool:
    answer = file.answer if isinstance(file, _FetchedFile) else None
    return isinstance(answer, InputError) and isinstance(answer.__cause__, PermissionError)
