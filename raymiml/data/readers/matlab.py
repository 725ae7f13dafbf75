"""Open a MATLAB file as a table: its bags or vectors, its label matrix, and its vectors of ids."""

import io
import math
import subprocess
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from raymiml.core import limits
from raymiml.core.errors import InputError, counted, listing, quoted, refusing
from raymiml.data.checks import as_dense, as_floats
from raymiml.data.label_lists import LabelMatrix, in_natural_order, numbered_labels
from raymiml.data.readers.bag_rows import factorize
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.split_columns import may_bear_on_split
from raymiml.data.readers.tables.table import Samples, Table
from raymiml.storage.location import Location

_NAME_VARIABLES = ("label_names", "class_names", "class_name")
_LABEL_VARIABLES = ("targets", "target", "labels", "y")
_LOADMAT = "import io, sys, scipy.io; scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read()))"
_HEADER_BYTES = 128
_COMPRESSED = 15

Variables = dict[str, Any]


def open_mat(source: Location, options: ReadOptions) -> Table:
    """Read one variable of samples, and at most one of labels."""
    options.refuse_label_file(source, "a MAT file")
    variables = _shorten_names(_load_variables(source), options)
    features, labels = options.features or (), options.labels or ()
    named = list(filter(None, [*features, *labels, options.id, options.group]))
    require_names(named, list(variables), source, "variable")
    if len(features) == len(labels) > 1:
        features, labels = ([" and ".join(names)] for names in (features, labels))
        variables[features[0]], variables[labels[0]] = _joined(variables, options, source)
    others = {n: value for n, value in variables.items() if n not in (*named, *features, *labels)}
    candidates = features or _feature_candidates(others)
    name = _only_candidate(candidates, "the samples", "--features", source) or ""
    _require_samples(variables, name, source)
    others.pop(name, None)
    samples = _as_samples(variables[name])
    n_rows = len(samples.X)
    cells = {
        key: _as_texts(variables, key, source)
        for key, value in variables.items()
        if key in (options.id, options.group)
        or (key in others and may_bear_on_split(key) and _is_column(value, n_rows))
    }
    bag_of_row = np.arange(n_rows)
    if samples.by_id and not options.id:
        _refuse_possible_bag_index(others, n_rows, name, source)
    elif samples.by_id and len(set(ids := cells[str(options.id)])) < len(ids) == n_rows:
        # A variable with a row per bag follows the order of the bags' numbers.
        bag_of_row = factorize(ids, in_natural_order(set(ids)))[0]
    order, n_bags = np.argsort(bag_of_row, kind="stable"), int(bag_of_row.max(initial=-1)) + 1
    if n_bags < n_rows:
        samples = replace(samples.take(order), instance_ids=order + 1)

    def by_row(values: np.ndarray, variable: str) -> np.ndarray:
        """Sort what a variable gives each row, or repeat what it gives each bag."""
        if len(values) not in (n_rows, n_bags):
            count = f'{counted(n_bags, "sample")}, but "{variable}" has {len(values):,} values'
            raise InputError(f"{source}: there are {count}. It needs one for each.")
        return np.asarray(values[order if len(values) == n_rows else bag_of_row[order]])

    candidates, known, marks = labels or _label_candidates(others, n_bags), {name: "features"}, None
    if key := _only_candidate(candidates, "the labels", "--labels", source):
        n_labelled = n_bags if n_bags in np.shape(variables[key]) else n_rows
        Y = by_row(_label_matrix(variables, key, n_labelled, source), key)
        listed = (_as_texts(variables, n, source) for n in _NAME_VARIABLES if n in variables)
        names = next(listed, None)
        marks = LabelMatrix(Y, names or numbered_labels(Y.shape[1]), is_unnamed=not names)
        known[key] = "labels"
    columns = {key: by_row(np.array(texts, dtype=object), key) for key, texts in cells.items()}
    table = Table.of_samples(source, samples, marks, columns)
    return table.with_known(known, place=lambda row: f"{source}, row {order[row] + 1}")


