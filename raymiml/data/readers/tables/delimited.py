"""Read CSV and TSV as a `Table`: a tidy file with Arrow, any other with the slower `csv`."""

import re
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.readers.tables.header import PADDING, CsvHeader, CsvRow, iter_rows, read_header
from raymiml.data.readers.tables.roles import is_special_name
from raymiml.data.readers.tables.table import ROW_NAMES, Table, is_id_index
from raymiml.storage.documents import open_decompressed
from raymiml.storage.location import Location

_FLOAT = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
_ROWS_PER_BATCH = 10_000
Columns = list[pa.ChunkedArray]


def read_text_table(source: Location, text_columns: Collection[str] = ()) -> Table:
    """Read a whole file. `text_columns` hold names, even if those look like numbers."""
    header = read_header(source)
    columns = _read_with_arrow(source, header, {name.lower() for name in text_columns})
    if not columns:
        batches = _read_with_csv(source, header, _ROWS_PER_BATCH)
        columns = [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
    return _make_table(source, header, columns)


def iter_text_tables(source: Location, n_cells: int) -> Iterator[Table]:
    """Yield the file as consecutive tables of about `n_cells` cells."""
    header = read_header(source)
    for columns in _read_with_csv(source, header, 1 + n_cells // len(header.names)):
        yield _make_table(source, header, columns)


def _make_table(source: Location, header: CsvHeader, columns: Columns) -> Table:
    """Name the columns from the header, and drop those that have no name and no use.

    A nameless first column is pandas' or R's row names. Any other must be empty.
    """
    for number, (name, column) in enumerate(zip(header.names, columns, strict=True), start=1):
        if not name and number > 1 and pc.any(pc.not_equal(column, "")).as_py():
            raise InputError(f"{source}: column {number} has values but no header. Name it.")
    named = {name: column for name, column in zip(header.names, columns, strict=True) if name}
    if not header.names[0] and is_id_index(columns[0]) and header.below[0].cells[0]:
        named = {ROW_NAMES: columns[0]} | named

    def place(row: int) -> str:
        """Name a row's line. This reads the file again, so it is only for messages."""
        return f"{source}, line {next(islice(_data_rows(source, header), row, None)).line}"

    rest = header.delimiter, header.n_labels, header.is_short
    return Table(str(source), source.parent, pa.table(named), place, *rest)


def _data_rows(source: Location, header: CsvHeader) -> Iterator[CsvRow]:
    return (row for row in iter_rows(source, header.delimiter) if row.line > header.row.line)


def _read_with_arrow(source: Location, header: CsvHeader, as_text: set[str]) -> Columns | None:
    """Read the columns, or return None if Arrow and `csv` might read the file differently."""
    types = {}
    for position, name in enumerate(header.names):
        cells = (row.cells[position] for row in header.below if position < len(row.cells))
        is_name = not name or name.lower() in as_text or is_special_name(name)
        # Beside semicolons, a point may be a thousands separator.
        is_float = not is_name and header.delimiter != ";" and any(map(_FLOAT.fullmatch, cells))
        types[str(position)] = pa.float64() if is_float else pa.string()
    try:
        with open_decompressed(source) as file:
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


def _read_with_csv(source: Location, header: CsvHeader, n_rows: int) -> Iterator[list[pa.Array]]:
    """Yield columns of text in batches of `n_rows` rows."""
    rows = (_checked_cells(row, header, source) for row in _data_rows(source, header))
    while batch := list(islice(rows, n_rows)):
        yield [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]


def _checked_cells(row: CsvRow, header: CsvHeader, source: Location) -> list[str]:
    """Return a row's cells, refusing an unclosed quote or a wrong number of values."""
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
