"""Labels from a second file, matched to the samples by id."""

import logging
import re

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import label_cells
from raymiml.data.readers.tables.delimited import read_text_table
from raymiml.data.readers.tables.header import Row, rows_of, top_rows
from raymiml.data.readers.tables.label_cells import NAME_COLUMNS, Labels, NameLists
from raymiml.data.readers.tables.number_cells import holds_numbers
from raymiml.data.readers.tables.roles import is_carried
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table

log = logging.getLogger(__name__)

_MAX_CLASS_NUMBER = 10**6


def read_label_file(options: ReadOptions, key: str, ids: list[str], other: str) -> Labels:
    """`key` is the id column of the file `other`, which has these `ids`."""
    source = options.label_file
    assert source
    if source.name.lower().endswith(".parquet"):
        table = Table.of(parquet_table(source), str(source), source.parent)
        own, labels = _from_table(table, key, ids, options)
    elif rows := _ragged_rows(source):
        own, labels = _from_ragged(rows, source)
    else:
        own, labels = _from_table(read_text_table(source, [key]), key, ids, options)
    place: dict[str, int] = {}
    for row, name in enumerate(own):
        top = place.setdefault(name, row)
        if top != row and not np.array_equal(labels.Y[top], labels.Y[row], equal_nan=True):
            raise InputError(f'{source}: the rows of "{name}" disagree on its labels. Keep one.')
    if lacking := [name for name in ids if name not in place]:
        raise InputError(
            f"{source}: there is no row for {quoted(lacking, 5)}, which {other} has. Add one, also "
            "for a sample without labels."
        )
    if surplus := sorted(place.keys() - set(ids)):
        raise InputError(
            f"{other}: there is no row for {quoted(surplus, 5)}, which {source} has. Remove "
            "the labels of samples that are not there."
        )
    return labels._replace(Y=labels.Y[[place[name] for name in ids]])


def _from_table(
    table: Table, key: str, ids: list[str], options: ReadOptions
) -> tuple[list[str], Labels]:
    key = table.find(key) or _key_column(table, set(ids))
    rest = [n for n in table.names if n not in (key, table.find("id")) and not is_carried(n)]
    listed = [n for n in rest if n.lower() in NAME_COLUMNS or len(rest) == 1]
    listed = [name for name in listed if label_cells.lists_names(table, [name])]
    marks = [n for n in rest if n not in listed and label_cells.mostly_marks(table.sample(n))]
    if len(listed) + bool(marks) != 1:
        raise InputError(
            f'{table.source}: beside the ids in "{key}", a file of labels needs either 0/1 columns '
            f'or one column of names called "labels". It has {quoted(rest) or "nothing"}.'
        )
    blank = [name for name in rest if marks and set(table.sample(name)) <= {"", "?"}]
    marks = marks and [n for n in rest if n in marks + blank or holds_numbers(table, n)]
    if unused := [name for name in rest if name not in listed + marks]:
        log.info("%s: these columns are not used: %s.", table.source, quoted(unused))
    if marks:
        return table.texts(key), label_cells.from_columns(table, marks)
    codes, lists = label_cells.name_lists(table, listed[0], options.expected_labels)
    by_id = label_cells.united(table.texts(key), [lists[code] for code in codes])
    return list(by_id), label_cells.from_lists(list(by_id.values()), table.source)


def _key_column(table: Table, ids: set[str]) -> str:
    """The one that holds most of the ids."""
    names = [name for name in table.names if not table.is_list(name)]
    n_held = {name: len(ids.intersection(table.coded(name)[1])) for name in names}
    best = [name for name in names if n_held[name] == max(n_held.values())]
    if not best or (len(best) > 1 and n_held[best[0]] > 2):
        raise InputError(
            f"{table.source}: the ids could be in any of {quoted(best or table.names)}. Give that "
            "column the name that it has in the data."
        )
    return best[0]


def _ragged_rows(source: Location) -> list[Row] | None:
    """The rows below a header such as `bag_id, [labels]`, if they list any number of labels."""
    delimiter, _, top = top_rows(source)
    names = [cell for cell in top[0].cells if cell]
    if len(names) != 2 or names[1].strip("[]").lower() not in NAME_COLUMNS:
        return None
    rows = list(rows_of(source, delimiter))[1:]
    is_ragged = names[1].startswith("[") or any(any(row.cells[2:]) for row in rows)
    return rows if is_ragged else None


def _from_ragged(rows: list[Row], source: Location) -> tuple[list[str], Labels]:
    listed: NameLists = [list(filter(None, row.cells[1:])) for row in rows]
    by_id = label_cells.united([row.cells[0] for row in rows], listed)
    lists = list(by_id.values())
    labels = label_cells.from_lists(lists, source)
    if not labels.names or not all(re.fullmatch("[0-9]{1,18}", name) for name in labels.names):
        return list(by_id), labels
    numbers = [int(name) for name in labels.names]
    limits.require_within(max(numbers), _MAX_CLASS_NUMBER, "for a class's number", source)
    declared = _class_names(source, min(1, *numbers))
    names = declared or {n: f"label{n}" for n in range(min(1, *numbers), max(numbers) + 1)}
    if unknown := sorted(set(numbers) - names.keys()):
        raise InputError(f"{source}: class {unknown[0]} is not in the file of class names.")
    named: NameLists = [[names[int(n)] for n in row or ()] for row in lists]
    labels = label_cells.from_lists(named, source, list(names.values()))
    return list(by_id), labels._replace(is_open=not declared)


def _class_names(source: Location, first: int) -> dict[int, str]:
    """From the one `*class_names.txt` beside the file. Of `CODE - Long name`, the code counts."""
    found = [name for name in source.parent.names() if name.lower().endswith("class_names.txt")]
    found = [name for name in found if source.name.startswith(name[: -len("class_names.txt")])]
    if len(found) != 1:
        return {}
    log.info("%s: the classes' names are taken from %s.", source, found[0])
    names = {}
    lines = filter(None, map(str.strip, read_text(source.parent / found[0]).splitlines()))
    for number, line in enumerate(lines, start=first):
        numbered = re.fullmatch(r"([0-9]{1,9})[\s,;:]+(.+)", line)
        names[int(numbered[1]) if numbered else number] = numbered[2] if numbered else line
    codes = {number: name.partition(" - ")[0] for number, name in names.items()}
    return codes if len(set(codes.values())) == len(codes) else names
