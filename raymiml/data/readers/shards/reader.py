"""Check all shards where the workers are, and gather their ids, labels and groups in the driver."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core.errors import GapError, InputError, warn_of_data
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.core.messages import counted, listing, quoted
from raymiml.core.progress import stage
from raymiml.data.align import take_columns
from raymiml.data.dataset import LabeledData
from raymiml.data.encoding import Encoding, describe_difference
from raymiml.data.gaps import filled
from raymiml.data.readers import native
from raymiml.data.readers.assembly import fill_values
from raymiml.data.readers.labels.rejected_rows import may_reject_rows
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.shard import (
    Shard,
    ShardFile,
    ShardLayout,
    ShardSummary,
    summarise_shard,
)
from raymiml.data.readers.tables.reader import find_stored_roles, read_table
from raymiml.data.readers.tables.table import Table, is_id_index, is_index
from raymiml.data.stored_samples import INDEX_TYPE, StoredSamples
from raymiml.storage import parquet
from raymiml.storage.documents import record_documents
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# The columns' roles are found from the first rows of some shards.
_N_SAMPLED_SHARDS, _N_SAMPLED_ROWS = 8, 2048
_MAX_FAULTS_SHOWN = 20
_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextmanager
def reading_on(executor: Executor) -> Iterator[None]:
    """Have this executor's workers check the shards that are read within the block."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def read_shards(
    source: Location, folder: Location, names: list[str], options: ReadOptions
) -> LabeledData | pa.Table:
    """Read shards as the one table that they make, with its bags or vectors left on storage.

    A list of files, or a table with a row per ballot, is given whole, for its own reader.
    """
    record_documents(folder / name for name in names)
    files = [ShardFile.of(folder, name) for name in names]
    sample, roles = _first_rows(source, files, options), None
    if native.is_native(sample.schema, options):
        options.refuse_label_file(source, "a table in the native layout")
        is_whole = not native.has_features(sample, options, str(source)) or bool(options.annotator)
    else:
        roles = find_stored_roles(table := Table.of(sample, str(source), source), options)
        is_whole = bool(roles.path or roles.text or roles.annotator) or may_reject_rows(
            table, options
        )
    if is_whole:
        log.info(
            "%s: its shards are read whole, since a row is not just a sample's features.", source
        )
        tables = [f.with_partitions(parquet.parquet_table(f.read()[0]), options) for f in files]
        return _joined(source, files, tables)

    layout = ShardLayout(replace(options, label_file=None, training_medians=None), roles)
    files, summaries = _check_all(source, files, layout)
    cells = _joined(source, files, [summary.cells for summary in summaries])
    samples = _gather(files, summaries, layout)
    ends = np.cumsum([len(summary.rows) for summary in summaries])
    rows = np.concatenate([summary.rows for summary in summaries])

    def place(row: int) -> str:
        return f"{files[np.searchsorted(ends, row, side='right')].shown}, row {rows[row] + 1}"

    if roles:
        blank = {name: pa.nulls(len(rows)) for name in [*roles.carried, roles.features[0]]}
        cells = pa.table(blank | dict(zip(cells.column_names, cells.columns, strict=True)))
        data = read_table(Table(str(source), source, cells, place), options, roles, samples)
    else:
        data = native.with_stored_samples(cells, sample, samples, options, str(source))
    data.origin = replace(data.origin, encoding=_usual_encoding(summaries))
    if options.gaps == "median" and any(summary.has_gaps for summary in summaries):
        data = _with_gaps_filled(data, summaries, options)
    is_dropped = (data.X.sizes == 0) & (not data.X.has_instances)
    return data[~is_dropped] if is_dropped.any() else data


