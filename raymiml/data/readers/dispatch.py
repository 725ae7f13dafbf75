"""Read a file, a folder or a table in memory as a data set: whole, or in chunks for a prediction.

A file's ending picks its format.
"""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core.errors import GapError, InputError, counted, first_and_last, listing
from raymiml.data import kinds
from raymiml.data.dataset import LabeledData
from raymiml.data.groups import NO_GROUP, as_independent, grouped_by, inferred_role
from raymiml.data.passes import split_rows
from raymiml.data.readers import folders, libsvm, native, picture_sets
from raymiml.data.readers.annotated_recordings import open_recordings
from raymiml.data.readers.arff import open_arff
from raymiml.data.readers.digits import DEMO_PREFIX, open_demo
from raymiml.data.readers.file_search import RECORDINGS, TEXT_FILES, file_kinds
from raymiml.data.readers.hugging_face import as_table, embedded_columns, with_class_names
from raymiml.data.readers.labels.label_file import read_label_folder
from raymiml.data.readers.labels.label_rows import without_no_label
from raymiml.data.readers.matlab import open_mat
from raymiml.data.readers.native import open_arrow
from raymiml.data.readers.options import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    AmbiguityError,
    Reading,
    ReadOptions,
    UnknownNameError,
    ambiguity,
    has_suffix,
    with_tried_readings,
)
from raymiml.data.readers.shards.listing import is_pattern, list_shards, shard_sizes
from raymiml.data.readers.shards.reader import SOURCE, block_files, is_ray_dataset, open_shards
from raymiml.data.readers.stored_files import SampleFile
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.delimited import iter_text_tables
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.roles import find_roles
from raymiml.data.readers.tables.sources import (
    load_json,
    open_table,
    recognise_export,
    records_table,
)
from raymiml.data.readers.tables.table import Samples, Table
from raymiml.storage.documents import parquet_batches, parquet_table, read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# A larger file is not read again to try the commands that its refusal prints.
_MAX_TRIED_BYTES = 2**22
_GAP_READINGS = (
    Reading("each gap filled with its feature's median", {"gaps": "median"}),
    Reading("the rows with gaps left out", {"gaps": "drop"}),
)
# What Hugging Face, Roboflow, CVAT, Create ML and FiftyOne call the file beside their pictures.
_EXPORT_FILES = (
    *("metadata.jsonl", "metadata.csv", "metadata.parquet"),
    *("_annotations.coco.json", "_annotations.createml.json", "_classes.csv"),
    *("annotations.xml", "annotations.json", "labels.json"),
)

MIN_BYTES = 2**22
_NUMBERS_PER_CHUNK, _MAX_SAMPLES = 2**20, 4096


def read_with(path: Any, options: ReadOptions) -> LabeledData:
    """Read a path or table as `read_dataset` does, and log each column's role."""
    source: Any
    if isinstance(path, str | os.PathLike):
        source = os.fspath(path)
    else:
        source = block_files(path) if is_ray_dataset(path) else as_table(path)
    options = replace(options, path=source if isinstance(source, str) else None)
    try:
        data = _read(source, options)
    except AmbiguityError as error:
        if not _is_small(source, options):
            raise
        raise with_tried_readings(error, partial(_read, source), options) from None
    data.origin = replace(data.origin, inferred_options=options.inferred)
    log_roles(data, options)
    if not (options.samples_only or options.has_groups):
        return as_independent(data)
    if options.samples_only or not options.infers_group or not (role := inferred_role(data)):
        return data
    column = data.origin.split_columns[role]
    log.info(
        '%s: "%s" is the group, so the samples of each of its %s stay on one side of every split. '
        "--group names another column, or %s.",
        *(data.origin.source, column.name, counted(len(column.distinct), "value"), NO_GROUP),
    )
    return grouped_by(data, role)


def log_roles(data: LabeledData, options: ReadOptions) -> None:
    """Log each column's role, unless training's names account for them all."""
    roles = data.origin.columns
    has_others = any(role.endswith(("carried", "unused")) for role in roles)
    if roles and (has_others or not options.schema):
        shown = {"metadata" if role == "carried" else role: own for role, own in roles.items()}
        lines = (f"\n  {role}: {first_and_last(names)}" for role, names in shown.items())
        log.info("%s is read with these columns:%s", data.origin.source, "".join(lines))
    if annotators := data.origin.annotators:
        n_votes = counted(annotators.n_votes.sum(), "vote")
        note = "%s: its labels are the consensus of %s by %s."
        log.info(note, data.origin.source, n_votes, counted(len(annotators.names), "annotator"))


