"""Read the native layout: a Parquet or Arrow table with a row per sample."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import counted, did_you_mean, quoted
from raymiml.data.checks import in_range
from raymiml.data.dataset import LabeledData, Origin, SplitColumn
from raymiml.data.encoding import read_encoding
from raymiml.data.label_lists import in_natural_order
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.bag_list import load_bags
from raymiml.data.readers.file_kinds import BAG_FILES, kind_of_files
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.split_columns import may_bear_on_split, read_split_columns
from raymiml.data.readers.tables.column import Column, is_list
from raymiml.data.readers.tables.table import is_vector, refuse_duplicate_names
from raymiml.data.stored_samples import split_rows
from raymiml.storage.documents import parse_json
from raymiml.storage.location import Location

_SAMPLE_COLUMNS = ("instances", "features", "path")
_CARRIED = ("start", "end", "x", "y")
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def is_native(schema: pa.Schema, options: ReadOptions) -> bool:
    """Tell whether a table has the native layout.

    It then has a column of lists of numbers, or one of paths beside lists of label names.
    """
    if options.text:
        return False
    lists = {field.name: field.type.value_type for field in schema if is_list(field.type)}
    # Beside its bags, a table may have lists of numbers such as the instances' starts.
    if read_encoding(schema, "a shard") or is_list(lists.get("instances", pa.null())):
        return True
    has_other_columns = not {"id", "group", *_SAMPLE_COLUMNS}.issuperset(schema.names)
    has_list_of_labels = not lists.keys().isdisjoint(options.labels or ["labels"])
    if has_other_columns and not has_list_of_labels and any(map(is_vector, schema.types)):
        return False
    if "instances" in schema.names or not lists.keys().isdisjoint(options.features or ["features"]):
        return True
    has_paths = "path" in schema.names and not any(map(pa.types.is_floating, schema.types))
    return (has_paths and "labels" in lists) or any(map(is_list, lists.values()))


def from_table(
    table: pa.Table, options: ReadOptions, source: str, folder: Location, n_before: int = 0
) -> LabeledData:
    """Read a table in the native layout.

    Pictures' paths are relative to `folder`. `n_before` counts the file's rows before these.
    """
    options.refuse_label_file(source, "a table in the native layout")
    present = table.column_names
    refuse_duplicate_names(present, source)
    if table.num_rows == 0:
        raise InputError(f"{source}: there are no samples.")

    def column(named: str | None, default: str) -> Any:
        require_names([named] if named else [], present, source, "column")
        name = named or default
        return _column_values(table, name, source) if name in present else None

    name = _sample_column(present, options, source)
    paths = _picture_paths(table, name, source)
    ids = column(options.id, "id") or paths or list(range(n_before + 1, n_before + len(table) + 1))
    Y, label_names, has_open_labels = _read_labels(table, options, ids, source)
    search = FileSearch(folder, options)
    kind = kind_of_files(paths or [])
    X, is_finite = (
        (search.resolve(paths, source, kind), False)
        if paths
        else _read_features(table, name, ids, source)
    )
    fields: dict[str, Any] = {
        "X": X,
        "_verified": X if is_finite else None,
        "feature_names": _metadata_names(table, "feature_names", source),
    }
    encoding, split_columns = read_encoding(table.schema, source), _split_columns(table, source)
    origin = Origin(
        source, has_open_labels=has_open_labels, split_columns=split_columns, encoding=encoding
    )
    if kind == BAG_FILES:
        bags, origin = load_bags(X, origin, label_names or (), options)
        fields |= {key: value for key, value in bags.items() if value is not None}
    X = fields.pop("X")
    if not paths:
        origin = _with_carried(origin, table, X)
    instance_labels = column(None, "instance_labels")
    if instance_labels:
        instance_labels = [
            given or [None] * len(np.atleast_2d(bag))
            for given, bag in zip(instance_labels, X, strict=True)
        ]
    columns = _roles(present, name, bool(paths), options, _carried_names(table))
    return assemble(
        X,
        None,
        replace(origin, columns=columns | origin.columns),
        options,
        Y=Y,
        label_names=label_names,
        ids=ids,
        groups=column(options.group, "group") if options.has_groups else None,
        instance_labels=instance_labels,
        **fields,
    )


def _roles(
    present: list[str], name: str, is_path: bool, options: ReadOptions, carried: list[str]
) -> dict[str, Any]:
    """List the columns by their roles. `name` is that of the samples."""
    roles = {
        "id": [options.id or "id"],
        "group": [options.group or "group"],
        "path" if is_path else "features": [name],
        "labels": [*(options.labels or ["labels"]), "unknown"],
        "instance labels": ["instance_labels"],
        "carried": carried,
    }
    roles["unused"] = [n for n in present if not any(n in names for names in roles.values())]
    return {
        role: own for role, names in roles.items() if (own := [n for n in names if n in present])
    }


def _split_columns(table: pa.Table, source: str) -> dict[str, SplitColumn]:
    names = filter(may_bear_on_split, table.column_names)
    return read_split_columns(Column(name, table[name], source) for name in names)


def _carried_names(table: pa.Table) -> list[str]:
    """List the columns that have a number for each instance of a bag."""
    if "instances" not in table.column_names or not is_list(table["instances"].type):
        return []
    sizes = _list_lengths(table["instances"])
    lists = (name for name in _CARRIED if name in table.column_names and is_list(table[name].type))
    return [name for name in lists if np.array_equal(_list_lengths(table[name]), sizes)]


def _with_carried(origin: Origin, table: pa.Table, X: Any) -> Origin:
    if not isinstance(X, list) or not (names := _carried_names(table)):
        return origin
    carried = pa.table({name: pc.list_flatten(table[name]) for name in names})
    rows = split_rows(np.arange(len(carried)) + 1, _list_lengths(table["instances"]))
    return replace(origin, carried=carried, rows=rows)


def has_features(table: pa.Table, options: ReadOptions, source: str) -> bool:
    """Tell whether the samples are bags or vectors, and not the paths of files."""
    named = [options.id, options.group, *(options.labels or ())]
    require_names(filter(None, named), table.column_names, source, "column")
    return not _picture_paths(table, _sample_column(table.column_names, options, source), source)


def read_samples(table: pa.Table, options: ReadOptions, source: str) -> LabeledData:
    """Read only the bags or vectors of a table. Gaps that the options accept are left as NaN."""
    key, name = options.id or "id", _sample_column(table.column_names, options, source)
    ids = (
        _column_values(table, key, source)
        if key in table.column_names
        else range(1, len(table) + 1)
    )
    X, is_finite = _read_features(table, name, ids, source)
    names = _metadata_names(table, "feature_names", source) if X[0].shape[-1] else None
    fields: dict[str, Any] = {
        "ids": ids,
        "feature_names": names,
        "origin": _with_carried(Origin(source), table, X),
    }
    if not is_finite:
        LabeledData([np.where(np.isnan(x) & options.accepts_gaps, 0, x) for x in X], **fields)
    return LabeledData(X, **fields, _verified=X)


def label_columns(table: pa.Table, options: ReadOptions, source: str) -> pa.Table:
    """Keep the ids, the groups and the labels of a table, after checking the labels."""
    key = options.id or "id"
    names = [key, options.group or "group", *(options.labels or ["labels"]), "unknown"]
    names += filter(may_bear_on_split, table.column_names)
    kept = table.select([name for name in dict.fromkeys(names) if name in table.column_names])
    ids = (
        _column_values(table, key, source)
        if key in table.column_names
        else range(1, len(table) + 1)
    )
    _read_labels(kept, options, ids, source)
    return kept


def declared_labels(table: pa.Table) -> list[str] | None:
    return _metadata_names(table, "label_names", "a shard")


def with_stored_samples(
    table: pa.Table, sample: pa.Table, stored: dict[str, Any], options: ReadOptions, source: str
) -> LabeledData:
    """Join `label_columns` to `X` and `feature_names`. `sample` has some whole rows."""
    key, group, present = options.id or "id", options.group or "group", sample.column_names
    ids = _column_values(table, key, source) if key in present else range(1, len(stored["X"]) + 1)
    Y, label_names, has_open_labels = _read_labels(table, options, ids, source)
    roles = _roles(
        present, _sample_column(present, options, source), False, options, _carried_names(sample)
    )
    if "instance labels" in roles:
        roles["unused"] = [*roles.get("unused", []), *roles.pop("instance labels")]
    groups = (
        _column_values(table, group, source) if group in present and options.has_groups else None
    )
    origin = Origin(source, roles, has_open_labels=has_open_labels)
    origin = replace(origin, split_columns=_split_columns(table, source))
    return LabeledData(
        Y=Y, label_names=label_names, ids=ids, groups=groups, origin=origin, **stored
    )


def _column_values(table: pa.Table, name: str, source: str) -> list[Any]:
    try:
        return list(table[name].to_pylist())
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise InputError(f'{source}: column "{name}" cannot be read: {error}.') from error


def _sample_column(present: list[str], options: ReadOptions, source: str) -> str:
    """Find the one column that holds the bags, vectors or pictures' paths.

    Beside bags or vectors, a path only says which file they were made from.
    """
    require_names(options.features or [], present, source, "column")
    found = options.features or [name for name in _SAMPLE_COLUMNS if name in present]
    if not options.features and len(found) > 1 and "path" in found:
        found = found[:-1]
    if len(found) != 1:
        raise InputError(
            f"{source}: the samples must be in exactly one column, called one of "
            f"{quoted(_SAMPLE_COLUMNS)} or named with --features. It has {quoted(present)}."
        )
    return found[0]


def _picture_paths(table: pa.Table, name: str, source: str) -> list[str] | None:
    """Return the column's paths, or None if it does not hold pictures."""
    is_text = table[name].type in _TEXT_TYPES
    if not is_text or name in _SAMPLE_COLUMNS[:-1]:
        return None
    paths = _column_values(table, name, source)
    if blank := [row for row, path in enumerate(paths, start=1) if not path]:
        raise InputError(f'{source}, row {blank[0]}: column "{name}" holds no path.')
    return paths


