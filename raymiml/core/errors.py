"""The failures that reach a user as one message."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from raymiml.core.credentials import without_credentials


class _KnownError(Exception):
    """An error whose message holds no credentials, whatever it quotes."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_credentials(a) if isinstance(a, str) else a for a in args))


class InputError(_KnownError, ValueError):
    """A mistake in data, settings or a file. The command line exits with status 2."""


class GapError(InputError):
    """A feature's value is missing."""


class MissingExtraError(InputError):
    """A package of one of raymiml's extras is not installed."""

    @classmethod
    def of(cls, work: str, extra: str) -> "MissingExtraError":
        command = f'pip install ".[{extra}]"'
        return cls(f'{work} needs the extra "{extra}". In raymiml\'s folder, run: {command}')


class RunError(_KnownError, RuntimeError):
    """Work that started and could not finish, for a known cause. Exit status 1."""


class DataWarning(UserWarning):
    """Something about the data or the settings that changes what a model can learn."""


@contextmanager
def refusing(problem: str, advice: str = "", *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's error into an `InputError`, which quotes it between `problem` and `advice`.

    Without `kinds` that is any error, since the errors of many a library share no class.
    """
    try:
        yield
    except InputError:
        raise
    except kinds or Exception as error:  # noqa: B030
        cause = without_credentials(str(error)).strip().partition("\n")[0][:300]
        raise InputError(f"{problem} ({cause}). {advice}".rstrip()) from error


def warn_of_data(message: str) -> None:
    """Give a `DataWarning`, at the line of the caller's own code that led to it."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("raymiml."):
        level, frame = level + 1, frame.f_back
    warnings.warn(without_credentials(message), DataWarning, stacklevel=level)
