"""Read a folder that holds a file per bag."""

import posixpath
from collections import Counter
from dataclasses import replace

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData
from raymiml.data.pictures import is_picture_name
from raymiml.data.readers.file_kinds import (
    BAG_FILES,
    is_array_name,
    is_bag_name,
    without_clam_copies,
)
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.picture_paths import list_files
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location


def list_bag_files(folder: Location, options: ReadOptions) -> list[str]:
    """List the bags' files in and below a folder, or none if it is one of pictures.

    Tables count only where there are no arrays, and a model or a label file asks for bags.
    """
    if options.schema and options.schema.kind != "bags":
        return []
    names = without_clam_copies(list_files(folder))
    if not options.schema and any(map(is_picture_name, names)):
        return []
    if (arrays := list(filter(is_array_name, names))) or not (options.schema or options.label_file):
        return arrays
    labels = options.label_file
    return [n for n in filter(is_bag_name, names) if not (labels and labels.is_same(folder / n))]


def read_bag_folder(folder: Location, names: list[str], options: ReadOptions) -> LabeledData:
    """Read these files. An id is a file's name without its ending and the folders all share."""
    replace(options, label_file=None).refuse_columns(folder, "a folder with a file per bag")
    n_shared = posixpath.commonprefix(names).rfind("/") + 1
    ids = [name[n_shared:].rpartition(".")[0] for name in names]
    if repeated := next((id for id, count in Counter(ids).items() if count > 1), None):
        files = listing(name for name, id in zip(names, ids, strict=True) if id == repeated)
        raise InputError(f'{folder}: "{repeated}" could be any of {files}. List the files to read.')
    cells = pa.table({"id": ids, "file": [(folder / name).absolute for name in names]})
    roles = ColumnRoles(id="id", path="file", file_kind=BAG_FILES)
    data = read_table(Table.of(cells, str(folder), folder), options, roles)
    hint = " A folder with a file per bag takes them from a table with the files' names."
    data.origin = replace(data.origin, labels_hint=hint)
    return data
