"""`read_dataset`: pick the reader for a file."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData
from raymiml.data.readers import native
from raymiml.data.readers.annotations.coco import read_coco
from raymiml.data.readers.annotations.voc import read_voc, voc_root
from raymiml.data.readers.annotations.yolo import read_yolo, yolo_config
from raymiml.data.readers.arff.reader import read_arff
from raymiml.data.readers.digits import DEMO_PREFIX, read_demo
from raymiml.data.readers.matlab.reader import read_mat
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.picture_paths import read_picture_folder
from raymiml.data.readers.tables.delimited import read_text_table
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.table import Table
from raymiml.storage.documents import plain_name
from raymiml.storage.location import Location, PathLike
from raymiml.storage.parquet import parquet_table


def from_arrow(cells: pa.Table, options: ReadOptions, source: str, folder: Location) -> LabeledData:
    if native.is_native(cells.schema, options):
        return native.from_table(cells, options, source, folder)
    return read_table(Table.of(cells, source, folder), options)


def _read_parquet(source: Location, options: ReadOptions) -> LabeledData:
    return from_arrow(parquet_table(source), options, str(source), source.parent)


def _read_delimited(source: Location, options: ReadOptions) -> LabeledData:
    if root := voc_root(source):
        return read_voc(source, root, options)
    as_text = filter(None, [options.id, options.group, *(options.labels or ())])
    return read_table(read_text_table(source, list(as_text)), options)


def _read_folder(source: Location, options: ReadOptions) -> LabeledData:
    if root := voc_root(source):
        return read_voc(source, root, options)
    if config := yolo_config(source):
        return read_yolo(config, options, source)
    return read_picture_folder(source, options)


_READERS: dict[str, Callable[[Location, ReadOptions], LabeledData]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _read_delimited),
    ".parquet": _read_parquet,
    ".arff": read_arff,
    ".mat": read_mat,
    ".json": read_coco,
    **dict.fromkeys((".yaml", ".yml"), read_yolo),
}
_LABEL_FILES = (".xml", *_READERS)


def read_dataset(
    path: Any,
    labels: PathLike | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    id: str | None = None,
    group: str | None = None,
) -> LabeledData:
    """Read a file or URI, or a pandas or Arrow table.

    labels: a second file that names the labels, or the names of label columns or variables.
    features, id, group: the columns or variables that hold these, where it is not evident.
    """
    return read_with(path, read_options(labels, features, id, group))


def read_options(
    labels: Any = None, features: Any = None, id: str | None = None, group: str | None = None
) -> ReadOptions:
    label_file = Location.of(labels) if is_label_file(labels) else None
    return ReadOptions(
        label_file, None if label_file else _names(labels), _names(features), id, group
    )


def read_with(path: Any, options: ReadOptions) -> LabeledData:
    if not isinstance(path, str | os.PathLike):
        return from_arrow(_as_table(path), options, "the table", Location.of("."))
    if os.fspath(path).startswith(DEMO_PREFIX):
        options.refuse_all(path, "demo data")
        return read_demo(os.fspath(path))
    source = Location.of(path)
    for ending, reader in _READERS.items():
        if plain_name(source.name).lower().endswith(ending):
            return reader(source, options)
    if source.is_dir():
        return _read_folder(source, options)
    source.open().close()
    raise InputError(
        f"{source}: raymiml reads files whose names end in {listing(_READERS)}. Save a "
        "spreadsheet as CSV."
    )


def is_label_file(labels: object) -> bool:
    if isinstance(labels, str):
        return plain_name(labels.lower().partition("?")[0]).endswith(_LABEL_FILES)
    return isinstance(labels, os.PathLike)


def _names(given: Any) -> list[str] | None:
    if given is None:
        return None
    return [given] if isinstance(given, str) else [str(name) for name in given]


def _as_table(table: Any) -> pa.Table:
    try:
        return table if isinstance(table, pa.Table) else pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"read_dataset takes a path, or a pandas or Arrow table, and cannot make a table of "
            f"this {type(table).__name__}: {error}"
        ) from error
