"""Read a label file whose rows list any number of names or class numbers, each in a cell."""

import logging
import re
from collections.abc import Collection

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.label_lists import LabelMatrix, NameLists, from_lists
from raymiml.data.readers.options import TEXT_SUFFIXES
from raymiml.data.readers.tables.cells import is_number
from raymiml.data.readers.tables.rows import CsvRow, iter_rows, sniff_delimiter
from raymiml.data.readers.tables.usual_names import LABEL_NAMES
from raymiml.storage.documents import read_text, uncompressed_name
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_MAX_CLASS_NUMBER = 10**6


def read_ragged_labels(
    source: Location, ids: Collection[str]
) -> tuple[list[str], LabelMatrix] | None:
    """Read the ids and their labels, or give None if the file is a plain table."""
    if not (rows := _ragged_rows(source, ids)):
        return None
    by_id: dict[str, list[str]] = {}
    for row in rows:
        by_id.setdefault(row.cells[0], []).extend(filter(None, row.cells[1:]))
    lists: NameLists = list(by_id.values())
    labels = from_lists(lists, source)
    if not labels.names or not all(re.fullmatch("[0-9]{1,18}", name) for name in labels.names):
        return list(by_id), labels
    numbers = [int(name) for name in labels.names]
    if max(numbers) == 1 and any(len(row.cells) > 3 for row in rows):
        raise InputError(
            f"{source}: the labels are lists of 0 and 1, which have no names. Give each label a "
            "column of its own, or list the names of those that are present."
        )
    limits.require_within(max(numbers), _MAX_CLASS_NUMBER, "for a class's number", source)
    declared = _class_names(source, min(1, *numbers))
    names = declared or {n: f"label{n}" for n in range(min(1, *numbers), max(numbers) + 1)}
    if unknown := sorted(set(numbers) - names.keys()):
        raise InputError(f"{source}: class {unknown[0]} is not in the file of class names.")
    named: NameLists = [[names[int(n)] for n in row or ()] for row in lists]
    labels = from_lists(named, source, list(names.values()))
    return list(by_id), labels._replace(is_open=not declared)


def _ragged_rows(source: Location, ids: Collection[str]) -> list[CsvRow]:
    """Read the rows below a header such as `bag_id, [labels]`, or rows that differ in length."""
    if not uncompressed_name(source.name).lower().endswith(TEXT_SUFFIXES):
        return []
    delimiter, _, first = sniff_delimiter(source)
    names = [cell for cell in first[0].cells if cell]
    if len(names) == 2 and names[1].strip("[]").lower() in LABEL_NAMES:
        rows = list(iter_rows(source, delimiter))[1:]
        return rows if names[1].startswith("[") or any(any(r.cells[2:]) for r in rows) else []
    cells = [cell for row in first for cell in row.cells[1:] if cell]
    is_one_kind = all(map(str.isdecimal, cells)) or not any(map(is_number, cells))
    differ = len({len(row.cells) for row in first}) > 1 and not set(cells) <= {"0", "1"}
    return list(iter_rows(source, delimiter)) if names[0] in ids and differ and is_one_kind else []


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
