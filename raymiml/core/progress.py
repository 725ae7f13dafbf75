"""Publish the progress of stages of work to listeners, which display or record it."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raymiml.core.silence import silenced

Result = TypeVar("Result")


@dataclass(eq=False)
class Stage:
    """The progress of one step of a job.

    `seconds` is set when it ends without an error. `details` go to the run's history, and
    `scores` only to TensorBoard.
    """

    name: str
    total: int | None = None
    done: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    scores: dict[str, Any] = field(default_factory=dict)

    def advance(self, amount: int = 1) -> None:
        """Count `amount` more units as done, and notify the listeners."""
        self.done += amount
        publish(self)

    def track(self, results: Iterable[Result]) -> Iterator[Result]:
        """Yield the results, advancing by one for each."""
        for result in results:
            self.advance()
            yield result


Listener = Callable[[Stage], None]

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_current: ContextVar[Stage | None] = ContextVar("stage", default=None)


def publish(state: Stage) -> None:
    """Notify every listener of a stage's state."""
    for listener in _listeners.get():
        listener(state)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener` whenever a stage starts, advances or ends."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def stage(name: str, total: int | None = None, **details: Any) -> Iterator[Stage]:
    """Time a block as a `Stage`, and publish its start and its end."""
    state = Stage(name, total, details=details)
    token = _current.set(state)
    started = time.perf_counter()
    publish(state)
    try:
        yield state
    finally:
        _current.reset(token)
    state.seconds = time.perf_counter() - started
    publish(state)


def count_in_stage(detail: str, key: str) -> None:
    """Add one to `details[detail][key]` of the running stage, if there is one."""
    if state := _current.get():
        counts = state.details.setdefault(detail, {})
        counts[key] = counts.get(key, 0) + 1


def run_silently(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function without notes, warnings or the caller's progress listeners."""
    with silenced("raymiml"):
        return Context().run(function, *arguments)
