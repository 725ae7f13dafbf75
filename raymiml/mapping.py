"""The seam between the mathematics and wherever it runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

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
