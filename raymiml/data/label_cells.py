"""Labels as people type them: a 0/1 column each, or one column that lists names."""

import ast
import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from raymiml.data.dataset import in_natural_order
from raymiml.data.delimited import TextTable
from raymiml.errors import DataWarning, InputError, quoted

log = logging.getLogger(__name__)

_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x"), 1.0),
    **dict.fromkeys(("false", "no", "n"), 0.0),
    **dict.fromkeys(("", "?", "na", "n/a", "#n/a", "nan", "null", "none"), np.nan),
}
_SEPARATORS = ";|,"

NAME_COLUMNS = ("labels", "tags", "classes", "label", "tag", "class")


@lru_cache(maxsize=1024)
def label_value(text: str) -> float | None:
    """1, 0 or -1; NaN for not checked; None for text that is no such thing."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if number in (-1, 0, 1) else None


def is_label_column(texts: Sequence[str]) -> bool:
    """Most of what it holds reads as present or absent. The rest is refused when it is read."""
    values = [label_value(text) for text in texts]
    return sum(value in (-1, 0, 1) for value in values) > values.count(None)


def from_columns(table: TextTable, names: Sequence[str]) -> np.ndarray:
    Y = np.empty((table.cells.num_rows, len(names)), dtype=np.float32)
    is_blank = np.empty(Y.shape, dtype=bool)
    for column, name in enumerate(names):
        texts = table.texts(name)
        for row, text in enumerate(texts):
            if label_value(text) is None:
                raise InputError(
                    f'{table.place(row)}: label "{name}" is "{text[:40]}". Use 1 for present, 0 '
                    "for absent and ? for not checked. If the column is no label, name the "
                    "labels with --labels."
                )
        Y[:, column] = [label_value(text) for text in texts]
        is_blank[:, column] = [not text for text in texts]
    if is_blank.any():
        only_marks = (Y == 1).any() and not (Y <= 0).any()
        Y[is_blank & only_marks] = 0
        meaning = "absent, since no cell says 0" if only_marks else "not checked"
        log.info("%s: %d empty label cells mean %s.", table.source, is_blank.sum(), meaning)
    return Y


def name_lists(table: TextTable, name: str) -> list[list[str] | None]:
    """Each row's names; None where the cell says that the row was not checked."""
    texts = table.texts(name)
    plain = [text for text in texts if not text.startswith("[")]
    separator = next((mark for mark in _SEPARATORS if any(mark in text for text in plain)), None)
    if separator is None and _words_are_labels(plain):
        log.info('%s: spaces are taken to separate the labels in "%s".', table.source, name)
        separator = " "
    lists: list[list[str] | None] = []
    for row, text in enumerate(texts):
        try:
            lists.append(None if text == "?" else _split(text, separator))
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise InputError(
                f'{table.place(row)}: column "{name}" holds {text[:60]!r}, which cannot be read. '
                "Write names on one line with ; between them, and close every quote."
            ) from None
    _check_spelling({label for row in lists for label in row or ()}, table, name)
    return lists


def _words_are_labels(texts: Sequence[str]) -> bool:
    """Cells that outnumber their words are combinations of them, and not names with spaces."""
    cells = set(filter(None, texts))
    return len(cells) > len({word for cell in cells for word in cell.split()})


def _split(text: str, separator: str | None) -> list[str]:
    if "\n" in text or "\r" in text:
        raise ValueError(text)
    if not text.startswith("["):
        parts = text.split(separator) if separator else [text]
    else:
        # pandas writes a list as Python does, and an array without the commas.
        parts = ast.literal_eval(text.replace("' '", "', '"))
        if not isinstance(parts, list) or not all(type(part) in (str, int) for part in parts):
            raise ValueError(text)
    return [str(part).strip() for part in parts if str(part).strip()]


def _check_spelling(labels: set[str], table: TextTable, name: str) -> None:
    for label in sorted(labels):
        for mark in _SEPARATORS:
            if mark in label and any(part.strip() in labels for part in label.split(mark)):
                raise InputError(
                    f'{table.source}: "{label}" in column "{name}" could be one label or several, '
                    "since other cells separate labels in another way. Use ; throughout."
                )
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(label)
    if twins := [label for group in spellings.values() if len(group) > 1 for label in group]:
        message = f"{table.source}: {quoted(twins)} differ only in case, and are separate labels."
        warnings.warn(message, DataWarning, stacklevel=2)
    if joined := [x for x in sorted(labels) if " " in x and labels.issuperset(x.split())]:
        message = f"{table.source}: {quoted(joined)} are read as one label each. Put ; between two."
        warnings.warn(message, DataWarning, stacklevel=2)


def from_lists(lists: Sequence[Sequence[str] | None]) -> tuple[np.ndarray, list[str]]:
    names = in_natural_order({label for row in lists for label in row or ()})
    position = {name: column for column, name in enumerate(names)}
    Y = np.zeros((len(lists), len(names)), dtype=np.float32)
    for row, labels in enumerate(lists):
        if labels is None:
            Y[row] = np.nan
        else:
            Y[row, [position[label] for label in labels]] = 1
    return Y, names
