"""Open JSON, a workbook or any other file of rows, with the roles that its export gives it."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core import limits
from raymiml.core.errors import InputError, refusing
from raymiml.data.readers.file_search import SAMPLE_FILES
from raymiml.data.readers.hugging_face import with_class_names
from raymiml.data.readers.labels.label_cells import names_in
from raymiml.data.readers.options import (
    JSON_SUFFIXES,
    OTHER_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Reading,
    ReadOptions,
    ambiguity,
    has_suffix,
    require_names,
)
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.cells import as_text
from raymiml.data.readers.tables.delimited import (
    N_SNIFFED_ROWS,
    PADDING,
    CsvRow,
    find_header,
    make_table,
    read_text_table,
)
from raymiml.data.readers.tables.table import Table, text_cells
from raymiml.storage.documents import open_decompressed, parquet_table, parse_json, read_text
from raymiml.storage.location import Location

_BOOKKEEPING = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
# What Label Studio's server puts before a file that was uploaded, or that it serves from a folder.
_SERVER_PREFIX = re.compile(r"^(https?://[^/]+)?/data/(local-files/\?d=)?")
_READ_ERRORS = (zipfile.BadZipFile, ParseError, LookupError, OSError, TypeError, ValueError)
_UNSAVED_FORMULA = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')


def open_table(source: Location, options: ReadOptions, ids: Collection[str] = ()) -> Table:
    """Read Parquet, JSON, a workbook, or else delimited text. `ids` may stand in its first row."""
    if has_suffix(source.name, ".parquet"):
        cells = with_class_names(parquet_table(source), source, options)
        table = Table.of(cells, str(source), source.parent)
    elif has_suffix(source.name, JSON_SUFFIXES):
        table = records_table(load_json(source), source)
    elif has_suffix(source.name, WORKBOOK_SUFFIXES):
        table = _read_workbook(source, options, ids)
    elif has_suffix(source.name, OTHER_SUFFIXES):
        raise InputError(f"{source}: a table's labels come in a table, or in a folder of them.")
    else:
        table = read_text_table(source, options, ids)
    return recognise_export(table, source)


def recognise_export(table: Table, source: Location) -> Table:
    return raven.with_own_recording(raven.recognise(_recognise_label_studio(table)), source.name)


def load_json(source: Location) -> Any:
    """Parse a file of JSON or JSON Lines, refusing repeated keys and dropping COCO's outlines."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        item = dict(pairs)
        if len(item) < len(pairs):
            keys = [key for key, _ in pairs]
            raise ValueError(f'the key "{max(keys, key=keys.count)}" is given twice in one object')
        item.pop("segmentation", None)
        return item

    text = read_text(source)
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
    is_lines = len(lines) > 1 and all(line[0] + line[-1] == "{}" for _, line in lines[:2])
    if not is_lines and has_suffix(source.name, ".json"):
        return parse_json(text, source, object_pairs_hook=build_object)
    return [parse_json(x, f"{source}, line {n}", object_pairs_hook=build_object) for n, x in lines]


def records_table(content: Any, source: Location) -> Table:
    """Make a table of a list of objects, or of an object that maps names to labels."""
    if isinstance(content, dict):
        lists = [v for v in content.values() if isinstance(v, list) and v and type(v[0]) is dict]
        is_wrapper = len(lists) == 1 and sum(isinstance(v, list) for v in content.values()) == 1
        content = lists[0] if is_wrapper else [_keyed(*item) for item in content.items()]
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise InputError(
            f"{source}: this is no COCO file, no list of objects with one for each sample, and no "
            "object that gives each sample's name its labels."
        )
    records = [dict(_flatten(record)) for record in _flatten_tasks(content)]
    keys = list(dict.fromkeys(key for record in records for key in record))
    limits.require_numbers(8 * len(keys) * len(records), source)
    cells = text_cells({key: _as_cells(records, key) for key in keys}, source)
    table = Table.of(cells, str(source), source.parent)
    # Among FiftyOne's own samples, the tags name splits and the like.
    has_fields = any(key.endswith((".label", ".classifications", ".detections")) for key in keys)
    known = {"tags": "carried"} if has_fields and {"filepath", "tags"} <= set(keys) else {}
    return table.with_known(known, place=lambda row: f"{source}, record {row + 1}")


