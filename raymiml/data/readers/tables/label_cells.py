"""Parse labels as people type them: a 0/1 column each, or one column that lists names."""

import ast
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import quoted
from raymiml.data.dataset import in_natural_order
from raymiml.data.readers.tables.number_cells import MISSING
from raymiml.data.readers.tables.table import Table, as_text, first_row

log = logging.getLogger(__name__)

_VALUE_OF_WORD = {
    **dict.fromkeys(("true", "yes", "y", "x"), 1.0),
    **dict.fromkeys(("false", "no", "n"), 0.0),
    **dict.fromkeys((*MISSING, "none"), np.nan),
}
_SEPARATORS = ";|,"
NAME_COLUMNS = ("labels", "tags", "classes", "label", "tag", "class", "species")

NameLists = list[list[str] | None]


class LabelMatrix(NamedTuple):
    """An (n_rows, n_labels) matrix of labels, with their names.

    is_open: the names were not declared, and are merely those that occur.
    """

    Y: np.ndarray
    names: list[str]
    is_open: bool = False


@lru_cache(maxsize=1024)
def label_value(text: str) -> float | None:
    """Parse a cell as 1, 0, -1 or NaN for not checked. Any other text gives None."""
    if text.lower() in _VALUE_OF_WORD:
        return _VALUE_OF_WORD[text.lower()]
    try:
        number = float(text.replace(",", ".").replace("_", " "))
    except ValueError:
        return None
    return number if number in (-1, 0, 1) else None


def is_mostly_binary(texts: Sequence[str]) -> bool:
    """Tell whether more of these cells read as present or absent than as other text."""
    values = [label_value(text) for text in texts]
    return sum(value in (-1, 0, 1) for value in values) > values.count(None)


def is_name_column(table: Table, columns: Sequence[str]) -> bool:
    """Tell whether `columns` is one column that lists label names, and not 0/1 columns."""
    if len(columns) != 1:
        return False
    texts = table.sample(columns[0])
    has_class_numbers = any(text.isdecimal() and label_value(text) is None for text in texts)
    return not is_mostly_binary(texts) or (has_class_numbers and columns[0].lower() in NAME_COLUMNS)


def from_columns(table: Table, names: Sequence[str]) -> LabelMatrix:
    """Build the label matrix from 0/1 columns, with a row for each of the table's.

    An empty cell means not checked, or absent if some cell says 1 and none says 0.
    """
    Y = np.empty((len(names), table.cells.num_rows), dtype=np.float32)
    blanks = []
    for row, name in zip(Y, names, strict=True):
        codes, texts = table.factorize(name)
        values = [label_value(text) for text in texts]
        if None in values:
            code = values.index(None)
            raise InputError(
                f'{table.place(first_row(codes, code))}: label "{name}" is "{texts[code][:40]}". '
                "Use 1 for present, 0 for absent and ? for not checked. If the column is no label, "
                "name the labels with --labels."
            )
        np.take(np.array(values, dtype=np.float32), codes, out=row)
        blanks += [(row, codes == texts.index(""))] if "" in texts else []
    if blanks:
        only_positives = (Y == 1).any() and not (Y <= 0).any()
        for row, is_blank in blanks if only_positives else ():
            row[is_blank] = 0
        meaning = "absent, since no cell says 0" if only_positives else "not checked"
        n_blank = sum(is_blank.sum() for _, is_blank in blanks)
        log.info("%s: %d empty label cells mean %s.", table.source, n_blank, meaning)
    return LabelMatrix(Y.T, list(names))


def parse_name_lists(
    table: Table, name: str, known: Collection[str] = ()
) -> tuple[np.ndarray, NameLists]:
    """Parse a column of label names into each row's code and a list of names per code.

    A list of None means not checked.
    `known` are a model's labels, which settle whether a space separates names.
    """
    if table.is_list(name):
        cells = table.cells[name].to_pylist()
        return np.arange(len(cells)), [c and [as_text(item) for item in c] for c in cells]
    codes, texts = table.factorize(name)
    plain = [text for text in texts if not text.startswith(("[", "{", "('"))]
    separators = [symbol for symbol in _SEPARATORS if not any(symbol in label for label in known)]
    separator = next((sep for sep in separators if any(sep in text for text in plain)), None)
    if separator is None and _spaces_separate_labels(plain, known):
        log.info('%s: spaces are taken to separate the labels in "%s".', table.source, name)
        separator = " "
    lists: NameLists = []
    for code, text in enumerate(texts):
        try:
            is_unchecked = text and text.lower() in MISSING and text not in known
            lists.append(None if is_unchecked else _split_names(text, separator))
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise InputError(
                f'{table.place(first_row(codes, code))}: column "{name}" holds {text[:60]!r}, '
                "which cannot be read. Write names on one line with ; between them, and close "
                "every quote."
            ) from None
    if unchecked := [text for text, row in zip(texts, lists, strict=True) if row is None]:
        log.info('%s: %s in "%s" means not checked.', table.source, quoted(unchecked), name)
    _check_spelling({label for row in lists for label in row or ()}, table.source, name)
    return codes, lists


