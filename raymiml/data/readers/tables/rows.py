"""Split delimited text into rows, and detect its delimiter."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.storage.documents import open_decompressed, read_text
from raymiml.storage.location import Location

PADDING = " \t\r\n\0\xa0\u200b\u3000\ufeff"
N_SNIFFED_ROWS = 30


class CsvRow(NamedTuple):
    """One row of a CSV file: the line that it starts on, the byte after its end, and its cells."""

    line: int
    end: int
    cells: list[str]


def iter_rows(source: Location, delimiter: str, is_quoted: bool = True) -> Iterator[CsvRow]:
    """Yield a file's rows that hold any text, without the spaces around their cells."""
    try:
        with io.TextIOWrapper(open_decompressed(source), "utf-8", newline="") as file:
            yield from _parse_lines(file, delimiter, source, is_quoted)
    except UnicodeDecodeError:
        read_text(source)
        raise


def split_rows(text: str, delimiter: str, source: Location) -> list[CsvRow]:
    """Split the text of a file that is already read, as `iter_rows` does."""
    return list(_parse_lines(io.StringIO(text, newline=""), delimiter, source))


def _parse_lines(
    file: Iterable[str], delimiter: str, source: Location, is_quoted: bool = True
) -> Iterator[CsvRow]:
    n_bytes, first = 0, 1

    def lines() -> Iterator[str]:
        nonlocal n_bytes
        for line in file:
            n_bytes += len(line.encode())
            yield line.removeprefix("\ufeff")

    # This limit is the process's, and 131,072 characters by default.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TEXT_CHARACTERS))
    reader = csv.reader(
        lines(),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )
    try:
        for cells in reader:
            if any(cells := [cell.strip(PADDING) for cell in cells]):
                yield CsvRow(first, n_bytes, cells)
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source}, line {first}: {error}. Cut a text that is so long, or close its quote."
        ) from error


def first_stray_quote(source: Location, delimiter: str) -> int | None:
    """Find the first line with a quote that no program which quotes its cells would have written.

    Between tabs, that is any quote in a cell that is not quoted whole. Between other delimiters
    it has to open a cell, since an inch mark further in does no harm.
    """
    edge = f"[^{delimiter}\r\n]"
    start = f'(?<!{edge})[ \ufeff]*+"'
    body = re.compile(f'(?:[^"]++|"")*+(?:(?P<open>\\Z)|" *+(?!{edge}))')
    quote, opened = re.compile(f'(?P<start>{start})|"'), None
    with io.TextIOWrapper(open_decompressed(source), "utf-8", "replace", newline="") as file:
        for number, line in enumerate(file, start=1):
            place = 0
            while line.find('"', place) >= 0:
                if not opened:
                    found = quote.search(line, place)
                    assert found
                    place, opened = found.end(), number if found["start"] else None
                    if not opened and delimiter == "\t":
                        return number
                elif rest := body.match(line, place):
                    place, opened = rest.end(), opened if rest["open"] is not None else None
                else:
                    return opened
    return opened


def sniff_delimiter(source: Location) -> tuple[str, int, list[CsvRow]]:
    """Detect the delimiter that splits most of the first rows alike.

    Returns it, the usual number of cells, and those rows.
    A semicolon that only some cells hold, or a space, loses a tie to what splits the top row.
    """
    candidates, errors = [], []
    for delimiter in "\t;, " if ".txt" in source.name.lower() else "\t;,":
        try:
            rows = list(islice(iter_rows(source, delimiter), N_SNIFFED_ROWS))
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
