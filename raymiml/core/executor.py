"""The seam between the mathematics and wherever it runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")


class TaskMap(Protocol):
    """Yields `function(shared, item)` for each item, in order.

    The function must be pure: it may run in another process, and more than once.
    """

    def __call__(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]: ...


def map_here(
    function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
) -> Iterator[Result]:
    return (function(shared, item) for item in items)


def blocks(n_rows: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def steadily(shared: tuple[Callable[[Any, Any], Any], Any], item: Any) -> Any:
    """For a map: `shared` is a function and its own shared value. It runs on one thread, since
    later steps would magnify the rounding that more threads change."""
    with threadpool_limits(1):
        return shared[0](shared[1], item)
