"""One shard: how it is loaded, and the summary of it that the driver keeps."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import GapError, InputError
from raymiml.data.align import take_columns
from raymiml.data.dataset import LabeledData, as_bags, bag_sizes, kind_of
from raymiml.data.encoding import Encoding, read_encoding
from raymiml.data.readers import native
from raymiml.data.readers.ambiguity import silenced
from raymiml.data.readers.assembly import keep_rows
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.split_columns import may_bear_on_split
from raymiml.data.readers.tables.reader import read_samples
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import ID_NAMES, LABEL_NAMES, normalize_name
from raymiml.data.stored_samples import InstanceColumns, content_keys
from raymiml.storage import parquet
from raymiml.storage.location import Location
from raymiml.storage.prefetch import in_memory


class ShardFile(NamedTuple):
    """A shard's absolute path or URI, its name in messages, and its folders' keys and values."""

    reference: str
    shown: str
    partitions: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, folder: Location, name: str) -> "ShardFile":
        pairs = (unquote(part).partition("=")[::2] for part in name.split("/")[:-1] if "=" in part)
        return cls((folder / name).absolute, str(folder / name), tuple(pairs))

    def read(self) -> tuple[Location, str]:
        """Read the file with one request, and give it with the digest of its content."""
        try:
            content = Location.of(self.reference).read_bytes()
        except FileNotFoundError:
            raise InputError(
                f"{self.shown}: there is no such file where it is read. On a cluster, put the "
                "shards at a URI such as s3://..., or in a folder that every node mounts."
            ) from None
        if not content:
            raise InputError(f"{self.shown}: the file is empty.")
        file = replace(in_memory(content, self.reference), shown=self.shown)
        return file, hashlib.sha256(content).hexdigest()

    def with_partitions(self, cells: pa.Table, options: ReadOptions) -> pa.Table:
        """Add the columns of ids, groups or labels that folders such as site=north stand for."""
        named = {options.id, options.group, *(options.labels or ())}
        for name, value in self.partitions:
            is_usual = normalize_name(name) in ("group", *ID_NAMES, *LABEL_NAMES)
            is_usual |= options.infers_group and may_bear_on_split(name)
            if (is_usual or name in named) and name not in cells.column_names:
                cells = cells.append_column(name, pa.repeat(value, len(cells)))
        return cells


@dataclass(frozen=True)
class ShardLayout:
    """How all shards of a data set are read. `roles` is None for the native layout."""

    options: ReadOptions
    roles: ColumnRoles | None

    def cells(self, file: ShardFile, source: Location) -> pa.Table:
        return file.with_partitions(parquet.parquet_table(source, use_threads=False), self.options)

    def samples(self, cells: pa.Table, source: Location) -> LabeledData:
        """Read a shard's samples, without their labels and with their gaps."""
        if self.roles:
            return read_samples(Table.of(cells, str(source), source), self.roles, self.options)
        return native.read_samples(cells, self.options, str(source))

    def without_dropped(self, data: LabeledData) -> LabeledData:
        """Leave out the rows with gaps, if the options say so. Such a vector is an empty bag."""
        if self.options.gaps != "drop" or not _has_gaps(data):
            return data
        bags = as_bags(data)
        return keep_rows(
            replace(data, X=bags, _verified=bags), [~np.isnan(bag).any(axis=1) for bag in bags]
        )


def _has_gaps(data: LabeledData) -> bool:
    return bool(np.isnan(np.concatenate(kind_of(data).matrices(data.X))).any())


@dataclass(frozen=True, eq=False)
class Shard:
    """A shard as a `SampleSource`.

    order: its column for each of the data set's features, if they stand otherwise here.
    continued: for its last bag, the later shards that each begin with more of that bag's rows.
    """

    file: ShardFile
    digest: str
    layout: ShardLayout
    n_samples: int
    order: np.ndarray | None
    continued: list["Shard"] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return [self.file.reference, *(shard.file.reference for shard in self.continued)]

    def load(self, rows: np.ndarray) -> np.ndarray:
        parts = self._parts(rows)
        if len(parts) == 1 and not kind_of(parts[0]).has_instances:
            return np.asarray(parts[0].X[rows])
        return _take([as_bags(part) for part in parts], rows)

    def describe(self, rows: np.ndarray) -> InstanceColumns | None:
        parts = self._parts(rows)
        if parts[0].instance_ids is None and parts[0].origin.carried is None:
            return None
        numbers = [[np.arange(size) + 1 for size in bag_sizes(parts[0])]]
        ids = _take([p.instance_ids for p in parts] if parts[0].instance_ids else numbers, rows)
        if parts[0].origin.carried is None:
            return InstanceColumns(ids, None)
        tables = [part.origin.carried for part in parts]
        starts = zip(parts, accumulate(map(len, tables), initial=-1), strict=False)
        taken = _take([[own + start for own in part.origin.rows] for part, start in starts], rows)
        return InstanceColumns(
            ids, pa.concat_tables(tables, promote_options="permissive").take(taken)
        )

    def read(self) -> LabeledData:
        """Read this file's own rows, with the features in the data set's order."""
        source, digest = self.file.read()
        if digest != self.digest:
            raise InputError(f"{source}: this shard has changed since it was first read.")
        with silenced():
            data = self.layout.samples(self.layout.cells(self.file, source), source)
        data = self.layout.without_dropped(data)
        matrices = kind_of(data).matrices(data.X)
        if self.order is not None:
            matrices = [take_columns(self.order, matrix) for matrix in matrices]
        X = matrices if kind_of(data).has_instances else matrices[0]
        return replace(data, X=X, feature_names=None, _verified=X)

    def _parts(self, rows: np.ndarray) -> list[LabeledData]:
        later = self.continued if self.n_samples - 1 in rows else []
        return [shard.read() for shard in (self, *later)]


