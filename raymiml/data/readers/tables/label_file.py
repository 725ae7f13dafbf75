"""Read labels from a second file, and match them to the samples by id."""

import logging
import re

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import label_cells
from raymiml.data.readers.tables.delimited import read_text_table
from raymiml.data.readers.tables.header import CsvRow, iter_rows, sniff_delimiter
from raymiml.data.readers.tables.label_cells import NAME_COLUMNS, LabelMatrix, NameLists
from raymiml.data.readers.tables.number_cells import holds_numbers
from raymiml.data.readers.tables.roles import is_carried
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table

log = logging.getLogger(__name__)

_MAX_CLASS_NUMBER = 10**6


def read_label_file(options: ReadOptions, key: str, ids: list[str], data_file: str) -> LabelMatrix:
    """Read the label file's rows in the order of `ids`.

    `key` is the id column of the file `data_file`, which has these `ids`.
    """
    source = options.label_file
    assert source
    if source.name.lower().endswith(".parquet"):
        table = Table.of(parquet_table(source), str(source), source.parent)
        file_ids, labels = _read_label_table(table, key, ids, options)
    elif rows := _ragged_rows(source):
        file_ids, labels = _read_ragged_labels(rows, source)
    else:
        file_ids, labels = _read_label_table(read_text_table(source, [key]), key, ids, options)
    row_of: dict[str, int] = {}
    for row, name in enumerate(file_ids):
        first = row_of.setdefault(name, row)
        if first != row and not np.array_equal(labels.Y[first], labels.Y[row], equal_nan=True):
            raise InputError(f'{source}: the rows of "{name}" disagree on its labels. Keep one.')
    if lacking := [name for name in ids if name not in row_of]:
        raise InputError(
            f"{source}: there is no row for {quoted(lacking, 5)}, which {data_file} has. Add "
            "one, also for a sample without labels."
        )
    if surplus := sorted(row_of.keys() - set(ids)):
        raise InputError(
            f"{data_file}: there is no row for {quoted(surplus, 5)}, which {source} has. Remove "
            "the labels of samples that are not there."
        )
    return labels._replace(Y=labels.Y[[row_of[name] for name in ids]])


def _read_label_table(
    table: Table, key: str, ids: list[str], options: ReadOptions
) -> tuple[list[str], LabelMatrix]:
    """Read the ids and the labels of a table with 0/1 columns or a column of names.

    Among 0/1 columns, one of other numbers is a label too, and is refused when it is read.
    """
    key = table.find(key) or _find_id_column(table, set(ids))
    rest = [n for n in table.names if n not in (key, table.find("id")) and not is_carried(n)]
    listed = [n for n in rest if n.lower() in NAME_COLUMNS or len(rest) == 1]
    listed = [name for name in listed if label_cells.is_name_column(table, [name])]
    binary = [n for n in rest if n not in listed and label_cells.is_mostly_binary(table.sample(n))]
    if len(listed) + bool(binary) != 1:
        raise InputError(
            f'{table.source}: beside the ids in "{key}", a file of labels needs either 0/1 columns '
            f'or one column of names called "labels". It has {quoted(rest) or "nothing"}.'
        )
    blank = [name for name in rest if binary and set(table.sample(name)) <= {"", "?"}]
    binary = binary and [n for n in rest if n in binary + blank or holds_numbers(table, n)]
    if unused := [name for name in rest if name not in listed + binary]:
        log.info("%s: these columns are not used: %s.", table.source, quoted(unused))
    if binary:
        return table.texts(key), label_cells.from_columns(table, binary)
    codes, lists = label_cells.parse_name_lists(table, listed[0], options.expected_labels)
    by_id = label_cells.merge_by_key(table.texts(key), [lists[code] for code in codes])
    return list(by_id), label_cells.from_lists(list(by_id.values()), table.source)


def _find_id_column(table: Table, ids: set[str]) -> str:
    """Find the column that holds most of the ids."""
    names = [name for name in table.names if not table.is_list(name)]
    n_matches = {name: len(ids.intersection(table.factorize(name)[1])) for name in names}
    best = [name for name in names if n_matches[name] == max(n_matches.values())]
    if not best or (len(best) > 1 and n_matches[best[0]] > 2):
        raise InputError(
            f"{table.source}: the ids could be in any of {quoted(best or table.names)}. Give that "
            "column the name that it has in the data."
        )
    return best[0]


def _ragged_rows(source: Location) -> list[CsvRow] | None:
    """Read the rows below a header such as `bag_id, [labels]`.

    Returns None unless the rows list any number of labels, each in a cell of its own.
    """
    delimiter, _, first = sniff_delimiter(source)
    names = [cell for cell in first[0].cells if cell]
    if len(names) != 2 or names[1].strip("[]").lower() not in NAME_COLUMNS:
        return None
    rows = list(iter_rows(source, delimiter))[1:]
    is_ragged = names[1].startswith("[") or any(any(row.cells[2:]) for row in rows)
    return rows if is_ragged else None


def _read_ragged_labels(rows: list[CsvRow], source: Location) -> tuple[list[str], LabelMatrix]:
    """Read the ids and the labels of rows that list label names or class numbers."""
    listed: NameLists = [list(filter(None, row.cells[1:])) for row in rows]
    by_id = label_cells.merge_by_key([row.cells[0] for row in rows], listed)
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
    """Read the names of class numbers from the one `*class_names.txt` beside the file.

    Of `CODE - Long name`, the code is taken.
    """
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
