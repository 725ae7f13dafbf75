"""Pick the reader for a file, folder or table. `read_dataset` is the public entry."""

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
from raymiml.storage.documents import uncompressed_name
from raymiml.storage.location import Location, PathLike
from raymiml.storage.parquet import parquet_table


def from_arrow(cells: pa.Table, options: ReadOptions, source: str, folder: Location) -> LabeledData:
    """Read an Arrow table, in the native layout or with a column per feature."""
    if native.is_native(cells.schema, options):
        return native.from_table(cells, options, source, folder)
    return read_table(Table.of(cells, source, folder), options)


def _read_parquet(source: Location, options: ReadOptions) -> LabeledData:
    return from_arrow(parquet_table(source), options, str(source), source.parent)


def _read_delimited(source: Location, options: ReadOptions) -> LabeledData:
    """Read a CSV, TSV or text file, which may also be an image list of PASCAL VOC."""
    if root := voc_root(source):
        return read_voc(source, root, options)
    text_columns = filter(None, [options.id, options.group, *(options.labels or ())])
    return read_table(read_text_table(source, list(text_columns)), options)


def _read_folder(source: Location, options: ReadOptions) -> LabeledData:
    """Read a folder as PASCAL VOC, as YOLO, or else as unlabelled pictures."""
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


def read_dataset(
    path: Any,
    labels: PathLike | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    id: str | None = None,
    group: str | None = None,
) -> LabeledData:
    """Read bags, vectors or pictures, with their labels, from a file or a table.

    Parameters
    ----------
    path : str, path-like, pandas.DataFrame, pyarrow.Table or dict of columns
        A file, folder or URI, a table in memory, or "demo:bags". A file's suffix gives its format:
        CSV or TSV, Parquet, ARFF, MAT, COCO's JSON or YOLO's YAML. A folder holds PASCAL VOC, a
        YOLO data set, or pictures without labels.
    labels : str, path-like or sequence of str, optional
        A second file that names the labels, or the names of the label columns or variables.
    features : str or sequence of str, optional
        The columns or variables that hold the features, where that is not evident.
    id : str, optional
        The column or variable of sample ids. Rows of features with the same id form a bag.
    group : str, optional
        The column or variable of groups. A group's samples stay on one side of a split.

    Returns
    -------
    LabeledData
        The samples, their labels if the source has any, and the names of both.

    Raises
    ------
    InputError
        If the source is malformed, or can be read in more than one way.

    Examples
    --------
    >>> from raymiml import read_dataset
    >>> columns = {
    ...     "bag": ["dawn", "dawn", "dusk"],
    ...     "pitch": [0.5, 2.5, 1.5],
    ...     "owl": [0, 0, 1],
    ...     "wren": [1, 1, 0],
    ... }
    >>> data = read_dataset(columns, labels=["owl", "wren"])
    >>> [bag.shape for bag in data.X]
    [(2, 1), (1, 1)]
    >>> data.Y.tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return read_with(path, read_options(labels, features, id, group))


def read_options(
    labels: Any = None, features: Any = None, id: str | None = None, group: str | None = None
) -> ReadOptions:
    """Collect the keywords of `read_dataset` as `ReadOptions`."""
    label_file = Location.of(labels) if is_label_file(labels) else None
    names = None if label_file else _as_name_list(labels)
    return ReadOptions(label_file, names, _as_name_list(features), id, group)


def read_with(path: Any, options: ReadOptions) -> LabeledData:
    """Read a path or table as `read_dataset` does, given `ReadOptions`."""
    if not isinstance(path, str | os.PathLike):
        return from_arrow(_as_table(path), options, "the table", Location.of("."))
    if os.fspath(path).startswith(DEMO_PREFIX):
        options.refuse_all(path, "demo data")
        return read_demo(os.fspath(path))
    source = Location.of(path)
    for suffix, reader in _READERS.items():
        if uncompressed_name(source.name).lower().endswith(suffix):
            return reader(source, options)
    if source.is_dir():
        return _read_folder(source, options)
    source.open().close()
    raise InputError(
        f"{source}: raymiml reads files whose names end in {listing(_READERS)}. Save a "
        "spreadsheet as CSV."
    )


def is_label_file(labels: object) -> bool:
    """Tell whether a value of `labels` names a file, and not a column or variable."""
    if isinstance(labels, str):
        name = uncompressed_name(labels.lower().partition("?")[0])
        return name.endswith((".xml", *_READERS))
    return isinstance(labels, os.PathLike)


def _as_name_list(given: Any) -> list[str] | None:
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
