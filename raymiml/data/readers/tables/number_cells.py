"""Parse feature columns as numbers, with a point or a comma as the decimal separator."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import InputError
from raymiml.data.readers.tables.cells import MISSING, NUMBER
from raymiml.data.readers.tables.column import is_numeric_type
from raymiml.data.readers.tables.table import Table


class AmbiguousDecimalSeparatorError(InputError):
    """These rows do not show their decimal separator, though others of the file might."""


def number_columns(table: Table, names: Sequence[str]) -> list[pa.ChunkedArray | pa.Array]:
    """Convert columns to floats, with null for a gap. Any other text is refused."""
    texts = [name for name in names if not is_numeric_type(table[name].cells.type)]
    parsed, n_rows = _parse_texts(table, texts), table.cells.num_rows
    columns = {name: parsed.slice(n * n_rows, n_rows) for n, name in enumerate(texts)}
    for name in names:
        if name not in columns:
            cells = table[name].cells
            is_float = cells.type in (pa.float32(), pa.float64())
            columns[name] = cells if is_float else cells.cast(pa.float64(), safe=False)
    return [columns[name] for name in names]


def not_a_number(table: Table, name: str, row: int) -> str:
    """Say that a feature's cell is not a finite number. `name` may be one made from a column's."""
    name = name if name in table.columns else name.partition("=")[0]
    name = name if name in table.columns else name.rpartition("[")[0]
    value = table[name].cells[row].as_py()
    shown = "nothing" if value in (None, "") else f'"{value!s:.40}"'
    return (
        f'{table.place(row)}: column "{name}" holds {shown}, which is not a plain finite number. '
        "Mend it or remove the row. If the column is no feature, name those with --features."
    )


def _parse_texts(table: Table, names: Sequence[str]) -> pa.Array:
    """Parse text columns as one array, since a call per column is slow on a wide table."""
    chunks = (chunk for name in names for chunk in table[name].cells.cast(pa.string()).chunks)
    cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()))
    if _decimal_separator(table, names, cells) == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells.cast(pa.float64()).combine_chunks()
    except pa.ArrowInvalid:
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)
    if (place := pc.index(pc.match_substring_regex(cells, f"^{NUMBER}$"), False).as_py()) < 0:
        place = pc.index(pc.match_substring(cells, ","), True).as_py()
    if place >= 0:
        column, row = divmod(place, table.cells.num_rows)
        raise InputError(not_a_number(table, names[column], row))
    return cells.cast(pa.float64()).combine_chunks()


def _decimal_separator(table: Table, names: Sequence[str], cells: pa.ChunkedArray) -> str:
    """Detect the decimal separator of these columns' cells, or raise if it is ambiguous."""
    if table.delimiter != ";" and not pc.any(pc.match_substring(cells, ",")).as_py():
        return "."
    comma, point = (
        pc.index(pc.match_substring_regex(cells, pattern), True).as_py()
        for pattern in ("^[^.]*[0-9],[0-9]", r"[0-9]\.[0-9]")
    )
    place, separator = (comma, ",") if comma >= 0 else (point, ".")
    has_points = point >= 0 or any(map(pa.types.is_floating, table.cells.schema.types))
    as_thousands = pc.match_substring_regex(
        cells.filter(pc.match_substring(cells, separator)),
        rf"^[-+]?[1-9][0-9]{{0,2}}([{separator}][0-9]{{3}})+$",
    )
    if place >= 0 and (pc.all(as_thousands).as_py() or (comma >= 0 and has_points)):
        column, row = divmod(place, table.cells.num_rows)
        raise AmbiguousDecimalSeparatorError(
            f'{table.place(row)}: column "{names[column]}" holds "{cells[place]}", where '
            f'"{separator}" could be a decimal mark or a thousands separator. Save the numbers '
            "with one kind of decimal mark and no separator, or with another number of decimals."
        )
    return separator
