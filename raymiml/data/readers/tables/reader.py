"""Read bags, vectors or pictures from a table with a row per instance or per sample."""

import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.messages import quoted
from raymiml.data import checks
from raymiml.data.dataset import LabeledData, Origin, in_natural_order
from raymiml.data.readers.bag_rows import RowGrouping, factorize
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.picture_paths import resolve_path
from raymiml.data.readers.tables import label_cells
from raymiml.data.readers.tables.label_cells import LabelMatrix
from raymiml.data.readers.tables.label_file import read_label_file
from raymiml.data.readers.tables.number_cells import holds_numbers, not_a_number, number_columns
from raymiml.data.readers.tables.roles import BAG_NAMES, ColumnRoles, find_roles
from raymiml.data.readers.tables.table import Table

log = logging.getLogger(__name__)

_NUMBERS_PER_BATCH = 2**18
_TOTALS = ("total", "totals", "grand total", "sum")
_REPORTED_ROLES = ("id", "group", "instance", "path", "labels", "carried")
_MERGE_LABELS_HINT = "To give a bag the labels of all its rows, name this same file with --labels."


def read_table(table: Table, options: ReadOptions, roles: ColumnRoles | None = None) -> LabeledData:
    """Build a data set from a table. The columns' roles are inferred unless they are given."""
    roles = roles or find_roles(table, options)
    n_rows = table.cells.num_rows
    rows = np.arange(n_rows)
    lists_tags = bool(roles.path) and label_cells.is_name_column(table, roles.labels)
    if roles.path and not lists_tags:
        grouping = RowGrouping.of(rows, table.texts(roles.id or roles.path))
    elif key := roles.path or roles.id:
        grouping = RowGrouping.of(*table.factorize_nonempty(key))
    else:
        grouping = RowGrouping.of(rows, [str(table.n_before + row + 1) for row in range(n_rows)])
    if (last_id := grouping.ids[grouping.sample_of_row[-1]]).lower().rstrip(":") in _TOTALS:
        raise InputError(
            f'{table.place(n_rows - 1)}: "{last_id}" looks like a row of '
            "totals. Remove it, or give that sample another name."
        )
    labels = _read_labels(table, roles, grouping, options)
    if options.label_file and labels and not options.features:
        # The labels' own columns may stand in this file too.
        copies = set(map(table.find, labels.names)).intersection(roles.features)
        roles.features = [name for name in roles.features if name not in copies] or roles.features
    first_rows = grouping.order[grouping.starts].tolist()
    fields: dict[str, Any] = {"ids": grouping.ids}
    if roles.group:
        codes, groups = table.factorize_nonempty(roles.group)
        codes = grouping.per_sample(codes[:, None], [roles.group], table.place)[:, 0]
        fields["groups"] = [groups[code] for code in codes.tolist()]
    if roles.path:
        paths, ids = table.texts(roles.path), table.texts(roles.id or roles.path)
        fields["X"] = [resolve_path(paths[row], table.folder) for row in first_rows]
        fields["ids"] = [ids[row] for row in first_rows]
    else:
        fields |= _read_features(table, roles, grouping)
    if not table.n_before:
        _log_roles(table, roles, options)
    carried = table.cells.select(roles.carried) if roles.carried and not roles.path else None
    origin = Origin(
        table.source,
        {role: getattr(roles, role) for role in _REPORTED_ROLES if getattr(roles, role)},
        frozenset(roles.nominal),
        carried,
        has_open_labels=bool(labels and labels.is_open),
        rows=fields.pop("rows", None),
    )
    if labels and labels.names:
        fields |= {"Y": labels.Y, "label_names": labels.names}
    return LabeledData(**fields, origin=origin)


def _log_roles(table: Table, roles: ColumnRoles, options: ReadOptions) -> None:
    """Log which columns were taken as labels, and which are not learned from."""
    are_known = options.labels or set(roles.labels) <= set(options.expected_labels)
    if not roles.path and not are_known:
        log.info("%s: the labels are taken from %s.", table.source, quoted(roles.labels))
    if roles.carried:
        log.info("%s: these columns are not learned from: %s.", table.source, quoted(roles.carried))


