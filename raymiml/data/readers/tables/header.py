"""Find a table's header among its first rows, or that it has none."""

import logging
import re
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from raymiml.core.errors import InputError
from raymiml.data.numbered_columns import numbered_places
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.file_kinds import SAMPLE_FILES
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.cells import MISSING, is_number, parse_mark
from raymiml.data.readers.tables.rows import CsvRow
from raymiml.data.readers.tables.table import refuse_duplicate_names
from raymiml.data.readers.tables.usual_names import ROW_NAMES, is_usual_name, normalize_name
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_COMMENT = re.compile(r"#+(\s|[A-Za-z_])")
_NAMES_FILES = r"(^|_)(name|file|filename|path|image|id)s?($|_)"
# Columns past these add nothing to the evidence, and would slow a wide table.
_N_COLUMNS = 100


class Header(NamedTuple):
    """The names of a table's columns, and what was detected around them.

    row: the header's own, or None if the first row is data.
    start: the byte at which the data starts.
    below: the first rows of data.
    n_labels: the count of labels that stood above the header, if one did.
    has_generated_names: the header is missing or names too few columns.
    is_quoted: quotes enclose cells. Otherwise they are part of the text.
    """

    delimiter: str | None
    row: CsvRow | None
    start: int
    names: list[str]
    below: list[CsvRow]
    n_labels: int | None = None
    has_generated_names: bool = False
    is_quoted: bool = True


def find_header(
    rows: list[CsvRow],
    width: int,
    delimiter: str | None,
    source: Location,
    options: ReadOptions,
    ids: Collection[str] = (),
) -> Header:
    """Skip titles and comments, and tell whether the next row is a header.

    ids: those of another file. A row that holds one is data.
    """
    index = _first_full_row(rows, width)
    is_data = _is_data(rows[index].cells, rows[index + 1 :], ids)
    if options.header is not None:
        is_data = not options.header
    elif is_data is None and index and sum(map(bool, rows[index - 1].cells)) > 1:
        index, is_data = index - 1, False
    elif is_data is None:
        problem = f"{source}, line {rows[index].line}: numbers stand where a header should."
        readings = [Reading("a header", {"header": True}), Reading("data", {"header": False})]
        raise ambiguity(problem, readings if options.path == source.shown else [], options)
    # Rows with few cells filled in are not titles if they look like data.
    while is_data and index and _is_data(rows[index - 1].cells, rows[index:], ids):
        index -= 1
    if is_data and options.header is None and index and _is_header_of(rows[index - 1], width):
        index, is_data = index - 1, False
    if is_data:
        _note_skipped(source, rows[index].line if index else 0, "there is no header, and the data")
        names = [f"column{number}" for number in range(1, width + 1)]
        if width == 2 and (ids or SAMPLE_FILES.has_name(rows[index].cells[0])):
            names[1] = "labels"
        return Header(
            delimiter, None, rows[index - 1].end if index else 0, names, rows[index:], None, True
        )
    return _name_columns(rows, index, width, delimiter, source)