def _keyed(name: str, value: Any) -> dict[str, Any]:
    labels = "?" if value is None else value
    return {"id": name} | (value if isinstance(value, dict) else {"labels": labels})


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a record's values, with those of an inner object as `outer.inner`."""
    for key, value in record.items():
        if isinstance(value, dict) and "choices" not in value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _as_cells(records: list[dict[str, Any]], key: str) -> list[str]:
    """List a key's values as CSV would. Among lists, a null is not checked, and no empty list."""
    values = [record.get(key, "") for record in records]
    null = "?" if any(isinstance(value, list) for value in values) else ""
    values = [null if value is None else value for value in values]
    return [json.dumps(v) if isinstance(v, list | dict) else as_text(v) for v in values]


def _flatten_tasks(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn the full export's tasks into a record per annotation. Other records stay as they are."""
    if not all(isinstance(task.get("data"), dict) and "annotations" in task for task in records):
        return records
    flat = []
    for task in records:
        kept = [a for a in _objects(task["annotations"]) if not a.get("was_cancelled")]
        for annotation in kept or [{}]:
            values = [result.get("value") for result in _objects(annotation.get("result"))]
            keys = re.compile(r"choices|taxonomy|\w*labels")
            names = [v[key] for v in _objects(values) for key in v if keys.fullmatch(key)]
            user = annotation.get("completed_by")
            user = user.get("email") or user.get("id") if isinstance(user, dict) else user
            record = {"annotation_id": annotation.get("id"), "annotator": user}
            labels = json.dumps(names_in(names)) if annotation else "?"
            flat.append({"id": task.get("id"), **task["data"], "labels": labels, **record})
    return flat


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _recognise_label_studio(table: Table) -> Table:
    """Give the columns of Label Studio's flat exports their roles. Others stay as they are."""
    if not {"annotation_id", "annotator", "id"} <= table.columns.keys():
        return table
    known = {name: "carried" for name in table.names if name.startswith(_BOOKKEEPING)}
    texts = [column for column in table.apart_from(*known) if column.is_text]
    paths = [column.name for column in texts if any(map(SAMPLE_FILES.has_name, column.sample))]
    if len(paths) != 1:
        return table
    others = [column for column in texts if column.name not in paths]
    labels = [c for c in others if any(text.startswith(("{", "[")) for text in c.sample)] or others
    names = (_SERVER_PREFIX.subn("", name) for name in table.texts(paths[0]))
    table = table.with_column(paths[0], [unquote(name) if found else name for name, found in names])
    if len(labels) == 1:
        # One choice stands bare, and may hold any character.
        lists = labels[0].map(lambda c: c if c[:1] in "{[" or c == "?" else json.dumps([c]), object)
        is_open = pc.equal(table.cells["annotation_id"].cast(pa.string()), "")
        table = table.with_column(labels[0].name, pc.if_else(is_open, "?", pa.array(lists)))
        known[labels[0].name] = "labels"
    return replace(table, known=known | {paths[0]: "path"}, has_foreign_paths=True)


def _read_workbook(source: Location, options: ReadOptions, ids: Collection[str] = ()) -> Table:
    """Read the sheet that `options` names, or the only visible one that holds anything."""
    with open_decompressed(source) as file:
        content = file.read()
    readable = refusing(f"{source}: this is not a readable Excel workbook", "", *_READ_ERRORS)
    # openpyxl warns of styles and extensions that it would drop on saving.
    with readable, warnings.catch_warnings(action="ignore", category=UserWarning):
        rows = _read_rows(content, source, options)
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
    if any(map(_UNSAVED_FORMULA.search, sheets)):
        mend = "Open it in a spreadsheet program and save it again."
        raise InputError(f"{source}: it has formulas whose results were not saved. {mend}")
    book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    sheet = _pick_sheet(book, source, options)
    rows = {row.line: row for row in _filled_rows(sheet, source)}
    if any(y1 > y0 for _, y0, _, y1 in areas):
        # Only a workbook that is loaded whole says which cells are merged.
        for area in load_workbook(io.BytesIO(content))[sheet.title].merged_cells.ranges:
            x, top, _, bottom = area.bounds
            if top in rows and len(rows[top].cells) >= x:
                for line in rows.keys() & range(top + 1, bottom + 1):
                    rows[line].cells.extend([""] * (x - len(rows[line].cells)))
                    rows[line].cells[x - 1] = rows[top].cells[x - 1]
    return list(rows.values())


def _pick_sheet(book: Any, source: Location, options: ReadOptions) -> Any:
    by_name = {s.title: s for s in book.worksheets if next(_filled_rows(s, source), None)}
    visible = [sheet for sheet in by_name.values() if sheet.sheet_state == "visible"]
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
