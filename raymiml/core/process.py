"""Change this process for the length of a block, and keep libraries from doing so for good."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")


@contextmanager
def process_state_restored(**variables: str) -> Iterator[None]:
    """Set environment variables, and afterwards put back the environment and the signal handlers.

    Ray changes both, and leaves them so.
    """
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


@contextmanager
def stderr_discarded() -> Iterator[None]:
    """Discard descriptor 2, to which Ray's C++ side writes until it has a log folder."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """Make a call that may wait for nodes for ever, in a thread that holds up no exit."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@contextmanager
def set_within(variable: ContextVar[Any], value: Value) -> Iterator[Value]:
    """Give a context variable this value for the length of a block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def silenced(logger_name: str) -> Iterator[None]:
    """Ignore all warnings, and this logger's records below ERROR, within the block."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
