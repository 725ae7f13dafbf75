"""Tell what one cell holds: a number, a label's mark, or nothing."""

import re
from functools import lru_cache

import numpy as np

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")
NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"

_NUMBER = re.compile(NUMBER)
_MARK_OF_WORD = {
    **dict.fromkeys(("true", "yes", "y", "x", "present"), 1.0),
    **dict.fromkeys(("false", "no", "n", "absent"), 0.0),
    **dict.fromkeys((*MISSING, "none"), np.nan),
}


def as_text(value: object) -> str:
    """Convert a cell to text, with "" for a missing value and 7 for 7.0."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    return "" if value is None else str(value)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


@lru_cache(maxsize=1024)
def parse_mark(text: str) -> float | None:
    """Parse a cell as 1, 0, -1 or NaN for not checked. Any other text gives None."""
    if text.lower() in _MARK_OF_WORD:
        return _MARK_OF_WORD[text.lower()]
    try:
        number = float(text.replace(",", ".").replace("_", " "))
    except ValueError:
        return None
    return number if number in (-1, 0, 1) else None
