"""Convert an estimator's arguments to a `LabeledData`, and check its labels."""

from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.dataset import LabeledData, Origin


def as_data(X: Any, Y: Any = None, y: Any = None, **given: Any) -> LabeledData:
    """Make a `LabeledData` of a method's arguments. Data frames lend their names."""
    if Y is not None and y is not None:
        raise InputError("The labels are given as both Y and y. Give one of the two.")
    Y = y if Y is None else Y
    columns = _column_names(X)
    if isinstance(X, list | tuple) and X and (columns := _column_names(X[0])):
        X = [_reorder_columns(bag, columns, number) for number, bag in enumerate(X, start=1)]
    lent = {"Y": Y, "label_names": _column_names(Y), "feature_names": columns}
    given = {name: value for name, value in [*lent.items(), *given.items()] if value is not None}
    if isinstance(X, LabeledData):
        return replace(X, **given) if given else X
    return LabeledData(X, **given)


def require_labels(data: LabeledData) -> None:
    if data.Y is None:
        raise InputError(
            f"{data.origin.source} has no labels to learn from. If they are in the file or beside "
            "it, name them with --labels; in Python, pass Y."
        )


def _column_names(table: Any) -> list[str] | None:
    names = list(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _reorder_columns(bag: Any, columns: list[str], number: int) -> Any:
    own = _column_names(bag)
    if own and sorted(own) != sorted(columns):
        raise InputError(
            f"bag {number} has the columns {quoted(own)}, and bag 1 {quoted(columns)}."
        )
    return bag[columns] if own else bag


def as_validation(validation: Any) -> LabeledData:
    """Make a `LabeledData` of the `validation` argument."""
    if isinstance(validation, LabeledData):
        return validation
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise InputError("validation must be a LabeledData or a pair (X, Y).")
    X, Y = validation
    origin = X.origin if isinstance(X, LabeledData) else Origin()
    return as_data(X, Y, origin=replace(origin, source="the validation data"))


def drop_unchecked(data: LabeledData) -> LabeledData:
    """Drop the samples in which no entry was checked."""
    keep = ~np.isnan(data.Y).all(axis=1)
    if not keep.any():
        raise InputError(f"{data.origin.source}: no entry of the labels was checked.")
    return data if keep.all() else data[keep]


def warn_of_rare_labels(data: LabeledData) -> None:
    """Name, in one warning, the labels that are never, always or only once present."""
    n_present, n_absent = (data.Y == 1).sum(axis=0), (data.Y == 0).sum(axis=0)
    cases = {
        "never present": n_present == 0,
        "present only once": (n_present == 1) & (n_absent > 0),
        "always present": (n_present > 0) & (n_absent == 0),
    }
    found = [
        f"{counted(mask.sum(), 'label')} {case}: "
        + listing(f'"{data.label_names[i]}" ({n_present[i]:,})' for i in np.flatnonzero(mask))
        for case, mask in cases.items()
        if mask.any()
    ]
    if found:
        warn_of_data(
            f"Some labels cannot be learned from these {counted(len(data), 'training sample')}. "
            f"{'; '.join(found)}."
        )
