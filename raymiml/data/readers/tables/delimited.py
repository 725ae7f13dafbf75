"""CSV and TSV as a `Table`. Arrow reads a tidy file, and Python's slower reader any other."""

import re
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.readers.tables.header import PADDING, Header, Row, read_header, rows_of
from raymiml.data.readers.tables.roles import is_special_name
from raymiml.data.readers.tables.table import ROW_NAMES, Table, names_rows
from raymiml.storage.documents import open_unpacked
from raymiml.storage.location import Location

_REAL = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
_ROWS_PER_BATCH = 10_000


def read_text_table(source: Location, as_text: Collection[str] = ()) -> Table:
    """`as_text` names columns that hold names, even if those look like numbers."""
    header = read_header(source)
    columns = _by_arrow(source, header, {name.lower() for name in as_text})
    if not columns:
        batches = _by_python(source, header, _ROWS_PER_BATCH)
        columns = [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
    return _table(source, header, columns)


def text_tables(source: Location, n_cells: int) -> Iterator[Table]:
    """The file as tables of about so many cells."""
    header = read_header(source)
    for columns in _by_python(source, header, 1 + n_cells // len(header.names)):
        yield _table(source, header, columns)


def _table(source: Location, header: Header, columns: list[pa.ChunkedArray]) -> Table:
    for number, (name, column) in enumerate(zip(header.names, columns, strict=True), start=1):
        # A nameless first column is pandas' or R's row names.
        if not name and number > 1 and pc.any(pc.not_equal(column, "")).as_py():
            raise InputError(f"{source}: column {number} has values but no header. Name it.")
    named = {name: column for name, column in zip(header.names, columns, strict=True) if name}
    if not header.names[0] and names_rows(columns[0]) and header.below[0].cells[0]:
        named = {ROW_NAMES: columns[0]} | named

    def place(row: int) -> str:
        """It reads the file again, so it is for messages."""
        return f"{source}, line {next(islice(_body(source, header), row, None)).line}"

    rest = header.delimiter, header.n_labels, header.is_short
    return Table(str(source), source.parent, pa.table(named), place, *rest)


def _body(source: Location, header: Header) -> Iterator[Row]:
    return (row for row in rows_of(source, header.delimiter) if row.line > header.row.line)


def _by_arrow(source: Location, header: Header, as_text: set[str]) -> list[pa.ChunkedArray] | None:
    """None if the file has anything that the two readers might take differently."""
    types = {}
    for position, name in enumerate(header.names):
        cells = (row.cells[position] for row in header.below if position < len(row.cells))
        is_name = not name or name.lower() in as_text or is_special_name(name)
        # Beside semicolons, a point may be a thousands separator.
        is_real = not is_name and header.delimiter != ";" and any(map(_REAL.fullmatch, cells))
        types[str(position)] = pa.float64() if is_real else pa.string()
    try:
        with open_unpacked(source) as file:
            file.seek(header.row.end)
            cells = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=list(types), block_size=2**22),
                pyarrow.csv.ParseOptions(delimiter=header.delimiter),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=[]),
            )
    except pa.ArrowInvalid:
        return None
    columns = [pc.utf8_trim(c, PADDING) if c.type == pa.string() else c for c in cells.columns]
    texts = [column for column in columns if column.type == pa.string()]
    if any(pc.any(pc.match_substring_regex(pc.unique(c), '^"|[\r\n]')).as_py() for c in texts):
        return None
    if len(texts) < len(columns):
        return columns
    has_text = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    return [column.filter(has_text) for column in columns]


def _by_python(source: Location, header: Header, n_rows: int) -> Iterator[list[pa.Array]]:
    rows = (_checked(row, header, source) for row in _body(source, header))
    while batch := list(islice(rows, n_rows)):
        yield [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]


def _checked(row: Row, header: Header, source: Location) -> list[str]:
    width, delimiter = len(header.names), header.delimiter
    for cell in row.cells:
        is_multiline = "\n" in cell or "\r" in cell
        if is_multiline and any(x.count(delimiter) >= width - 1 for x in cell.splitlines()[1:]):
            raise InputError(
                f"{source}, line {row.line}: a quote opens here and swallows the next rows. "
                "Check that you close every quote."
            )
    if len(row.cells) < width - (not header.names[-1]) or any(row.cells[width:]):
        raise InputError(
            f"{source}, line {row.line}: the row has {counted(len(row.cells), 'value')}, but the "
            f"header on line {header.row.line} has {len(header.row.cells)}. Give one for each "
            f"column, and put quotes around a value that holds {delimiter!r}."
        )
    return [*row.cells, ""][:width]
