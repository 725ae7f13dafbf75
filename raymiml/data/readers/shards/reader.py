"""Check all shards where the workers are, and gather their ids, labels and groups in one table."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import GapError, InputError, warn_of_data
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.core.messages import counted, listing, quoted
from raymiml.core.progress import stage
from raymiml.data.dataset import Checked, LabeledData, as_bags, bag_sizes, kind_of
from raymiml.data.encoding import Encoding, describe_difference, read_encoding
from raymiml.data.gaps import medians_of
from raymiml.data.readers import hugging_face, native
from raymiml.data.readers.hugging_face import with_class_names
from raymiml.data.readers.labels.label_rows import may_reject_rows
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.backgrounds import with_backgrounds_of
from raymiml.data.readers.shards.blocks import SOURCE, read_block
from raymiml.data.readers.split_columns import may_bear_on_split
from raymiml.data.readers.stored_files import SampleFile, StoredFile, in_order, odd_ones
from raymiml.data.readers.tables.reader import find_stored_roles, read_features, without_gap_rows
from raymiml.data.readers.tables.roles import ColumnRoles
from raymiml.data.readers.tables.table import Samples, Table, is_id_index, is_index
from raymiml.data.readers.tables.usual_names import ID_NAMES, LABEL_NAMES, normalize_name
from raymiml.data.stored_samples import INDEX_TYPE, StoredSamples, sample_checksums
from raymiml.storage import parquet
from raymiml.storage.documents import record_documents
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table

log = logging.getLogger(__name__)


# The columns' roles are found from the first rows of some shards.
_N_SAMPLED_SHARDS, _N_SAMPLED_ROWS = 8, 2048
_MAX_FAULTS_SHOWN = 20
_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)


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


@contextmanager
def reading_on(executor: Executor) -> Iterator[None]:
    """Have this executor's workers check the shards that are read within the block."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def open_shards(
    source: Location, folder: Location, names: list[str], options: ReadOptions
) -> Table:
    """Open shards as the one table that they make, with its bags or vectors left on storage."""
    record_documents(folder / name for name in names)
    return _open_files(source, folder, [_shard_file(folder, name) for name in names], options)


def open_blocks(files: list[SampleFile], options: ReadOptions) -> Table:
    """Open the `block_files` of a Ray Dataset as shards."""
    folder = Location.of(".")
    if not files:
        raise InputError(f"There are no samples in {SOURCE}.")
    return _open_files(replace(folder, shown=SOURCE), folder, files, options)


def _open_files(
    source: Location, folder: Location, files: list[SampleFile], options: ReadOptions
) -> Table:
    head, roles = _first_rows(source, files, options), None
    if hugging_face.sample_column(head, str(source), options):
        is_whole = True
    elif native.is_native(head.schema, options):
        table = native.with_roles(head, str(source), folder, options)
        is_whole = bool(table.known_as("path") or table.find(options.annotator or ""))
    else:
        roles = find_stored_roles(table := Table.of(head, str(source), source), options)
        is_whole = bool(roles.path or roles.text or roles.annotator)
        is_whole |= may_reject_rows(table, options)
        known = {
            n: role for role in ("carried", "features", "labels") for n in getattr(roles, role)
        }
        known |= {getattr(roles, role): role for role in ("instance", "group", "id")}
        table = replace(table, known={name: role for name, role in known.items() if name})
    if is_whole:
        log.info("%s: its shards are read whole, since a row is not just features.", source)
        cells = _joined(source, {file: fetch_cells(file, options)[0] for file in files})
        return native.open_arrow(cells, str(source), folder, options)

    kept = [name for role in ("id", "group", "labels") for name in table.known_as(role)]
    kept += roles.split_columns if roles else filter(may_bear_on_split, table.names)
    kept += filter(None, [table.find(options.group or "")])
    shared = replace(options, label_file=None, training_medians=None)
    summaries = _check_all(source, files, layout := ShardLayout(shared, roles, kept))
    ends = np.cumsum([len(summary.rows) for summary in summaries])
    shown = [summary.file.shown for summary in summaries]
    rows = np.concatenate([summary.rows for summary in summaries])

    def place(row: int) -> str:
        return f"{shown[np.searchsorted(ends, row, side='right')]}, row {rows[row] + 1}"

    cells = _joined(source, {summary.file: summary.cells for summary in summaries})
    samples = _gather(summaries, layout, has_columns=bool(roles or table.known_as("carried")))
    samples = samples if options.samples_only else with_backgrounds_of(folder, samples)
    table = replace(table, cells=cells, place=place, samples=samples)
    if roles and roles.id and pc.count_distinct(cells[roles.id]).as_py() != len(samples.X):
        _refuse_scattered_bag(table, roles.id, ends)
    # Arrow would keep the memory that the shards' ids and labels have passed through.
    pa.default_memory_pool().release_unused()
    return table if roles else replace(table, labels=native.read_labels(table, options))


