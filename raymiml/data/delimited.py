"""CSV and TSV as a table of text. The other readers give the cells their meaning."""

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raymiml.data.options import require_names
from raymiml.errors import InputError, counted, quoted
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_DELIMITERS = "\t,;"
_ROWS_TO_LOOK_AT = 30
_PADDING = " \t\r\n\0\xa0\u200b\u3000\ufeff"


@dataclass(frozen=True)
class TextTable:
    """Cells and headers have no spaces around them, and no row is empty."""

    source: Location
    cells: pa.Table
    delimiter: str
    header_line: int

    @property
    def names(self) -> list[str]:
        return list(self.cells.column_names)

    def find(self, *names: str) -> str | None:
        """The first of `names` that heads a column, in any case."""
        by_lower = {name.lower(): name for name in self.names}
        found = (name if name in self.names else by_lower.get(name.lower()) for name in names)
        return next(filter(None, found), None)

    def require(self, name: str) -> str:
        found = self.find(name) or name
        require_names([found], self.names, self.source, "column")
        return found

    def texts(self, name: str) -> list[str]:
        return list(self.cells[name].to_pylist())

    def filled(self, name: str) -> list[str]:
        texts = self.texts(name)
        if "" in texts:
            raise InputError(
                f'{self.place(texts.index(""))}: column "{name}" is empty. Fill it in or remove '
                "the row."
            )
        return texts

    def place(self, row: int) -> str:
        """The file and the line of a row. It reads the file again, so it is for messages."""
        rows = _rows(self.source.read_text(), self.delimiter, self.source)
        lines = (first for first, _, _ in rows if first > self.header_line)
        return f"{self.source}, line {next(islice(lines, row, None), self.header_line + row + 1)}"


def read_text_table(source: Location) -> TextTable:
    text = source.read_text()
    delimiter, header_line, last_header_line, header = _find_header(text, source)
    body = "".join(islice(io.StringIO(text, newline=""), last_header_line, None))
    positions = [str(position) for position in range(len(header))]
    if not body.strip():
        raise InputError(f"{source}: there are no rows below the header.")
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=positions),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;") else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
    except pa.ArrowInvalid as error:
        _refuse_ragged(text, delimiter, header_line, len(header), source)
        raise InputError(f"{source}: this is not a readable CSV file: {error}") from error
    columns = [pc.utf8_trim(column, _PADDING) for column in cells.columns]
    has_text = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    named = _named_columns(header, [column.filter(has_text) for column in columns], source)
    return TextTable(source, pa.table(named), delimiter, header_line)


def _rows(text: str, delimiter: str, source: Location) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each row that holds any text."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    first = 1
    try:
        for cells in reader:
            if any(cell.strip(_PADDING) for cell in cells):
                yield first, reader.line_num, [cell.strip(_PADDING) for cell in cells]
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {first}: {error}. Is a quote left open?") from error


def _find_header(text: str, source: Location) -> tuple[str, int, int, list[str]]:
    """The delimiter that cuts most rows alike, and the first row that fills such columns."""
    options = []
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(text, delimiter, source), _ROWS_TO_LOOK_AT))
        if not rows:
            raise InputError(f"{source}: the file is empty.")
        widths = Counter(len(cells) for _, _, cells in rows if len(cells) > 1)
        width, n_rows = widths.most_common(1)[0] if widths else (1, 0)
        options.append((n_rows, delimiter, width, rows))
    _, delimiter, width, rows = max(options, key=lambda option: option[0])
    # A title fills a cell or two, and may have been padded to the table's width.
    n_filled = np.array([sum(map(bool, cells)) for _, _, cells in rows])
    is_header = (n_filled >= min(2, n_filled.max())) & (2 * n_filled > min(width, n_filled.max()))
    first, last, header = rows[int(is_header.argmax())]
    if is_header.argmax():
        log.info("%s: the header is on line %d, and the text above it is skipped.", source, first)
    return delimiter, first, last, header


def _refuse_ragged(
    text: str, delimiter: str, header_line: int, width: int, source: Location
) -> None:
    for line, _, cells in _rows(text, delimiter, source):
        if line > header_line and len(cells) != width:
            raise InputError(
                f"{source}, line {line}: the row has {counted(len(cells), 'value')}, but the "
                f"header on line {header_line} has {width}. Give one for each column, and put "
                f"quotes around a value that holds {delimiter!r}."
            )


def _named_columns(
    header: list[str], columns: list[pa.ChunkedArray], source: Location
) -> dict[str, pa.ChunkedArray]:
    """Without the nameless columns that are empty or come first, as pandas' row numbers do."""
    for number, (name, column) in enumerate(zip(header, columns, strict=True), start=1):
        if not name and number > 1 and pc.any(pc.not_equal(column, "")).as_py():
            raise InputError(f"{source}: column {number} has values but no header. Name it.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{source}: more than one column is called {quoted(repeated)}.")
    return {name: column for name, column in zip(header, columns, strict=True) if name}
