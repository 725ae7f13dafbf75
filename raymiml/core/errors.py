"""What a user is told: errors and warnings, and the wording that all messages share."""

import inspect
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from raymiml.core.credentials import without_credentials

_UNPRINTABLE = ("Cc", "Cs", "Cn")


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


def listing(items: Iterable[object], most: int = 10) -> str:
    """Join items with commas, and only count those past the first `most`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def quoted(names: Iterable[object], most: int = 10) -> str:
    """Join names as `listing` does, each in double quotes."""
    return listing((f'"{name}"' for name in names), most)


def first_and_last(names: str | Sequence[str], most: int = 60) -> str:
    """Quote a name, or names in order. Of more than `most`, only the first and the last few."""
    if isinstance(names, str) or len(names) <= most:
        return quoted([names] if isinstance(names, str) else names, most)
    return f"{quoted(names[:5])} ... {quoted(names[-5:])} ({len(names):,} in all)"


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, as in "1 bag" or "2,000 bags"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Round a time to what an estimate can bear, as in "40 seconds" or "3 hours"."""
    units = ("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1)
    unit, length = next((pair for pair in units if seconds >= 1.5 * pair[1]), units[-1])
    number = max(1, round(seconds / length))
    return counted(number if number < 20 else 5 * round(number / 5), unit)


def printable(text: str) -> str:
    """Escape control characters, and those that no encoding can hold. Newlines stay."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE and char != "\n" else char
        for char in text
    )


def format_value(value: object) -> str:
    """Format a value as the cell of a table."""
    if value is None:
        return "undefined"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggest the nearest known name in a sentence, or list them all when none is near."""
    by_lower = {option.lower(): option for option in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    if nearest:
        return f'Did you mean "{by_lower[nearest[0]]}"?'
    return f"Choose from {quoted(by_lower.values(), most=30)}."
