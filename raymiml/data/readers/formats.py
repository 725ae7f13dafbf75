"""Open a file, a folder or a table in memory as a `Table`. A file's ending picks its format."""

import logging
from collections.abc import Callable

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data import kinds
from raymiml.data.readers import folders, libsvm
from raymiml.data.readers.annotations import coco, fiftyone, voc, yolo
from raymiml.data.readers.annotations.annotated_recordings import open_recordings
from raymiml.data.readers.annotations.cvat import open_cvat
from raymiml.data.readers.arff.reader import open_arff
from raymiml.data.readers.digits import DEMO_PREFIX, open_demo
from raymiml.data.readers.file_kinds import RECORDINGS, TEXT_FILES, file_kinds
from raymiml.data.readers.labels.label_folder import read_label_folder
from raymiml.data.readers.matlab.reader import open_mat
from raymiml.data.readers.native import open_arrow
from raymiml.data.readers.options import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ReadOptions,
)
from raymiml.data.readers.shards.listing import is_pattern, list_shards
from raymiml.data.readers.shards.reader import open_blocks, open_shards
from raymiml.data.readers.stored_files import SampleFile
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.records import load_json, records_table
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.sources import open_table, recognise_export
from raymiml.data.readers.tables.table import Table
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


def open_source(source: str | pa.Table | list[SampleFile], options: ReadOptions) -> Table:
    """Open a table in memory, demo data, a part of a YOLO set, shards, a folder or a file."""
    if isinstance(source, list):
        return open_blocks(source, options)
    if not isinstance(source, str):
        return open_arrow(source, options.table_name, Location.of("."), options)
    if source.startswith(DEMO_PREFIX):
        return open_demo(source, options)
    if part := yolo.PART_SUFFIX.search(source):
        return yolo.open_yolo(Location.of(source[: part.start()]), options, key=part[0][1:])
    if is_pattern(place := Location.of(source)):
        return open_shards(place, place.parent, list_shards(place, options), options)
    return (_open_folder if place.is_dir() else _open_file)(place, options)


def _open_file(file: Location, options: ReadOptions) -> Table:
    if _is_one_sample(file, options):
        return Table.of_samples(file, Samples([file.absolute], ids=[file.name]), None, {})
    for suffix, opener in _OPENERS.items():
        if uncompressed_name(file.name).lower().endswith(suffix):
            return opener(file, options)
    if libsvm.looks_like_libsvm(file):
        return libsvm.open_libsvm(file, options)
    raise InputError(
        f"{file}: raymiml reads files whose names end in {listing(_OPENERS, 20)}. Save another "
        "kind of spreadsheet as CSV."
    )


def _open_folder(folder: Location, options: ReadOptions) -> Table:
    """Open the first that a folder is: VOC, YOLO, recordings, Raven, an export, shards or files."""
    if root := voc.voc_root(folder):
        return voc.open_voc(folder, root, options)
    if config := yolo.yolo_config(folder):
        return yolo.open_yolo(config, options, folder)
    kind, files = folders.sample_files(folder, options)
    if kind == RECORDINGS and kind in file_kinds(options.schema) and not options.features:
        return open_recordings(folder, files, options)
    names = folder.names()
    if any(map(raven.is_table_name, names)):
        return read_label_folder(folder)
    exports = [name for name in _EXPORT_FILES if name in names]
    if len(exports) == 1 and not options.samples_only:
        log.info("%s: its pictures and labels are those in %s.", folder, exports[0])
        return _open_file(folder / exports[0], options)
    if shards := list_shards(folder, options):
        return open_shards(folder, folder, shards, options)
    return folders.open_files(folder, kind, files, options)


def _is_one_sample(file: Location, options: ReadOptions) -> bool:
    """Tell a picture or a recording, or a .txt for a model of texts that is no table or list."""
    is_text = TEXT_FILES.has_name(file.name) and file_kinds(options.schema) == [TEXT_FILES]
    if not (is_text and options.samples_only):
        return any(kind.is_file and kind.has_name(file.name) for kind in kinds.file_kinds())
    lines = read_text(file).strip().splitlines()[:2]
    return not any("\t" in line.strip() or ".txt" in line or line == options.text for line in lines)


def _open_parquet(file: Location, options: ReadOptions) -> Table:
    return open_arrow(parquet_table(file), str(file), file.parent, options)


def _open_text(file: Location, options: ReadOptions) -> Table:
    """Open delimited text, unless it is an image list of PASCAL VOC or LIBSVM's format."""
    if root := voc.voc_root(file):
        return voc.open_voc(file, root, options)
    is_libsvm = ".txt" in file.name.lower() and libsvm.looks_like_libsvm(file)
    return libsvm.open_libsvm(file, options) if is_libsvm else open_table(file, options)


def _open_json(file: Location, options: ReadOptions) -> Table:
    content = load_json(file)
    if coco.is_coco(content):
        return coco.open_coco(content, file, options)
    if fiftyone.is_fiftyone(content):
        return fiftyone.open_fiftyone(content, file, options)
    return recognise_export(records_table(content, file), file)


_OPENERS: dict[str, Callable[[Location, ReadOptions], Table]] = {
    **dict.fromkeys(TEXT_SUFFIXES, _open_text),
    **dict.fromkeys(WORKBOOK_SUFFIXES, open_table),
    **dict.fromkeys(JSON_SUFFIXES, _open_json),
    ".parquet": _open_parquet,
    ".arff": open_arff,
    ".mat": open_mat,
    ".xml": open_cvat,
    **dict.fromkeys(libsvm.SUFFIXES, libsvm.open_libsvm),
    **dict.fromkeys((".yaml", ".yml"), yolo.open_yolo),
}
