"""`Samples`: what a format has decoded, before the builder gives it ids and labels."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raymiml.data import checks
from raymiml.data.dataset import Checked, LabeledData, Origin
from raymiml.data.gaps import filled
from raymiml.data.kinds.arrays import array_kind
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.passes import join, take
from raymiml.data.stored_samples import StoredSamples, split_rows

_PER_SAMPLE = ("X", "ids", "groups", "instance_ids", "instance_labels")


@dataclass(frozen=True)
class Samples:
    """A sample for each row of a table. The fields that `LabeledData` has mean the same here.

    ids, groups: those that the format gives, where no column does.
    origin: what the format knows of its file.
    is_finite: whether bags or vectors are free of gaps. It is None for any other `X`.
    by_id: rows with one id are one sample. `X` is then a matrix with an instance for each row,
        or it stays on storage and has a sample for each id.
    is_blank: marks the bags that are empty because their one row has no features.
    are_bag_files: `X` names a file of features for each bag, or a list of them.
    medians: those of the features of samples that stay on storage.
    """

    X: Any
    feature_names: list[str] | None = None
    ids: Any = None
    groups: Any = None
    instance_ids: Any = None
    instance_labels: Any = None
    origin: Origin = field(default_factory=Origin)
    is_finite: bool | None = None
    by_id: bool = False
    is_blank: np.ndarray | None = None
    are_bag_files: bool = False
    medians: np.ndarray | None = None

    @classmethod
    def of_numbers(
        cls, matrix: np.ndarray, sizes: np.ndarray | None = None, **fields: Any
    ) -> "Samples":
        """Wrap a matrix of floats as vectors, or as bags that have these `sizes`."""
        X = matrix if sizes is None else split_rows(matrix, sizes)
        return cls(X, is_finite=checks.in_range(matrix) if matrix.size else None, **fields)

    @property
    def holds_bags(self) -> bool:
        return self.is_finite is not None and array_kind(self.X).has_instances

    def with_origin(self, **changes: Any) -> "Samples":
        return replace(self, origin=replace(self.origin, **changes))

    def take(self, rows: np.ndarray) -> "Samples":
        def taken(values: Any) -> Any:
            return None if values is None else take(values, rows)

        fields = {name: taken(getattr(self, name)) for name in _PER_SAMPLE}
        own = {name: taken(getattr(self.origin, name)) for name in ("rows", "seconds")}
        return replace(self, **fields).with_origin(**own)

    def with_empty_bags(self, ids: list[str]) -> "Samples":
        """Append a bag without instances for each id. Each is a group of its own."""

        def padded(per_bag: Any) -> Any:
            return per_bag and per_bag + [per_bag[0][:0]] * len(ids)

        if isinstance(self.X, StoredSamples):
            empty = [np.empty((0, self.X.n_features), np.float32)] * len(ids)
            X = StoredSamples.concatenate([self.X, empty])
        else:
            X = padded(self.X)
        fields = {name: padded(getattr(self, name)) for name in ("instance_ids", "instance_labels")}
        fields |= {"X": X, "ids": self.ids + ids, "groups": self.groups and self.groups + ids}
        seconds = join([self.origin.seconds, np.zeros(len(ids))])
        return replace(self, **fields).with_origin(rows=padded(self.origin.rows), seconds=seconds)

    def as_data(self, labels: LabelMatrix | None, accepts_gaps: bool) -> LabeledData:
        """Check the samples, and make a data set of them. Gaps that are accepted stay NaN."""
        fields, origin = {name: getattr(self, name) for name in _PER_SAMPLE}, self.origin
        has_gaps = self.is_finite is False and accepts_gaps
        if self.is_finite or has_gaps:
            fields["X"] = Checked(self.X)
        if labels:
            names = None if labels.is_unnamed else labels.names
            fields |= {"Y": labels.Y, "label_names": names, "weights": labels.weights}
            origin = replace(origin, has_open_labels=labels.is_open, unlisted=labels.unlisted)
            origin = replace(origin, annotators=labels.annotators, votes=labels.votes)
        data = LabeledData(**fields, feature_names=self.feature_names, origin=origin)
        if has_gaps:
            # A copy without the gaps refuses whatever else is not finite.
            replace(data, X=filled(np.zeros(data.n_features), data.X))
        return data
