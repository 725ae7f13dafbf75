"""Bags, vectors or pictures from a table with a row per instance or per sample."""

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
from raymiml.data.readers.bag_rows import Owners, factorize
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.picture_paths import resolve
from raymiml.data.readers.tables import label_cells
from raymiml.data.readers.tables.label_cells import Labels
from raymiml.data.readers.tables.label_file import read_label_file
from raymiml.data.readers.tables.number_cells import holds_numbers, not_a_number, number_columns
from raymiml.data.readers.tables.roles import BAG_NAMES, Roles, find_roles
from raymiml.data.readers.tables.table import Table

log = logging.getLogger(__name__)

_NUMBERS_PER_BATCH = 2**18
_TOTALS = ("total", "totals", "grand total", "sum")
_REPORTED_ROLES = ("id", "group", "instance", "path", "labels", "carried")
_OR_UNITE = "To give a bag the labels of all its rows, name this same file with --labels."


def read_table(table: Table, options: ReadOptions, roles: Roles | None = None) -> LabeledData:
    roles = roles or find_roles(table, options)
    n_rows = table.cells.num_rows
    rows = np.arange(n_rows)
    lists_tags = bool(roles.path) and label_cells.lists_names(table, roles.labels)
    if roles.path and not lists_tags:
        owners = Owners.of(rows, table.texts(roles.id or roles.path))
    elif key := roles.path or roles.id:
        owners = Owners.of(*table.filled(key))
    else:
        owners = Owners.of(rows, [str(table.n_before + row + 1) for row in range(n_rows)])
    if owners.ids[owners.of_row[-1]].lower().rstrip(":") in _TOTALS:
        raise InputError(
            f'{table.place(n_rows - 1)}: "{owners.ids[owners.of_row[-1]]}" looks like a row of '
            "totals. Remove it, or give that sample another name."
        )
    labels = _labels(table, roles, owners, options)
    if options.label_file and labels and not options.features:
        # The labels' own columns may stand in this file too.
        copies = set(map(table.find, labels.names)).intersection(roles.features)
        roles.features = [name for name in roles.features if name not in copies] or roles.features
    first_rows = owners.order[owners.starts].tolist()
    found: dict[str, Any] = {"ids": owners.ids}
    if roles.group:
        codes, groups = table.filled(roles.group)
        codes = owners.per_sample(codes[:, None], [roles.group], table.place)[:, 0]
        found["groups"] = [groups[code] for code in codes.tolist()]
    if roles.path:
        paths, ids = table.texts(roles.path), table.texts(roles.id or roles.path)
        found["X"] = [resolve(paths[row], table.folder) for row in first_rows]
        found["ids"] = [ids[row] for row in first_rows]
    else:
        found |= _samples(table, roles, owners)
    if not table.n_before:
        _say(table, roles, options)
    carried = table.cells.select(roles.carried) if roles.carried and not roles.path else None
    origin = Origin(
        table.source,
        {role: getattr(roles, role) for role in _REPORTED_ROLES if getattr(roles, role)},
        frozenset(roles.nominal),
        carried,
        has_open_labels=bool(labels and labels.is_open),
        rows=found.pop("rows", None),
    )
    if labels and labels.names:
        found |= {"Y": labels.Y, "label_names": labels.names}
    return LabeledData(**found, origin=origin)


def _say(table: Table, roles: Roles, options: ReadOptions) -> None:
    are_known = options.labels or set(roles.labels) <= set(options.expected_labels)
    if not roles.path and not are_known:
        log.info("%s: the labels are taken from %s.", table.source, quoted(roles.labels))
    if roles.carried:
        log.info("%s: these columns are not learned from: %s.", table.source, quoted(roles.carried))


