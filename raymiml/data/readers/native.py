"""Read the native layout: a Parquet or Arrow table with a row per sample."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core import limits
from raymiml.core.errors import InputError, counted, did_you_mean, quoted
from raymiml.data.dataset import Origin
from raymiml.data.encoding import read_encoding
from raymiml.data.label_lists import LabelMatrix, in_natural_order
from raymiml.data.passes import split_rows
from raymiml.data.readers import hugging_face
from raymiml.data.readers.file_search import BAG_FILES, FileSearch, kind_of_files
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.cells import is_list
from raymiml.data.readers.tables.table import Samples, Table, is_vector
from raymiml.storage.documents import parse_json
from raymiml.storage.location import Location

_SAMPLE_COLUMNS = ("instances", "features", "path")
_CARRIED = ("start", "end", "x", "y", "left", "top", "right", "bottom")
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


def open_arrow(cells: pa.Table, source: str, folder: Location, options: ReadOptions) -> Table:
    """Open an Arrow table, in the native layout, with embedded files or with any columns."""
    cells = hugging_face.with_class_names(cells, source, options)
    if name := hugging_face.sample_column(cells, source, options):
        return hugging_face.open_embedded(cells, name, source, folder, options)
    cells = cells.drop_columns(list(hugging_face.embedded_columns(cells)))
    if not is_native(cells.schema, options):
        return Table.of(cells, source, folder)
    return decode(with_roles(cells, source, folder, options), options)


def decode(table: Table, options: ReadOptions) -> Table:
    """Add the samples and the labels to a table that has its roles."""
    if not (paths := table.known_as("path")):
        samples = read_features(table)
    else:
        kind = kind_of_files(names := table.texts(paths[0]))
        X = FileSearch(table.folder, options).resolve(names, table.source, kind)
        samples = Samples(X, ids=names, are_bag_files=kind == BAG_FILES)
    if "instance_labels" in table.columns:
        pairs = zip(table.cells["instance_labels"].to_pylist(), samples.X, strict=True)
        given = [own or [None] * len(np.atleast_2d(bag)) for own, bag in pairs]
        samples = replace(samples, instance_labels=given)
    samples = samples.with_origin(encoding=read_encoding(table.cells.schema, table.source))
    cells = table.cells.drop_columns(table.known_as("features") + table.known_as("carried"))
    table, columns = replace(table, cells=cells, samples=samples), table.known_as("labels")
    if options.annotator and len(columns) == 1 and table[columns[0]].is_nested:
        # As a matrix, ballots would take memory for every label that they do not tick.
        return replace(table, label_names=declared_names(table, "label_names") or ())
    return replace(table, labels=read_labels(table, options))


def with_roles(cells: pa.Table, source: str, folder: Location, options: ReadOptions) -> Table:
    """Give the columns the roles that the layout has for their names, or that keywords name."""
    table = Table.wrap(cells, source, folder)
    known = {name: name for name in ("id", "group") if not getattr(options, name)}
    known |= {table.require(options.id): "id"} if options.id else {}
    known |= {"instance_labels": "instance labels"}
    labels = list(map(table.require, options.labels or ())) or ["labels"]
    are_lists = all(name in table.columns and is_list(table[name].cells.type) for name in labels)
    # Votes may also stand in other columns, which the builder reads as those of any table.
    is_listed = labels[0] in table.columns and (are_lists or not options.annotator)
    if is_listed and not options.label_file:
        if len(labels) > 1:
            raise InputError(f"{table.source}: --labels takes the one column of lists of names.")
        known |= dict.fromkeys([labels[0], "unknown"], "labels")
    name = _sample_column(table, options)
    is_path = cells[name].type in _TEXT_TYPES and name not in _SAMPLE_COLUMNS[:-1]
    known[name] = "path" if is_path else "features"
    if _holds_bags(cells[name]):
        lists = (n for n in _CARRIED if n in table.columns and is_list(cells[n].type))
        sizes = _list_lengths(cells[name])
        known |= {n: "carried" for n in lists if (_list_lengths(cells[n]) == sizes).all()}
    return table.with_known({name: role for name, role in known.items() if name in table.columns})


def _sample_column(table: Table, options: ReadOptions) -> str:
    """Find the one column that holds the bags, vectors or paths.

    Beside bags or vectors, a path only says which file they were made from.
    """
    usual = [name for name in _SAMPLE_COLUMNS[:-1] if name in table.columns]
    usual = usual or ["path"] * ("path" in table.columns)
    if len(found := list(map(table.require, options.features or ())) or usual) != 1:
        raise InputError(
            f"{table.source}: the samples must be in exactly one column, called one of "
            f"{quoted(_SAMPLE_COLUMNS)} or named with --features. It has {quoted(table.names)}."
        )
    return found[0]


def _holds_bags(cells: pa.ChunkedArray) -> bool:
    return is_list(cells.type) and is_list(cells.type.value_type)


def _list_lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0), dtype=np.int64)


def _id_of(table: Table, row: int) -> str:
    ids = table.known_as("id")
    return str(table.cells[ids[0]][row].as_py() if ids else table.n_before + row + 1)


def _fault(table: Table, row: int, problem: str) -> InputError:
    return InputError(f'{table.source}: sample "{_id_of(table, row)}" {problem}')


def read_features(table: Table) -> Samples:
    """Read bags as views of one array, with the columns that their instances carry, or vectors."""
    [name], source = table.known_as("features"), table.source
    cells = table.cells[name].combine_chunks()
    sizes = _list_lengths(cells) if _holds_bags(cells) else None
    rows = cells if sizes is None else cells.flatten()
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    if not is_list(rows.type) or not any(test(rows.type.value_type) for test in numeric):
        raise InputError(
            f'{source}: column "{name}" has the type {cells.type}. Bags are lists of lists of '
            "numbers, and vectors are lists of numbers."
        )
    if cells.null_count:
        row = pc.index(cells.is_null(), True).as_py()
        hint = "" if sizes is None else " Write a bag without instances as an empty list."
        raise _fault(table, row, f'has no value in column "{name}".{hint}')

    widths = _list_lengths(rows)
    width = int(np.bincount(widths).argmax()) if len(widths) else 0
    for row in np.flatnonzero(widths != width)[:1]:
        problem = f"has {counted(widths[row], 'feature')}, but most have {width}."
        problem += " All must have the same features."
        if sizes is None:
            raise _fault(table, row, problem)
        bag = int(np.searchsorted(np.cumsum(sizes), row, side="right"))
        place = f'bag "{_id_of(table, bag)}", instance {row + 1 - sizes[:bag].sum()}'
        raise InputError(f"{source}: {place} {problem}")
    values = rows.flatten()
    if values.type != pa.float32():
        values = values.cast(pa.float64(), safe=False)
    matrix = values.to_numpy(zero_copy_only=False).reshape(len(rows), width)
    names = declared_names(table, "feature_names") if width else None
    samples = Samples.of_numbers(matrix, sizes, feature_names=names, origin=Origin(source))
    if samples.is_finite is False:
        # A shard is checked before it has its ids, and the message needs them.
        samples = replace(samples, ids=[_id_of(table, row) for row in range(len(cells))])
    if sizes is None or not table.known_as("carried"):
        return samples
    carried = pa.table({n: pc.list_flatten(table.cells[n]) for n in table.known_as("carried")})
    return samples.with_origin(carried=carried, rows=split_rows(np.arange(len(rows)) + 1, sizes))


def read_labels(table: Table, options: ReadOptions) -> LabelMatrix | None:
    """Read the lists of the labels that are present, and of those that were not checked."""
    if not (columns := table.known_as("labels")) or options.samples_only:
        return None
    listed = [_listed_names(table, name) for name in columns]
    declared, source = declared_names(table, "label_names"), table.source
    names = declared or in_natural_order({n for _, own in listed for n in own.unique().tolist()})
    is_unchecked = np.asarray(table.cells[columns[0]].is_null())
    if not names and is_unchecked.any():
        return None

    limits.require_numbers(len(is_unchecked) * len(names), source, table.cells.nbytes)
    Y = np.zeros((len(is_unchecked), len(names)), dtype=np.float32)
    Y[is_unchecked] = np.nan
    for (rows, own), value in zip(listed, (1.0, np.nan), strict=False):
        places = np.asarray(pc.index_in(own, pa.array(names, own.type)).fill_null(-1))
        for first in np.flatnonzero(places < 0)[:1]:
            lack = f"which the file's label_names lack. {did_you_mean(str(own[first]), names)}"
            raise _fault(table, rows[first], f'has the label "{own[first]}", {lack}')
        for first in np.flatnonzero(Y[rows, places] == 1)[:1]:
            both = f'in both "{columns[0]}" and "unknown". Keep one.'
            raise _fault(table, rows[first], f'has the label "{own[first]}" {both}')
        Y[rows, places] = value
    return LabelMatrix(Y, names, is_open=not declared)


def _listed_names(table: Table, name: str) -> tuple[np.ndarray, pa.Array]:
    """Give the row and the text of each name in a column of lists. A null lists none."""
    cells = table.cells[name].combine_chunks()
    if is_list(cells.type) and not (flat := cells.flatten()).null_count:
        flat = flat.dictionary_decode() if pa.types.is_dictionary(flat.type) else flat
        if flat.type in _TEXT_TYPES:
            rows = np.repeat(np.arange(len(cells), dtype=np.int32), _list_lengths(cells))
            return rows, flat.cast(pa.large_string())
    for row, cell in enumerate(cells.to_pylist()):
        if cell is not None and not (isinstance(cell, list) and all(type(x) is str for x in cell)):
            raise InputError(
                f'{table.place(row)}: column "{name}" holds {cell!r:.60}. It takes a list of label '
                'names as text, such as ["owl", "wren"].'
            )
    return np.empty(0, int), pa.array([], pa.string())


def declared_names(table: Table, key: str) -> list[str] | None:
    """Read the JSON list of names under `key` in the schema's metadata, if there is one."""
    if (text := (table.cells.schema.metadata or {}).get(key.encode())) is None:
        return None
    with suppress(ValueError):
        names = parse_json(text, table.source)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    raise InputError(f'{table.source}: the metadata key "{key}" must be a JSON list of names.')
