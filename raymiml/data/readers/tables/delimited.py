"""Read CSV and TSV as a `Table`: a tidy file with Arrow, and any other with the slower `csv`.

Arrow cannot read a quoted cell after a space, as AudioSet writes it, nor name the line of a fault.
"""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import islice, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raymiml.core import limits
from raymiml.core.errors import InputError, counted
from raymiml.data.align import numbered_places
from raymiml.data.readers.file_search import SAMPLE_FILES
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity
from raymiml.data.readers.tables.cells import MISSING, is_number, parse_mark
from raymiml.data.readers.tables.table import Table, is_id_index, refuse_duplicate_names
from raymiml.data.readers.tables.usual_names import ROW_NAMES, is_usual_name, normalize_name
from raymiml.storage.documents import open_decompressed, read_text
from raymiml.storage.location import Location
from raymiml.storage.tables import without_guards

log = logging.getLogger(__name__)

_FLOAT = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
_ROWS_PER_BATCH = 10_000
# Arrow pays per column and block, so a block holds many rows even of a wide table.
_MIN_BLOCK_BYTES, _ROWS_PER_BLOCK, _MAX_BLOCK_BYTES = 2**22, 256, 2**28
Columns = list[pa.ChunkedArray]
PADDING = " \t\r\n\0\xa0\u200b\u3000\ufeff"
N_SNIFFED_ROWS = 30
_NAMES_FILES = r"(^|_)(name|file|filename|path|image|id)s?($|_)"
_SKIPPED = "%s: %s starts on line %d. The text above it is skipped."
# Columns past these add nothing to the evidence, and would slow a wide table.
_N_COLUMNS = 100


class CsvRow(NamedTuple):
    """One row of a CSV file: the line that it starts on, the byte after its end, and its cells."""

    line: int
    end: int
    cells: list[str]

    @property
    def n_filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def is_comment(self) -> bool:
        return re.match(r"#+(\s|[A-Za-z_])", self.cells[0]) is not None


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


