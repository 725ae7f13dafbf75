"""Read CSV and TSV as a `Table`: a tidy file with Arrow, and any other with the slower `csv`.

Arrow cannot read a quoted cell after a space, as AudioSet writes it, nor name the line of a fault.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.header import Header, find_header
from raymiml.data.readers.tables.rows import (
    N_SNIFFED_ROWS,
    PADDING,
    CsvRow,
    first_stray_quote,
    iter_rows,
    sniff_delimiter,
)
from raymiml.data.readers.tables.table import Table, is_id_index
from raymiml.data.readers.tables.usual_names import ROW_NAMES, is_usual_name
from raymiml.storage.documents import open_decompressed
from raymiml.storage.location import Location
from raymiml.storage.tables import without_guards

_FLOAT = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
_ROWS_PER_BATCH = 10_000
# Arrow pays per column and block, so a block holds many rows even of a wide table.
_MIN_BLOCK_BYTES, _ROWS_PER_BLOCK, _MAX_BLOCK_BYTES = 2**22, 256, 2**28
Columns = list[pa.ChunkedArray]


def read_text_table(source: Location, options: ReadOptions, ids: Collection[str] = ()) -> Table:
    """Read a whole file. Columns of ids, groups and labels stay text, even if they are numbers."""
    header = _read_header(source, options, ids)
    as_text = filter(None, [options.id, options.group, *(options.labels or ())])
    columns = _read_with_arrow(source, header, {name.lower() for name in as_text})
    if not columns:
        batches = _read_with_csv(source, header, _ROWS_PER_BATCH)
        columns = [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
    return make_table(source, header, columns, _line_finder(source, header))


def iter_text_tables(source: Location, options: ReadOptions, n_cells: int) -> Iterator[Table]:
    """Yield the file as consecutive tables of about `n_cells` cells."""
    header = _read_header(source, options, ())
    for columns in _read_with_csv(source, header, 1 + n_cells // len(header.names)):
        yield make_table(source, header, columns, _line_finder(source, header))


def _read_header(source: Location, options: ReadOptions, ids: Collection[str]) -> Header:
    delimiter, width, rows = sniff_delimiter(source)
    is_quoted = True
    # Programs write texts between tabs without quoting, and people forget to between commas.
    if (delimiter == "\t" or _has_sentences(rows)) and (
        line := first_stray_quote(source, delimiter)
    ):
        plain = list(islice(iter_rows(source, delimiter, is_quoted=False), N_SNIFFED_ROWS))
        first = next((row.cells for row in plain if len(row.cells) == width), ['"'])
        if delimiter != "\t" or all(cell.startswith('"') for cell in first if cell):
            raise InputError(
                f"{source}, line {line}: a quote opens a cell here, and does not close at its end. "
                "Check that you close every quote, and double those within a quoted cell."
            )
        rows, is_quoted = plain, False
    return find_header(rows, width, delimiter, source, options, ids)._replace(is_quoted=is_quoted)


def _has_sentences(rows: list[CsvRow]) -> bool:
    return any(cell.count(" ") > 2 for row in rows for cell in row.cells)


def make_table(
    source: Location, header: Header, columns: Columns, place: Callable[[int], str]
) -> Table:
    """Name the columns from the header, and drop those that have no name and no use.

    A nameless first column is pandas' or R's row names. Any other must be empty.
    """
    names = header.names
    if not header.row and not pc.any(pc.not_equal(columns[-1].cast("str"), "")).as_py():
        names = [*names[:-1], ""]
    for number, (name, column) in enumerate(zip(names, columns, strict=True), start=1):
        if not name and number > 1 and pc.any(pc.not_equal(column.cast("str"), "")).as_py():
            raise InputError(f"{source}: column {number} has values but no header. Name it.")
    named = {name: column for name, column in zip(names, columns, strict=True) if name}
    has_index = not names[0] and bool(header.below[0].cells[0])
    if has_index and is_id_index(columns[0]):
        named = {ROW_NAMES: columns[0]} | named
    return Table(
        str(source),
        source.parent,
        without_guards(pa.table(named)),
        place,
        header.delimiter,
        header.has_generated_names,
        has_header=header.row is not None,
        known=dict.fromkeys(list(named)[-header.n_labels :] if header.n_labels else (), "labels"),
        has_counter=has_index and ROW_NAMES not in named,
    )


def _line_finder(source: Location, header: Header) -> Callable[[int], str]:
    """Make a function that names a row's line. It reads the file again, so it is for messages."""
    return lambda row: f"{source}, line {next(islice(_data_rows(source, header), row, None)).line}"


