"""Open shards, or a Ray Dataset's blocks, as one table of their ids, labels and groups.

They are checked where the workers are. Blocks stay in Ray's object store.
"""

import json
import logging
import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import (
    GapError,
    InputError,
    counted,
    listing,
    quoted,
    refusing,
    warn_of_data,
)
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.core.process import set_within
from raymiml.core.progress import stage
from raymiml.data.dataset import Checked, LabeledData, as_bags
from raymiml.data.encoding import Encoding, describe_difference, read_encoding
from raymiml.data.gaps import medians_of
from raymiml.data.passes import StoredSamples, split_rows, stacked
from raymiml.data.readers import native
from raymiml.data.readers.hugging_face import sample_column, with_class_names
from raymiml.data.readers.labels.label_rows import word_for_rejected
from raymiml.data.readers.options import ReadOptions, silenced
from raymiml.data.readers.shards.listing import is_pattern
from raymiml.data.readers.split_columns import may_bear_on_split
from raymiml.data.readers.stored_files import SampleFile, StoredFile, in_order, odd_ones
from raymiml.data.readers.tables.reader import Builder, without_gap_rows
from raymiml.data.readers.tables.roles import ColumnRoles, find_roles
from raymiml.data.readers.tables.table import Samples, Table, is_id_index, is_index
from raymiml.data.readers.tables.usual_names import ID_NAMES, LABEL_NAMES, normalize_name
from raymiml.storage.documents import parquet_batches, parquet_table
from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model, write_model

log = logging.getLogger(__name__)

# The columns' roles are found from the first rows of some shards.
_N_SAMPLED_SHARDS, _N_SAMPLED_ROWS = 8, 2048
_MAX_FAULTS_SHOWN = 20
_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)

SOURCE = "the Ray Dataset"

# Readers of Parquet folders pass over a name that starts so.
BACKGROUNDS_FILE = "_backgrounds.safetensors"


def _with_partitions(cells: pa.Table, file: SampleFile, options: ReadOptions) -> pa.Table:
    """Add the columns of ids, groups or labels that folders such as site=north stand for."""
    named = {options.id, options.group, *(options.labels or ())}
    for name, value in file.partitions:
        is_usual = normalize_name(name) in ("group", *ID_NAMES, *LABEL_NAMES)
        is_usual |= options.infers_group and may_bear_on_split(name)
        if (is_usual or name in named) and name not in cells.column_names:
            cells = cells.append_column(name, pa.repeat(value, len(cells)))
    return with_class_names(cells, file.shown, options)


