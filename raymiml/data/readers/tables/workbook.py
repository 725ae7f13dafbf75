"""Read a sheet of an Excel workbook as a table."""

import io
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import Any
from xml.etree.ElementTree import ParseError

import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.cells import as_text
from raymiml.data.readers.tables.delimited import make_table
from raymiml.data.readers.tables.header import find_header
from raymiml.data.readers.tables.rows import N_SNIFFED_ROWS, PADDING, CsvRow
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import open_decompressed
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_READ_ERRORS = (
    zipfile.BadZipFile,
    KeyError,
    ParseError,
    OSError,
    TypeError,
    ValueError,
    IndexError,
)


def read_workbook(source: Location, options: ReadOptions, ids: Collection[str] = ()) -> Table:
    """Read the sheet that `options` names, or the only visible one that holds anything."""
    with open_decompressed(source) as file:
        content = file.read()
    try:
        # openpyxl warns of styles and extensions that it would drop on saving.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            rows = _read_rows(content, source, options)
    except InputError:
        raise
    except _READ_ERRORS as error:
        raise InputError(f"{source}: this is not a readable Excel workbook: {error}") from error
    left = min(next(n for n, cell in enumerate(row.cells) if cell) for row in rows)
    width = max(len(row.cells) for row in rows) - left
    limits.require_within(len(rows) * width, limits.MAX_SHEET_CELLS, "cells in a sheet", source)
    rows = [row._replace(cells=(row.cells[left:] + [""] * width)[:width]) for row in rows]
    header = find_header(rows[:N_SNIFFED_ROWS], width, None, source, options, ids)
    rows = [row for row in rows if row.line >= header.below[0].line]
    columns = [pa.chunked_array([cells]) for cells in zip(*(r.cells for r in rows), strict=True)]
    return make_table(source, header, columns, lambda row: f"{source}, row {rows[row].line}")


def _read_rows(content: bytes, source: Location, options: ReadOptions) -> list[CsvRow]:
    """Read a sheet's filled rows as text. A merged cell's value stands in each of its rows."""
    from openpyxl import load_workbook
    from openpyxl.utils import range_boundaries

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        n_bytes = sum(item.file_size for item in archive.infolist())
        limits.require_decompressed(n_bytes, len(content), source)
        sheets = [archive.read(n) for n in archive.namelist() if n.startswith("xl/worksheets/")]
    merged = [r.decode() for xml in sheets for r in re.findall(rb'mergeCell ref="([^"]+)', xml)]
    areas: list[Any] = [range_boundaries(cells) for cells in merged]
    n_merged = sum((x1 - x0 + 1) * (y1 - y0 + 1) for x0, y0, x1, y1 in areas)
    limits.require_within(n_merged, limits.MAX_MERGED_CELLS, "merged cells", source)
    if any(
        re.search(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>', x)
        for x in sheets
    ):
        raise InputError(
            f"{source}: it has formulas whose results were not saved. Open it in a spreadsheet "
            "program and save it again."
        )
    book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    sheet = _pick_sheet(
        [s for s in book.worksheets if next(_filled_rows(s, source), None)], source, options
    )
    rows = {row.line: row for row in _filled_rows(sheet, source)}
    if any(y1 > y0 for _, y0, _, y1 in areas):
        # Only a workbook that is loaded whole says which cells are merged.
        for area in load_workbook(io.BytesIO(content))[sheet.title].merged_cells.ranges:
            top = (
                rows[area.min_row].cells[area.min_col - 1 : area.min_col]
                if area.min_row in rows
                else []
            )
            for line in rows.keys() & range(area.min_row + 1, area.max_row + 1) if top else ():
                rows[line].cells.extend([""] * (area.min_col - len(rows[line].cells)))
                rows[line].cells[area.min_col - 1] = top[0]
    return list(rows.values())


def _pick_sheet(sheets: list[Any], source: Location, options: ReadOptions) -> Any:
    by_name = {sheet.title: sheet for sheet in sheets}
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if options.sheet and (options.sheet in by_name or len(visible) > 1):
        require_names([options.sheet], by_name, source, "filled sheet")
        return by_name[options.sheet]
    if not visible:
        raise InputError(f"{source}: the workbook is empty.")
    if len(visible) > 1:
        readings = [Reading(f'the sheet "{s.title}"', {"sheet": s.title}) for s in visible]
        raise ambiguity(f"{source}: the workbook has several sheets.", readings, options)
    return visible[0]


def _filled_rows(sheet: Any, source: Location) -> Iterator[CsvRow]:
    # The size that a sheet declares is often wrong.
    sheet.reset_dimensions()
    n_cells = 0
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        n_cells += 1 + len(values)
        limits.require_within(n_cells, limits.MAX_SHEET_CELLS, "cells in a sheet", source)
        cells = [as_text(value).strip(PADDING) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield CsvRow(line, 0, cells)
