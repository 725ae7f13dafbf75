"""The failures that reach a user as one message, and the wording that those messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in data, settings or a file. The command line exits with status 2."""


class RunError(RuntimeError):
    """Work that started and could not finish, for a known cause. Exit status 1."""


class DataWarning(UserWarning):
    """Something about the data or the settings that changes what a model can learn."""


def listing(items: Iterable[object], most: int = 10) -> str:
    """Items joined by commas; past `most`, a count of the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def quoted(names: Iterable[object], most: int = 10) -> str:
    return listing((f'"{name}"' for name in names), most)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    by_lower = {option.lower(): option for option in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    if nearest:
        return f'Did you mean "{by_lower[nearest[0]]}"?'
    return f"Choose from {quoted(by_lower.values(), most=30)}."