def _read(source: str | pa.Table, options: ReadOptions) -> LabeledData:
    if options.label_columns and not options.label_file and not options.labels:
        options = replace(options, labels=options.label_columns)
    try:
        data = without_no_label(read_table(_open_source(source, options), options), options)
    except GapError as error:
        raise ambiguity(str(error), _GAP_READINGS, options) from None
    except UnknownNameError as error:
        # A bare word is a column if the file has it, and else may be a folder of labels.
        if list(options.labels or ()) != [error.name] or not Location.of(error.name).is_dir():
            raise
        return _read(source, options.with_keywords(labels=f"{error.name}/"))
    if options.annotator and not (data.origin.annotators or options.samples_only):
        if "annotator" in data.origin.columns:
            problem = "no column is known to hold the votes. Name it with --labels."
            raise InputError(f"{data.origin.source}: {problem}{data.origin.labels_hint}")
        problem = f"{data.origin.source}: this format holds no votes."
        mend = "Leave out --annotator, or give a table with a row per ballot."
        raise UnknownNameError(f"{problem} {mend}", options.annotator)
    return data


def _is_small(source: str | pa.Table, options: ReadOptions) -> bool:
    if not isinstance(source, str):
        return isinstance(source, pa.Table) and bool(source.nbytes <= _MAX_TRIED_BYTES)
    sizes = [file.size() for file in (Location.of(source), options.label_file) if file]
    return sum(sizes) + sum(shard_sizes(Location.of(source)).values()) <= _MAX_TRIED_BYTES


def _open_source(source: str | pa.Table | list[SampleFile], options: ReadOptions) -> Table:
    """Open a table in memory, demo data, a part of a YOLO set, shards, a folder or a file."""
    if isinstance(source, list):
        return open_shards(replace(Location.of("."), shown=SOURCE), source, options)
    if not isinstance(source, str):
        return open_arrow(source, options.table_name, Location.of("."), options)
    if source.startswith(DEMO_PREFIX):
        return open_demo(source, options)
    if part := picture_sets.PART_SUFFIX.search(source):
        return picture_sets.open_yolo(Location.of(source[: part.start()]), options, key=part[0][1:])
    if is_pattern(place := Location.of(source)):
        return open_shards(place, list_shards(place, options), options)
    return (_open_folder if place.is_dir() else _open_file)(place, options)


def _open_file(file: Location, options: ReadOptions) -> Table:
    if _is_one_sample(file, options):
        return Table.of_samples(file, Samples([file.absolute], ids=[file.name]), None, {})
    for suffix, opener in _OPENERS.items():
        if has_suffix(file.name, suffix):
            return opener(file, options)
    if libsvm.looks_like_libsvm(file):
        return libsvm.open_libsvm(file, options)
    problem = f"{file}: raymiml reads files whose names end in {listing(_OPENERS, 20)}."
    raise InputError(f"{problem} Save another kind of spreadsheet as CSV.")


def _open_folder(folder: Location, options: ReadOptions) -> Table:
    """Open the first that a folder is: VOC, YOLO, recordings, Raven, an export, shards or files."""
    if root := picture_sets.voc_root(folder):
        return picture_sets.open_voc(folder, root, options)
    if config := picture_sets.yolo_config(folder):
        return picture_sets.open_yolo(config, options, folder)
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
        return open_shards(folder, shards, options)
    return folders.open_files(folder, kind, files, options)


def _is_one_sample(file: Location, options: ReadOptions) -> bool:
    """Tell a picture or a recording, or a .txt for a model of texts that is no table or list."""
    is_text = TEXT_FILES.has_name(file.name) and file_kinds(options.schema) == [TEXT_FILES]
    if not (is_text and options.samples_only):
        return any(kind.is_file and kind.has_name(file.name) for kind in kinds.file_kinds())
    lines = read_text(file).strip().splitlines()[:2]
    return not any("\t" in line.strip() or ".txt" in line or line == options.text for line in lines)


def _open_text(file: Location, options: ReadOptions) -> Table:
    """Open delimited text, unless it is an image list of PASCAL VOC or LIBSVM's format."""
    if root := picture_sets.voc_root(file):
        return picture_sets.open_voc(file, root, options)
    is_libsvm = ".txt" in file.name.lower() and libsvm.looks_like_libsvm(file)
    return libsvm.open_libsvm(file, options) if is_libsvm else open_table(file, options)


def _open_json(file: Location, options: ReadOptions) -> Table:
    content = load_json(file)
    if picture_sets.is_coco(content):
        return picture_sets.open_coco(content, file, options)
    if picture_sets.is_fiftyone(content):
        return picture_sets.open_fiftyone(content, file, options)
    return recognise_export(records_table(content, file), file)


