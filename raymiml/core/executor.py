"""The executor protocol, through which the mathematics runs in one process or on Ray."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")
Value = TypeVar("Value", covariant=True)


class Handle(Protocol[Value]):
    """Stands for a value that `Executor.map_to_handles` has left with the workers."""

    def get(self) -> Value: ...


class Executor(Protocol):
    """Applies a function to many items, wherever it has workers."""

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Yield `function(shared, item)` for each item, in order.

        The function must be pure: it may run in another process, and more than once.
        """

    def map_to_handles(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> list[Handle[Result]]:
        """Do as `map` does, but leave the results with the workers, as items of later calls."""


@dataclass(frozen=True)
class _LocalHandle:
    value: Any

    def get(self) -> Any:
        return self.value


class SerialExecutor:
    """An `Executor` that loops in the calling process."""

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        return (function(shared, item) for item in items)

    def map_to_handles(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> list[Handle[Result]]:
        return [_LocalHandle(result) for result in self.map(function, shared, items)]


def batch_slices(n_rows: int, size: int) -> list[slice]:
    """Split `n_rows` rows into consecutive slices of at most `size`."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def thread_limit(n_threads: int) -> AbstractContextManager[Any]:
    """Limit the numerical libraries' threads within a block, as `threadpool_limits` does.

    Finding the libraries takes longer than many a task, so it is repeated only after an import.
    """
    return _thread_controller(len(sys.modules)).limit(limits=n_threads)


@lru_cache(maxsize=1)
def _thread_controller(n_modules: int) -> ThreadpoolController:
    return ThreadpoolController()


def single_threaded(function: Callable[[Item], Result], item: Item) -> Result:
    """Call a function on one thread, as in `executor.map(single_threaded, partial(f, X), items)`.

    The number of threads changes the rounding, which later steps would magnify.
    """
    with thread_limit(1):
        return function(item)


def fork_safe_lock() -> threading.Lock:
    """Make a lock that a fork waits for, so that no child starts with it held."""
    lock = threading.Lock()
    # Windows has no forks.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
