"""Bags or vectors from a MATLAB file: a cell array or a flat matrix, and a matrix of labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.dataset import LabeledData, Origin, concatenate, in_natural_order
from raymiml.data.readers.bag_rows import Owners, factorize
from raymiml.data.readers.matlab.variables import Variables, load_variables
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.storage.location import Location

_NAME_VARIABLES = ("label_names", "class_names", "class_name")
_LABEL_VARIABLES = ("targets", "target", "labels", "y")


def read_mat(source: Location, options: ReadOptions) -> LabeledData:
    """Several features with as many labels, such as a train and a test pair, are joined."""
    options.refuse_label_file(source, "a MAT file")
    variables = _by_short_names(load_variables(source), options)
    features, labels = options.features or (), options.labels or ()
    named = filter(None, [*features, *labels, options.id, options.group])
    require_names(named, list(variables), source, "variable")
    if not len(features) == len(labels) > 1:
        return _read(variables, options, source)
    parts = [
        _read(variables, replace(options, features=[x], labels=[y]), source)
        for x, y in zip(features, labels, strict=True)
    ]
    if len({(part.kind, part.n_features, part.Y.shape[1]) for part in parts}) > 1:
        raise InputError(f"{source}: {quoted(features)} differ in their features or labels.")
    return replace(concatenate(parts), ids=None)


def _by_short_names(variables: Variables, options: ReadOptions) -> Variables:
    """A struct's field goes by its own name, unless that is taken or its full name is asked for."""
    named = {*(options.features or ()), *(options.labels or ()), options.id, options.group}
    short = [name.rpartition(".")[2] for name in variables]
    return {
        own if short.count(own) == 1 and name not in named else name: value
        for own, (name, value) in zip(short, variables.items(), strict=True)
    }


def _read(variables: Variables, options: ReadOptions, source: Location) -> LabeledData:
    named = [*(options.features or ()), *(options.labels or ()), options.id, options.group]
    others = {name: value for name, value in variables.items() if name not in named}
    name = _choose(options.features or _candidates(others), "the samples", "--features", source)
    if name is None or not (_holds_bags(variables[name]) or _is_matrix(variables[name])):
        raise InputError(
            f"{source}: found no cell array with a matrix for each bag, and no matrix of features. "
            f"The variables are {listing(f'{n} {np.shape(v)}' for n, v in variables.items())}."
        )
    others.pop(name, None)
    is_flat, owners = _is_matrix(variables[name]), None
    X: Any = _dense(variables[name]) if is_flat else list(variables[name].flat)
    ids = _texts(variables, options.id, source) if options.id else None
    groups: Any = _texts(variables, options.group, source) if options.group else None
    if is_flat and ids is None:
        _refuse_unnamed_index(others, len(X), name, source)
    elif is_flat and ids and len(set(ids)) < len(ids) == len(X) and None not in ids:
        owners = Owners.of(*factorize(ids, in_natural_order(set(map(str, ids)))))
        X, ids = owners.split(X[owners.order]), list(owners.ids)

    label_name = _choose(
        options.labels or _label_candidates(others, len(X)), "the labels", "--labels", source
    )

    def per_sample(values: np.ndarray, variable: str) -> np.ndarray:
        if not owners or len(values) != len(owners.of_row):
            return values
        return owners.per_sample(values, [variable] * values.shape[1], lambda row: source)

    Y = None
    if label_name:
        is_by_row = owners is not None and len(X) not in np.shape(variables[label_name])
        n_rows = len(owners.of_row) if owners and is_by_row else len(X)
        Y = per_sample(_by_bag(variables, label_name, n_rows, source), label_name)
    if groups and owners:
        names, codes = np.unique(np.array(groups, dtype=str), return_inverse=True)
        groups = names[per_sample(codes[:, None], str(options.group))[:, 0]]
    listed = next((_texts(variables, n, source) for n in _NAME_VARIABLES if n in variables), None)
    columns = {"features": name, "labels": label_name, "id": options.id, "group": options.group}
    return LabeledData(
        X,
        Y,
        None if Y is None else listed,
        ids=ids,
        instance_ids=owners and owners.split(owners.order + 1),
        groups=groups,
        origin=Origin(str(source), {role: name for role, name in columns.items() if name}),
    )


def _candidates(variables: Variables) -> list[str]:
    rest = {name: v for name, v in variables.items() if name.lower() not in _LABEL_VARIABLES}
    cells = [name for name, value in rest.items() if _holds_bags(value)]
    proper = [name for name in cells if any(min(c.shape) > 1 for c in rest[name].flat)]
    flat = [name for name, value in rest.items() if _is_matrix(value) and min(value.shape) > 1]
    return proper or [name for name in flat if not _is_binary(rest[name])] or cells or flat


def _refuse_unnamed_index(others: Variables, n_rows: int, name: str, source: Location) -> None:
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


def _is_binary(value: Any) -> bool:
    matrix = _dense(value)
    return bool((np.isin(matrix, (-1, 0, 1)) | np.isnan(matrix)).all())


def _is_matrix(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or sparse.issparse(value)
    return is_array and value.ndim == 2 and value.dtype.kind in "biuf"


def _holds_bags(value: Any) -> bool:
    is_cells = isinstance(value, np.ndarray) and value.dtype == object and 1 in value.shape
    return is_cells and all(_is_matrix(cell) for cell in value.flat)


def _dense(value: Any) -> np.ndarray:
    return np.asarray(value.toarray() if sparse.issparse(value) else value)


def _label_candidates(variables: Variables, n_bags: int) -> list[str]:
    """Matrices with a label matrix's name, or with its size and values."""

    def could_be_labels(name: str, matrix: Any) -> bool:
        has_shape = n_bags in matrix.shape and min(matrix.shape) > 1
        return name.lower() in _LABEL_VARIABLES or (has_shape and _is_binary(matrix))

    return [n for n, value in variables.items() if _is_matrix(value) and could_be_labels(n, value)]


def _choose(names: Sequence[str], role: str, option: str, source: Location) -> str | None:
    if len(names) > 1:
        raise InputError(f"{source}: {quoted(names)} could each be {role}. Pick one with {option}.")
    return names[0] if names else None


def _by_bag(variables: Variables, name: str, n_bags: int, source: Location) -> np.ndarray:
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


def _texts(variables: Variables, name: str, source: Location) -> list[str | None]:
    """A vector of numbers, a cell array or a char matrix, as one text per item."""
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
