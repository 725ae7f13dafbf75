"""Convert the arrays and names that a caller or a reader gives, or say what is wrong."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from raymiml.core.credentials import without_credentials
from raymiml.core.errors import GapError, InputError, counted, quoted
from raymiml.core.executor import batch_slices

# Larger values overflow when squared, and are usually a marker for "no data".
MAX_MAGNITUDE = 1e30
_ROWS_PER_BLOCK = 8192

SAMPLE_FORMS = (
    "Give bags as a list of (instances, features) arrays, vectors as one (samples, features) "
    "array, pictures or recordings as a list of paths, or texts as Texts([...])."
)


def as_sequence(X: Any) -> Any:
    """Convert `X` to a dense matrix, or to a list with an item per sample."""
    if sparse.issparse(X):
        return as_dense(X)
    is_many = hasattr(X, "__iter__") or hasattr(X, "__array__")
    if not is_many or isinstance(X, str | bytes | Mapping | os.PathLike):
        raise InputError(f"X is a {type(X).__name__}. {SAMPLE_FORMS} Read files with read_dataset.")
    if not hasattr(X, "__array__"):
        return list(X)
    array = as_dense(X)
    if array.ndim == 0:
        raise InputError(f"X is a single value. {SAMPLE_FORMS}")
    return array if array.ndim == 2 else list(array)


def as_dense(values: Any) -> np.ndarray:
    """Convert to a plain array, with NaN for what pandas or a mask marks as missing."""
    if sparse.issparse(values):
        return np.asarray(values.toarray())
    if np.ma.is_masked(values):
        return np.asarray(values.astype(float).filled(np.nan))
    if hasattr(values, "isna") and values.isna().to_numpy().any():
        return np.where(values.isna(), np.nan, np.asarray(values, dtype=object))
    return np.asarray(values)


def as_floats(values: Any, what: str) -> np.ndarray:
    """Convert to float64. float32 stays as it is, to spare memory."""
    try:
        array = as_dense(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"the values have the type {array.dtype}")
        return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        problem = "is not a table of real numbers with rows of one length"
        raise InputError(f"{what} {problem} ({error}).") from error


def in_range(array: np.ndarray) -> bool:
    return not array.size or bool(-MAX_MAGNITUDE <= array.min() <= array.max() <= MAX_MAGNITUDE)


def require_finite(X: Any, ids: list[str], feature_names: list[str] | None) -> None:
    """Refuse the first value that is NaN, infinite or too large, and say where it stands."""
    for array, name in zip(X, ids, strict=True):
        if in_range(array):
            continue
        *instance, feature = np.argwhere(~(np.abs(array) <= MAX_MAGNITUDE))[0]
        place = f'bag "{name}", instance {instance[0] + 1}' if instance else f'sample "{name}"'
        column = f'"{feature_names[feature]}"' if feature_names else feature + 1
        value = array[(*instance, feature)]
        fault = f"{value:g}, beyond the limit of {MAX_MAGNITUDE:g}"
        fault = "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else fault
        raise (GapError if np.isnan(value) else InputError)(
            f"{place}: feature {column} is {fault}. "
            f"Fill it in or remove the {'instance' if instance else 'sample'}."
        )


def as_label_matrix(Y: Any, ids: list[str], copy: bool = True) -> np.ndarray:
    """Convert 0/1, +1/-1, booleans or a sparse matrix to (n, L) float32 of 1, 0 and NaN."""
    matrix = as_floats(Y, "Y")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2:
        raise InputError(f"Y has the shape {matrix.shape}. It needs a column for each label.")
    if len(matrix) != len(ids):
        raise InputError(
            f"there are {counted(len(ids), 'sample')} but labels for {len(matrix):,}. "
            "Y needs a row for each sample."
        )
    has_zero = has_minus_one = False
    for rows in batch_slices(len(matrix), _ROWS_PER_BLOCK):
        block = matrix[rows]
        is_zero, is_minus_one = block == 0, block == -1
        if (odd := ~(is_zero | is_minus_one | (block == 1) | np.isnan(block))).any():
            row, column = np.argwhere(odd)[0]
            value = block[row, column]
            raise InputError(
                f'sample "{ids[rows.start + row]}": label {column + 1} is {value:g}. '
                + ("A continuous value is no label. " if np.isfinite(value) and value % 1 else "")
                + "Use 1 for present, 0 or -1 for absent, and NaN for not checked."
            )
        has_zero, has_minus_one = has_zero or is_zero.any(), has_minus_one or is_minus_one.any()
    if has_minus_one and has_zero:
        raise InputError(
            "the labels hold both 0 and -1, so one of them may mean not checked. Use one of the "
            "two for absent, and NaN for not checked."
        )
    matrix = np.maximum(matrix, 0) if copy or has_minus_one else matrix
    return matrix.astype(np.float32, copy=False)


def as_trusted(trusted: Any, shape: tuple[int, ...], ids: list[str]) -> np.ndarray:
    """Convert trusted marks as `as_label_matrix` does. They must have the labels' `shape`."""
    matrix = _as_entries(trusted, shape, "trusted")
    try:
        return as_label_matrix(matrix, ids)
    except InputError as error:
        raise InputError(f"trusted: {error}") from None


