"""Read a file in chunks of samples, so that predicting needs no more memory for a longer file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from raymiml.data.dataset import LabeledData
from raymiml.data.readers import hugging_face, libsvm, native
from raymiml.data.readers.dispatch import log_roles, read_with
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.delimited import iter_text_tables
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.roles import find_roles
from raymiml.data.readers.tables.table import Table
from raymiml.storage import parquet
from raymiml.storage.location import Location

MIN_BYTES = 2**22
_NUMBERS_PER_CHUNK = 2**20
_MAX_SAMPLES = 4096


class NonContiguousBagError(Exception):
    """A bag's rows are not adjacent, so the file cannot be read in chunks."""


def drop_unused_rows(data: LabeledData) -> LabeledData:
    """Keep only a chunk's own rows of the carried columns, so that a worker is not sent all."""
    if data.origin.carried is None:
        return data
    carried = data.origin.carried.take(np.concatenate(data.origin.rows) - 1)
    rows = np.split(np.arange(len(carried)) + 1, np.cumsum(list(map(len, data.origin.rows)))[:-1])
    return replace(data, origin=replace(data.origin, carried=carried, rows=rows))


def read_samples(path: str, options: ReadOptions) -> LabeledData:
    """Read all of a file for prediction, ignoring a table's labels and groups."""
    return read_with(path, replace(options, samples_only=True))


def read_lazily(path: str, options: ReadOptions) -> LabeledData | Iterator[LabeledData]:
    """Read a large table of numbers as an iterator of chunks, and any other file whole.

    A file under `MIN_BYTES` is read whole too. The iterator keeps no chunk that it has passed.
    """
    source, options = Location.of(path), replace(options, path=path, samples_only=True)
    n_bytes = source.filesystem.get_file_info(source.path).size or 0
    suffix = source.name.lower().rpartition(".")[2]
    needs_all_rows = options.accepts_gaps and not (
        options.gaps == "median" and options.training_medians
    )
    if options.text or n_bytes < MIN_BYTES or suffix not in _CHUNK_READERS or needs_all_rows:
        return read_with(path, options)
    chunks = _CHUNK_READERS[suffix](source, options)
    # The first is read now, so that a wrong keyword is noticed where it can be dropped.
    first = next(chunks, None)
    if first is None:
        return read_with(path, options)
    log_roles(first, options)
    return chain(iter([first]), chunks)


def _parquet_chunks(source: Location, options: ReadOptions) -> Iterator[LabeledData]:
    """Yield a Parquet file's samples in chunks, or nothing if they are pictures."""
    with parquet.opened(source, buffer_size=2**20, pre_buffer=False) as file:
        size = _NUMBERS_PER_CHUNK * file.metadata.num_rows // max(1, parquet.n_values(file))
        batches = file.iter_batches(max(1, min(size, _MAX_SAMPLES)), use_threads=False)
        tables = _without_embedded(map(parquet.as_table, batches), str(source), options)
        if not native.is_native(file.schema_arrow, options):
            parts = (Table.of(cells, str(source), source.parent) for cells in tables)
            yield from _chunks_of_whole_bags(parts, options)
            return
        n_before = 0
        for cells in tables:
            table = native.with_roles(cells, str(source), source.parent, options)
            if table.known_as("path") or options.annotator in table.columns:
                return
            yield read_table(native.decode(table.part(cells, n_before), options), options)
            n_before += len(cells)


def _without_embedded(
    tables: Iterator[pa.Table], source: str, options: ReadOptions
) -> Iterator[pa.Table]:
    """Yield the tables with their classes' names, or nothing if the first holds files."""
    for number, cells in enumerate(tables):
        if not number and hugging_face.embedded_columns(cells):
            return
        yield hugging_face.with_class_names(cells, source, options)


def _text_chunks(source: Location, options: ReadOptions) -> Iterator[LabeledData]:
    if libsvm.looks_like_libsvm(source):
        return iter(())
    return _chunks_of_whole_bags(
        iter_text_tables(source, options, _NUMBERS_PER_CHUNK // 4), options
    )


def _chunks_of_whole_bags(tables: Iterator[Table], options: ReadOptions) -> Iterator[LabeledData]:
    """Read consecutive tables as chunks that never split a bag.

    Each table's last bag is held back for the next table, in which it may continue.
    """
    roles, pending, n_before = None, None, 0
    seen: set[int] = set()

    def read(table: Table, cells: pa.Table) -> LabeledData:
        nonlocal n_before
        assert roles
        data = read_table(table.part(cells, n_before), options, roles)
        n_before, n_seen = n_before + len(cells), len(seen)
        seen.update(map(hash, data.ids if roles.id else ()))
        if roles.id and len(seen) < n_seen + len(data):
            raise NonContiguousBagError
        return data

    for table in tables:
        if roles is None and (raven.is_selection_table(table) or "annotation_id" in table.columns):
            return
        roles = roles or find_roles(table, options)
        if roles.path or roles.text or roles.annotator:
            return
        cells = table.cells if pending is None else pa.concat_tables([pending, table.cells])
        part = table.part(cells, n_before)
        codes = part[roles.id].factorized[0] if roles.id else np.arange(len(cells))
        n_ready = int(np.argmax(codes == codes[-1]))
        if (codes[n_ready:] != codes[-1]).any():
            raise NonContiguousBagError
        pending = cells.slice(n_ready)
        if n_ready:
            yield read(table, cells.slice(0, n_ready))
    if pending is not None:
        yield read(table, pending)


_CHUNK_READERS = {"parquet": _parquet_chunks, **dict.fromkeys(("csv", "tsv", "txt"), _text_chunks)}