def _data_rows(source: Location, header: Header) -> Iterator[CsvRow]:
    rows = iter_rows(source, str(header.delimiter), header.is_quoted)
    return (row for row in rows if row.line >= header.below[0].line)


def _read_with_arrow(source: Location, header: Header, as_text: set[str]) -> Columns | None:
    """Read the columns, or return None if Arrow and `csv` might read the file differently."""
    types = {}
    for position, name in enumerate(header.names):
        cells = (row.cells[position] for row in header.below if position < len(row.cells))
        is_name = not name or name.lower() in as_text or is_usual_name(name)
        # Beside semicolons, a point may be a thousands separator.
        is_float = not is_name and header.delimiter != ";" and any(map(_FLOAT.fullmatch, cells))
        types[str(position)] = pa.float64() if is_float else pa.string()
    n_block_bytes = _ROWS_PER_BLOCK * (header.below[0].end - header.start)
    block_size = min(max(n_block_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    try:
        with open_decompressed(source) as file:
            file.seek(header.start)
            table = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=list(types), block_size=block_size),
                pyarrow.csv.ParseOptions(
                    delimiter=header.delimiter, quote_char=header.is_quoted and '"'
                ),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
            )
    except pa.ArrowInvalid:
        return None
    columns = table.columns
    texts = [place for place, kind in enumerate(types.values()) if kind == pa.string()]
    distinct = pc.unique(pa.chunked_array([c for n in texts for c in columns[n].chunks], "str"))
    trimmed = pc.utf8_trim(distinct, PADDING)
    if header.is_quoted and pc.any(pc.match_substring_regex(trimmed, '^"|[\r\n]')).as_py():
        return None
    for place in texts if not trimmed.equals(distinct) else ():
        columns[place] = pc.utf8_trim(columns[place], PADDING)
    return _without_blank_rows(columns)


def _without_blank_rows(columns: Columns) -> Columns:
    filled = (pc.not_equal(c, "") if c.type == pa.string() else c.is_valid() for c in columns)
    has_text = next(filled)
    if pc.all(has_text).as_py():
        return columns
    has_text = reduce(pc.or_, filled, has_text)
    return [column.filter(has_text) for column in columns]


def _read_with_csv(source: Location, header: Header, n_rows: int) -> Iterator[list[pa.Array]]:
    """Yield columns of text in batches of `n_rows` rows."""
    rows = (_checked_cells(row, header, source) for row in _data_rows(source, header))
    while batch := list(islice(rows, n_rows)):
        yield [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]


def _checked_cells(row: CsvRow, header: Header, source: Location) -> list[str]:
    """Return a row's cells, refusing an unclosed quote or a wrong number of values."""
    width, delimiter = len(header.names), str(header.delimiter)
    for cell in row.cells:
        later = cell.splitlines()[1:] if "\n" in cell or "\r" in cell else []
        # In a sentence, a space follows the comma.
        counts = [line.count(delimiter) - line.count(f"{delimiter} ") for line in later]
        if counts and 2 * counts.count(width - 1) >= len(counts) and width > 1:
            raise InputError(
                f"{source}, line {row.line}: a quote opens here and swallows the next rows. "
                "Check that you close every quote."
            )
    if len(row.cells) < width - (not header.names[-1]) or any(row.cells[width:]):
        usual = f"most rows have {width}"
        if header.row:
            usual = f"the header on line {header.row.line} has {len(header.row.cells)}"
        raise InputError(
            f"{source}, line {row.line}: the row has {counted(len(row.cells), 'value')}, but "
            f"{usual}. Give one for each column, and put quotes around a value that holds "
            f"{delimiter!r}."
        )
    return [*row.cells, ""][:width]