def _joined(variables: Variables, options: ReadOptions, source: Location) -> tuple[Any, Any]:
    """Join several variables of samples, such as train and test, and as many of labels."""
    X, Y = [], []
    for name, labels in zip(options.features or (), options.labels or (), strict=True):
        _require_samples(variables, name, source)
        value = as_dense(variables[name])
        X.append(value if _is_matrix(value) else value.reshape(-1, 1))
        Y.append(_label_matrix(variables, labels, len(X[-1]), source))
    if len({(_is_matrix(x), x.shape[1], y.shape[1]) for x, y in zip(X, Y, strict=True)}) > 1:
        names = quoted(options.features or ())
        raise InputError(f"{source}: {names} differ in their features or labels.")
    return np.concatenate(X), np.concatenate(Y)


def _require_samples(variables: Variables, name: str, source: Location) -> None:
    if not (_holds_bags(variables.get(name)) or _is_matrix(variables.get(name))):
        raise InputError(
            f"{source}: found no cell array with a matrix for each bag, and no matrix of features. "
            f"The variables are {listing(f'{n} {np.shape(v)}' for n, v in variables.items())}."
        )


def _as_samples(value: Any) -> Samples:
    """Wrap a matrix or a cell array. Bags of several widths are left for the builder to refuse."""
    if _is_matrix(value):
        return Samples.of_numbers(as_floats(value, "the samples"), by_id=True)
    bags = [as_floats(cell, "a bag") for cell in value.flat]
    if len({bag.shape[1] for bag in bags if bag.size}) != 1:
        return Samples(bags)
    sizes = np.array([len(bag) if bag.size else 0 for bag in bags])
    return Samples.of_numbers(np.concatenate([bag for bag in bags if bag.size]), sizes)


def _shorten_names(variables: Variables, options: ReadOptions) -> Variables:
    """Drop the struct's name from each field, unless that clashes or the full name is asked for."""
    named = {*(options.features or ()), *(options.labels or ()), options.id, options.group}
    short = [name.rpartition(".")[2] for name in variables]
    return {
        short_name if short.count(short_name) == 1 and name not in named else name: value
        for short_name, (name, value) in zip(short, variables.items(), strict=True)
    }


def _feature_candidates(variables: Variables) -> list[str]:
    """List the variables that are likeliest to hold the samples.

    Some files keep instance labels, or lists of indices, in cells beside the bags.
    """
    rest = {name: v for name, v in variables.items() if name.lower() not in _LABEL_VARIABLES}
    cells = [name for name, value in rest.items() if _holds_bags(value)]
    matrix_cells = [name for name in cells if any(min(c.shape) > 1 for c in rest[name].flat)]
    flat = [name for name, value in rest.items() if _is_matrix(value) and min(value.shape) > 1]
    return matrix_cells or [name for name in flat if not _is_binary(rest[name])] or cells or flat


def _refuse_possible_bag_index(others: Variables, n_rows: int, name: str, source: Location) -> None:
    """Raise if a variable looks like the rows' bag numbers, though no id was named."""
    matrices = {key: value for key, value in others.items() if _is_matrix(value)}
    for key, value in matrices.items():
        n_bags = len(np.unique(as_dense(value))) if sorted(value.shape) == [1, n_rows] else n_rows
        by_bag = [n for n, v in matrices.items() if n_bags in v.shape and _is_binary(v)]
        if 2 < n_bags < n_rows and (by_bag or "bag" in key.lower()):
            raise InputError(
                f'{source}: the rows of "{name}" could be samples, or instances of the bags that '
                f'"{key}" numbers. For bags, give --id {key}'
                f"{f' --labels {by_bag[0]}' if by_bag else ''}. For samples, remove that variable."
            )


def _is_column(value: Any, n_rows: int) -> bool:
    """Tell whether this variable has one number or text for each row."""
    is_vector = isinstance(value, np.ndarray) and value.size == n_rows in value.shape
    return is_vector and all(np.size(item) <= 1 for item in value.flat)


