"""Read bags or vectors from a MATLAB file: a cell array or a matrix, and a label matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.dataset import LabeledData, Origin, concatenate
from raymiml.data.label_lists import in_natural_order
from raymiml.data.readers.assembly import assemble, without_minus_one
from raymiml.data.readers.bag_rows import RowGrouping, factorize
from raymiml.data.readers.matlab.variables import Variables, load_variables
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.split_columns import as_columns, may_bear_on_split, read_split_columns
from raymiml.storage.location import Location

_NAME_VARIABLES = ("label_names", "class_names", "class_name")
_LABEL_VARIABLES = ("targets", "target", "labels", "y")


def read_mat(source: Location, options: ReadOptions) -> LabeledData:
    """Read a MAT file.

    Several feature variables with as many label variables, such as train and test, are joined.
    """
    options.refuse_label_file(source, "a MAT file")
    variables = _shorten_names(load_variables(source), options)
    features, labels = options.features or (), options.labels or ()
    named = filter(None, [*features, *labels, options.id, options.group])
    require_names(named, list(variables), source, "variable")
    if not len(features) == len(labels) > 1:
        return _read_variables(variables, options, source)
    parts = [
        _read_variables(variables, replace(options, features=[x], labels=[y]), source)
        for x, y in zip(features, labels, strict=True)
    ]
    if len({(part.kind, part.n_features, part.Y.shape[1]) for part in parts}) > 1:
        raise InputError(f"{source}: {quoted(features)} differ in their features or labels.")
    return replace(concatenate(parts), ids=None)


def _shorten_names(variables: Variables, options: ReadOptions) -> Variables:
    """Drop the struct's name from each field, unless that clashes or the full name is asked for."""
    named = {*(options.features or ()), *(options.labels or ()), options.id, options.group}
    short = [name.rpartition(".")[2] for name in variables]
    return {
        short_name if short.count(short_name) == 1 and name not in named else name: value
        for short_name, (name, value) in zip(short, variables.items(), strict=True)
    }


def _read_variables(variables: Variables, options: ReadOptions, source: Location) -> LabeledData:
    """Build a data set from one variable of features and at most one of labels."""
    named = [*(options.features or ()), *(options.labels or ()), options.id, options.group]
    others = {name: value for name, value in variables.items() if name not in named}
    candidates = options.features or _feature_candidates(others)
    name = _only_candidate(candidates, "the samples", "--features", source)
    if name is None or not (_holds_bags(variables[name]) or _is_matrix(variables[name])):
        raise InputError(
            f"{source}: found no cell array with a matrix for each bag, and no matrix of features. "
            f"The variables are {listing(f'{n} {np.shape(v)}' for n, v in variables.items())}."
        )
    others.pop(name, None)
    is_flat, grouping = _is_matrix(variables[name]), None
    X: Any = _dense(variables[name]) if is_flat else list(variables[name].flat)
    ids = _as_texts(variables, options.id, source) if options.id else None
    groups: Any = _as_texts(variables, options.group, source) if options.group else None
    if is_flat and ids is None:
        _refuse_possible_bag_index(others, len(X), name, source)
    elif is_flat and ids and len(set(ids)) < len(ids) == len(X) and None not in ids:
        # A label matrix with a row per bag follows the order of the bags' numbers.
        grouping = RowGrouping.of(*factorize(ids, in_natural_order(set(map(str, ids)))))
        X, ids = grouping.split(X[grouping.order]), list(grouping.ids)

    candidates = options.labels or _label_candidates(others, len(X))
    label_name = _only_candidate(candidates, "the labels", "--labels", source)

    def per_sample(values: np.ndarray, variable: str) -> np.ndarray:
        """Reduce values that are given per instance to one row per bag."""
        if not grouping or len(values) != len(grouping.sample_of_row):
            return values
        return grouping.per_sample(values, [variable] * values.shape[1], lambda row: source)

    Y = None
    if label_name:
        is_by_row = grouping is not None and len(X) not in np.shape(variables[label_name])
        n_rows = len(grouping.sample_of_row) if grouping and is_by_row else len(X)
        Y = per_sample(_label_matrix(variables, label_name, n_rows, source), label_name)
    if groups and grouping:
        names, codes = np.unique(np.array(groups, dtype=str), return_inverse=True)
        groups = names[per_sample(codes[:, None], str(options.group))[:, 0]]
    listed = (_as_texts(variables, n, source) for n in _NAME_VARIABLES if n in variables)
    label_names = next(listed, None)
    columns = {"features": name, "labels": label_name, "id": options.id, "group": options.group}
    origin = Origin(str(source), {role: name for role, name in columns.items() if name})
    sample_of_row = grouping.sample_of_row if grouping else np.arange(len(X))
    cells = {
        key: _as_texts(variables, key, source)
        for key, value in others.items()
        if may_bear_on_split(key) and key != label_name and _is_column(value, len(sample_of_row))
    }
    split_columns = read_split_columns(as_columns(cells, source), sample_of_row)
    return assemble(
        X,
        None,
        replace(origin, split_columns=split_columns),
        options,
        Y=None if Y is None else without_minus_one(Y, source, options),
        label_names=None if Y is None else label_names,
        ids=ids,
        instance_ids=grouping and grouping.split(grouping.order + 1),
        groups=groups,
    )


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
        n_bags = len(np.unique(_dense(value))) if sorted(value.shape) == [1, n_rows] else n_rows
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
    matrix = _dense(value)
    return bool((np.isin(matrix, (-1, 0, 1)) | np.isnan(matrix)).all())


def _is_matrix(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or sparse.issparse(value)
    return is_array and value.ndim == 2 and value.dtype.kind in "biuf"


def _holds_bags(value: Any) -> bool:
    """Tell whether this is a one-dimensional cell array of numeric matrices."""
    is_cells = isinstance(value, np.ndarray) and value.dtype == object and 1 in value.shape
    return is_cells and all(_is_matrix(cell) for cell in value.flat)


def _dense(value: Any) -> np.ndarray:
    return np.asarray(value.toarray() if sparse.issparse(value) else value)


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
    matrix = _dense(variables[name])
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


def _as_texts(variables: Variables, name: str, source: Location) -> list[str | None]:
    """Convert a vector of numbers, a cell array or a char matrix to one text per item."""
    texts: list[str | None] = []
    for number, item in enumerate(_dense(variables[name]).flat, start=1):
        if np.size(item) > 1:
            raise InputError(f'{source}: cell {number} of "{name}" holds more than one value.')
        scalar = np.asarray(item).flat[0] if np.size(item) else np.nan
        if isinstance(scalar, float | np.floating):
            texts.append(None if np.isnan(scalar) else np.format_float_positional(scalar, trim="-"))
        else:
            texts.append(str(scalar).strip())
    return texts