def _read_labels(
    table: Table, roles: ColumnRoles, grouping: RowGrouping, options: ReadOptions
) -> LabelMatrix | None:
    """Read a row of labels per sample, from the label file or the table's own columns."""
    if options.label_file and not options.samples_only:
        if not (roles.id or roles.path):
            raise InputError(f"{table.source}: name the column to match labels by, with --id.")
        return read_label_file(options, roles.id or str(roles.path), grouping.ids, table.source)
    if not roles.labels:
        return None
    if not label_cells.is_name_column(table, roles.labels):
        labels = label_cells.from_columns(table, roles.labels)
        return labels._replace(Y=grouping.per_sample(labels.Y, labels.names, table.place))
    codes, lists = label_cells.parse_name_lists(table, roles.labels[0], options.expected_labels)
    if roles.path:
        if len(grouping.ids) < len(codes):
            log.info("%s: a picture with several rows gets the labels of them all.", table.source)
        by_path = label_cells.merge_by_key(table.texts(roles.path), [lists[code] for code in codes])
        return label_cells.from_lists(list(by_path.values()), table.source)
    set_codes, _ = factorize([None if names is None else frozenset(names) for names in lists])
    grouping.per_sample(set_codes[codes, None], roles.labels, table.place, _MERGE_LABELS_HINT)
    codes = codes[grouping.order[grouping.starts]]
    limits.require_numbers(len(codes) * len({x for row in lists for x in row or ()}), table.source)
    labels = label_cells.from_lists(lists, table.source)
    return labels._replace(Y=labels.Y[codes])


def _read_features(table: Table, roles: ColumnRoles, grouping: RowGrouping) -> dict[str, Any]:
    """Read the bags or vectors, as fields of `LabeledData` along with the samples' `rows`."""
    columns, names = _feature_columns(table, roles)
    matrix = _feature_matrix(pa.table(columns, names), grouping, table)
    fields: dict[str, Any] = {"feature_names": None if table.has_generated_names else names}
    is_bags = len(grouping.ids) < len(matrix) or (roles.id and roles.id == table.find(*BAG_NAMES))
    fields["X"] = fields["_verified"] = grouping.split(matrix) if is_bags else matrix
    fields["rows"] = fields["instance_ids"] = grouping.split(grouping.order + 1)
    if table.n_before:
        fields["instance_ids"] = grouping.split(grouping.order + 1 + table.n_before)
    if roles.instance:
        codes, texts = table.factorize(roles.instance)
        instance_ids = np.array(texts, dtype=object)[codes[grouping.order]]
        fields["instance_ids"] = grouping.split(instance_ids)
    return fields


def _feature_columns(table: Table, roles: ColumnRoles) -> tuple[list[Any], list[str]]:
    """Return the features as numeric columns with their names. Nominal ones become one-hot."""
    numeric = [n for n in roles.features if n not in roles.nominal and holds_numbers(table, n)]
    numbers = dict(zip(numeric, number_columns(table, numeric), strict=True))
    columns: dict[str, Any] = {}
    for name in roles.features:
        if name in numbers:
            columns[name] = numbers[name]
            continue
        codes, texts = table.factorize_nonempty(name)
        if name not in roles.nominal:
            values = [{"true": 1.0, "false": 0.0}.get(text.lower(), np.nan) for text in texts]
            columns[name] = np.array(values)[codes]
            continue
        limits.require_numbers(len(codes) * (len(columns) + len(texts)), table.source)
        place = {text: code for code, text in enumerate(texts)}
        columns |= {f"{name}={t}": np.float32(codes == place[t]) for t in in_natural_order(texts)}
    return list(columns.values()), list(columns)


def _feature_matrix(numbers: pa.Table, grouping: RowGrouping, table: Table) -> np.ndarray:
    """Copy the columns into one matrix, with its rows sorted by sample.

    It is filled in blocks that fit the processor's cache.
    """
    is_float32 = all(kind == pa.float32() for kind in numbers.schema.types)
    matrix = np.empty(numbers.shape, dtype=np.float32 if is_float32 else np.float64)
    target = np.empty_like(grouping.order)
    target[grouping.order] = np.arange(len(target))
    in_order = bool((np.diff(grouping.sample_of_row) >= 0).all())

    def fill(rows: slice) -> None:
        start = rows.start
        for batch in numbers.slice(start, rows.stop - start).to_batches():
            block, batch_rows = batch.to_tensor().to_numpy(), slice(start, start + len(batch))
            if not checks.in_range(block):
                row, column = np.argwhere(~(abs(block) <= checks.MAX_MAGNITUDE))[0]
                raise not_a_number(table, numbers.column_names[column], start + row)
            matrix[batch_rows if in_order else target[batch_rows]] = block
            start = batch_rows.stop

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(fill, batch_slices(len(matrix), 1 + _NUMBERS_PER_BATCH // matrix.shape[1])))
    return matrix
