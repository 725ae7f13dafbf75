"""Pictures from a CSV of their paths and labels, or from a folder without labels."""

import logging
from pathlib import PureWindowsPath

import numpy as np
from pyarrow import fs

from raymiml.data import label_cells
from raymiml.data.dataset import LabeledData, in_natural_order
from raymiml.data.delimited import TextTable, read_text_table
from raymiml.data.options import ReadOptions
from raymiml.data.pictures import is_picture_name
from raymiml.errors import InputError, quoted
from raymiml.storage.location import Location, is_uri

log = logging.getLogger(__name__)


def resolve(path: str, folder: Location) -> str:
    """A listed picture's absolute path. Lists that were written on Windows hold backslashes."""
    if is_uri(path) or path.startswith("/") or PureWindowsPath(path).drive:
        return path
    return (folder / path.replace("\\", "/").removeprefix("./")).absolute


def read_picture_list(source: Location, options: ReadOptions) -> LabeledData:
    options.refuse_label_file(source, "a list of pictures")
    table = read_text_table(source)
    path_column = _path_column(table, options)
    id_column = table.require(options.id) if options.id else table.find("id")
    group_column = table.require(options.group) if options.group else table.find("group")
    rest = [name for name in table.names if name not in (path_column, id_column, group_column)]
    label_columns = _label_columns(table, rest, options)
    if unused := [name for name in rest if name not in label_columns]:
        log.info("%s: these columns are not used: %s.", source, quoted(unused))

    paths = [resolve(path, source.parent) for path in table.filled(path_column)]
    rows: range | list[int] = range(len(paths))
    Y: np.ndarray | None = None
    names = label_columns
    lists_names = len(label_columns) == 1 and _lists_names(table, label_columns[0])
    if lists_names:
        rows, lists = _joined(paths, label_cells.name_lists(table, label_columns[0]), source)
        Y, names = label_cells.from_lists(lists)
    elif label_columns:
        Y = label_cells.from_columns(table, label_columns)
    ids = table.filled(id_column or path_column)
    groups = table.filled(group_column) if group_column else None
    return LabeledData(
        [paths[row] for row in rows],
        Y if names else None,
        names or None,
        ids=[ids[row] for row in rows],
        groups=groups and [groups[row] for row in rows],
        _source=str(source),
        _open_labels=lists_names,
    )


def _path_column(table: TextTable, options: ReadOptions) -> str:
    if headless := [name for name in table.names if is_picture_name(name)]:
        raise InputError(
            f'{table.source}, line {table.header_line}: "{headless[0]}" stands where a header '
            "should. Start the file with a row such as: path,labels"
        )
    if options.features:
        found = [table.require(name) for name in options.features]
    elif named := table.find("path"):
        found = [named]
    else:
        found = [
            n for n in table.names if any(map(is_picture_name, table.cells[n][:20].to_pylist()))
        ]
    if len(found) != 1:
        raise InputError(
            f"{table.source}: exactly one column must hold the pictures' paths. Call it "
            f'"path", or pick one of {quoted(found or table.names)} with --features.'
        )
    return found[0]


def _label_columns(table: TextTable, rest: list[str], options: ReadOptions) -> list[str]:
    if options.labels:
        return [table.require(name) for name in options.labels]
    binary = [name for name in rest if label_cells.is_label_column(table.texts(name))]
    listed = [n for n in rest if n.lower() in label_cells.NAME_COLUMNS and n not in binary]
    if len(listed) + bool(binary) > 1:
        readings = [f'the names in "{name}"' for name in listed]
        readings += [f"the 0/1 columns {quoted(binary)}"] if binary else []
        raise InputError(
            f"{table.source}: the labels could be {' or '.join(readings)}. Pick with --labels."
        )
    # Among 0/1 columns, one that holds nothing is a label that nobody marked.
    blank = [n for n in rest if binary and set(table.texts(n)) <= {"", "?"}]
    return listed or [name for name in rest if name in binary or name in blank]


def _lists_names(table: TextTable, name: str) -> bool:
    return not label_cells.is_label_column(table.texts(name))


def _joined(
    paths: list[str], lists: list[list[str] | None], source: Location
) -> tuple[list[int], list[list[str] | None]]:
    """Tags often come a row each. Returns each picture's first row, and the labels of all."""
    first: dict[str, int] = {}
    for row, (path, labels) in enumerate(zip(paths, lists, strict=True)):
        if (top := first.setdefault(path, row)) != row and labels is not None:
            lists[top] = [*(lists[top] or ()), *labels]
    if len(first) < len(paths):
        log.info("%s: a picture with several rows gets the labels of them all.", source)
    return list(first.values()), [lists[row] for row in first.values()]


def read_picture_folder(folder: Location, options: ReadOptions) -> LabeledData:
    options.refuse_all(folder, "a folder of pictures")
    found = folder.filesystem.get_file_info(fs.FileSelector(folder.path, recursive=True))
    inner = (info.path[len(folder.path) :].lstrip("/") for info in found if info.is_file)
    names = in_natural_order(n for n in inner if is_picture_name(n) and "/." not in f"/{n}")
    if not names:
        raise InputError(f"{folder}: this folder holds no pictures. Name a file.")
    paths = [(folder / name).absolute for name in names]
    return LabeledData(paths, ids=names, _source=str(folder))
