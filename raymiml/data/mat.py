"""Bags from a MATLAB file: a cell array with a matrix per bag, and a matrix of labels."""

import io
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.io
from scipy import sparse

from raymiml.data.dataset import LabeledData
from raymiml.data.options import ReadOptions, require_names
from raymiml.errors import InputError, counted, listing, quoted
from raymiml.storage.location import Location

_NAME_VARIABLES = ("label_names", "class_names", "class_name")
_LABEL_VARIABLES = ("targets", "target", "labels", "y")
_TRIAL = "import io, sys, scipy.io; scipy.io.loadmat(io.BytesIO(sys.stdin.buffer.read()))"

Variables = dict[str, Any]


def read_mat(source: Location, options: ReadOptions) -> LabeledData:
    options.refuse_label_file(source, "a MAT file")
    variables = _load(source)
    named = [*(options.features or ()), *(options.labels or ()), options.id, options.group]
    require_names(filter(None, named), list(variables), source, "variable")

    others = {name: value for name, value in variables.items() if name not in named}
    # Some files keep instance labels, or lists of indices, in cells beside the bags.
    cells = [n for n, v in others.items() if _holds_bags(v) and n.lower() not in _LABEL_VARIABLES]
    proper = [name for name in cells if any(min(c.shape) > 1 for c in variables[name].flat)]
    bag_name = _choose(options.features or proper or cells, "the bags", "--features", source)
    if bag_name is None or not _holds_bags(variables[bag_name]):
        raise InputError(
            f"{source}: found no cell array with a matrix for each bag. The variables are "
            f"{listing(f'{name} {np.shape(value)}' for name, value in variables.items())}."
        )
    bags = list(variables[bag_name].flat)

    label_name = _choose(
        options.labels or _label_candidates(others, len(bags)), "the labels", "--labels", source
    )
    Y = None if label_name is None else _by_bag(variables, label_name, len(bags), source)
    listed = next(
        (_texts(variables, name, source) for name in _NAME_VARIABLES if name in variables), None
    )
    return LabeledData(
        bags,
        Y,
        None if Y is None else listed,
        ids=_texts(variables, options.id, source) if options.id else None,
        groups=_texts(variables, options.group, source) if options.group else None,
        _source=str(source),
    )


def _load(source: Location) -> Variables:
    content = source.read_bytes()
    # A damaged file can crash SciPy's parser outright, so another process goes first.
    trial = subprocess.run([sys.executable, "-Pc", _TRIAL], input=content, capture_output=True)
    if trial.returncode not in (0, 1):
        raise InputError(f"{source}: this MAT file is damaged, or too large to fit in memory.")
    try:
        # No squeezing: it would turn a bag of one instance into a vector.
        variables = scipy.io.loadmat(io.BytesIO(content))
    except NotImplementedError as error:
        raise InputError(
            f"{source}: this is a MAT file of version 7.3. Save it with save(..., '-v7')."
        ) from error
    except Exception as error:  # SciPy raises a dozen kinds of error for a damaged file.
        raise InputError(
            f"{source}: this is not a MAT file, or it is damaged or cut short ({error})."
        ) from error
    return {name: value for name, value in variables.items() if not name.startswith("__")}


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

    def could_serve(name: str, matrix: np.ndarray) -> bool:
        if name.lower() in _LABEL_VARIABLES:
            return True
        binary = (np.isin(matrix, (-1, 0, 1)) | np.isnan(matrix)).all()
        return n_bags in matrix.shape and min(matrix.shape) > 1 and bool(binary)

    return [
        n for n, value in variables.items() if _is_matrix(value) and could_serve(n, _dense(value))
    ]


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
            f'{source}: there are {counted(n_bags, "bag")}, but "{name}" is {matrix.shape[0]} by '
            f"{matrix.shape[1]}. It needs a row or a column for each bag."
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
