"""Feature columns as numbers, whichever decimal mark they were saved with."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import InputError
from raymiml.data.readers.tables.table import Table

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")

_NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"
_DRESSED = re.compile(r"[^\w]{0,3}\d([\d.,'\u2019\s]*\d)?([eE][-+]?\d+)?(\.|\s?[^\d\s.]{0,4})")


class UnclearMarkError(InputError):
    """These rows do not show their decimal mark, though others of the file might."""


def is_number(text: str) -> bool:
    return re.fullmatch(_NUMBER, text) is not None


def holds_numbers(table: Table, name: str) -> bool:
    """Most of what the column holds is meant as a number. The rest is refused when it is read."""
    kind = table.cells[name].type
    if _is_numeric(kind):
        return True
    if pa.types.is_temporal(kind) or pa.types.is_nested(kind):
        return False
    texts = [text for text in table.sample(name) if text.lower() not in MISSING]
    return 2 * sum(bool(_DRESSED.fullmatch(text)) for text in texts) >= max(len(texts), 1)


def _is_numeric(kind: pa.DataType) -> bool:
    tests = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(kind) for test in tests)


def number_columns(table: Table, names: Sequence[str]) -> list[pa.ChunkedArray]:
    texts = {n: table.cells[n].cast("str") for n in names if not _is_numeric(table.cells[n].type)}
    has_commas = _decimal_mark(table, texts) == ","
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
            is_good = pc.match_substring_regex(column, f"^{_NUMBER}$")
            raise not_a_number(table, name, max(0, pc.index(is_good, False).as_py())) from None
        if column.null_count:
            raise not_a_number(table, name, pc.index(column.is_null(), True).as_py())
        columns.append(column)
    return columns


def not_a_number(table: Table, name: str, row: int) -> InputError:
    value = table.cells[name][row].as_py()
    shown = "nothing" if value in (None, "") else f'"{value!s:.40}"'
    return InputError(
        f'{table.place(row)}: column "{name}" holds {shown}, which is not a plain finite number. '
        "Mend it or remove the row. If the column is no feature, name those with --features."
    )


def _decimal_mark(table: Table, texts: dict[str, pa.ChunkedArray]) -> str:
    def first(pattern: str) -> tuple[str, int] | None:
        rows = ((n, pc.index(pc.match_substring_regex(c, pattern), True)) for n, c in texts.items())
        return next(((name, row.as_py()) for name, row in rows if row.as_py() >= 0), None)

    def is_grouped(mark: str) -> bool:
        """Every cell with this mark would also do as a whole number in groups of three."""
        marked = (column.filter(pc.match_substring(column, mark)) for column in texts.values())
        pattern = rf"^[-+]?[1-9][0-9]{{0,2}}([{mark}][0-9]{{3}})+$"
        return all(
            pc.all(pc.match_substring_regex(c, pattern), min_count=0).as_py() for c in marked
        )

    has_comma = any(pc.any(pc.match_substring(column, ",")).as_py() for column in texts.values())
    if not has_comma and table.delimiter != ";":
        return "."
    comma, point = first("^[^.]*[0-9],[0-9]"), first(r"[0-9]\.[0-9]")
    has_points = point or any(pa.types.is_floating(kind) for kind in table.cells.schema.types)
    found, mark = (comma, ",") if comma else (point, ".")
    if found and (is_grouped(mark) or (comma and has_points)):
        name, row = found
        raise UnclearMarkError(
            f'{table.place(row)}: column "{name}" holds "{texts[name][row]}", where "{mark}" could '
            "be a decimal mark or a thousands separator. Save the numbers with one kind of decimal "
            "mark and no separator, or with another number of decimals."
        )
    return mark
