"""Read a label file whose rows list any number of names or class numbers, each in a cell."""

import json
import logging
import re
from collections.abc import Collection

import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.readers.options import TEXT_SUFFIXES
from raymiml.data.readers.tables.cells import MISSING, is_number
from raymiml.data.readers.tables.rows import CsvRow, iter_rows, sniff_delimiter
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import LABEL_NAMES
from raymiml.storage.documents import read_text, uncompressed_name
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_MAX_CLASS_NUMBER = 10**6


def read_ragged_labels(source: Location, ids: Collection[str]) -> Table | None:
    """Read a table of ids and labels, or give None if the file is a plain table."""
    rows, empty_cell = _ragged_rows(source, ids)
    if not rows:
        return None
    lists: dict[str, list[str]] = {}
    for row in rows:
        lists.setdefault(row.cells[0], []).extend(filter(None, row.cells[1:]))
    listed = {cell for own in lists.values() for cell in own if cell.lower() not in MISSING}
    names, classes = {cell: cell for cell in listed}, {}
    if listed and all(re.fullmatch("[0-9]{1,18}", cell) for cell in listed):
        numbers = set(map(int, listed))
        if max(numbers) == 1 and any(len(row.cells) > 3 for row in rows):
            raise InputError(
                f"{source}: the labels are lists of 0 and 1, which have no names. Give each label "
                "a column of its own, or list the names of those that are present."
            )
        limits.require_within(max(numbers), _MAX_CLASS_NUMBER, "for a class's number", source)
        classes = _class_names(source, first := min(1, *numbers))
        classes = classes or {n: f"label{n}" for n in range(first, max(numbers) + 1)}
        if unknown := numbers - classes.keys():
            raise InputError(f"{source}: class {min(unknown)} is not in the file of class names.")
        names = {cell: classes[int(cell)] for cell in listed}

    def as_cell(own: list[str]) -> str:
        named = [names[cell] for cell in own if cell in names]
        return json.dumps(named) if named else "?" if own else empty_cell

    cells = pa.table({"id": list(lists), "labels": list(map(as_cell, lists.values()))})
    table = Table.of(cells, str(source), source.parent)
    return table.with_known({"id": "id", "labels": "labels"}, label_names=[*classes.values()])


def _ragged_rows(source: Location, ids: Collection[str]) -> tuple[list[CsvRow], str]:
    """Read the rows below a header such as `bag_id, [labels]`, or rows that differ in length.

    Also gives the cell for a row without labels. Below that header, it is an empty list.
    """
    if not uncompressed_name(source.name).lower().endswith(TEXT_SUFFIXES):
        return [], ""
    delimiter, _, first = sniff_delimiter(source)
    names = [cell for cell in first[0].cells if cell]
    if len(names) == 2 and names[1].strip("[]").lower() in LABEL_NAMES:
        rows = list(iter_rows(source, delimiter))[1:]
        if names[1].startswith("["):
            return rows, "[]"
        return rows if any(any(row.cells[2:]) for row in rows) else [], ""
    cells = [cell for row in first for cell in row.cells[1:] if cell]
    is_one_kind = all(map(str.isdecimal, cells)) or not any(map(is_number, cells))
    differ = len({len(row.cells) for row in first}) > 1 and not set(cells) <= {"0", "1"}
    is_ragged = names[0] in ids and differ and is_one_kind
    return list(iter_rows(source, delimiter)) if is_ragged else [], ""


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