def _labels(table: Table, roles: Roles, owners: Owners, options: ReadOptions) -> Labels | None:
    if options.label_file and not options.samples_only:
        if not (roles.id or roles.path):
            raise InputError(f"{table.source}: name the column to match labels by, with --id.")
        return read_label_file(options, roles.id or str(roles.path), owners.ids, table.source)
    if not roles.labels:
        return None
    if not label_cells.lists_names(table, roles.labels):
        labels = label_cells.from_columns(table, roles.labels)
        return labels._replace(Y=owners.per_sample(labels.Y, labels.names, table.place))
    codes, lists = label_cells.name_lists(table, roles.labels[0], options.expected_labels)
    if roles.path:
        if len(owners.ids) < len(codes):
            log.info("%s: a picture with several rows gets the labels of them all.", table.source)
        by_path = label_cells.united(table.texts(roles.path), [lists[code] for code in codes])
        return label_cells.from_lists(list(by_path.values()), table.source)
    set_codes, _ = factorize([None if names is None else frozenset(names) for names in lists])
    owners.per_sample(set_codes[codes, None], roles.labels, table.place, _OR_UNITE)
    codes = codes[owners.order[owners.starts]]
    limits.require_numbers(len(codes) * len({x for row in lists for x in row or ()}), table.source)
    labels = label_cells.from_lists(lists, table.source)
    return labels._replace(Y=labels.Y[codes])


def _samples(table: Table, roles: Roles, owners: Owners) -> dict[str, Any]:
    columns, names = _feature_columns(table, roles)
    matrix = _matrix(pa.table(columns, names), owners, table)
    found: dict[str, Any] = {"feature_names": None if table.is_nameless else names}
    is_bags = len(owners.ids) < len(matrix) or (roles.id and roles.id == table.find(*BAG_NAMES))
    found["X"] = found["_verified"] = owners.split(matrix) if is_bags else matrix
    found["rows"] = found["instance_ids"] = owners.split(owners.order + 1)
    if table.n_before:
        found["instance_ids"] = owners.split(owners.order + 1 + table.n_before)
    if roles.instance:
        codes, texts = table.coded(roles.instance)
        found["instance_ids"] = owners.split(np.array(texts, dtype=object)[codes[owners.order]])
    return found


def _feature_columns(table: Table, roles: Roles) -> tuple[list[Any], list[str]]:
    numeric = [n for n in roles.features if n not in roles.nominal and holds_numbers(table, n)]
    numbers = dict(zip(numeric, number_columns(table, numeric), strict=True))
    columns: dict[str, Any] = {}
    for name in roles.features:
        if name in numbers:
            columns[name] = numbers[name]
            continue
        codes, texts = table.filled(name)
        if name not in roles.nominal:
            values = [{"true": 1.0, "false": 0.0}.get(text.lower(), np.nan) for text in texts]
            columns[name] = np.array(values)[codes]
            continue
        limits.require_numbers(len(codes) * (len(columns) + len(texts)), table.source)
        place = {text: code for code, text in enumerate(texts)}
        columns |= {f"{name}={t}": np.float32(codes == place[t]) for t in in_natural_order(texts)}
    return list(columns.values()), list(columns)


def _matrix(numbers: pa.Table, owners: Owners, table: Table) -> np.ndarray:
    """The rows, sample after sample. It is filled in pieces that fit the processor's cache."""
    is_single = all(kind == pa.float32() for kind in numbers.schema.types)
    matrix = np.empty(numbers.shape, dtype=np.float32 if is_single else np.float64)
    target = np.empty_like(owners.order)
    target[owners.order] = np.arange(len(target))
    in_order = bool((np.diff(owners.of_row) >= 0).all())

    def fill(rows: slice) -> None:
        start = rows.start
        for batch in numbers.slice(start, rows.stop - start).to_batches():
            piece, own = batch.to_tensor().to_numpy(), slice(start, start + len(batch))
            if not checks.in_range(piece):
                row, column = np.argwhere(~(abs(piece) <= checks.MAX_MAGNITUDE))[0]
                raise not_a_number(table, numbers.column_names[column], start + row)
            matrix[own if in_order else target[own]] = piece
            start = own.stop

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(fill, batch_slices(len(matrix), 1 + _NUMBERS_PER_BATCH // matrix.shape[1])))
    return matrix