def _take(by_shard: list[list[np.ndarray]], rows: np.ndarray) -> np.ndarray:
    """Join some bags of the first shard, whose last goes on with the first of each other shard."""
    own, *later = by_shard
    bags = [*own[:-1], np.concatenate([own[-1], *(other[0] for other in later)])]
    return np.concatenate([bags[row] for row in rows.tolist()])


class ShardSummary(NamedTuple):
    """What the driver keeps of a shard.

    columns: the names of all its columns.
    cells: those of the ids, groups and labels, less rows that repeat the one before.
    rows: the number in the shard of each row of `cells`.
    end_ids: those of the first and the last sample, if a bag may go on in the next shard.
    medians: of the features, or NaN for one without values, if gaps are filled.
    """

    digest: str
    columns: list[str]
    cells: pa.Table
    rows: np.ndarray
    end_ids: tuple[str, str] | None
    sizes: np.ndarray
    keys: np.ndarray
    has_instances: bool
    n_features: int
    feature_names: list[str] | None
    nominal: frozenset[str]
    medians: np.ndarray | None
    has_gaps: bool
    encoding: Encoding | None


def summarise_shard(layout: ShardLayout, file: ShardFile) -> ShardSummary | InputError | None:
    """Read and check a whole shard. The result is its fault if it has one, or None if no rows."""
    try:
        with silenced():
            return _summarise(layout, file)
    except InputError as error:
        # A subclass may take other arguments, and then does not survive the way from a worker.
        return (GapError if isinstance(error, GapError) else InputError)(str(error))


def _summarise(layout: ShardLayout, file: ShardFile) -> ShardSummary | None:
    source, digest = file.read()
    if not len(cells := layout.cells(file, source)):
        return None
    given = layout.samples(cells, source)
    if layout.roles:
        kept, rows = _label_rows(Table.of(cells, str(source), source), layout.roles)
    else:
        kept, rows = native.label_columns(cells, layout.options, str(source)), np.arange(len(cells))
    data, medians = layout.without_dropped(given), None
    if layout.options.gaps == "median" and bag_sizes(data).any():
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            medians = np.nanmedian(np.concatenate(kind_of(data).matrices(data.X)), axis=0)
    return ShardSummary(
        digest=digest,
        columns=cells.column_names,
        cells=kept,
        rows=rows.astype(np.int32),
        end_ids=(data.ids[0], data.ids[-1]) if layout.roles and layout.roles.id else None,
        sizes=bag_sizes(data).astype(np.int32),
        keys=content_keys(data.X),
        has_instances=kind_of(given).has_instances,
        n_features=given.n_features,
        feature_names=data.feature_names,
        nominal=data.origin.nominal,
        medians=medians,
        has_gaps=layout.options.accepts_gaps and _has_gaps(given),
        encoding=read_encoding(cells.schema, source),
    )


def _label_rows(table: Table, roles: ColumnRoles) -> tuple[pa.Table, np.ndarray]:
    """Keep the cells of the ids, groups and labels, in as few rows and bytes as say the same."""
    names = list(
        dict.fromkeys(filter(None, [roles.id, roles.group, *roles.labels, *roles.split_columns]))
    )
    is_new = np.full(len(table.cells), not roles.id)
    for name in names:
        is_new |= np.diff(table[name].factorized[0], prepend=-1) != 0
    rows = np.flatnonzero(is_new)
    cells = {name: _narrowed(table.cells[name].take(rows)) for name in names}
    return pa.table(cells), rows


def _narrowed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Store a column of small whole numbers, as marks are, in a byte each."""
    if pa.types.is_integer(column.type):
        bounds: Mapping[str, Any] = pc.min_max(column).as_py()
        if (bounds["min"] or 0) >= -128 and (bounds["max"] or 0) < 128:
            return column.cast(pa.int8())
    return column
