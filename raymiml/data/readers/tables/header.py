"""Detect a CSV file's delimiter and header, and what stands above the header."""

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
from raymiml.data.readers.tables.table import refuse_duplicate_names
from raymiml.storage.documents import open_decompressed, read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

PADDING = " \t\r\n\0\xa0\u200b\u3000\ufeff"
_N_SNIFFED_ROWS = 30


class CsvRow(NamedTuple):
    """One row of a CSV file: the line that it starts on, the byte after its end, and its cells."""

    line: int
    end: int
    cells: list[str]


class CsvHeader(NamedTuple):
    """A CSV file's header, with what was detected around it.

    below: the first rows of data.
    n_labels: the count of labels that stood above the header, if one did.
    is_short: the header names too few columns, so the later `names` are made up.
    """

    delimiter: str
    row: CsvRow
    names: list[str]
    below: list[CsvRow]
    n_labels: int | None
    is_short: bool


def iter_rows(source: Location, delimiter: str) -> Iterator[CsvRow]:
    """Yield the rows that hold any text, without the spaces around their cells."""
    n_bytes, first = 0, 1

    def lines() -> Iterator[str]:
        nonlocal n_bytes
        with io.TextIOWrapper(open_decompressed(source), "utf-8", newline="") as file:
            for line in file:
                n_bytes += len(line.encode())
                yield line.removeprefix("\ufeff")

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip(PADDING) for cell in cells]):
                yield CsvRow(first, n_bytes, cells)
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {first}: {error}. Is a quote left open?") from error
    except UnicodeDecodeError:
        read_text(source)
        raise


def sniff_delimiter(source: Location) -> tuple[str, int, list[CsvRow]]:
    """Detect the delimiter that splits most of the first rows alike.

    Returns it, the usual number of cells, and those rows.
    A semicolon that only some cells hold, or a space, loses a tie to what splits the top row.
    """
    candidates, errors = [], []
    for delimiter in "\t;, " if ".txt" in source.name.lower() else "\t;,":
        try:
            rows = list(islice(iter_rows(source, delimiter), _N_SNIFFED_ROWS))
        except InputError as error:
            errors.append(error)
            continue
        widths = Counter(len(row.cells) for row in reversed(rows) if len(row.cells) > 1)
        width, n_rows = widths.most_common(1)[0] if widths else (1, 0)
        splits_all = bool(rows) and min(len(row.cells) for row in rows) > 1
        rank = delimiter != " " and n_rows > 0, splits_all, n_rows
        candidates.append((*rank, delimiter, width, rows))
    if not candidates or (errors and not any(candidate[2] for candidate in candidates)):
        raise errors[0]
    *_, delimiter, width, rows = max(candidates, key=lambda candidate: candidate[:3])
    if not rows:
        raise InputError(f"{source}: the file is empty.")
    return delimiter, width, rows


def read_header(source: Location) -> CsvHeader:
    """Find the header among the first rows, skipping any title, and check its names.

    A title fills a cell or two, and may have been padded to the table's width.
    """
    delimiter, width, rows = sniff_delimiter(source)
    n_filled = [sum(map(bool, row.cells)) for row in rows]
    min_filled = max(min(2, max(n_filled)), min(width, max(n_filled)) // 2 + 1)
    index = next(index for index, count in enumerate(n_filled) if count >= min_filled)
    if rows[index].cells[:1] != [""] and index and rows[index - 1].cells[:1] == [""]:
        index -= len(rows[index - 1].cells) == width and n_filled[index - 1] == width - 1
    if _is_data(rows[index].cells):
        if not index or n_filled[index - 1] < 2:
            raise InputError(
                f"{source}, line {rows[index].line}: numbers stand where a header should. Start "
                "the file with a row that names the columns."
            )
        index -= 1
    row, below = rows[index], rows[index + 1 :]
    if not below:
        raise InputError(f"{source}: there are no rows below the header.")
    names = row.cells
    is_short = len(names) < width and (
        re.fullmatch(r"\[.*\]|\.\.\.", names[-1]) is not None
        or (len(names) == 2 and width > 3 and all(map(is_number, below[0].cells[1:])))
    )
    if is_short:
        names = [*names[:-1], *(f"column{n}" for n in range(len(names), width + 1))]
    above = [cell for cell in rows[index - 1].cells if cell] if index else []
    is_count = len(above) == 1 and re.fullmatch(r"[0-9]{1,9}", above[0]) is not None
    n_labels = int(above[0]) if is_count and 0 < int(above[0]) < len(names) else None
    if index > bool(n_labels):
        note = "%s: the header is on line %d, and the text above it is skipped."
        log.info(note, source, row.line)
    refuse_duplicate_names(names, source)
    return CsvHeader(delimiter, row, names, below, n_labels, is_short)


def _is_data(cells: list[str]) -> bool:
    """Tell whether a row holds data, and not column names.

    Rising numbers, such as wavelengths or pandas' 0, 1, 2, are names.
    """
    numbers = [cell for cell in cells if is_number(cell)]
    if 2 * len(numbers) <= sum(map(bool, cells)):
        return False
    are_whole = all(number.isdecimal() for number in numbers)
    values = [float(number.replace(",", ".")) for number in numbers]
    return len(numbers) < (2 if are_whole else 8) or any(a >= b for a, b in pairwise(values))
