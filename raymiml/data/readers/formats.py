"""Pick the reader for a file, a folder or a table in memory."""

import logging
from collections.abc import Callable

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.dataset import LabeledData, Origin
from raymiml.data.kinds.texts import is_text_name
from raymiml.data.readers import libsvm, native
from raymiml.data.readers.annotations import coco, fiftyone, yolo
from raymiml.data.readers.annotations.annotated_recordings import (
    list_recordings,
    read_recording_folder,
)
from raymiml.data.readers.annotations.class_folders import read_picture_folder
from raymiml.data.readers.annotations.cvat import read_cvat
from raymiml.data.readers.annotations.voc import read_voc, voc_root
from raymiml.data.readers.arff.reader import read_arff
from raymiml.data.readers.bag_folder import list_bag_files, read_bag_folder
from raymiml.data.readers.digits import DEMO_PREFIX, read_demo
from raymiml.data.readers.file_kinds import TEXT_FILES
from raymiml.data.readers.labels import native_votes
from raymiml.data.readers.labels.label_folder import read_label_folder
from raymiml.data.readers.matlab.reader import read_mat
from raymiml.data.readers.options import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ReadOptions,
)
from raymiml.data.readers.picture_paths import list_files
from raymiml.data.readers.shards import listing as listing_of_shards
from raymiml.data.readers.shards.reader import read_shards
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.records import load_json, records_table
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.sources import open_table, recognise_export
from raymiml.data.readers.tables.table import Table
from raymiml.data.recordings import is_recording_name
from raymiml.storage.documents import read_text, uncompressed_name
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table

log = logging.getLogger(__name__)

# What Hugging Face, Roboflow, CVAT, Create ML and FiftyOne call the file beside their pictures.
_EXPORT_FILES = (
    *("metadata.jsonl", "metadata.csv", "metadata.parquet"),
    *("_annotations.coco.json", "_annotations.createml.json", "_classes.csv"),
    *("annotations.xml", "annotations.json", "labels.json"),
)


def read_source(source: str | pa.Table, options: ReadOptions) -> LabeledData:
    """Read a table in memory, demo data, a part of a YOLO set, or a file or folder."""
    if not isinstance(source, str):
        return _read_arrow(source, options, "the table", Location.of("."))
    if source.startswith(DEMO_PREFIX):
        options.refuse_columns(source, "demo data")
        return read_demo(source)
    if part := yolo.PART_SUFFIX.search(source):
        return yolo.read_yolo(Location.of(source[: part.start()]), options, key=part[0][1:])
    return _read_file(Location.of(source), options)


def _read_file(source: Location, options: ReadOptions) -> LabeledData:
    if listing_of_shards.is_pattern(source):
        if not (names := list(listing_of_shards.shard_sizes(source))):
            raise InputError(f"{source}: no file fits this pattern.")
        return _read_shards(source, source.parent, names, options)
    if is_recording_name(source.name) and not source.is_dir():
        return LabeledData([source.absolute], ids=[source.name], origin=Origin(str(source)))
    if _is_one_text(source, options):
        return LabeledData([source.absolute], ids=[source.name], origin=Origin(str(source)))
    for suffix, reader in _READERS.items():
        if uncompressed_name(source.name).lower().endswith(suffix):
            return reader(source, options)
    if source.is_dir():
        return _read_folder(source, options)
    if libsvm.looks_like_libsvm(source):
        return libsvm.read_libsvm(source, options)
    raise InputError(
        f"{source}: raymiml reads files whose names end in {listing(_READERS, 20)}. Save another "
        "kind of spreadsheet as CSV."
    )


def _read_folder(source: Location, options: ReadOptions) -> LabeledData:
    """Read a folder as VOC, YOLO, recordings, tables, an export, shards, bags or pictures."""
    if root := voc_root(source):
        return read_voc(source, root, options)
    if config := yolo.yolo_config(source):
        return yolo.read_yolo(config, options, source)
    if sounds := list_recordings(source, options):
        return read_recording_folder(source, sounds, options)
    if (
        options.schema
        and options.schema.kind == "texts"
        and not listing_of_shards.shard_sizes(source)
    ):
        return _read_text_folder(source, options)
    names = source.names()
    if any(map(raven.is_table_name, names)):
        return read_table(read_label_folder(source), options)
    exports = [name for name in _EXPORT_FILES if name in names]
    if len(exports) == 1 and not options.samples_only:
        log.info("%s: its pictures and labels are those in %s.", source, exports[0])
        return _read_file(source / exports[0], options)
    shards = [
        n for n in listing_of_shards.shard_sizes(source) if not _is_label_file(source / n, options)
    ]
    if shards and listing_of_shards.holds_shards(source, shards, options):
        listing_of_shards.require_one_set(source, shards)
        return _read_shards(source, source, shards, options)
    if files := list_bag_files(source, options):
        return read_bag_folder(source, files, options)
    return read_picture_folder(source, options)


