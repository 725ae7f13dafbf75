"""Find the columns that bear on a split: a sample's person, its site, and its own part."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.data.dataset import SplitColumn
from raymiml.data.groups import PERSON, SITE, SPLIT, part_named
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.tables.cells import MISSING, as_text
from raymiml.data.readers.tables.column import Column

_ID = "(id|no|nr|num|number|name|code|barcode|key)"


def _named(words: str, words_with_id: str) -> list[re.Pattern[str]]:
    """Give a pattern for each word. The second kind may also be a label or a measure."""
    return [
        *(re.compile(f"(id)?{word}s?{_ID}?") for word in words.split()),
        *(re.compile(f"{word}{_ID}") for word in words_with_id.split()),
    ]


# In the order of preference, and without spaces or punctuation.
_PATTERNS = {
    PERSON: _named(
        "patient person participant subject subj individual donor speaker volunteer case",
        "pat animal mouse",
    ),
    SITE: _named("site hospital clinic institution station recorder", "cent(er|re) location"),
}
_SITES_AS_TEXT = re.compile("cent(er|re)|location")
_SPLITS = re.compile(r"\w*(split|set|partition|part|fold|usage|phase|stage)|train\w*test")
_ANY = re.compile(
    "|".join(p.pattern for p in (*_PATTERNS[PERSON], *_PATTERNS[SITE], _SITES_AS_TEXT, _SPLITS))
)


def bare_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def may_bear_on_split(name: str) -> bool:
    """Tell by its name alone whether a column is worth a look."""
    return bool(_ANY.fullmatch(bare_name(name)))


def role_of(column: Column) -> str | None:
    """Tell whether a column names people, sites or the parts of a split."""
    if not may_bear_on_split(column.name) or column.is_nested or column.is_fractional:
        return None
    name = bare_name(column.name)
    if _SPLITS.fullmatch(name):
        names_parts = column.is_text and any(map(part_named, column.distinct))
        return SPLIT if name == "split" or names_parts else None
    # "case" may also say who is ill, and "center" may be a measure.
    if (name == "case" and column.is_marks) or (
        _SITES_AS_TEXT.fullmatch(name) and not column.is_text
    ):
        return None
    return PERSON if any(pattern.fullmatch(name) for pattern in _PATTERNS[PERSON]) else SITE


def as_columns(cells: Mapping[str, Sequence[Any]], source: object) -> list[Column]:
    """Wrap the values of a format that is no table."""
    return [
        Column(name, pa.chunked_array([list(map(as_text, values))], pa.string()), str(source))
        for name, values in cells.items()
        if may_bear_on_split(name)
    ]


def read_split_columns(
    columns: Iterable[Column], sample_of_row: np.ndarray | None = None, n_samples: int = 0
) -> dict[str, SplitColumn]:
    """Give each role's column with a value per sample. Of several, one that repeats is taken.

    sample_of_row: each row's sample, if a row is not a sample, and -1 for a row of none.
    """
    found: dict[str, SplitColumn] = {}
    for column in sorted(filter(role_of, columns), key=_preference):
        role = str(role_of(column))
        values = per_sample(column, sample_of_row, n_samples, joins=role == SPLIT)
        if values is None or not values.any():
            continue
        own = SplitColumn(column.name, values)
        if role not in found or (own.repeats and not found[role].repeats):
            found[role] = own
    return found


def _preference(column: Column) -> int:
    patterns = [re.compile("split"), *_PATTERNS[PERSON], *_PATTERNS[SITE], _ANY]
    return next(
        n for n, pattern in enumerate(patterns) if pattern.fullmatch(bare_name(column.name))
    )


def per_sample(
    column: Column, sample_of_row: np.ndarray | None, n_samples: int, joins: bool = False
) -> np.ndarray | None:
    """Give each sample's value, or "" if it has none. Spellings of one value become the first.

    If a sample's rows disagree, the column says nothing of samples, unless it `joins` the values.
    """
    codes, texts = column.factorized
    first: dict[str, int] = dict.fromkeys(MISSING, 0)
    codes = np.array([first.setdefault(spelling_key(t), n) for n, t in enumerate(texts, 1)])[codes]
    values = np.array(["", *texts], dtype=object)
    if sample_of_row is None:
        return values[codes]
    is_filled = (codes > 0) & (sample_of_row >= 0)
    samples, codes = sample_of_row[is_filled], codes[is_filled]
    own = np.zeros(n_samples or sample_of_row.max() + 1, dtype=int)
    own[samples] = codes
    differs = own[samples] != codes
    if differs.any() and not joins:
        return None
    result = values[own]
    result[samples[differs]] = values[codes[differs]] + " and " + result[samples[differs]]
    return np.asarray(result)
