"""The wording that messages, tables and reports share."""

import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_UNPRINTABLE = ("Cc", "Cs", "Cn")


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
