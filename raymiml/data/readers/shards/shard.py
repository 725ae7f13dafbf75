"""One shard: how it is read, and the summary of it that the driver keeps."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import GapError, InputError
from raymiml.data.dataset import Checked, LabeledData, as_bags, bag_sizes, kind_of
from raymiml.data.encoding import Encoding, read_encoding
from raymiml.data.readers import native
from raymiml.data.readers.gaps import without_gap_rows
from raymiml.data.readers.hugging_face import with_class_names
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.blocks import read_block
from raymiml.data.readers.split_columns import may_bear_on_split
from raymiml.data.readers.stored_files import SampleFile
from raymiml.data.readers.tables.reader import read_features
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.table import Table, is_index
from raymiml.data.readers.tables.usual_names import ID_NAMES, LABEL_NAMES, normalize_name
from raymiml.data.stored_samples import sample_checksums
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table


def with_partitions(cells: pa.Table, file: SampleFile, options: ReadOptions) -> pa.Table:
    """Add the columns of ids, groups or labels that folders such as site=north stand for."""
    named = {options.id, options.group, *(options.labels or ())}
    for name, value in file.partitions:
        is_usual = normalize_name(name) in ("group", *ID_NAMES, *LABEL_NAMES)
        is_usual |= options.infers_group and may_bear_on_split(name)
        if (is_usual or name in named) and name not in cells.column_names:
            cells = cells.append_column(name, pa.repeat(value, len(cells)))
    return with_class_names(cells, file.shown, options)


def fetch_cells(file: SampleFile, options: ReadOptions) -> tuple[pa.Table, str]:
    """Read a shard's table, and give it with the file's digest."""
    if file.block is not None:
        return read_block(file), ""
    source, digest = file.fetch()
    if not source.read_bytes():
        raise InputError(f"{source}: the file is empty.")
    return with_partitions(parquet_table(source, use_threads=False), file, options), digest


@dataclass(frozen=True)
class ShardLayout:
    """How all shards of a data set are read.

    roles: those of a table with a row per instance or vector, or None for the native layout.
    kept: the columns that the driver gets.
    """

    options: ReadOptions
    roles: ColumnRoles | None
    kept: list[str]

    def read(self, file: SampleFile) -> LabeledData:
        """Read a shard's samples, without their labels."""
        return self.checked(self.open(fetch_cells(file, self.options)[0], file)[1])

    def open(self, cells: pa.Table, file: SampleFile) -> tuple[Table, Samples]:
        """Give a shard as a table, and its samples with their gaps."""
        folder = Location.of(file.reference).parent
        if self.roles:
            table = Table.of(cells, file.shown, folder)
            return table, read_features(table, self.roles, self.options)
        table = native.with_roles(cells, file.shown, folder, self.options)
        return table, native.read_features(table)

    def checked(self, samples: Samples) -> LabeledData:
        """Leave out the rows with gaps, if the options say so. Such a vector is an empty bag."""
        data = samples.as_data(None, self.options.accepts_gaps)
        if self.options.gaps != "drop" or samples.is_finite is not False:
            return data
        return without_gap_rows(replace(data, X=Checked(as_bags(data))))


class ShardSummary(NamedTuple):
    """What the driver keeps of a shard.

    traits: what all shards must have alike.
    cells: those of the ids, groups and labels, less rows that repeat the one before.
    rows: the number in the shard of each row of `cells`.
    end_ids: those of the first and the last sample, if a bag may go on in the next shard.
    medians: of the features, or NaN for one without values, if gaps are filled.
    """

    file: SampleFile
    traits: dict[str, Any]
    cells: pa.Table
    rows: np.ndarray
    end_ids: tuple[str, str] | None
    sizes: np.ndarray
    keys: np.ndarray
    has_instances: bool
    n_features: int
    feature_names: list[str] | None
    medians: np.ndarray | None
    has_gaps: bool
    encoding: Encoding | None


def summarise_shard(layout: ShardLayout, file: SampleFile) -> ShardSummary | InputError | None:
    """Read and check a whole shard. The result is its fault if it has one, or None if no rows."""
    try:
        return _summarise(layout, file)
    except InputError as error:
        # A subclass may take other arguments, and then does not survive the way from a worker.
        return (GapError if isinstance(error, GapError) else InputError)(str(error))


def _summarise(layout: ShardLayout, file: SampleFile) -> ShardSummary | None:
    cells, digest = fetch_cells(file, layout.options)
    if not len(cells):
        return None
    table, samples = layout.open(cells, file)
    data, medians = layout.checked(samples), None
    sizes, has_instances = bag_sizes(data).astype(np.int32), isinstance(samples.X, list)
    if layout.options.gaps == "median" and sizes.any():
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            medians = np.nanmedian(np.concatenate(kind_of(data).matrices(data.X)), axis=0)
    is_native, is_by_id = not layout.roles, bool(layout.roles and layout.roles.id)
    declared = native.declared_names(table, "label_names") if is_native else None
    traits = {
        "columns": frozenset(name for name in cells.column_names if not is_index(name)),
        "declared labels": frozenset(declared or ()) or None,
        "samples": ("bags" if has_instances else "vectors") if is_native else None,
        "features": data.n_features if sizes.any() and not data.origin.nominal else None,
        "feature names": frozenset(data.feature_names or ()) if is_native and sizes.any() else None,
    }
    kept, rows = _kept_cells(table, [n for n in layout.kept if n in table.columns], is_by_id)
    return ShardSummary(
        file=file._replace(digest=digest),
        traits=traits,
        cells=kept,
        rows=rows.astype(np.int32),
        end_ids=(data.ids[0], data.ids[-1]) if is_by_id else None,
        sizes=sizes,
        keys=sample_checksums(data.X),
        has_instances=has_instances,
        n_features=data.n_features,
        feature_names=data.feature_names,
        medians=medians,
        has_gaps=samples.is_finite is False,
        encoding=read_encoding(cells.schema, file.shown),
    )


def _kept_cells(table: Table, names: list[str], is_by_id: bool) -> tuple[pa.Table, np.ndarray]:
    """Keep these columns, in as few rows and bytes as say the same."""
    is_new = np.full(len(table.cells), not is_by_id)
    for name in names if is_by_id else ():
        is_new |= np.diff(table[name].factorized[0], prepend=-1) != 0
    rows = np.flatnonzero(is_new)
    cells = {name: _narrowed(table.cells[name].take(rows)) for name in names}
    return pa.table(cells, metadata=table.cells.schema.metadata), rows


def _narrowed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Store a column of small whole numbers, as marks are, in a byte each."""
    if pa.types.is_integer(column.type):
        bounds: Mapping[str, Any] = pc.min_max(column).as_py()
        if (bounds["min"] or 0) >= -128 and (bounds["max"] or 0) < 128:
            return column.cast(pa.int8())
    return column
