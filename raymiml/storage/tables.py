"""Write result tables as Parquet, or as CSV in which a user's text stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raymiml.core.credentials import without_credentials
from raymiml.core.errors import InputError
from raymiml.storage.location import Location

# Text that already starts as a guarded one does gets a further apostrophe, so that it reads back.
_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@])")
# The columns in which the tables that raymiml writes hold a user's names, and where a name starts.
_NAME_STARTS = {"id": "^", "label": "^", "annotator": "^", "labels": '^|;|"'}
_PLAIN_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def check_table_name(target: Location) -> None:
    """Raise unless the name ends in .csv or .parquet."""
    if not target.name.lower().endswith((".csv", ".parquet")):
        raise InputError(f"{target}: the name must end in .csv or .parquet, to say which to write.")


def write_table(target: Location, table: pa.Table) -> None:
    """Write a table atomically, in the format that its name ends in."""
    with table_writer(target) as write:
        write(table)


@contextmanager
def table_writer(target: Location) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows. The file appears only if the block does not raise."""
    check_table_name(target)
    with target.writing() as stream, ExitStack() as stack:
        parquet = None

        def write(table: pa.Table) -> None:
            nonlocal parquet
            if target.name.lower().endswith(".parquet"):
                parquet = parquet or stack.enter_context(pq.ParquetWriter(stream, table.schema))
                parquet.write_table(table_without_credentials(table))
                return
            if not stream.tell():
                stream.write(csv_lines([table.column_names]))
            for batch in table.to_batches(max_chunksize=4096):
                stream.write(csv_lines(zip(*(c.to_pylist() for c in batch.columns), strict=True)))

        yield write


def table_without_credentials(table: pa.Table) -> pa.Table:
    """Remove the credentials of the URIs in a table's columns of text."""
    for number, field in enumerate(table.schema):
        if field.type not in (pa.string(), pa.large_string()):
            continue
        if pc.any(pc.match_substring(table[number], "://")).as_py():
            cells = [cell and without_credentials(cell) for cell in table[number].to_pylist()]
            table = table.set_column(number, field, pa.array(cells, field.type))
    return table


def csv_lines(rows: Any, delimiter: str = ",") -> bytes:
    """Format rows as CSV, with a guard before text that a spreadsheet would run."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [_escape_cell(value) for value in row] for row in rows
    )
    return text.getvalue().encode()


def without_guard(text: str) -> str:
    """Remove all apostrophes before text that looks like a formula, as `csv_lines` puts one."""
    return text.lstrip("'") if _FORMULA.match(text) else text


def without_guards(cells: pa.Table) -> pa.Table:
    """Undo the guards of `csv_lines`, in the columns of ids and labels of a table that was read."""
    for number, field in enumerate(cells.schema):
        if (start := _NAME_STARTS.get(field.name.lower())) and field.type == pa.string():
            guarded = f"({start})'({_FORMULA.pattern})"
            if pc.any(pc.match_substring(cells[number], "'")).as_py():
                plain = pc.replace_substring_regex(cells[number], guarded, r"\1\2")
                cells = cells.set_column(number, field, plain)
    return cells


def _escape_cell(value: Any) -> Any:
    """Join a list with semicolons, and escape text that a spreadsheet would run as a formula."""
    if isinstance(value, list):
        # Spreadsheets that split on semicolons would make a cell of each name, so guard each.
        joined = io.StringIO()
        csv.writer(joined, delimiter=";", lineterminator="").writerow(map(_escape_cell, value))
        return joined.getvalue()
    if not isinstance(value, str):
        return value
    is_formula = _FORMULA.match(value) and not _PLAIN_NUMBER.fullmatch(value)
    return ("'" if is_formula else "") + without_credentials(value)