def _list_lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0), dtype=np.int64)


def _read_features(table: pa.Table, name: str, ids: Sequence[Any], source: str) -> tuple[Any, bool]:
    """Read bags as views of one array, or vectors, and tell whether they need no further check."""
    cells = table[name].combine_chunks()
    is_bags = is_list(cells.type) and is_list(cells.type.value_type)
    rows = cells.flatten() if is_bags else cells
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    if not is_list(rows.type) or not any(test(rows.type.value_type) for test in numeric):
        raise InputError(
            f'{source}: column "{name}" has the type {cells.type}. Bags are lists of lists of '
            "numbers, and vectors are lists of numbers."
        )
    if cells.null_count:
        row = pc.index(cells.is_null(), True).as_py()
        hint = " Write a bag without instances as an empty list." if is_bags else ""
        raise InputError(f'{source}: sample "{ids[row]}" has no value in column "{name}".{hint}')

    ends = np.cumsum(_list_lengths(cells)) if is_bags else np.arange(1, len(cells) + 1)
    widths = _list_lengths(rows)
    width = int(np.bincount(widths).argmax()) if len(widths) else 0
    if (widths != width).any():
        row = int(np.argmax(widths != width))
        sample = int(np.searchsorted(ends, row, side="right"))
        place = f'sample "{ids[sample]}"'
        if is_bags:
            place = f'bag "{ids[sample]}", instance {row + 1 - (ends[sample - 1] if sample else 0)}'
        raise InputError(
            f"{source}: {place} has {counted(widths[row], 'feature')}, but most have {width}. "
            "All must have the same features."
        )
    values = rows.flatten()
    if values.type != pa.float32():
        values = values.cast(pa.float64(), safe=False)
    matrix = values.to_numpy(zero_copy_only=False).reshape(len(rows), width)
    X = split_rows(matrix, np.diff(ends, prepend=0)) if is_bags else matrix
    return X, bool(matrix.size) and in_range(matrix)