def _first_rows(source: Location, files: list[ShardFile], options: ReadOptions) -> pa.Table:
    """Join the first rows of a few shards that have the commonest columns among them."""
    tables: list[pa.Table] = []
    step = -(-len(files) // _N_SAMPLED_SHARDS)
    for number, file in [*enumerate(files[::step]), *((None, file) for file in files)]:
        if number is None and tables:
            break
        with suppress(InputError, FileNotFoundError):
            tables += [file.with_partitions(t, options) for t in _head(Location.of(file.reference))]
    if not tables:
        _check_all(source, files, ShardLayout(ReadOptions(), None))
    usual = mode([frozenset(table.column_names) for table in tables])
    alike = [table for table in tables if set(table.column_names) == usual]
    with suppress(pa.ArrowException):
        return pa.concat_tables(alike, promote_options="permissive")
    return alike[0]


def _head(shard: Location) -> list[pa.Table]:
    with parquet.opened(shard, buffer_size=2**20, pre_buffer=False) as file:
        n_rows = file.metadata.num_rows
        size = max(1, min(_N_SAMPLED_ROWS, 2**18 * n_rows // max(1, parquet.n_values(file))))
        if not n_rows:
            return []
        rows = parquet.as_table(next(file.iter_batches(size)))
    # A row counter may start anew in each shard, and would then look like ids.
    counters = [
        name for name in rows.column_names if is_index(name) and not is_id_index(rows[name])
    ]
    return [rows.drop_columns(counters)]


def _check_all(
    source: Location, files: list[ShardFile], layout: ShardLayout
) -> tuple[list[ShardFile], list[ShardSummary]]:
    """Summarise the shards that have rows. If any are at fault, name them all in one refusal."""
    with stage("Checking shards", total=len(files)) as progress:
        executor = _executor.get() or SerialExecutor()
        results = list(progress.track(executor.map_stored(summarise_shard, layout, files)))
    found = {f: r for f, r in zip(files, results, strict=True) if isinstance(r, ShardSummary)}
    faults = {f: str(r) for f, r in zip(files, results, strict=True) if isinstance(r, InputError)}
    are_gaps = bool(faults) and sum(isinstance(r, GapError) for r in results) == len(faults)
    faults |= _find_differences(found, is_native=layout.roles is None)
    if faults:
        lines = [faults[file] for file in files if file in faults]
        more = [f"and {len(lines) - _MAX_FAULTS_SHOWN:,} more"] * (len(lines) > _MAX_FAULTS_SHOWN)
        raise (GapError if are_gaps else InputError)(
            f"{source}: {len(lines):,} of {counted(len(files), 'shard')} cannot be used:\n  "
            + "\n  ".join(lines[:_MAX_FAULTS_SHOWN] + more)
        )
    if not found:
        raise InputError(f"{source}: there are no samples in its {counted(len(files), 'shard')}.")
    if empty := [file.shown for file in files if file not in found]:
        warn_of_data(f"{source}: {counted(len(empty), 'shard')} without rows: {listing(empty, 5)}.")
    if with_gaps := [file.shown for file, summary in found.items() if summary.has_gaps]:
        where = f"{counted(len(with_gaps), 'shard')}: {listing(with_gaps, 5)}"
        if layout.options.gaps == "drop":
            warn_of_data(f"{source}: rows with gaps are left out of {where}.")
        else:
            log.info("%s: gaps are filled with the feature's median in %s.", source, where)
    return list(found), list(found.values())


def _find_differences(
    found: dict[ShardFile, ShardSummary], is_native: bool
) -> dict[ShardFile, str]:
    """Say how each shard differs from most others, if it does."""

    def shape(summary: ShardSummary) -> dict[str, Any]:
        columns = frozenset(name for name in summary.columns if not is_index(name))
        declared = native.declared_labels(summary.cells) if is_native else None
        is_filled = summary.sizes.any()
        return {
            "columns": columns,
            "declared labels": declared and frozenset(declared),
            "samples": is_native and ("bags" if summary.has_instances else "vectors"),
            "features": summary.n_features if is_filled and not summary.nominal else None,
            "feature names": frozenset(summary.feature_names or ())
            if is_native and is_filled
            else None,
        }

    shapes, faults = {file: shape(summary) for file, summary in found.items()}, {}
    for what in ("feature names", "features", "samples", "declared labels", "columns"):
        known = {file: own[what] for file, own in shapes.items() if own[what] is not None}
        usual = mode([*known.values()] or [None])
        for file, own in known.items():
            if own != usual:
                faults[file] = f"{file.shown}: {_describe_difference(what, own, usual)}."
    usual = _usual_encoding(found.values())
    for file, summary in found.items():
        if usual and (own := summary.encoding) and (difference := describe_difference(own, usual)):
            faults[file] = f"{file.shown}: it was embedded otherwise than most, with {difference}."
    return faults


def _usual_encoding(summaries: Iterable[ShardSummary]) -> Encoding | None:
    known = [json.dumps(summary.encoding) for summary in summaries if summary.encoding]
    return json.loads(mode(known)) if known else None


def _describe_difference(what: str, own: Any, usual: Any) -> str:
    if what == "features":
        return f"it has {counted(own, 'feature')}, and most shards have {usual:,}"
    if what == "samples":
        return f"it holds {own}, and most shards hold {usual}"
    if lacking := sorted(usual - own):
        return f"it lacks the {what} {quoted(lacking, 5)}, which most shards have"
    return f"it has the {what} {quoted(sorted(own - usual), 5)}, which most shards lack"


def _joined(source: Location, files: list[ShardFile], tables: list[pa.Table]) -> pa.Table:
    """Concatenate the shards' cells, or name a shard whose columns do not go with the others'."""
    with_rows = {file: table for file, table in zip(files, tables, strict=True) if table.num_rows}
    if not with_rows:
        return tables[0]
    usual = mode([table.schema.remove_metadata() for table in with_rows.values()])
    for file, table in with_rows.items():
        problem = f"{file.shown}: its columns do not go with those of most shards of {source}"
        if differing := sorted(set(table.column_names) ^ set(usual.names)):
            raise InputError(f"{problem}. They differ in {quoted(differing, 5)}.")
        try:
            pa.unify_schemas([usual, table.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"{problem}: {error}.") from None
    declaring = max(with_rows.values(), key=lambda table: bool(native.declared_labels(table)))
    joined = pa.concat_tables(with_rows.values(), promote_options="permissive")
    return joined.replace_schema_metadata(declaring.schema.metadata)


def _gather(
    files: list[ShardFile], summaries: list[ShardSummary], layout: ShardLayout
) -> dict[str, Any]:
    """Give `X` and `feature_names` of all shards. A bag that a shard's end cuts becomes one."""
    names = list(dict.fromkeys(name for own in summaries for name in own.feature_names or ()))
    n_features = len(names) or max(summary.n_features for summary in summaries)
    orders = [_column_order(summary, names, n_features) for summary in summaries]
    shards, entries, last_id = list[Shard](), list[np.ndarray](), None
    for file, summary, order in zip(files, summaries, orders, strict=True):
        shard = Shard(file, summary.digest, layout, len(summary.sizes), order)
        own = np.zeros(len(summary.sizes), INDEX_TYPE)
        own["row"], own["size"], own["key"] = np.arange(len(own)), summary.sizes, summary.keys
        first_id, following = summary.end_ids or (None, None)
        if first_id is not None and first_id == last_id:
            shards[-1].continued.append(shard)
            entries[-1]["size"][-1:] += own["size"][:1]
            entries[-1]["key"][-1:] += own["key"][:1]
            own = own[1:]
        if len(own):
            own["source"] = len(shards)
            shards.append(shard)
            entries.append(own)
            last_id = following
    has_instances = any(s.has_instances for s in summaries) or any(s.continued for s in shards)
    X = StoredSamples(tuple(shards), np.concatenate(entries), n_features, has_instances)
    return {"X": X, "feature_names": names or None}


def _with_gaps_filled(
    data: LabeledData, summaries: list[ShardSummary], options: ReadOptions
) -> LabeledData:
    """Fill in the median of the shards' medians. A run fills again, from its training part."""
    names, medians = data.feature_names or [], []
    for own in summaries:
        if own.medians is not None:
            order = _column_order(own, names, data.n_features)
            medians.append(
                own.medians[None] if order is None else take_columns(order, own.medians[None])
            )
    X = filled(fill_values(np.concatenate(medians), names, options), data.X)
    origin = replace(data.origin, with_gaps=None if options.samples_only else data.X)
    return replace(data, X=X, origin=origin)


def _column_order(summary: ShardSummary, names: list[str], n_features: int) -> np.ndarray | None:
    """Give a shard's column for each feature, or -1 if it has none. None means in order."""
    if summary.feature_names and summary.feature_names != names:
        place = {name: column for column, name in enumerate(summary.feature_names)}
        return np.array([place.get(name, -1) for name in names])
    return None if summary.n_features == n_features else np.full(n_features, -1)
