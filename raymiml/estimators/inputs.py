"""Convert and check an estimator's arguments, and keep training samples out of those scored."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core.errors import InputError, counted, listing, quoted, warn_of_data
from raymiml.data.align import Schema, align, numbered_places
from raymiml.data.checks import as_trusted
from raymiml.data.copies import (
    content_keys,
    find_copies,
    has_copy_among,
    hashed,
    with_copy_keys,
    with_ids,
)
from raymiml.data.dataset import LabeledData, Origin, has_row_numbers, kind_of
from raymiml.data.groups import PERSON, has_same
from raymiml.data.label_lists import LabelMatrix, as_classes, not_one_class
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.reader import is_ray_dataset
from raymiml.data.targets import is_checked
from raymiml.data.trusted import MatchedMarks, add_trusted, align_marks, merge_marks
from raymiml.estimators.context import FitContext


def as_data(
    X: Any,
    Y: Any = None,
    y: Any = None,
    classes: list[Any] | None = None,
    schema: Schema | None = None,
    **given: Any,
) -> LabeledData:
    """Make a `LabeledData` of a method's arguments. Data frames lend their names.

    classes: if the labels are exclusive, the values of a flat `y` that are known to stand for them.
    schema: that of the model or the training data, if these are further samples.
    """
    if Y is not None and y is not None:
        raise InputError("The labels are given as both Y and y. Give one of the two.")
    if is_ray_dataset(X):
        X = read_with(X, ReadOptions())
    given = {name: value for name, value in given.items() if value is not None}
    Y = _flat_if_classes(y if Y is None else Y, bool(classes))
    known = schema.label_names if schema else []
    origin = given.get("origin", X.origin if isinstance(X, LabeledData) else Origin())
    if classes is not None and (found := as_classes(Y, includes_marks=True)):
        found = found.in_order_of(given.get("label_names"))
        Y, origin = found.Y, replace(origin, classes=found.classes, has_open_labels=True)
        names = found.names_from(dict(zip(classes, known, strict=False)))
        given = {"label_names": names} | given | {"origin": origin}
    elif Y is not None and origin.classes:
        given["origin"] = replace(origin, classes=None)
    if schema and not isinstance(X, LabeledData):
        X = schema.sample_kind.coerce(X)
    first = _leading_table(X) if isinstance(X, list | tuple) else X
    columns, is_numbered = _column_names(first), _is_numbered(first)
    if first is not X and (columns or is_numbered):
        order = [str(column) for column in first.columns]
        X = [_reorder_columns(bag, order, number) for number, bag in enumerate(X, start=1)]
    if is_numbered:
        given["origin"] = replace(given.get("origin", Origin()), has_numbered_features=True)
    lent = {"Y": Y, "label_names": _label_names(Y, known), "feature_names": columns}
    given = {name: value for name, value in [*lent.items(), *given.items()] if value is not None}
    if isinstance(X, LabeledData):
        # The weights belong to the labels that are replaced.
        given |= {"weights": None} if "Y" in given else {}
        # The caller may have changed the samples in place since they were checked.
        return replace(X, **given, _samples=None)
    return LabeledData(X, **given)


def _flat_if_classes(Y: Any, has_classes: bool) -> Any:
    """Flatten one column of classes, such as `frame[["species"]]`. One of marks stays a label."""
    if hasattr(Y, "__array__") and not hasattr(Y, "shape"):
        Y = np.asarray(Y)
    if not hasattr(Y, "__array__") or Y.shape[1:] != (1,):
        return Y
    column = Y.iloc[:, 0] if hasattr(Y, "iloc") else np.ravel(Y)
    return column if as_classes(column, includes_marks=has_classes) else Y


def with_trusted(data: LabeledData, trusted: Any) -> LabeledData:
    """Add the `trusted` argument's marks to `data`. A data frame's columns are matched by name."""
    if trusted is None:
        return data
    require_labels(data)
    if isinstance(trusted, LabeledData):
        joined = add_trusted(data, trusted)
        n_added = len(joined) - len(data)
        if n_added and has_row_numbers(data) and not np.isnan(joined.trusted[: len(data)]).all():
            warn_of_data(
                f"trusted has {counted(n_added, 'sample')} beside those of X, and the model learns "
                "from them. In cross-validation those are the test fold: give an array instead."
            )
        return joined
    if data.origin.classes and (found := as_classes(trusted, includes_marks=True)):
        names = found.names_from(dict(zip(data.origin.classes, data.label_names, strict=True)))
        marks = as_trusted(found.Y, (len(data), len(names)), data.ids)
        trusted = align_marks(LabelMatrix(marks, names), data, "trusted")
    elif columns := _label_names(trusted, data.label_names):
        marks = as_trusted(trusted, (len(data), len(columns)), data.ids)
        if np.isnan(marks).all():
            return data
        trusted = align_marks(LabelMatrix(marks, columns), data, "trusted")
    marks = as_trusted(trusted, data.Y.shape, data.ids)
    if np.isnan(marks).all():
        return data
    return merge_marks(data, [MatchedMarks("trusted", np.arange(len(data)), marks)])


def with_validation(
    data: LabeledData, n_given: int, validation: Any, exclusive: bool
) -> tuple[LabeledData, LabeledData]:
    """Align the `validation` argument to `data`.

    The samples after `n_given` were added by `trusted`. Their marks move to their copies in it.
    """
    schema, classes = Schema.of(data), (data.origin.classes or []) if exclusive else None
    if isinstance(validation, tuple | list) and len(validation) == 2:
        X, Y = validation
        origin = X.origin if isinstance(X, LabeledData) else Origin()
        origin = replace(origin, source="the validation data")
        validation = as_data(X, Y, None, classes, schema, origin=origin)
    elif is_ray_dataset(validation):
        validation = as_data(validation)
    elif not isinstance(validation, LabeledData):
        raise InputError("validation must be a LabeledData or a pair (X, Y).")
    validation = align(validation, schema)
    added = data[n_given:] if len(data) > n_given else None
    if not added or not any(matches := find_copies(added, validation)):
        return data, validation
    validation = merge_marks(validation, [MatchedMarks.of("trusted", matches, added.trusted)])
    return data[np.append(np.ones(n_given, bool), [not found for found in matches])], validation


def require_labels(data: LabeledData) -> None:
    if data.Y is None:
        raise InputError(
            f"{data.origin.source} has no labels to learn from. If they are in the file or beside "
            f"it, name them with --labels; in Python, pass Y.{data.origin.labels_hint}"
        )


def _column_names(table: Any) -> list[str] | None:
    """Give a data frame's column names as text. pandas' own numbering from 0 names nothing."""
    columns = list(getattr(table, "columns", ()))
    names = [str(column) for column in columns]
    if columns == names:
        return names or None
    return None if _is_numbered(table) or len(set(names)) < len(names) else names


def _label_names(table: Any, known: Collection[str]) -> list[str] | None:
    """Give a data frame's column names, among them pandas' own numbers if `known` are those."""
    names = [str(column) for column in getattr(table, "columns", ())]
    return names if names and sorted(names) == sorted(known) else _column_names(table)


def _leading_table(bags: Sequence[Any]) -> Any:
    """Give the bag whose order of columns all get. Beside arrays, numbered ones go by number."""
    tables = [bag for bag in bags if hasattr(bag, "columns")]
    names = [str(column) for column in tables[0].columns] if tables else []
    if len(tables) < len(bags) and (places := numbered_places(names)) and names[0].isdecimal():
        return tables[0][[tables[0].columns[column] for column in np.argsort(places)]]
    return tables[0] if tables else None


def _is_numbered(table: Any) -> bool:
    columns = list(getattr(table, "columns", ()))
    return bool(columns) and columns == list(range(len(columns)))


def _reorder_columns(bag: Any, columns: list[str], number: int) -> Any:
    own = [str(column) for column in getattr(bag, "columns", ())]
    if sorted(own) != sorted(columns):
        if not _column_names(bag):
            return bag
        raise InputError(
            f"bag {number} has the columns {quoted(own)}, and an earlier one {quoted(columns)}."
        )
    key_of = dict(zip(own, getattr(bag, "columns", ()), strict=True))
    return bag[[key_of[name] for name in columns]]


def require_one_class(data: LabeledData) -> None:
    """Refuse given labels that are not exclusive. Votes and injected noise may be in doubt."""
    is_in_doubt = data.weights is not None or data.origin.clean_Y is not None
    if is_in_doubt or not len(rows := not_one_class(data.Y)):
        return
    present = [data.label_names[label] for label in np.flatnonzero(data.Y[rows[0]] == 1)]
    mend = "Keep one" if present else "Give it one, or count it as not checked (--blank unchecked)"
    raise InputError(
        f"{data.origin.source}: the classes are exclusive, but it has "
        f'{counted(len(rows), "sample")} without exactly one: "{data.ids[rows[0]]}" has '
        f"{quoted(present) or 'none'}. {mend}, or leave exclusive out."
    )


def align_for_scoring(data: LabeledData, schema: Schema, exclusive: bool) -> LabeledData:
    """Align data. Of exclusive classes, a sample with none or several counts as not checked."""
    if not exclusive or data.Y is None or not len(rows := not_one_class(data.Y)):
        return align(data, schema)
    warn_of_data(
        f"{data.origin.source}: the scores leave out {counted(len(rows), 'sample')} without "
        f"exactly one class: {quoted(data.ids[row] for row in rows)}."
    )
    Y = data.Y.copy()
    Y[rows] = np.nan
    return align(replace(data, Y=Y), schema)


def drop_unchecked(data: LabeledData) -> LabeledData:
    """Drop the samples in which no entry was checked."""
    keep = is_checked(data)
    if not keep.any():
        raise InputError(f"{data.origin.source}: no label of any sample was checked.")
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


def digest_samples(parts: list[LabeledData]) -> np.ndarray:
    """Digest the copy keys of the samples that a fit learns from. Sorting hides their order."""
    keys = np.concatenate([part.origin.copy_keys[is_checked(part)] for part in parts])
    return np.unique(_digests(keys[keys != 0]))


def _digests(keys: np.ndarray) -> np.ndarray:
    # A key is nearly linear in the features, and so could be solved for them.
    return hashed(key.to_bytes(8, "little") for key in keys.tolist())


def recognise(data: LabeledData, known: np.ndarray | None, context: FitContext) -> np.ndarray:
    """Mark the aligned samples that are among those of `digest_samples`, which old models lack."""
    if known is None:
        return np.zeros(len(data), bool)
    keys = content_keys(data, context.digests, context.executor)
    return np.isin(_digests(keys), known) | np.isin(_digests(with_ids(keys, data)), known)


def without_training(data: LabeledData, was_trained_on: np.ndarray, option: str) -> LabeledData:
    """Leave out the marked samples and the others of their people, and count them.

    option: how to ask for a score on all samples.
    """
    if not was_trained_on.any():
        return data
    noun = kind_of(data).noun
    is_related = was_trained_on | has_same(PERSON, data, data[was_trained_on])
    problem = f"{data.origin.source}: the model was trained on {was_trained_on.sum():,} of its "
    problem += counted(len(data), noun)
    if n_related := is_related.sum() - was_trained_on.sum():
        problem += f", and on the people of {n_related:,} more"
    if is_related.all():
        raise InputError(
            f"{problem}, so none is left to score. Give other data, or ask for the score on the "
            f"training data with {option}."
        )
    n_left = len(data) - is_related.sum()
    warn_of_data(f"{problem}. Those are left out, and the scores are for the other {n_left:,}.")
    return data[~is_related]


def without_shared(data: LabeledData, validation: LabeledData, context: FitContext) -> LabeledData:
    """Leave out the training samples whose content or person the validation data has too."""
    data, validation = with_copy_keys([data, validation], context.digests, context.executor)
    is_shared = has_copy_among(data, [validation]) | has_same(PERSON, data, validation)
    if not is_shared.any():
        return data
    problem = f"{is_shared.sum():,} of the {counted(len(data), 'sample')} of X are in validation "
    problem += "too, or their people are" if PERSON in data.origin.split_columns else "too"
    if is_shared.all():
        raise InputError(f"{problem}. Give other samples for validation, or none.")
    warn_of_data(f"{problem}, and are left out of training.")
    return data[~is_shared]