def _spaces_separate_labels(texts: Sequence[str], known: Collection[str]) -> bool:
    """Tell whether spaces separate labels, or are part of their names.

    Distinct cells that outnumber their words are combinations of those words.
    """
    cells = set(filter(None, texts))
    words = {word for cell in cells for word in cell.split()}
    spaced = [cell for cell in cells if " " in cell]
    if known:
        are_known = any(set(cell.split()) <= set(known) for cell in spaced)
        return are_known and not any(" " in label for label in known)
    if all(re.fullmatch(r"-?\d+", word) for word in words):
        return bool(spaced)
    return len(cells) > len(words)


def _split_names(text: str, separator: str | None) -> list[str]:
    """Split a cell into label names, at the separator or as a Python list."""
    if "\n" in text or "\r" in text:
        raise ValueError(text)
    if not text.startswith(("[", "{", "('")):
        parts = text.split(separator) if separator else [text]
    elif not {"'", '"'} & set(text) and text[-1] in "]}":
        parts = re.split("[,;|]" if re.search("[^-0-9 ]", text[1:-1]) else " ", text[1:-1])
    else:
        # pandas writes a list as Python does, and an array without the commas.
        parts = ast.literal_eval(text.replace("' '", "', '"))
        if not isinstance(parts, list | tuple | set) or not all(type(p) is str for p in parts):
            raise ValueError(text)
    return [part.strip() for part in parts if part.strip()]


def _check_spelling(labels: set[str], source: str, name: str) -> None:
    """Refuse mixed separators, and warn of names that are probably typed wrong."""
    for label in sorted(labels):
        for symbol in _SEPARATORS:
            if symbol in label and any(part.strip() in labels for part in label.split(symbol)):
                raise InputError(
                    f'{source}: "{label}" in column "{name}" could be one label or several, '
                    "since other cells separate labels in another way. Use ; throughout."
                )
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(label)
    if variants := [label for group in spellings.values() if len(group) > 1 for label in group]:
        warn_of_data(f"{source}: {quoted(variants)} differ only in case, and are separate labels.")
    if joined := [x for x in sorted(labels) if " " in x and labels.issuperset(x.split())]:
        warn_of_data(f"{source}: {quoted(joined)} are read as one label each. Put ; between two.")


def from_lists(lists: NameLists, source: object, declared: Sequence[str] = ()) -> LabelMatrix:
    """Build the label matrix from a list of names per row, or None for not checked."""
    names = list(declared) or in_natural_order({label for row in lists for label in row or ()})
    are_binary = all(label_value(name) in (-1, 0, 1) for name in names)
    if are_binary and any(len(row) > len(set(row)) for row in filter(None, lists)):
        raise InputError(
            f"{source}: the labels are lists of 0 and 1, which have no names. Give each label a "
            "column of its own, or list the names of those that are present."
        )
    limits.require_numbers(len(lists) * len(names), source)
    position = {name: column for column, name in enumerate(names)}
    Y = np.zeros((len(lists), len(names)), dtype=np.float32)
    for row, labels in enumerate(lists):
        if labels is None:
            Y[row] = np.nan
        else:
            Y[row, [position[label] for label in labels]] = 1
    return LabelMatrix(Y, names, not declared)


def merge_by_key(keys: Sequence[str], lists: NameLists) -> dict[str, list[str] | None]:
    """Give each key the labels of all its rows, since tags often come a row each."""
    by_key: dict[str, list[str] | None] = {}
    for key, labels in zip(keys, lists, strict=True):
        before = by_key.get(key)
        by_key[key] = before if labels is None else [*(before or ()), *labels]
    return by_key