def read_text_table(source: Location, options: ReadOptions, ids: Collection[str] = ()) -> Table:
    """Read a whole file. Columns of ids, groups and labels stay text, even if they are numbers."""
    header = _read_header(source, options, ids)
    as_text = filter(None, [options.id, options.group, *(options.labels or ())])
    columns = _read_with_arrow(source, header, {name.lower() for name in as_text})
    if not columns:
        batches = _read_with_csv(source, header, _ROWS_PER_BATCH)
        columns = [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
    return make_table(source, header, columns, partial(_line_of, source, header))


def iter_text_tables(source: Location, options: ReadOptions, n_cells: int) -> Iterator[Table]:
    """Yield the file as consecutive tables of about `n_cells` cells."""
    header = _read_header(source, options, ())
    for columns in _read_with_csv(source, header, 1 + n_cells // len(header.names)):
        yield make_table(source, header, columns, partial(_line_of, source, header))


def _read_header(source: Location, options: ReadOptions, ids: Collection[str]) -> Header:
    delimiter, width, rows = sniff_delimiter(source)
    # Programs write texts between tabs without quoting, and people forget to between commas.
    has_texts = delimiter == "\t" or any(cell.count(" ") > 2 for row in rows for cell in row.cells)
    if line := has_texts and _first_stray_quote(source, delimiter):
        rows = list(islice(iter_rows(source, delimiter, is_quoted=False), N_SNIFFED_ROWS))
        first = next((row.cells for row in rows if len(row.cells) == width), ['"'])
        if delimiter != "\t" or all(cell.startswith('"') for cell in first if cell):
            raise InputError(
                f"{source}, line {line}: a quote opens a cell here, and does not close at its end. "
                "Check that you close every quote, and double those within a quoted cell."
            )
    return find_header(rows, width, delimiter, source, options, ids)._replace(is_quoted=not line)


def make_table(
    source: Location, header: Header, columns: Columns, place: Callable[[int], str]
) -> Table:
    """Name the columns from the header, and drop those that have no name and no use.

    A nameless first column is pandas' or R's row names. Any other must be empty.
    """

    def has_values(number: int) -> bool:
        return bool(pc.any(pc.not_equal(columns[number].cast("str"), "")).as_py())

    names = header.names if header.row or has_values(-1) else [*header.names[:-1], ""]
    for number in range(1, len(names)):
        if not names[number] and has_values(number):
            raise InputError(f"{source}: column {number + 1} has values but no header. Name it.")
    named = {name: column for name, column in zip(names, columns, strict=True) if name}
    has_index = not names[0] and bool(header.below[0].cells[0])
    if has_index and is_id_index(columns[0]):
        named = {ROW_NAMES: columns[0]} | named
    cells = without_guards(pa.table(named))
    return replace(
        Table(str(source), source.parent, cells, place, header.delimiter),
        has_generated_names=header.has_generated_names,
        has_header=header.row is not None,
        known=dict.fromkeys(list(named)[-header.n_labels :] if header.n_labels else (), "labels"),
        has_counter=has_index and ROW_NAMES not in named,
    )


def _line_of(source: Location, header: Header, row: int) -> str:
    """Name a row's line. This reads the file again, so it is for messages."""
    return f"{source}, line {next(islice(_data_rows(source, header), row, None)).line}"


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
    reading = pyarrow.csv.ReadOptions(column_names=list(types), block_size=block_size)
    quote = header.is_quoted and '"'
    parsing = pyarrow.csv.ParseOptions(delimiter=header.delimiter, quote_char=quote)
    converting = pyarrow.csv.ConvertOptions(column_types=types, null_values=[""])
    try:
        with open_decompressed(source) as file:
            file.seek(header.start)
            columns = pyarrow.csv.read_csv(file, reading, parsing, converting).columns
    except pa.ArrowInvalid:
        return None
    texts = [place for place, kind in enumerate(types.values()) if kind == pa.string()]
    distinct = pc.unique(pa.chunked_array([c for n in texts for c in columns[n].chunks], "str"))
    trimmed = pc.utf8_trim(distinct, PADDING)
    if header.is_quoted and pc.any(pc.match_substring_regex(trimmed, '^"|[\r\n]')).as_py():
        return None
    for place in texts if not trimmed.equals(distinct) else ():
        columns[place] = pc.utf8_trim(columns[place], PADDING)
    filled = (pc.not_equal(c, "") if c.type == pa.string() else c.is_valid() for c in columns)
    if pc.all(has_text := next(filled)).as_py():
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


def iter_rows(source: Location, delimiter: str, is_quoted: bool = True) -> Iterator[CsvRow]:
    """Yield a file's rows that hold any text, without the spaces around their cells."""
    try:
        with io.TextIOWrapper(open_decompressed(source), "utf-8", newline="") as file:
            yield from parse_rows(file, delimiter, source, is_quoted)
    except UnicodeDecodeError:
        read_text(source)
        raise


def parse_rows(
    file: Iterable[str], delimiter: str, source: Location, is_quoted: bool = True
) -> Iterator[CsvRow]:
    """Split lines of text as `iter_rows` does."""
    n_bytes, first = 0, 1

    def lines() -> Iterator[str]:
        nonlocal n_bytes
        for line in file:
            n_bytes += len(line.encode())
            yield line.removeprefix("\ufeff")

    # This limit is the process's, and 131,072 characters by default.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TEXT_CHARACTERS))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    try:
        for cells in reader:
            if any(cells := [cell.strip(PADDING) for cell in cells]):
                yield CsvRow(first, n_bytes, cells)
            first = reader.line_num + 1
    except csv.Error as error:
        mend = "Cut a text that is so long, or close its quote."
        raise InputError(f"{source}, line {first}: {error}. {mend}") from error


def _first_stray_quote(source: Location, delimiter: str) -> int | None:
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
    elif is_data is None and index and rows[index - 1].n_filled > 1:
        index, is_data = index - 1, False
    elif is_data is None:
        problem = f"{source}, line {rows[index].line}: numbers stand where a header should."
        readings = [Reading("a header", {"header": True}), Reading("data", {"header": False})]
        raise ambiguity(problem, readings if options.path == source.shown else [], options)
    # Rows with few cells filled in are not titles if they look like data.
    while is_data and index and _is_data(rows[index - 1].cells, rows[index:], ids):
        index -= 1
    if not is_data:
        return _name_columns(rows, index, width, delimiter, source)
    above = rows[index - 1] if index else CsvRow(0, 0, [])
    # A title has one cell, so a row with more names columns, if only some.
    if options.header is None and above.n_filled > 1 and not above.is_comment:
        return _name_columns(rows, index - 1, width, delimiter, source)
    if index:
        log.info(_SKIPPED, source, "there is no header, and the data", rows[index].line)
    else:
        log.info("%s: the first row looks like the others, so it is not taken as a header.", source)
    names = [f"column{number}" for number in range(1, width + 1)]
    if width == 2 and (ids or SAMPLE_FILES.has_name(rows[index].cells[0])):
        names[1] = "labels"
    return Header(delimiter, None, above.end, names, rows[index:], has_generated_names=True)


def _first_full_row(rows: list[CsvRow], width: int) -> int:
    """Skip titles, which fill a cell or two and may be padded, and all comments but the last."""
    n_filled = [row.n_filled for row in rows]
    min_filled = max(min(2, max(n_filled)), min(width, max(n_filled)) // 2 + 1)
    index = next(index for index, count in enumerate(n_filled) if count >= min_filled)
    if rows[index].cells[:1] != [""] and index and rows[index - 1].cells[:1] == [""]:
        index -= len(rows[index - 1].cells) == width and n_filled[index - 1] == width - 1
    plain = next((n for n in range(index, len(rows)) if not rows[n].is_comment), index)
    has_own_header = plain > index and _evidence(rows[plain].cells, rows[plain + 1 :])[0]
    is_commented = plain > index and not has_own_header and len(rows[plain - 1].cells) == width
    return plain - is_commented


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
        n_numbers = sum(is_number(text) or parse_mark(text) is not None for text in column)
        if 2 * n_numbers > len(column):
            is_unlike |= not (is_number(cell) or (parse_mark(cell) is not None and cell in column))
        elif all(map(SAMPLE_FILES.has_name, column)):
            is_unlike |= not SAMPLE_FILES.has_name(cell)
        elif is_number(cell) or (is_usual_name(cell) and cell not in column):
            is_unlike |= not is_number(cell) or not any(map(is_number, column))
        else:
            recurs = {*re.split("[;|,]", cell)} & {*re.split("[;|,]", ";".join(column))}
            is_like |= bool(recurs) or re.sub(r"\d+", "0", cell) in shapes
    return is_unlike, is_like


def _name_columns(
    rows: list[CsvRow], index: int, width: int, delimiter: str | None, source: Location
) -> Header:
    """Take the row at `index` as the header, and complete one that names too few columns."""
    row, below, names = rows[index], rows[index + 1 :], rows[index].cells
    if not below:
        raise InputError(f"{source}: there are no rows below the header.")
    above = [cell for cell in rows[index - 1].cells if cell] if index else []
    is_count = len(above) == 1 and re.fullmatch(r"[0-9]{1,9}", above[0]) is not None
    is_open = re.fullmatch(r"\[.*\]|\.\.\.", names[-1]) is not None
    is_open |= len(names) == 2 and width > 3 and all(map(is_number, below[0].cells[1:]))
    if names[0] and (is_count or delimiter == " ") and _lacks_row_names(row, below):
        names = [ROW_NAMES, *filter(None, names), *[""] * (width - row.n_filled - 1)]
        is_count = is_short = False
    elif is_short := is_open and len(names) < width:
        names = [*names[:-1], *(f"column{n}" for n in range(len(names), width + 1))]
    n_labels = int(above[0]) if is_count and 0 < int(above[0]) < len(names) else None
    if index > bool(n_labels):
        log.info(_SKIPPED, source, "the header", row.line)
    refuse_duplicate_names(names, source)
    return Header(delimiter, row, row.end, names, below, n_labels, is_short)


def _lacks_row_names(header: CsvRow, below: list[CsvRow]) -> bool:
    """Tell whether a header leaves out a first column of names, as CelebA and R write it."""
    is_one_short = all(row.n_filled == header.n_filled + 1 for row in below)
    differ = len({row.cells[0] for row in below}) == len(below)
    return is_one_short and differ and not re.search(_NAMES_FILES, normalize_name(header.cells[0]))