def _fetch_cells(file: SampleFile, options: ReadOptions) -> tuple[pa.Table, str]:
    """Read a shard's table, and give it with the file's digest."""
    if file.block is not None:
        return read_block(file), ""
    source, digest = file.fetch()
    if not source.read_bytes():
        raise InputError(f"{source}: the file is empty.")
    return _with_partitions(parquet_table(source, use_threads=False), file, options), digest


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
        return self.checked(self.open(_fetch_cells(file, self.options)[0], file)[1])

    def open(self, cells: pa.Table, file: SampleFile) -> tuple[Table, Samples]:
        """Give a shard as a table, and its samples with their gaps."""
        folder = Location.of(file.reference).parent
        if not (roles := self.roles):
            table = native.with_roles(cells, file.shown, folder, self.options)
            return table, native.read_features(table)
        table = Table.of(cells, file.shown, folder)
        if lacking := [name for name in _by_column(roles) if name not in table.columns]:
            raise InputError(f"{table.source}: it lacks the columns {quoted(lacking, 5)}.")
        return table, Builder(table, roles, self.options).read_features()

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
    X: the index of its samples, which has no source yet.
    medians: of the features, or NaN for one without values, if gaps are filled.
    """

    file: SampleFile
    traits: dict[str, Any]
    cells: pa.Table
    rows: np.ndarray
    end_ids: tuple[str, str] | None
    X: StoredSamples
    feature_names: list[str] | None
    medians: np.ndarray | None
    has_gaps: bool
    encoding: Encoding | None


def _summary_or_fault(layout: ShardLayout, file: SampleFile) -> ShardSummary | InputError | None:
    """Read and check a whole shard. One without rows gives None."""
    try:
        cells, digest = _fetch_cells(file, layout.options)
        return _summarise(layout, file._replace(digest=digest), cells) if len(cells) else None
    except InputError as error:
        # A subclass may take other arguments, and then does not survive the way from a worker.
        return (GapError if isinstance(error, GapError) else InputError)(str(error))


def _summarise(layout: ShardLayout, file: SampleFile, cells: pa.Table) -> ShardSummary:
    table, samples = layout.open(cells, file)
    data, medians, are_bags = layout.checked(samples), None, isinstance(samples.X, list)
    X = StoredSamples((), StoredSamples.of(data.X).entries, data.n_features, are_bags)
    has_rows, is_native = X.sizes.any(), not layout.roles
    if layout.options.gaps == "median" and has_rows:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            medians = np.nanmedian(stacked(data.X), axis=0)
    declared = native.declared_names(table, "label_names") if is_native else None
    traits = {
        "columns": frozenset(name for name in cells.column_names if not is_index(name)),
        "declared labels": frozenset(declared or ()) or None,
        "samples": ("bags" if are_bags else "vectors") if is_native else None,
        "features": data.n_features if has_rows and not data.origin.nominal else None,
        "feature names": frozenset(data.feature_names or ()) if is_native and has_rows else None,
    }
    end_ids = (data.ids[0], data.ids[-1]) if layout.roles and layout.roles.id else None
    kept, is_new = list(filter(table.columns.get, layout.kept)), np.full(len(cells), not end_ids)
    for name in kept if end_ids else ():
        is_new |= np.diff(table[name].codes, prepend=-1) != 0
    rows = np.flatnonzero(is_new).astype(np.int32)
    columns = {name: _narrowed(table.cells[name].take(rows)) for name in kept}
    has_gaps, encoding = samples.is_finite is False, read_encoding(cells.schema, file.shown)
    cells, names = pa.table(columns, metadata=table.cells.schema.metadata), data.feature_names
    return ShardSummary(file, traits, cells, rows, end_ids, X, names, medians, has_gaps, encoding)


def _narrowed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Store a column of small whole numbers, as marks are, in a byte each."""
    with suppress(pa.ArrowInvalid):
        return column.cast(pa.int8()) if pa.types.is_integer(column.type) else column
    return column


def reading_on(executor: Executor) -> AbstractContextManager[object]:
    """Have this executor's workers check the shards that are read within the block."""
    return set_within(_executor, executor)


def open_shards(source: Location, files: list[SampleFile], options: ReadOptions) -> Table:
    """Open shards, or a Ray Dataset's blocks, as one table whose samples stay where they are."""
    folder = source.parent if is_pattern(source) else source
    folder = folder if files[0].block is None else Location.of(".")
    head, roles = _first_rows(source, files, options), None
    if sample_column(head, str(source), options):
        is_whole = True
    elif native.is_native(head.schema, options):
        table = native.with_roles(head, str(source), folder, options)
        is_whole = bool(table.known_as("path") or table.find(options.annotator or ""))
    else:
        roles = find_roles(table := Table.of(head, str(source), source), options)
        if roles.has_only_features and options.label_file and not options.samples_only:
            # It may take some of the features for copies of its labels.
            with silenced():
                Builder(table, roles, options).read_second_file()
        may_reject = any(word_for_rejected(column, options) for column in table.columns.values())
        is_whole = may_reject or not roles.has_only_features
        table = replace(table, known=_by_column(roles))
    if is_whole:
        log.info("%s: its shards are read whole, since a row is not just features.", source)
        cells = _joined(source, {file: _fetch_cells(file, options)[0] for file in files})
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


def _by_column(roles: ColumnRoles) -> dict[str, str]:
    known = {n: role for role in ("carried", "features", "labels") for n in getattr(roles, role)}
    known |= {getattr(roles, role): role for role in ("instance", "group", "id")}
    return {name: role for name, role in known.items() if name}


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
    with suppress(InputError, FileNotFoundError):
        for rows in parquet_batches(Location.of(file.reference), 2**18, _N_SAMPLED_ROWS):
            # A row counter may start anew in each shard, and would then look like ids.
            counters = [n for n in rows.column_names if is_index(n) and not is_id_index(rows[n])]
            return [_with_partitions(rows.drop_columns(counters), file, options)]
    return []


