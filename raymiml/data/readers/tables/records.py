"""Read JSON and JSON Lines as a table with a row per record."""

import json
from collections.abc import Iterator
from typing import Any

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.readers.tables import label_studio
from raymiml.data.readers.tables.cells import as_text
from raymiml.data.readers.tables.table import Table, text_cells
from raymiml.storage.documents import parse_json, read_text, uncompressed_name
from raymiml.storage.location import Location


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
    if not is_lines and uncompressed_name(source.name).lower().endswith(".json"):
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
    records = [dict(_flatten(record)) for record in label_studio.flatten_tasks(content)]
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
    """List a key's values as text. Among lists, a null is not checked and not an empty list."""
    values = [record.get(key, "") for record in records]
    null = "?" if any(isinstance(value, list) for value in values) else ""
    return [null if value is None else _as_cell(value) for value in values]


def _as_cell(value: Any) -> str:
    """Write a value as a CSV file would hold it."""
    return json.dumps(value) if isinstance(value, list | dict) else as_text(value)