def _read_labels(
    table: pa.Table, options: ReadOptions, ids: Sequence[Any], source: str
) -> tuple[np.ndarray | None, list[str] | None, bool]:
    """Return Y, the label names, and whether those are merely the names that occur."""
    require_names(options.labels or [], table.column_names, source, "column")
    if options.labels and len(options.labels) > 1:
        raise InputError(f"{source}: --labels takes the one column that holds lists of names.")
    name = options.labels[0] if options.labels else "labels"
    if name not in table.column_names:
        return None, None, False
    present = _listed_names(table, name, source)
    unknown = [_listed_names(table, "unknown", source)] if "unknown" in table.column_names else []
    declared = _metadata_names(table, "label_names", source)
    names = declared or in_natural_order({n for own in (present, *unknown) for n in own.names})
    is_unchecked = np.asarray(table[name].is_null())
    if not names and is_unchecked.any():
        return None, None, False

    position = {label: column for column, label in enumerate(names)}
    limits.require_numbers(len(ids) * len(names), source, table.nbytes)
    Y = np.zeros((len(ids), len(names)), dtype=np.float32)
    Y[is_unchecked] = np.nan
    for (rows, codes, own), value in zip((present, *unknown), (1.0, np.nan), strict=False):
        columns = np.array([position.get(label, -1) for label in own], dtype=np.int32)[codes]
        for first in np.flatnonzero(columns < 0)[:1]:
            label = own[codes[first]]
            raise InputError(
                f'{source}: sample "{ids[rows[first]]}" has the label "{label}", which the '
                f"file's label_names lack. {did_you_mean(label, names)}"
            )
        for first in np.flatnonzero(Y[rows, columns] == 1)[:1]:
            raise InputError(
                f'{source}: sample "{ids[rows[first]]}" has the label "{own[codes[first]]}" in '
                f'both "{name}" and "unknown". Keep one.'
            )
        Y[rows, columns] = value
    return Y, names, not declared


