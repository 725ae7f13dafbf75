"""Read a file in chunks of samples, so that predicting needs no more memory for a longer file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from raymiml.data.dataset import LabeledData
from raymiml.data.readers import libsvm, native
from raymiml.data.readers.dispatch import log_roles, read_with
from raymiml.data.readers.hugging_face import embedded_columns, with_class_names
from raymiml.data.readers.options import TEXT_SUFFIXES, ReadOptions
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.delimited import iter_text_tables
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.roles import find_roles
from raymiml.data.readers.tables.table import Table
from raymiml.data.stored_samples import split_rows
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_batches

MIN_BYTES = 2**22
_NUMBERS_PER_CHUNK, _MAX_SAMPLES = 2**20, 4096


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
