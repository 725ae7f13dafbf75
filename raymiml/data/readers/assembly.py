"""Put what a reader found together as `LabeledData`, with the keywords that all formats share."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.core.errors import GapError, warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data import checks
from raymiml.data.dataset import LabeledData, Origin, kind_of
from raymiml.data.gaps import filled, medians_of
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.numbered_columns import numbered_places
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.options import MARK_OF, ReadOptions

log = logging.getLogger(__name__)


def assemble(
    X: Any, labels: LabelMatrix | None, origin: Origin, options: ReadOptions, **fields: Any
) -> LabeledData:
    """Build a data set, with -1 in its labels and NaN in its features read as the keywords say."""
    if labels and labels.names:
        origin, label_fields = labels_as_fields(labels, origin, options)
        fields |= label_fields
    try:
        return LabeledData(X, **fields, origin=origin)
    except GapError:
        if not options.accepts_gaps:
            raise
    return with_gaps_mended(X, origin, options, **fields)


def labels_as_fields(
    labels: LabelMatrix, origin: Origin, options: ReadOptions
) -> tuple[Origin, dict[str, Any]]:
    """Give the origin and the other fields of a data set that has these labels."""
    fields = {
        "Y": without_minus_one(labels.Y, origin.source, options),
        "label_names": None if labels.is_unnamed else labels.names,
        "weights": labels.weights,
    }
    origin = replace(origin, has_open_labels=labels.is_open, unlisted=labels.unlisted)
    return replace(origin, annotators=labels.annotators, votes=labels.votes), fields


def without_minus_one(Y: np.ndarray, source: object, options: ReadOptions) -> np.ndarray:
    """Replace -1 with what it means. It is absent, unless 0 says that."""
    if not (is_minus_one := Y == -1).any():
        return Y
    if options.minus_one is None and (Y == 0).any():
        readings = [Reading(f"-1 as {meaning}", {"minus_one": meaning}) for meaning in MARK_OF]
        problem = f"{source}: the labels hold both 0 and -1, so -1 may mean not checked."
        raise ambiguity(problem, readings[::-1], options)
    return np.where(is_minus_one, np.float32(MARK_OF[options.minus_one or "absent"]), Y)


def with_gaps_mended(X: Any, origin: Origin, options: ReadOptions, **fields: Any) -> LabeledData:
    """Build a data set of bags or vectors that hold NaN, and fill or drop what has gaps."""
    is_matrix = isinstance(X, np.ndarray) and X.ndim == 2
    given = [checks.as_floats(sample, origin.source) for sample in ([X] if is_matrix else X)]
    masks = [np.isnan(matrix) for matrix in given]
    zeroed = [np.where(mask, 0, matrix) for matrix, mask in zip(given, masks, strict=True)]
    fields.pop("_verified", None)
    data = LabeledData(zeroed[0] if is_matrix else zeroed, **fields, origin=origin)
    matrices = kind_of(data).matrices(data.X)
    masks = [mask.reshape(matrix.shape) for mask, matrix in zip(masks, matrices, strict=True)]
    is_gap = np.concatenate(masks)
    names = data.feature_names or [str(n) for n in range(1, data.n_features + 1)]
    found = f"{counted(is_gap.sum(), 'gap')} in {quoted(np.array(names)[is_gap.any(axis=0)])}"
    if options.gaps == "drop":
        n_rows = counted(is_gap.any(axis=1).sum(), "row")
        warn_of_data(f"{origin.source}: {n_rows} left out, for {found}.")
        return keep_rows(data, [~mask.any(axis=1) for mask in masks])
    matrices = [np.where(mask, np.nan, own) for own, mask in zip(matrices, masks, strict=True)]
    medians = fill_values(np.concatenate(matrices), data.feature_names, options)
    log.info("%s: %s filled with the feature's median.", origin.source, found)
    with_gaps = matrices if kind_of(data).has_instances else matrices[0]
    origin = replace(data.origin, with_gaps=None if options.samples_only else with_gaps)
    return replace(data, X=filled(medians, with_gaps), origin=origin)


def fill_values(values: np.ndarray, names: list[str] | None, options: ReadOptions) -> np.ndarray:
    """Give each feature's median in training, or else among these values, or else 0."""
    medians = medians_of(values)
    if not options.training_medians:
        return medians
    trained = options.training_medians()
    if not (names and options.expected_features):
        places = numbered_places(names or ()) or slice(None)
        return trained[places] if len(trained) == len(medians) else medians
    by_name = dict(zip(map(str.lower, options.expected_features), trained, strict=True))
    pairs = zip(names, medians, strict=True)
    return np.array([by_name.get(name.lower(), own) for name, own in pairs])


def keep_rows(data: LabeledData, keep: list[np.ndarray]) -> LabeledData:
    """Keep the marked vectors, or the marked instances of each bag."""
    if not kind_of(data).has_instances:
        return data[keep[0]]

    def kept(per_bag: Any) -> Any:
        return per_bag and [np.asarray(a)[mask] for a, mask in zip(per_bag, keep, strict=True)]

    fields = {name: kept(getattr(data, name)) for name in ("X", "instance_ids", "instance_labels")}
    return replace(data, **fields, origin=replace(data.origin, rows=kept(data.origin.rows)))