class _ListedNames(NamedTuple):
    """For each name in a column of lists: its row, and its place among the distinct `names`."""

    rows: np.ndarray
    codes: np.ndarray
    names: list[str]


def _listed_names(table: pa.Table, name: str, source: str) -> _ListedNames:
    """Read a column in which each cell is a list of label names, or null."""
    cells = table[name].combine_chunks()
    if is_list(cells.type) and not (flat := cells.flatten()).null_count:
        flat = flat.dictionary_decode() if pa.types.is_dictionary(flat.type) else flat
        if flat.type in _TEXT_TYPES:
            rows = np.repeat(np.arange(len(cells), dtype=np.int32), _list_lengths(cells))
            encoded = flat.cast(pa.large_string()).dictionary_encode()
            return _ListedNames(rows, np.asarray(encoded.indices), encoded.dictionary.to_pylist())
    for number, cell in enumerate(_column_values(table, name, source), start=1):
        if cell is not None and not (isinstance(cell, list) and all(type(x) is str for x in cell)):
            raise InputError(
                f'{source}, row {number}: column "{name}" holds {cell!r:.60}. It takes a list of '
                'label names as text, such as ["owl", "wren"].'
            )
    return _ListedNames(np.empty(0, int), np.empty(0, int), [])


def _metadata_names(table: pa.Table, key: str, source: str) -> list[str] | None:
    """Read the JSON list of names under `key` in the schema's metadata, if there is one."""
    text = (table.schema.metadata or {}).get(key.encode())
    if text is None:
        return None
    with suppress(ValueError):
        names = parse_json(text, source)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    raise InputError(f'{source}: the metadata key "{key}" must be a JSON list of names.')