def _check_all(
    source: Location, files: list[SampleFile], layout: ShardLayout
) -> list[ShardSummary]:
    """Summarise the shards that have rows. If any are at fault, name them all in one refusal."""
    with stage("Checking shards", total=len(files)) as progress:
        executor = _executor.get() or SerialExecutor()
        results = list(progress.track(executor.map(_summary_or_fault, layout, files)))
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
        with refusing(problem, "", pa.ArrowException):
            pa.unify_schemas([usual, table.schema], promote_options="permissive")
    metadata = (table.schema.metadata or {} for table in tables.values())
    joined = pa.concat_tables(tables.values(), promote_options="permissive")
    return joined.replace_schema_metadata(max(metadata, key=lambda own: b"label_names" in own))


def _gather(summaries: list[ShardSummary], layout: ShardLayout, has_columns: bool) -> Samples:
    """Index the samples of all shards. A bag that a shard's end cuts becomes one."""
    names = list(dict.fromkeys(name for own in summaries for name in own.feature_names or ()))
    width = len(names) or max(summary.X.n_features for summary in summaries)
    sources, entries, last_id = list[StoredFile](), list[np.ndarray](), None
    for summary in summaries:
        own, n_samples = summary.X.entries.copy(), len(summary.X)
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
    are_bags = any(s.X.has_instances for s in summaries) or any(s.parts[1:] for s in sources)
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


def is_ray_dataset(given: Any) -> bool:
    # Whoever has one has imported its package.
    return isinstance(given, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def block_files(dataset: Any) -> list[SampleFile]:
    """Run a Dataset, with its rows in their order, so that a seed gives one model."""
    options = dataset.context.execution_options
    kept_order, options.preserve_order = options.preserve_order, True
    try:
        blocks = dataset.to_arrow_refs()
    finally:
        options.preserve_order = kept_order
    if not blocks:
        raise InputError(f"There are no samples in {SOURCE}.")
    return [SampleFile("", f"block {n} of {SOURCE}", block=own) for n, own in enumerate(blocks, 1)]


def read_block(file: SampleFile) -> pa.Table:
    return with_plain_lists(file.block.future().result())


def with_plain_lists(block: pa.Table) -> pa.Table:
    """Turn the tensor columns that Ray makes of NumPy arrays into lists, or lists of lists."""
    for number, field in enumerate(block.schema):
        if "tensor" in getattr(field.type, "extension_name", ""):
            arrays = [array for chunk in block[number].chunks for array in _arrays(chunk)]
            block = block.set_column(number, field.name, _as_lists(arrays))
    return block


def _arrays(chunk: Any) -> Any:
    is_arrows_own = isinstance(chunk, pa.FixedShapeTensorArray)
    return chunk.to_numpy_ndarray() if is_arrows_own else chunk.to_numpy(zero_copy_only=False)


def _as_lists(arrays: list[Any]) -> pa.Array:
    if not arrays or np.ndim(arrays[0]) == 0:
        return pa.array(arrays)
    offsets = np.cumsum([0, *map(len, arrays)])
    rows = np.concatenate(arrays) if arrays[0].ndim == 1 else [row for own in arrays for row in own]
    values = pa.array(rows) if isinstance(rows, np.ndarray) else _as_lists(rows)
    return pa.LargeListArray.from_arrays(offsets, values)


def write_backgrounds(folder: Location, bags: Sequence[np.ndarray], encoding: Encoding) -> None:
    arrays = {"instances": np.concatenate(bags), "sizes": np.array([len(bag) for bag in bags])}
    write_model(folder / BACKGROUNDS_FILE, {"encoding": encoding}, arrays)


def with_backgrounds_of(folder: Location, samples: Samples) -> Samples:
    """Give shards of recordings their seconds, and the backgrounds that were embedded like them."""
    if not (encoding := samples.origin.encoding) or "hop" not in encoding:
        return samples
    sizes, bags = samples.X.sizes, []
    # The last window ends with the recording, and so adds half a hop on average.
    seconds = np.where(sizes, encoding["window"] + encoding["hop"] * (sizes - 1.5).clip(0), 0)
    if (file := folder / BACKGROUNDS_FILE).is_file():
        header, arrays = read_model(file)
        if not describe_difference(header["encoding"], encoding):
            bags = split_rows(arrays["instances"], arrays["sizes"])
    return samples.with_origin(seconds=seconds, backgrounds=bags)
