"""Read feature columns as a matrix: numbers, vectors in one cell, or nominal values."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.data import checks
from raymiml.data.label_lists import in_natural_order, spelling_key
from raymiml.data.readers.bag_rows import RowGrouping
from raymiml.data.readers.tables.cells import (
    MISSING,
    NUMBER,
    VECTOR_SEPARATOR,
    VECTOR_WRAPPING,
    Column,
    is_numeric_type,
)
from raymiml.data.readers.tables.table import Table, expand_vectors

_NUMBERS_PER_BATCH, _MIN_ROWS_PER_BATCH = 2**18, 256
_BOOLEANS = {"true": 1.0, "false": 0.0}


def feature_columns(
    table: Table, names: Sequence[str], nominal: set[str], expected: Collection[str] = ()
) -> pa.Table:
    """Convert the features to columns of floats, with NaN or null for a gap.

    expected: the features that a model knows.
    """
    numeric = [name for name in names if name not in nominal and table[name].is_numeric]
    numbers = dict(zip(numeric, number_columns(table, numeric), strict=True))
    columns: dict[str, Any] = {}
    for name in names:
        if name in numbers:
            columns[name] = numbers[name]
        elif table[name].number_lists or table[name].is_nested:
            columns |= expand_vectors(name, _parse_vectors(table, name), table.source)
        elif name in nominal:
            n_values = len(columns) + len(table[name].distinct)
            limits.require_numbers(table.cells.num_rows * n_values, table.source)
            columns |= _one_hot(table[name], set(expected))
        else:
            columns[name] = table[name].map(lambda text: _BOOLEANS.get(text.lower(), np.nan))
    if not columns:
        raise InputError(f"{table.source}: the columns of the features are empty.")
    return pa.table(columns)


def _one_hot(column: Column, expected: set[str]) -> dict[str, np.ndarray]:
    """Give a 0/1 column per value, in its commonest spelling unless a model knows another."""
    codes, texts = column.factorized
    by_count = np.bincount(codes).argsort(kind="stable")
    commonest = {spelling_key(texts[n]): texts[n] for n in by_count}
    spelled = [t if f"{column.name}={t}" in expected else commonest[spelling_key(t)] for t in texts]
    values = np.array(spelled, dtype=object)
    gaps = np.where((values == "")[codes], np.float32(np.nan), np.float32(0))
    names = in_natural_order(set(spelled) - {""})
    return {f"{column.name}={name}": (values == name)[codes] + gaps for name in names}


def _parse_vectors(table: Table, name: str) -> pa.ChunkedArray:
    """Parse cells such as "[0.1, 0.2]" as lists of floats. An empty cell gives null."""
    lists = table[name].cells
    if not table[name].is_nested:
        texts = pc.replace_substring_regex(lists.cast(pa.string()), VECTOR_WRAPPING, "")
        if (row := pc.index(pc.match_substring(texts, "..."), True).as_py()) >= 0:
            raise InputError(
                f'{table.place(row)}: the vector in "{name}" is cut short with "...", as NumPy '
                "prints a long array. Save it as a list, or save the table as Parquet."
            )
        is_missing = pc.is_in(pc.utf8_lower(texts), pa.array(MISSING))
        lists = pc.split_pattern_regex(pc.if_else(is_missing, None, texts), VECTOR_SEPARATOR)
    try:
        return lists.cast(pa.list_(pa.float64()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f'{table.source}: "{name}" holds more than numbers: {error}.') from error


def feature_matrix(
    numbers: pa.Table, grouping: RowGrouping, table: Table
) -> tuple[np.ndarray, bool]:
    """Copy the columns into one matrix with its rows sorted by sample, and tell if it has gaps.

    It is filled in blocks that fit the processor's cache.
    """
    is_float32 = all(kind == pa.float32() for kind in numbers.schema.types)
    matrix = np.empty(numbers.shape, dtype=np.float32 if is_float32 else np.float64)
    target = np.empty_like(grouping.order)
    target[grouping.order] = np.arange(len(target))
    in_order = bool((np.diff(grouping.sample_of_row) >= 0).all())

    def fill(rows: slice) -> bool:
        start, has_gaps = rows.start, False
        for batch in numbers.slice(start, rows.stop - start).to_batches():
            block = batch.to_tensor(null_to_nan=True).to_numpy()
            batch_rows = slice(start, start + len(batch))
            if not checks.in_range(block):
                has_gaps = True
                for row, column in np.argwhere(abs(block) > checks.MAX_MAGNITUDE)[:1]:
                    raise InputError(not_a_number(table, numbers.column_names[column], start + row))
            matrix[batch_rows if in_order else target[batch_rows]] = block
            start = batch_rows.stop
        return has_gaps

    n_rows = max(_MIN_ROWS_PER_BATCH, _NUMBERS_PER_BATCH // matrix.shape[1])
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return matrix, any(list(pool.map(fill, batch_slices(len(matrix), n_rows))))


class AmbiguousDecimalSeparatorError(InputError):
    """These rows do not show their decimal separator, though others of the file might."""


def number_columns(table: Table, names: Sequence[str]) -> list[pa.ChunkedArray | pa.Array]:
    """Convert columns to floats, with null for a gap. Any other text is refused."""
    texts = [name for name in names if not is_numeric_type(table[name].cells.type)]
    parsed, n_rows = _parse_texts(table, texts), table.cells.num_rows
    columns = {name: parsed.slice(n * n_rows, n_rows) for n, name in enumerate(texts)}
    found = (columns.get(name, table[name].cells) for name in names)
    floats = pa.float32(), pa.float64()
    return [own if own.type in floats else own.cast(pa.float64(), safe=False) for own in found]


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
    is_plain = pc.match_substring_regex(cells, f"^{NUMBER.pattern}$")
    if (place := pc.index(is_plain, False).as_py()) < 0:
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