def _shard_file(folder: Location, name: str) -> SampleFile:
    pairs = (unquote(part).partition("=")[::2] for part in name.split("/")[:-1] if "=" in part)
    return SampleFile((folder / name).absolute, str(folder / name), partitions=tuple(pairs))


def _first_rows(source: Location, files: list[SampleFile], options: ReadOptions) -> pa.Table:
    """Join the first rows of a few shards that have the commonest columns among them."""
    sampled = files[:: -(-len(files) // _N_SAMPLED_SHARDS)]
    tables = [table for file in sampled for table in _head(file, options)]
    tables = tables or next(filter(None, (_head(file, options) for file in files)), [])
    if not tables:
        _check_all(source, files, ShardLayout(ReadOptions(), None, []))
    usual = mode([frozenset(table.column_names) for table in tables])
    alike = [table for table in tables if set(table.column_names) == usual]
    with suppress(pa.ArrowException):
        return pa.concat_tables(alike, promote_options="permissive")
    return alike[0]


def _head(file: SampleFile, options: ReadOptions) -> list[pa.Table]:
    """Read a shard's first rows, if it has any. A fault is left for the check of all shards."""
    if file.block is not None:
        return [rows] if len(rows := read_block(file).slice(0, _N_SAMPLED_ROWS)) else []
    with (
        suppress(InputError, FileNotFoundError),
        parquet.opened(Location.of(file.reference), buffer_size=2**20, pre_buffer=False) as shard,
    ):
        size = 2**18 * shard.metadata.num_rows // max(1, parquet.n_values(shard))
        for batch in shard.iter_batches(max(1, min(_N_SAMPLED_ROWS, size))):
            rows = parquet.as_table(batch)
            # A row counter may start anew in each shard, and would then look like ids.
            counters = [n for n in rows.column_names if is_index(n) and not is_id_index(rows[n])]
            return [with_partitions(rows.drop_columns(counters), file, options)]
    return []


def _check_all(
    source: Location, files: list[SampleFile], layout: ShardLayout
) -> list[ShardSummary]:
    """Summarise the shards that have rows. If any are at fault, name them all in one refusal."""
    with stage("Checking shards", total=len(files)) as progress:
        executor = _executor.get() or SerialExecutor()
        results = list(progress.track(executor.map(summarise_shard, layout, files)))
    found = {f: r for f, r in zip(files, results, strict=True) if isinstance(r, ShardSummary)}
    odd = odd_ones({file: summary.traits for file, summary in found.items()}, "most shards")
    usual = _usual_encoding(list(found.values()))
    for file, summary in found.items():
        if usual and (own := summary.encoding) and (difference := describe_difference(own, usual)):
            odd[file] = f"it was embedded otherwise than most, with {difference}."
    faults = [
        InputError(f"{file.shown}: {odd[file]}") if file in odd else result
        for file, result in zip(files, results, strict=True)
        if file in odd or isinstance(result, InputError)
    ]
    if faults:
        first = f"{source}: {len(faults):,} of {counted(len(files), 'shard')} cannot be used:"
        more = [f"and {len(faults) - _MAX_FAULTS_SHOWN:,} more"] * (len(faults) > _MAX_FAULTS_SHOWN)
        error = GapError if all(isinstance(fault, GapError) for fault in faults) else InputError
        raise error("\n  ".join([first, *map(str, faults[:_MAX_FAULTS_SHOWN]), *more]))
    if not found:
        raise InputError(f"{source}: there are no samples in its {counted(len(files), 'shard')}.")
    if empty := [file.shown for file in files if file not in found and file.reference]:
        warn_of_data(f"{source}: {counted(len(empty), 'shard')} without rows: {listing(empty, 5)}.")
    if with_gaps := [file.shown for file, summary in found.items() if summary.has_gaps]:
        where = f"{counted(len(with_gaps), 'shard')}: {listing(with_gaps, 5)}"
        if layout.options.gaps == "drop":
            warn_of_data(f"{source}: rows with gaps are left out of {where}.")
        else:
            log.info("%s: gaps are filled with the feature's median in %s.", source, where)
    return list(found.values())


def _usual_encoding(summaries: list[ShardSummary]) -> Encoding | None:
    known = [json.dumps(summary.encoding) for summary in summaries if summary.encoding]
    return json.loads(mode(known)) if known else None


def _joined(source: Location, tables: dict[SampleFile, pa.Table]) -> pa.Table:
    """Concatenate the shards' cells, or name a shard whose columns do not go with the others'."""
    tables = {file: table for file, table in tables.items() if table.num_rows} or tables
    usual = mode([table.schema.remove_metadata() for table in tables.values()])
    for file, table in tables.items():
        problem = f"{file.shown}: its columns do not go with those of most shards of {source}"
        if differing := sorted(set(table.column_names) ^ set(usual.names)):
            raise InputError(f"{problem}. They differ in {quoted(differing, 5)}.")
        try:
            pa.unify_schemas([usual, table.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"{problem}: {error}.") from None
    metadata = (table.schema.metadata or {} for table in tables.values())
    joined = pa.concat_tables(tables.values(), promote_options="permissive")
    return joined.replace_schema_metadata(max(metadata, key=lambda own: b"label_names" in own))


def _gather(summaries: list[ShardSummary], layout: ShardLayout, has_columns: bool) -> Samples:
    """Index the samples of all shards. A bag that a shard's end cuts becomes one."""
    names = list(dict.fromkeys(name for own in summaries for name in own.feature_names or ()))
    width = len(names) or max(summary.n_features for summary in summaries)
    sources, entries, last_id = list[StoredFile](), list[np.ndarray](), None
    for summary in summaries:
        own = np.zeros(n_samples := len(summary.sizes), INDEX_TYPE)
        own["row"], own["size"], own["key"] = np.arange(n_samples), summary.sizes, summary.keys
        if summary.end_ids and summary.end_ids[0] == last_id:
            sources[-1].parts.append(summary.file)
            entries[-1]["size"][-1:] += own["size"][:1]
            entries[-1]["key"][-1:] += own["key"][:1]
            own = own[1:]
        if len(own):
            own["source"], last_id = len(sources), summary.end_ids and summary.end_ids[1]
            parts = [summary.file]
            sources.append(StoredFile(parts, layout.read, n_samples, names, width, has_columns))
            entries.append(own)
    are_bags = any(s.has_instances for s in summaries) or any(s.parts[1:] for s in sources)
    X = StoredSamples(tuple(sources), np.concatenate(entries), width, are_bags)
    # A run fills the gaps again, from its training part.
    measured = [(s.medians[None], s.feature_names) for s in summaries if s.medians is not None]
    medians = [in_order(values, own_names, names, width) for values, own_names in measured]
    roles, drops = layout.roles, layout.options.gaps == "drop"
    samples = Samples(
        X,
        names or None,
        is_finite=not any(summary.has_gaps for summary in summaries),
        by_id=bool(roles),
        is_blank=X.sizes == 0 if roles and not drops else None,
        medians=medians_of(np.concatenate(medians)) if medians else None,
    )
    nominal = frozenset(roles.nominal if roles else ())
    return samples.with_origin(encoding=_usual_encoding(summaries), nominal=nominal)


def _refuse_scattered_bag(table: Table, key: str, ends: np.ndarray) -> None:
    """Name an id that stands in several shards, other than across the end of one."""
    codes, ids = table.factorize_nonempty(key)
    first = np.unique(codes, return_index=True)[1][codes]
    shard = np.searchsorted(ends, np.arange(len(codes)), side="right")
    for row in np.flatnonzero((shard[first] != shard) & (codes < np.maximum.accumulate(codes)))[:1]:
        raise InputError(
            f'{table.place(row)}: "{ids[codes[row]]}" also has rows in '
            f"{table.place(first[row]).rpartition(', row')[0]}. Sort the rows by their id before "
            "they are cut into shards or, if these are different samples, give each its own id."
        )
