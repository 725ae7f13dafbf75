"""Recognise Label Studio's exports: its full JSON, and the flat forms JSON-MIN and CSV."""

import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from raymiml.data.readers.file_kinds import SAMPLE_FILES
from raymiml.data.readers.labels.name_cells import names_in
from raymiml.data.readers.tables.table import Table

_BOOKKEEPING = ("annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
# What Label Studio's server puts before a file that was uploaded, or that it serves from a folder.
_SERVER_PREFIX = re.compile(r"^(https?://[^/]+)?/data/(local-files/\?d=)?")


def flatten_tasks(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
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


def recognise(table: Table) -> Table:
    """Give a flat export's columns their roles. Any other table is returned as it is."""
    if not {"annotation_id", "annotator", "id"} <= table.columns.keys():
        return table
    known = {name: "carried" for name in table.names if name.startswith(_BOOKKEEPING)}
    texts = [c for name, c in table.columns.items() if name not in known and c.is_text]
    paths = [column for column in texts if any(map(SAMPLE_FILES.has_name, column.sample))]
    if len(paths) != 1:
        return table
    others = [column for column in texts if column not in paths]
    labels = [c for c in others if any(text.startswith(("{", "[")) for text in c.sample)] or others
    names = [
        unquote(_SERVER_PREFIX.sub("", n)) if _SERVER_PREFIX.match(n) else n
        for n in table.texts(paths[0].name)
    ]
    cells = table.cells.set_column(table.names.index(paths[0].name), paths[0].name, pa.array(names))
    if len(labels) == 1:
        known[labels[0].name] = "labels"
        # One choice stands bare, and may hold any character.
        codes, choices = labels[0].factorized
        quoted = [
            c if c.startswith(("{", "[")) or c in ("", "?") else json.dumps([c]) for c in choices
        ]
        place = table.names.index(labels[0].name)
        is_open = pc.equal(table.cells["annotation_id"].cast(pa.string()), "")
        marks = pc.if_else(is_open, "?", pa.array(quoted).take(codes))
        cells = cells.set_column(place, labels[0].name, marks)
    known[paths[0].name] = "path"
    return replace(table, cells=cells, known=known, has_foreign_paths=True)
