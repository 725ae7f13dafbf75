"""Publish the progress of stages of work to listeners, which display or record it."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raymiml.core.process import set_within, silenced

Result = TypeVar("Result")


@dataclass(eq=False)
class Stage:
    """The progress of one step of a job.

    `seconds` is set when it ends without an error. `details` go to the run's history, and
    `scores` only to TensorBoard. `unit` says what a stage of encoding counts, such as "pictures".
    """

    name: str
    total: int | None = None
    done: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    unit: str = ""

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


def listening(listener: Listener) -> AbstractContextManager[object]:
    """Call `listener` whenever a stage starts, advances or ends."""
    return set_within(_listeners, (*_listeners.get(), listener))


@contextmanager
def stage(name: str, total: int | None = None, unit: str = "", **details: Any) -> Iterator[Stage]:
    """Time a block as a `Stage`, and publish its start and its end."""
    state = Stage(name, total, details=details, unit=unit)
    started = time.perf_counter()
    with set_within(_current, state):
        publish(state)
        yield state
    state.seconds = time.perf_counter() - started
    publish(state)


def advance_within(amount: int) -> None:
    """Count a part of a task as done, if the running stage has a `unit`, but not past its total."""
    if (state := _current.get()) and state.unit and state.total:
        state.advance(min(amount, state.total - state.done))


def count_in_stage(detail: str, key: str) -> None:
    """Add one to `details[detail][key]` of the running stage, if there is one."""
    if state := _current.get():
        counts = state.details.setdefault(detail, {})
        counts[key] = counts.get(key, 0) + 1


def run_silently(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function without notes, warnings or the caller's progress listeners."""
    with silenced("raymiml"):
        return Context().run(function, *arguments)


def run_within(outer: Stage, function: Callable[..., Result], *arguments: Any) -> Result:
    """Do as `run_silently` does, but show the progress of stages with its unit as `outer`'s."""
    context, start = copy_context(), outer.done

    def forward(inner: Stage) -> None:
        if inner.unit and inner.unit == outer.unit and start + inner.done > outer.done:
            context.run(outer.advance, start + inner.done - outer.done)

    def listened() -> Result:
        with listening(forward):
            return function(*arguments)

    return run_silently(listened)
