"""Parse feature columns as numbers, with a point or a comma as the decimal separator."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import InputError
from raymiml.data.readers.tables.table import Table

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")

_NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"
_NUMBER_LIKE = re.compile(r"[^\w]{0,3}\d([\d.,'\u2019\s]*\d)?([eE][-+]?\d+)?(\.|\s?[^\d\s.]{0,4})")


class AmbiguousDecimalSeparatorError(InputError):
    """These rows do not show their decimal separator, though others of the file might."""


def is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def holds_numbers(table: Table, name: str) -> bool:
    """Tell whether most of a column is meant as numbers. The rest is refused when it is read.

    A number counts even with a unit, a currency, brackets, grouped digits or a typeset minus.
    """
    data_type = table.cells[name].type
    if _is_numeric(data_type):
        return True
    if pa.types.is_temporal(data_type) or pa.types.is_nested(data_type):
        return False
    texts = [text for text in table.sample(name) if text.lower() not in MISSING]
    return 2 * sum(bool(_NUMBER_LIKE.fullmatch(text)) for text in texts) >= max(len(texts), 1)


def _is_numeric(data_type: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(data_type) for test in tests)


def number_columns(table: Table, names: Sequence[str]) -> list[pa.ChunkedArray]:
    """Convert columns to floats, refusing any cell that is not a plain number."""
    texts = {n: table.cells[n].cast("str") for n in names if not _is_numeric(table.cells[n].type)}
    has_commas = _decimal_separator(table, texts) == ","
    columns = []
    for name in names:
        column = texts.get(name, table.cells[name])
        if name in texts:
            column = pc.utf8_trim_whitespace(column)
            column = pc.replace_substring(column, ",", ".") if has_commas else column
        try:
            if column.type != pa.float32():
                column = column.cast(pa.float64(), safe=False)
        except pa.ArrowInvalid:
            is_valid = pc.match_substring_regex(column, f"^{_NUMBER}$")
            raise not_a_number(table, name, max(0, pc.index(is_valid, False).as_py())) from None
        if column.null_count:
            raise not_a_number(table, name, pc.index(column.is_null(), True).as_py())
        columns.append(column)
    return columns


def not_a_number(table: Table, name: str, row: int) -> InputError:
    """Build the error for a feature cell that is not a finite number."""
    value = table.cells[name][row].as_py()
    shown = "nothing" if value in (None, "") else f'"{value!s:.40}"'
    return InputError(
        f'{table.place(row)}: column "{name}" holds {shown}, which is not a plain finite number. '
        "Mend it or remove the row. If the column is no feature, name those with --features."
    )


def _decimal_separator(table: Table, texts: dict[str, pa.ChunkedArray]) -> str:
    """Detect the decimal separator of these text columns, or raise if it is ambiguous."""

    def find_first(pattern: str) -> tuple[str, int] | None:
        """Find the column and the row of the first cell that matches."""
        rows = ((n, pc.index(pc.match_substring_regex(c, pattern), True)) for n, c in texts.items())
        return next(((name, row.as_py()) for name, row in rows if row.as_py() >= 0), None)

    def could_group_thousands(separator: str) -> bool:
        """Tell whether every cell with this separator would also do as grouped thousands."""
        matching = (c.filter(pc.match_substring(c, separator)) for c in texts.values())
        pattern = rf"^[-+]?[1-9][0-9]{{0,2}}([{separator}][0-9]{{3}})+$"
        return all(
            pc.all(pc.match_substring_regex(c, pattern), min_count=0).as_py() for c in matching
        )

    has_comma = any(pc.any(pc.match_substring(column, ",")).as_py() for column in texts.values())
    if not has_comma and table.delimiter != ";":
        return "."
    comma, point = find_first("^[^.]*[0-9],[0-9]"), find_first(r"[0-9]\.[0-9]")
    has_points = point or any(map(pa.types.is_floating, table.cells.schema.types))
    found, separator = (comma, ",") if comma else (point, ".")
    if found and (could_group_thousands(separator) or (comma and has_points)):
        name, row = found
        raise AmbiguousDecimalSeparatorError(
            f'{table.place(row)}: column "{name}" holds "{texts[name][row]}", where "{separator}" '
            "could be a decimal mark or a thousands separator. Save the numbers with one kind of "
            "decimal mark and no separator, or with another number of decimals."
        )
    return separator
