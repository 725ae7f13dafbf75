"""Find the columns that bear on a split: a sample's person, its site, and its own part."""

import re
from collections.abc import Iterable

import numpy as np

from raymiml.data.dataset import SplitColumn
from raymiml.data.groups import PERSON, SITE, SPLIT, bare_name, can_group, part_named
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.tables.cells import MISSING, Column

_ID = "(id|uid|identifier|hash|barcode)"
_NUMBER = f"({_ID}|no|nr|nbr|num|number|idx|index|name|code|key)"
_PEOPLE = "patient person participant subject subj individual donor speaker volunteer case"
_SITES = "site hospital clinic institution station recorder deployment cent(er|re) location"
_OF_SITES = "(id|study|recording|collection|sampling|field|survey|medical|clinical|\\w*source)"
# In the order of preference, for names without spaces or punctuation.
_PATTERNS = [
    (SPLIT, r"\w*split(name|type)?"),
    (SPLIT, r"\w*(set|partition|part|fold|usage|phase|stage)(name|type)?|train\w*test"),
    *((PERSON, rf"(id)?{w}s?{_NUMBER}?|\w*{w}(submitter)?{_ID}") for w in _PEOPLE.split()),
    (PERSON, f"mrn|(p|pt|pat|animal|mouse|bird){_ID}|group(s|{_ID})?"),
    *((SITE, f"{_OF_SITES}?{word}s?{_NUMBER}?") for word in _SITES.split()),
    (SITE, f"(device|camera){_ID}"),
]
_ANY = re.compile("|".join(f"(?P<_{n}>{pattern})" for n, (_, pattern) in enumerate(_PATTERNS)))
# Any other name without an ending such as "id" may also be that of a label or a measure.
_SURE = re.compile(rf"patient|participant|subject|subj|site|mrn|\w+{_NUMBER}")
_ONLY_AS_TEXT = re.compile(r"\w+s|cent(er|re)")


def may_bear_on_split(name: str) -> bool:
    """Tell by its name alone whether a column is worth a look."""
    return bool(_ANY.fullmatch(bare_name(name)))


def _preference(column: Column) -> int:
    found = _ANY.fullmatch(bare_name(column.name))
    return int(str(found and found.lastgroup)[1:])


def role_of(column: Column) -> str | None:
    """Tell whether a column names people, sites or the parts of a split."""
    if not may_bear_on_split(column.name) or column.is_nested:
        return None
    name, role = bare_name(column.name), _PATTERNS[_preference(column)][0]
    if role == SPLIT:
        is_split = name == "split" or (column.is_text and _names_parts(column.distinct))
        return role if is_split else None
    if _SURE.fullmatch(name):
        return role
    if column.is_text:
        return None if "control" in map(str.lower, column.distinct) else role
    is_measure = column.is_marks or column.is_fractional or _ONLY_AS_TEXT.fullmatch(name)
    return None if is_measure else role


def _names_parts(texts: Iterable[str]) -> bool:
    named = [bool(part_named(text)) for text in texts if text]
    return 2 * sum(named) > len(named)


def read_split_columns(
    columns: Iterable[Column], sample_of_row: np.ndarray, n_samples: int
) -> dict[str, SplitColumn]:
    """Give each role's column, with a value per sample. Of several, the first that serves."""
    found: dict[str, SplitColumn] = {}
    for column in sorted(filter(role_of, columns), key=_preference):
        role = str(role_of(column))
        if (values := per_sample(column, sample_of_row, n_samples, joins=role == SPLIT)).any():
            own = SplitColumn(column.name, values)
            if role not in found or (_serves(role, own) and not _serves(role, found[role])):
                found[role] = own
    return found


def _serves(role: str, column: SplitColumn) -> bool:
    return _names_parts(column.distinct) if role == SPLIT else can_group(role, column)


def per_sample(column: Column, rows: np.ndarray, n_samples: int, joins: bool = False) -> np.ndarray:
    """Give each sample's value, or "" if it has none. Spellings of one value become the first.

    If a sample's rows disagree, the column says nothing of samples, unless it `joins` the values.

    rows: each row's sample, or -1 for a row of none.
    """
    first: dict[str, int] = dict.fromkeys(MISSING, 0)
    merged = [first.setdefault(spelling_key(t), n) for n, t in enumerate(column.distinct, 1)]
    codes, values = np.array(merged)[column.codes], np.array(["", *column.distinct], dtype=object)
    is_filled = (codes > 0) & (rows >= 0)
    samples, codes = rows[is_filled], codes[is_filled]
    own = np.zeros(n_samples, dtype=int)
    own[samples] = codes
    differs, result = own[samples] != codes, values[own]
    if differs.any() and not joins:
        return np.full(n_samples, "", dtype=object)
    result[samples[differs]] = values[codes[differs]] + " and " + result[samples[differs]]
    return np.asarray(result)
