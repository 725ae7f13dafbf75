"""The wording that messages, tables and reports share."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

_UNPRINTED = ("Cc", "Cs", "Cn")


def listing(items: Iterable[object], most: int = 10) -> str:
    """Items joined by commas; past `most`, a count of the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def quoted(names: Iterable[object], most: int = 10) -> str:
    return listing((f'"{name}"' for name in names), most)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """With control characters, and what no encoding can hold, spelled out. Line ends stay."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTED and char != "\n" else char
        for char in text
    )


def format_value(value: object) -> str:
    """As the cell of a table."""
    if value is None:
        return "undefined"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    by_lower = {option.lower(): option for option in known}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    if nearest:
        return f'Did you mean "{by_lower[nearest[0]]}"?'
    return f"Choose from {quoted(by_lower.values(), most=30)}."