def _is_one_text(file: Location, options: ReadOptions) -> bool:
    """Tell whether a model of texts is to predict a .txt file that is no table and no list."""
    if not (options.samples_only and options.schema and options.schema.kind == "texts"):
        return False
    if not (is_text_name(file.name) and file.is_file()):
        return False
    lines = read_text(file).strip().splitlines()[:2]
    return not any("\t" in line.strip() or ".txt" in line or line == options.text for line in lines)


def _read_text_folder(folder: Location, options: ReadOptions) -> LabeledData:
    """Read a folder's .txt files for a model of texts, with any labels from a second file."""
    if not (names := list(filter(is_text_name, list_files(folder)))):
        raise InputError(f"{folder}: this folder holds no .txt files. Name a file.")
    cells = pa.table({"id": names, "file": [(folder / name).absolute for name in names]})
    roles = ColumnRoles(id="id", path="file", file_kind=TEXT_FILES)
    return read_table(Table.of(cells, str(folder), folder), options, roles)


def _is_label_file(file: Location, options: ReadOptions) -> bool:
    return bool(options.label_file and options.label_file.is_same(file))


def _read_shards(
    source: Location, folder: Location, names: list[str], options: ReadOptions
) -> LabeledData:
    listing_of_shards.check_complete(folder, names, is_chosen=source != folder)
    read = read_shards(source, folder, names, options)
    # Arrow would keep the memory that the shards' ids and labels have passed through.
    pa.default_memory_pool().release_unused()
    return (
        read if isinstance(read, LabeledData) else _read_arrow(read, options, str(source), folder)
    )


def _read_parquet(source: Location, options: ReadOptions) -> LabeledData:
    # Spark and Dask give a folder of shards such a name.
    if source.is_dir():
        return _read_folder(source, options)
    return _read_arrow(parquet_table(source), options, str(source), source.parent)


def _read_arrow(
    cells: pa.Table, options: ReadOptions, source: str, folder: Location
) -> LabeledData:
    """Read an Arrow table, in the native layout or with a column per feature."""
    if native.is_native(cells.schema, options):
        read = native_votes.from_table if options.annotator else native.from_table
        return read(cells, options, source, folder)
    return read_table(Table.of(cells, source, folder), options)


def _read_rows(source: Location, options: ReadOptions) -> LabeledData:
    return read_table(open_table(source, options), options)


def _read_text(source: Location, options: ReadOptions) -> LabeledData:
    """Read delimited text, unless it is an image list of PASCAL VOC or LIBSVM's format."""
    if root := voc_root(source):
        return read_voc(source, root, options)
    is_libsvm = ".txt" in source.name.lower() and libsvm.looks_like_libsvm(source)
    return (libsvm.read_libsvm if is_libsvm else _read_rows)(source, options)


def _read_json(source: Location, options: ReadOptions) -> LabeledData:
    content = load_json(source)
    if coco.is_coco(content):
        return coco.read_coco(content, source, options)
    if fiftyone.is_fiftyone(content):
        return fiftyone.read_fiftyone(content, source, options)
    return read_table(recognise_export(records_table(content, source), source), options)


_READERS: dict[str, Callable[[Location, ReadOptions], LabeledData]] = {
    **dict.fromkeys(TEXT_SUFFIXES, _read_text),
    **dict.fromkeys(WORKBOOK_SUFFIXES, _read_rows),
    **dict.fromkeys(JSON_SUFFIXES, _read_json),
    ".parquet": _read_parquet,
    ".arff": read_arff,
    ".mat": read_mat,
    ".xml": read_cvat,
    **dict.fromkeys(libsvm.SUFFIXES, libsvm.read_libsvm),
    **dict.fromkeys((".yaml", ".yml"), yolo.read_yolo),
}
