"""`read_dataset`: pick the reader for a file."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from raymiml.data.arff import read_arff
from raymiml.data.coco import read_coco
from raymiml.data.dataset import LabeledData
from raymiml.data.digits import DEMO_PREFIX, read_demo
from raymiml.data.mat import read_mat
from raymiml.data.native import from_table, read_parquet
from raymiml.data.options import ReadOptions
from raymiml.data.picture_list import read_picture_folder, read_picture_list
from raymiml.errors import InputError, listing
from raymiml.storage.location import Location, PathLike

_READERS: dict[str, Callable[[Location, ReadOptions], LabeledData]] = {
    ".parquet": read_parquet,
    ".arff": read_arff,
    ".mat": read_mat,
    ".csv": read_picture_list,
    ".tsv": read_picture_list,
    ".json": read_coco,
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
    label_file = Location.of(labels) if is_label_file(labels) else None  # type: ignore[arg-type]
    options = ReadOptions(
        label_file, None if label_file else _names(labels), _names(features), id, group
    )
    if not isinstance(path, str | os.PathLike):
        return from_table(_as_table(path), options, "the table", Location.of("."))
    if os.fspath(path).startswith(DEMO_PREFIX):
        options.refuse_all(path, "demo data")
        return read_demo(os.fspath(path))
    source = Location.of(path)
    if source.is_dir() and not source.name.lower().endswith(tuple(_READERS)):
        return read_picture_folder(source, options)
    for ending, reader in _READERS.items():
        if source.name.lower().endswith(ending):
            return reader(source, options)
    source.open().close()
    raise InputError(f"{source}: raymiml reads files whose names end in {listing(_READERS)}.")


def is_label_file(labels: object) -> bool:
    if isinstance(labels, str):
        return labels.lower().partition("?")[0].endswith(_LABEL_FILES)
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