def _is_binary(value: Any) -> bool:
    matrix = as_dense(value)
    return bool((np.isin(matrix, (-1, 0, 1)) | np.isnan(matrix)).all())


def _is_matrix(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or sparse.issparse(value)
    return is_array and value.ndim == 2 and value.dtype.kind in "biuf"


def _holds_bags(value: Any) -> bool:
    """Tell whether this is a one-dimensional cell array of numeric matrices."""
    is_cells = isinstance(value, np.ndarray) and value.dtype == object and 1 in value.shape
    return is_cells and all(_is_matrix(cell) for cell in value.flat)


def _label_candidates(variables: Variables, n_bags: int) -> list[str]:
    """List the matrices with a label matrix's usual name, or with its shape and values."""
    matrices = {name: value for name, value in variables.items() if _is_matrix(value)}
    fitting = [n for n, v in matrices.items() if n_bags in v.shape and min(v.shape) > 1]
    binary = [name for name in fitting if _is_binary(matrices[name])]
    return [name for name in matrices if name.lower() in _LABEL_VARIABLES or name in binary]


def _only_candidate(names: Sequence[str], role: str, option: str, source: Location) -> str | None:
    """Return the one name, or None if there is none. Several are refused."""
    if len(names) > 1:
        raise InputError(f"{source}: {quoted(names)} could each be {role}. Pick one with {option}.")
    return names[0] if names else None


def _label_matrix(variables: Variables, name: str, n_bags: int, source: Location) -> np.ndarray:
    """Return a label matrix with a row per sample, transposing it if need be."""
    if not _is_matrix(variables[name]):
        raise InputError(f'{source}: "{name}" is not a matrix of numbers, so it cannot be labels.')
    matrix = as_dense(variables[name])
    if n_bags not in matrix.shape:
        raise InputError(
            f'{source}: there are {counted(n_bags, "sample")}, but "{name}" is {matrix.shape[0]} '
            f"by {matrix.shape[1]}. It needs a row or a column for each sample."
        )
    if matrix.shape == (n_bags, n_bags) and not np.array_equal(matrix, matrix.T, equal_nan=True):
        raise InputError(
            f'{source}: "{name}" is {n_bags} by {n_bags}, so the bags could be its rows or its '
            "columns. Add or remove a bag, or use Parquet or ARFF."
        )
    return matrix if len(matrix) == n_bags else matrix.T


def _as_texts(variables: Variables, name: str, source: Location) -> list[str]:
    """Convert a vector of numbers, a cell array or a char matrix to one text per item."""
    texts: list[str] = []
    for number, item in enumerate(as_dense(variables[name]).flat, start=1):
        if np.size(item) > 1:
            raise InputError(f'{source}: cell {number} of "{name}" holds more than one value.')
        scalar = np.asarray(item).flat[0] if np.size(item) else np.nan
        if isinstance(scalar, float | np.floating):
            texts.append("" if np.isnan(scalar) else np.format_float_positional(scalar, trim="-"))
        else:
            texts.append(str(scalar).strip())
    return texts


def _load_variables(source: Location) -> Variables:
    """Load all variables by name. A struct's fields are called `outer.inner`."""
    content = source.read_bytes()
    with refusing(f"{source}: this is not a MAT file, or it is damaged or cut short"):
        is_hdf5 = b"\x89HDF" in (content[:4], content[512:516])
        return dict(_flatten((_load_hdf5 if is_hdf5 else _loadmat)(content, source), "", source))


def _loadmat(content: bytes, source: Location) -> Variables:
    """Load a file older than version 7.3, after checking the sizes that it declares."""
    _check_decompressed_size(content, source)
    for _, shape, kind in scipy.io.whosmat(io.BytesIO(content)):
        # A cell takes far more room than a number does.
        n_numbers = math.prod(shape) * (100 if kind in ("cell", "struct") else 1)
        limits.require_numbers(n_numbers, source, len(content))
    # A damaged file can crash SciPy's parser outright, so another process goes first.
    child = subprocess.run([sys.executable, "-Pc", _LOADMAT], input=content, capture_output=True)
    if child.returncode not in (0, 1):
        raise InputError(f"{source}: this MAT file is damaged, or too large to fit in memory.")
    # No squeezing: it would turn a bag of one instance into a vector.
    variables = scipy.io.loadmat(io.BytesIO(content))
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _check_decompressed_size(content: bytes, source: Location) -> None:
    """Raise if the file's compressed elements expand past the limit."""
    tag_dtype = "<u4" if content[126:_HEADER_BYTES] == b"IM" else ">u4"
    start, total = _HEADER_BYTES, 0
    while start + 8 <= len(content):
        kind, size = np.frombuffer(content, tag_dtype, 2, start).tolist()
        start, decompressor = start + 8, zlib.decompressobj()
        end = min(start + size, len(content)) if kind == _COMPRESSED else start
        for offset in range(start, end, 2**14):
            total += len(decompressor.decompress(content[offset : min(offset + 2**14, end)]))
            limits.require_decompressed(total, len(content), source)
        start += size


def _flatten(variables: Variables, prefix: str, source: Location) -> Iterator[tuple[str, Any]]:
    """Yield each variable with its name, and each field of a struct with its dotted name."""
    limits.require_within(prefix.count("."), limits.MAX_NESTING, "levels of nesting", source)
    for name, value in variables.items():
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            value = {field: value.flat[0][field] for field in value.dtype.names}
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.", source)
            continue
        items = value.flat if getattr(value, "dtype", None) == "O" else [value]
        limits.require_numbers(sum(math.prod(x.shape) for x in items if sparse.issparse(x)), source)
        yield prefix + name, value


def _load_hdf5(content: bytes, source: Location) -> Variables:
    """Load version 7.3 as `scipy.io.loadmat` would. It transposes arrays, and refers to cells."""
    import h5py

    n_bytes = 0

    def read(node: Any, depth: int) -> Any:
        nonlocal n_bytes
        limits.require_within(depth, limits.MAX_NESTING, "levels of nesting", source)
        if not (is_group := isinstance(node, h5py.Group)) and (node.is_virtual or node.external):
            raise InputError(f"{source}: {node.name} lies in another file.")
        n_bytes += 1024 + (0 if is_group else node.nbytes)
        limits.require_decompressed(n_bytes, len(content), source)
        if is_group:
            # A link could lead into another file.
            names = [n for n in node if isinstance(node.get(n, getlink=True), h5py.HardLink)]
            fields = {name: read(node[name], depth + 1) for name in names if name[0] != "#"}
            return _to_csc(fields, int(node.attrs["MATLAB_sparse"])) if "jc" in fields else fields
        is_text, values = node.attrs.get("MATLAB_class") == b"char", np.asarray(node[()]).T
        if node.attrs.get("MATLAB_empty"):
            return np.array([""]) if is_text else np.empty((0, 0))
        if is_text:
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        if not h5py.check_dtype(ref=node.dtype):
            return values
        cells = np.empty(values.shape, dtype=object)
        for index, reference in np.ndenumerate(values):
            cells[index] = read(file[reference], depth + 1)
        return cells

    with h5py.File(io.BytesIO(content)) as file:
        return dict(read(file, 0))


def _to_csc(parts: Variables, n_rows: int) -> sparse.csc_array:
    """Build a CSC matrix from MATLAB's `data`, `ir` and `jc` arrays."""
    data, rows, offsets = (np.ravel(parts.get(name, [])) for name in ("data", "ir", "jc"))
    arrays = data, rows.astype(np.int64), offsets.astype(np.int64)
    matrix = sparse.csc_array(arrays, shape=(n_rows, len(offsets) - 1))
    matrix.check_format(full_check=True)
    return matrix
