"""The executor protocol, through which the mathematics runs in one process or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")


class Executor(Protocol):
    """Applies a function to many items, wherever it has workers."""

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(shared, item)` for each item, in order.

        The function must be pure: it may run in another process, and more than once.
        """


class SerialExecutor:
    """An `Executor` that loops in the calling process."""

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]:
        return (function(shared, item) for item in items)


def batch_slices(n_rows: int, size: int) -> list[slice]:
    """Split `n_rows` rows into consecutive slices of at most `size`."""
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def single_threaded(shared: tuple[Callable[[Any, Any], Any], Any], item: Any) -> Any:
    """Call a function on one thread, as in `executor.map(single_threaded, (f, shared), items)`.

    The number of threads changes the rounding, which later steps would magnify.
    """
    with threadpool_limits(1):
        return shared[0](shared[1], item)