def as_weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Convert the entries' weights to float32 of the labels' `shape`."""
    matrix = _as_entries(weights, shape, "weights")
    if (odd := ~((matrix >= 0) & (matrix <= 1))).any():
        raise InputError(f"weights holds {matrix[odd][0]:g}. Each must be from 0 to 1.")
    return matrix.astype(np.float32, copy=False)


def _as_entries(values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    matrix = as_floats(values, what)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.shape != shape:
        raise InputError(
            f"{what} has the shape {matrix.shape}, and the labels {shape}. It needs a row for "
            "each sample and a column for each label."
        )
    return matrix


def as_names(values: Any, n_needed: int, what: str, per: str, distinct: bool = True) -> list[str]:
    """Convert `values` to texts, of which there must be one per sample, label or feature."""
    if isinstance(values, str):
        raise InputError(f'the {what} are the one text "{values}". Give a list.')
    texts = list(values)
    for position, value in enumerate(texts if set(map(type, texts)) != {str} else ()):
        if not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT"):
            raise InputError(f"the {what} have a gap at {per} {position + 1}. Fill it in.")
        texts[position] = str(value)
    if "://" in "".join(texts):
        n_distinct, texts = len(set(texts)), list(map(without_credentials, texts))
        if len(set(texts)) < n_distinct:
            raise InputError(
                f"some of the {what} differ only in what looks like a URI's credentials, which are "
                f"never stored. Give each {per} another name, such as its number."
            )
    if len(texts) != n_needed:
        raise InputError(
            f"the number of {what} is {len(texts):,}, for {counted(n_needed, per)}. "
            f"Give one for each {per}."
        )
    if distinct and (repeated := [name for name, count in Counter(texts).items() if count > 1]):
        raise InputError(f"the {what} repeat {quoted(repeated)}. Give each {per} its own name.")
    return texts


def per_instance(values: Any, sizes: Any, ids: list[str], what: str) -> list[Any] | None:
    """Check that `values` holds a list for each bag, with an item for each instance."""
    if values is None:
        return None
    lists = list(values)
    if len(lists) != len(ids):
        raise InputError(f"there are {what} for {len(lists):,} of {counted(len(ids), 'bag')}.")
    for items, size, name in zip(lists, sizes, ids, strict=True):
        if isinstance(items, str) or not hasattr(items, "__len__") or len(items) != size:
            raise InputError(
                f'bag "{name}" has {counted(size, "instance")}, and its {what} are '
                f"{items!r:.60}. Give a list with one for each instance."
            )
    return lists
