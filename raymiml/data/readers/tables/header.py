"""The top of a CSV file: its delimiter, its header, and what stands above that."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from raymiml.core.errors import InputError
from raymiml.data.readers.tables.number_cells import is_number
from raymiml.data.readers.tables.table import refuse_repeated
from raymiml.storage.documents import open_unpacked, read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

PADDING = " \t\r\n\0\xa0\u200b\u3000\ufeff"
_ROWS_TO_LOOK_AT = 30


class Row(NamedTuple):
    """The line that it starts on, and the byte after its end."""

    line: int
    end: int
    cells: list[str]


class Header(NamedTuple):
    """`below` is the first rows. With `is_short`, the names after `row`'s own are made up."""

    delimiter: str
    row: Row
    names: list[str]
    below: list[Row]
    n_labels: int | None
    is_short: bool


def rows_of(source: Location, delimiter: str) -> Iterator[Row]:
    """Those that hold any text, without the spaces around their cells."""
    n_bytes, first = 0, 1

    def lines() -> Iterator[str]:
        nonlocal n_bytes
        with io.TextIOWrapper(open_unpacked(source), "utf-8", newline="") as file:
            for line in file:
                n_bytes += len(line.encode())
                yield line.removeprefix("\ufeff")

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip(PADDING) for cell in cells]):
                yield Row(first, n_bytes, cells)
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {first}: {error}. Is a quote left open?") from error
    except UnicodeDecodeError:
        read_text(source)
        raise


def top_rows(source: Location) -> tuple[str, int, list[Row]]:
    """The delimiter that cuts most rows alike, their usual width, and those rows."""
    options, faults = [], []
    for delimiter in "\t;, " if ".txt" in source.name.lower() else "\t;,":
        try:
            rows = list(islice(rows_of(source, delimiter), _ROWS_TO_LOOK_AT))
        except InputError as error:
            faults.append(error)
            continue
        widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
        width, n_rows = widths.most_common(1)[0] if widths else (1, 0)
        # A semicolon that only some cells hold, or a space, loses a tie to what cuts the top row.
        cuts_all = bool(rows) and min(len(row.cells) for row in rows) > 1
        options.append((delimiter != " " and n_rows > 0, cuts_all, n_rows, delimiter, width, rows))
    if not options or (faults and not any(option[2] for option in options)):
        raise faults[0]
    *_, delimiter, width, rows = max(options, key=lambda option: option[:3])
    if not rows:
        raise InputError(f"{source}: the file is empty.")
    return delimiter, width, rows


def read_header(source: Location) -> Header:
    delimiter, width, rows = top_rows(source)
    # A title fills a cell or two, and may have been padded to the table's width.
    n_filled = [sum(map(bool, row.cells)) for row in rows]
    least = max(min(2, max(n_filled)), min(width, max(n_filled)) // 2 + 1)
    place = next(place for place, count in enumerate(n_filled) if count >= least)
    if rows[place].cells[:1] != [""] and place and rows[place - 1].cells[:1] == [""]:
        place -= len(rows[place - 1].cells) == width and n_filled[place - 1] == width - 1
    if _is_data(rows[place].cells):
        if not place or n_filled[place - 1] < 2:
            raise InputError(
                f"{source}, line {rows[place].line}: numbers stand where a header should. Start "
                "the file with a row that names the columns."
            )
        place -= 1
    row, below = rows[place], rows[place + 1 :]
    if not below:
        raise InputError(f"{source}: there are no rows below the header.")
    names = row.cells
    is_short = len(names) < width and (
        re.fullmatch(r"\[.*\]|\.\.\.", names[-1]) is not None
        or (len(names) == 2 and width > 3 and all(map(is_number, below[0].cells[1:])))
    )
    if is_short:
        names = [*names[:-1], *(f"column{n}" for n in range(len(names), width + 1))]
    above = [cell for cell in rows[place - 1].cells if cell] if place else []
    is_count = len(above) == 1 and re.fullmatch(r"[0-9]{1,9}", above[0]) is not None
    n_labels = int(above[0]) if is_count and 0 < int(above[0]) < len(names) else None
    if place > bool(n_labels):
        note = "%s: the header is on line %d, and the text above it is skipped."
        log.info(note, source, row.line)
    refuse_repeated(names, source)
    return Header(delimiter, row, names, below, n_labels, is_short)


def _is_data(cells: list[str]) -> bool:
    """Rising numbers, such as wavelengths or pandas' 0, 1, 2, are names."""
    numbers = [cell for cell in cells if is_number(cell)]
    if 2 * len(numbers) <= sum(map(bool, cells)):
        return False
    are_whole = all(number.isdecimal() for number in numbers)
    values = [float(number.replace(",", ".")) for number in numbers]
    return len(numbers) < (2 if are_whole else 8) or any(a >= b for a, b in pairwise(values))
