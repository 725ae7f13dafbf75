"""Match a data set's features and labels to those of a model, or of the training data."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from raymiml.data.dataset import Kind, LabeledData, numbered_labels
from raymiml.errors import DataWarning, InputError, counted, quoted


@dataclass(frozen=True)
class Schema:
    """What a model was trained on, which is what it can be given."""

    kind: Kind
    n_features: int
    feature_names: list[str] | None
    label_names: list[str]

    @classmethod
    def of(cls, data: LabeledData) -> "Schema":
        return cls(data.kind, data.n_features, data.feature_names, data.label_names)


def align(data: LabeledData, schema: Schema) -> LabeledData:
    return align_labels(align_features(data, schema), schema)


def align_features(data: LabeledData, schema: Schema) -> LabeledData:
    """By name where both sides have names, and otherwise by position."""
    if data.kind != schema.kind:
        hint = (
            " Put a single bag in a list."
            if (data.kind, schema.kind) == ("vectors", "bags")
            else ""
        )
        raise InputError(
            f"{data._source} holds {data.kind}, but training used {schema.kind}.{hint}"
        )
    if data.kind == "bags" and not any(len(bag) for bag in data.X):
        empty = [np.empty((0, schema.n_features))] * len(data)
        return replace(data, X=empty, feature_names=schema.feature_names)
    if data.feature_names is None or schema.feature_names is None:
        if data.n_features != schema.n_features:
            raise InputError(
                f"{data._source} has {counted(data.n_features, 'feature')}, but training used "
                f"{schema.n_features:,}. Give the same features in the same order."
            )
        return data
    if data.feature_names == schema.feature_names:
        return data
    position = {name: column for column, name in enumerate(data.feature_names)}
    if missing := [name for name in schema.feature_names if name not in position]:
        raise InputError(
            f"{data._source} lacks features that training used: {quoted(missing)}. "
            f"It has {quoted(data.feature_names)}."
        )
    order = [position[name] for name in schema.feature_names]
    X = data.X[:, order] if data.kind == "vectors" else [bag[:, order] for bag in data.X]
    return replace(data, X=X, feature_names=schema.feature_names)


def align_labels(data: LabeledData, schema: Schema) -> LabeledData:
    """By name, unless one side's labels have only numbers for names and the other's do not."""
    wanted = schema.label_names
    if data.Y is None:
        raise InputError(f"{data._source} has no labels, so there is nothing to score against.")
    if data.label_names == wanted:
        return data
    position = {name: column for column, name in enumerate(data.label_names)}
    if position.keys().isdisjoint(wanted):
        nameless = any(side == numbered_labels(len(side)) for side in (data.label_names, wanted))
        if nameless and len(position) == len(wanted) and not data._open_labels:
            return replace(data, label_names=wanted)
        raise InputError(
            f"{data._source} has {counted(len(position), 'label')} ({quoted(position)}), and none "
            f"is among the {len(wanted):,} of training ({quoted(wanted)})."
        )
    missing = [name for name in wanted if name not in position]
    if missing and not data._open_labels:
        raise InputError(
            f"{data._source} has {counted(len(position), 'label')} and training had "
            f"{len(wanted):,}: it lacks {quoted(missing)}. Add them, as absent or as not checked."
        )
    if surplus := sorted(position.keys() - set(wanted)):
        if data.label_names == numbered_labels(len(position)):
            raise InputError(
                f"{data._source} has {counted(len(position), 'label')} without names, but training "
                f"had {len(wanted):,}. Give the same labels in the same order."
            )
        warnings.warn(
            f"{data._source} has labels that training did not, and they are left out: "
            f"{quoted(surplus)}.",
            DataWarning,
            stacklevel=2,
        )
    padded = np.column_stack([data.Y, np.zeros(len(data), dtype=data.Y.dtype)])
    return replace(
        data, Y=padded[:, [position.get(name, -1) for name in wanted]], label_names=wanted
    )