_OPENERS: dict[str, Callable[[Location, ReadOptions], Table]] = {
    **dict.fromkeys(TEXT_SUFFIXES, _open_text),
    **dict.fromkeys(WORKBOOK_SUFFIXES, open_table),
    **dict.fromkeys(JSON_SUFFIXES, _open_json),
    ".parquet": lambda file, own: open_arrow(parquet_table(file), str(file), file.parent, own),
    ".arff": open_arff,
    ".mat": open_mat,
    ".xml": picture_sets.open_cvat,
    **dict.fromkeys(libsvm.SUFFIXES, libsvm.open_libsvm),
    **dict.fromkeys((".yaml", ".yml"), picture_sets.open_yolo),
}


class NonContiguousBagError(Exception):
    """A bag's rows are not adjacent, so the file cannot be read in chunks."""


def drop_unused_rows(data: LabeledData) -> LabeledData:
    """Keep only a chunk's own rows of the carried columns, so that a worker is not sent all."""
    if data.origin.carried is None:
        return data
    carried = data.origin.carried.take(np.concatenate(data.origin.rows) - 1)
    rows = split_rows(np.arange(len(carried)) + 1, np.array(list(map(len, data.origin.rows))))
    return replace(data, origin=replace(data.origin, carried=carried, rows=rows))


def read_samples(path: str, options: ReadOptions) -> LabeledData:
    """Read all of a file for prediction, ignoring a table's labels and groups."""
    return read_with(path, replace(options, samples_only=True))


def read_lazily(path: str, options: ReadOptions) -> LabeledData | Iterator[LabeledData]:
    """Read a large table of numbers as an iterator of chunks, and any other file whole.

    A file under `MIN_BYTES` is read whole too. The iterator keeps no chunk that it has passed.
    """
    options = replace(options, path=path, samples_only=True)
    chunks = _chunks(Location.of(path), options)
    # The first is read now, so that a wrong keyword is noticed where it can be dropped.
    if (first := next(chunks, None)) is None:
        return read_with(path, options)
    log_roles(first, options)
    return chain(iter([first]), chunks)


def _chunks(source: Location, options: ReadOptions) -> Iterator[LabeledData]:
    """Yield a file's samples in chunks, or nothing if it has to be read whole."""
    has_medians = options.gaps == "median" and options.training_medians
    if options.text or source.size() < MIN_BYTES or (options.accepts_gaps and not has_medians):
        return
    if source.name.lower().endswith(TEXT_SUFFIXES) and not libsvm.looks_like_libsvm(source):
        yield from _whole_bags(iter_text_tables(source, options, _NUMBERS_PER_CHUNK // 4), options)
    elif source.name.lower().endswith(".parquet") and source.is_file():
        batches = parquet_batches(source, _NUMBERS_PER_CHUNK, _MAX_SAMPLES)
        if (first := next(batches, None)) is None or embedded_columns(first):
            return
        is_native, name, n_before = native.is_native(first.schema, options), str(source), 0
        tables = (with_class_names(cells, name, options) for cells in chain([first], batches))
        if not is_native:
            yield from _whole_bags((Table.of(own, name, source.parent) for own in tables), options)
        for cells in tables if is_native else ():
            table = native.with_roles(cells, name, source.parent, options)
            if table.known_as("path") or options.annotator in table.columns:
                return
            yield read_table(native.decode(table.part(cells, n_before), options), options)
            n_before += len(cells)


def _whole_bags(tables: Iterator[Table], options: ReadOptions) -> Iterator[LabeledData]:
    """Read consecutive tables as chunks that never split a bag.

    Each table's last bag is held back for the next table, in which it may continue.
    """
    first = next(tables)
    is_export = raven.is_selection_table(first) or "annotation_id" in first.columns
    if is_export or not (roles := find_roles(first, options)).has_only_features:
        return
    seen, n_before, cells = set[int](), 0, first.cells[:0]
    for table in chain([first], tables, [None]):
        cells = pa.concat_tables([cells, table.cells]) if table else cells
        codes = first.part(cells, n_before)[roles.id].codes if roles.id else np.arange(len(cells))
        n_ready = int(np.argmax(codes == codes[-1])) if table else len(cells)
        if (codes[n_ready:] != codes[-1]).any():
            raise NonContiguousBagError
        if n_ready:
            data = read_table(first.part(cells[:n_ready], n_before), options, roles)
            cells, n_before, n_seen = cells[n_ready:], n_before + n_ready, len(seen)
            seen.update(map(hash, data.ids if roles.id else ()))
            if roles.id and len(seen) < n_seen + len(data):
                raise NonContiguousBagError
            yield data
