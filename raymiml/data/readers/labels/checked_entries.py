"""Read a table with a row per checked entry, such as an audit's suspects.csv."""

import logging

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.labels.sample_names import cell_key
from raymiml.data.readers.tables.cells import parse_mark
from raymiml.data.readers.tables.table import Table
from raymiml.data.trusted import find_label, unknown_label

log = logging.getLogger(__name__)

_LABEL_COLUMNS = ("label", "tag", "class", "species")
_MEND = 'Write 1 under "checked" where the label is truly present, and 0 where it is absent.'


def entry_columns(table: Table, label_names: list[str]) -> tuple[str, str] | None:
    """Find the columns with each entry's label and its mark, if the table has a row per entry."""
    label, checked = table.find(*_LABEL_COLUMNS), table.find("checked")
    if not label or (table[label].is_marks and label in label_names):
        if checked and checked not in label_names:
            raise InputError(
                f'{table.source}: there is a column "{checked}", but no column "label" that names '
                f'one label per row. Add that, or remove "{checked}" and the rows not checked.'
            )
        return None
    if checked:
        return label, checked
    if table.find("given") and table.find("suggested"):
        raise InputError(f'{table.source}: there is no column "checked". Add it. {_MEND}')
    last = table.names[-1]
    is_mark = last != label and table[last].is_mostly_marks and last not in label_names
    return (label, last) if len(table.names) == 3 and is_mark else None


def read_entries(
    table: Table, key: str, label: str, checked: str, data: LabeledData
) -> tuple[list[str], np.ndarray, np.ndarray | None]:
    """Read the rows that are filled in.

    Returns their ids, and their marks as (n_rows, n_labels) with NaN for every other label. The
    third is the same for the column "given", if there is one.
    """
    marks, ids, names = _cells(table, checked), _cells(table, key), _cells(table, label)
    values = np.array([_mark(table, checked, row, text) for row, text in enumerate(marks)])
    if not len(rows := np.flatnonzero(~np.isnan(values)).tolist()):
        raise InputError(f"{table.source}: nothing is checked. {_MEND}")
    columns: dict[str, int] = {}
    for row in rows:
        if not ids[row] or not names[row]:
            empty = label if ids[row] else key
            raise InputError(
                f'{table.place(row)}: column "{empty}" is empty. Fill it in or remove the row.'
            )
        if names[row] not in columns:
            columns[names[row]] = _label_column(table, row, names[row], data.label_names)
    limits.require_numbers(len(rows) * len(data.label_names), table.source)

    def spread(per_row: np.ndarray) -> np.ndarray:
        matrix = np.full((len(rows), len(data.label_names)), np.nan, dtype=np.float32)
        matrix[np.arange(len(rows)), [columns[names[row]] for row in rows]] = per_row[rows]
        return matrix

    note = '%s: under "%s", 1 means that the label is truly present (%d), and 0 absent (%d).'
    log.info(note, table.source, checked, (values == 1).sum(), (values == 0).sum())
    seen = table.find("given")
    given = np.array(list(map(parse_mark, _cells(table, seen))), dtype=float) if seen else None
    return [ids[row] for row in rows], spread(values), None if given is None else spread(given)


def _cells(table: Table, name: str) -> list[str]:
    codes, texts = table[name].factorized
    return [texts[code] for code in codes.tolist()]


def _mark(table: Table, name: str, row: int, text: str) -> float:
    """Parse a reviewer's mark. A cross may tick the row off, and -1 may mean unsure."""
    mark = parse_mark(text)
    if mark is None or mark == -1 or text.lower() == "x":
        raise InputError(
            f'{table.place(row)}: "{name}" is "{text[:40]}". Write 1 if the label is truly present '
            "and 0 if it is absent, or leave the cell empty."
        )
    return mark


def _label_column(table: Table, row: int, name: str, label_names: list[str]) -> int:
    alike = [known for known in label_names if cell_key(known) == cell_key(name)]
    if len(alike) > 1:
        raise InputError(
            f"{table.place(row)}: the label could be any of {quoted(alike)}. Rename one of them."
        )
    if (column := find_label(alike[0] if alike else cell_key(name), label_names)) is None:
        raise InputError(f"{table.place(row)}: {unknown_label(name, label_names)}")
    return column