def _first_full_row(rows: list[CsvRow], width: int) -> int:
    """Skip titles, which fill a cell or two and may be padded, and all comments but the last."""
    n_filled = [sum(map(bool, row.cells)) for row in rows]
    min_filled = max(min(2, max(n_filled)), min(width, max(n_filled)) // 2 + 1)
    index = next(index for index, count in enumerate(n_filled) if count >= min_filled)
    if rows[index].cells[:1] != [""] and index and rows[index - 1].cells[:1] == [""]:
        index -= len(rows[index - 1].cells) == width and n_filled[index - 1] == width - 1
    plain = next(
        (n for n in range(index, len(rows)) if not _COMMENT.match(rows[n].cells[0])), index
    )
    has_own_header = plain > index and _evidence(rows[plain].cells, rows[plain + 1 :])[0]
    is_commented = plain > index and not has_own_header and len(rows[plain - 1].cells) == width
    return plain - is_commented


def _is_header_of(row: CsvRow, width: int) -> bool:
    """Tell whether a row above the data names columns, if only some. A title has one cell."""
    return sum(map(bool, row.cells)) > 1 and not _COMMENT.match(row.cells[0])


def _is_data(cells: list[str], below: list[CsvRow], ids: Collection[str]) -> bool | None:
    """Tell whether a row is data and no header, or give None if it has signs of both.

    Rising numbers, such as wavelengths or pandas' 0, 1, 2, are names.
    """
    is_unlike, is_like = _evidence(cells, below)
    if any(map(SAMPLE_FILES.has_name, cells[:_N_COLUMNS])) and not is_unlike:
        return True
    is_like = is_like or any(cell in ids for cell in cells[:_N_COLUMNS] if not is_number(cell))
    numbers = [cell for cell in cells if is_number(cell)]
    values = [float(number.replace(",", ".")) for number in numbers]
    n_needed = 2 if all(number.isdecimal() for number in numbers) else 8
    is_rising = len(numbers) >= n_needed and all(a < b for a, b in pairwise(values))
    is_falling = len(numbers) >= 8 and all(a > b for a, b in pairwise(values))
    is_numbers = 2 * len(numbers) > sum(map(bool, cells)) and not is_rising
    if not (is_rising or is_like) and numbers_columns(numbers, below):
        return False if is_unlike or len(numbers) > 2 else None
    if is_unlike or (is_falling and not is_like):
        return None if is_numbers else False
    return is_like or is_numbers or (cells[0] in ids and (not is_rising or cells[0] != "0"))


def numbers_columns(cells: list[str], below: list[CsvRow]) -> bool:
    """Tell whether cells count the columns in some order, and are too unlike the rows `below`."""
    if len(cells) < 2 or not all(map(str.isdecimal, cells)) or not numbered_places(cells):
        return False
    rows = [list(filter(is_number, row.cells)) for row in below]
    has_fractions = any("." in cell or "," in cell for row in rows for cell in row)
    return has_fractions or (len(cells) >= 8 and not any(map(numbered_places, rows)))


def _evidence(cells: list[str], below: list[CsvRow]) -> tuple[bool, bool]:
    """Tell whether some cell of a row is unlike those below it, and whether some text is like them.

    Texts are alike if they recur, or differ only in their digits.
    """
    is_unlike, is_like = False, False
    others = [row.cells for row in below if row.cells != cells]
    for place, cell in enumerate(cells[:_N_COLUMNS]):
        column = [row[place] for row in others if place < len(row)]
        column = [text for text in column if text.lower() not in MISSING]
        if cell.lower() in MISSING or not column:
            continue
        shapes = {re.sub(r"\d+", "0", text) for text in column}
        if 2 * sum(is_number(text) or parse_mark(text) is not None for text in column) > len(
            column
        ):
            is_unlike |= not is_number(cell) and not (
                parse_mark(cell) is not None and cell in column
            )
        elif all(map(SAMPLE_FILES.has_name, column)):
            is_unlike |= not SAMPLE_FILES.has_name(cell)
        elif is_number(cell) or (is_usual_name(cell) and cell not in column):
            is_unlike |= not is_number(cell) or not any(map(is_number, column))
        elif re.sub(r"\d+", "0", cell) in shapes or _names_in([cell]) & _names_in(column):
            is_like = True
    return is_unlike, is_like


def _names_in(cells: list[str]) -> set[str]:
    return {name for cell in cells for name in re.split("[;|,]", cell)}


def _name_columns(
    rows: list[CsvRow], index: int, width: int, delimiter: str | None, source: Location
) -> Header:
    """Take the row at `index` as the header, and complete one that names too few columns."""
    row, below, names = rows[index], rows[index + 1 :], rows[index].cells
    if not below:
        raise InputError(f"{source}: there are no rows below the header.")
    above = [cell for cell in rows[index - 1].cells if cell] if index else []
    is_count = len(above) == 1 and re.fullmatch(r"[0-9]{1,9}", above[0]) is not None
    filled = list(filter(None, names))
    if _lacks_row_names(filled, below) and (is_count or delimiter == " ") and names[0]:
        _note_skipped(source, row.line if index else 0, "the header")
        names = [ROW_NAMES, *filled, *[""] * (width - len(filled) - 1)]
        refuse_duplicate_names(names, source)
        return Header(delimiter, row, row.end, names, below)
    is_short = len(names) < width and (
        re.fullmatch(r"\[.*\]|\.\.\.", names[-1]) is not None
        or (len(names) == 2 and width > 3 and all(map(is_number, below[0].cells[1:])))
    )
    if is_short:
        names = [*names[:-1], *(f"column{n}" for n in range(len(names), width + 1))]
    n_labels = int(above[0]) if is_count and 0 < int(above[0]) < len(names) else None
    _note_skipped(source, row.line if index > bool(n_labels) else 0, "the header")
    refuse_duplicate_names(names, source)
    return Header(delimiter, row, row.end, names, below, n_labels, is_short)


def _lacks_row_names(names: list[str], below: list[CsvRow]) -> bool:
    """Tell whether a header leaves out a first column of names, as CelebA and R write it."""
    firsts = [row.cells[0] for row in below]
    is_one_short = all(sum(map(bool, row.cells)) == len(names) + 1 for row in below)
    is_distinct = len(set(firsts)) == len(firsts)
    return is_one_short and is_distinct and not re.search(_NAMES_FILES, normalize_name(names[0]))


def _note_skipped(source: Location, line: int, what: str) -> None:
    if line:
        log.info("%s: %s starts on line %d. The text above it is skipped.", source, what, line)
    elif what != "the header":
        log.info("%s: the first row looks like the others, so it is not taken as a header.", source)
