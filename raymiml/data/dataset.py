"""`LabeledData`: samples, their labels and their names, whatever file they came from."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data import checks
from raymiml.storage.location import Location

Kind = Literal["bags", "vectors", "pictures"]

_PER_SAMPLE = ("X", "Y", "ids", "instance_ids", "groups", "instance_labels", "_true_Y", "_rows")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorted, with label2 before label10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def numbered_labels(n_labels: int) -> list[str]:
    """The names of labels that came without any."""
    return [f"label{number}" for number in range(1, n_labels + 1)]


@dataclass(frozen=True)
class Origin:
    """What a reader knows of its file.

    columns: which became what. nominal: the columns that became a 0/1 feature per value, each
    called `column=value`. carried: a table of those that are not learned from. other_parts: the
    files that this one names for validation and test.
    """

    columns: dict[str, Any] = field(default_factory=dict)
    nominal: frozenset[str] = frozenset()
    carried: Any = None
    other_parts: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class LabeledData:
    """A data set, checked when it is made.

    X: bags as a list of (n_i, D) arrays, vectors as an (n, D) array, or pictures as paths.
    Y: (n, L) with 1 present, 0 absent and NaN not checked; None for data without labels.
    label_names, feature_names: columns are matched by these wherever both sides have them.
    ids: a name per sample; by default its number, from 1.
    instance_ids: per bag, a name per instance.
    groups: a name per sample; samples that share one are never split apart.
    instance_labels: per bag, the label of each instance or None. Never used for training.
    """

    X: Any
    Y: Any = None
    label_names: Any = None
    feature_names: Any = None
    ids: Any = None
    instance_ids: Any = None
    groups: Any = None
    instance_labels: Any = field(default=None, kw_only=True)
    # Where the data came from, for messages.
    _source: str = field(default="the data", kw_only=True)
    # The file names only the labels that occur in it, so any other label is absent throughout.
    _open_labels: bool = field(default=False, kw_only=True)
    # The labels came without names, so their numbered names must not be used to match them.
    _nameless: bool = field(default=False, kw_only=True)
    # Y before noise was injected. It only measures how pure a selection is.
    _true_Y: Any = field(default=None, kw_only=True)
    _origin: Origin = field(default_factory=Origin, kw_only=True)
    # Per sample, its rows in a table, counted from 1.
    _rows: Any = field(default=None, kw_only=True)
    # While this is X itself, the samples need not be checked again.
    _verified: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        try:
            self._check()
        except InputError as error:
            if self._source == "the data":
                raise
            raise InputError(f"{self._source}: {error}") from None

    def _check(self) -> None:
        is_verified = self.X is self._verified is not None
        self.X = self.X if is_verified else checks.as_sequence(self.X)
        n_samples = self.X.shape[0] if hasattr(self.X, "shape") else len(self.X)
        if n_samples == 0:
            raise InputError("there are no samples.")
        if self.ids is None:
            self.ids = range(1, n_samples + 1)
        self.ids = checks.names(self.ids, n_samples, "ids", "sample", distinct=False)
        self.X = self.X if is_verified else checks.samples(self.X, self.ids)
        if self.feature_names is not None:
            self.feature_names = checks.names(
                self.feature_names, self.n_features, "feature names", "feature"
            )
        if not is_verified:
            checks.finite(self.X, self.ids, self.feature_names)
        if self.groups is not None:
            self.groups = checks.names(self.groups, n_samples, "groups", "sample", distinct=False)
        if self.Y is not None:
            self._check_labels()
        bags = self.X[:, None] if self.kind == "vectors" else self.X
        self.instance_ids = checks.per_instance(self.instance_ids, bags, self.ids, "instance ids")
        self.instance_labels = checks.per_instance(
            self.instance_labels, bags, self.ids, "instance labels"
        )
        # A caller may go on to change X in place, so later copies check it again.
        self._verified = None

    def _check_labels(self) -> None:
        self.Y = checks.label_matrix(self.Y, self.ids)
        numbered = numbered_labels(self.Y.shape[1])
        if not numbered and not self._open_labels:
            raise InputError("Y has no columns. It needs one for each label.")
        given = numbered if self.label_names is None else self.label_names
        names = checks.names(given, len(numbered), "label names", "label")
        if "" in names:
            raise InputError(f"label {names.index('') + 1} has an empty name.")
        self._nameless = self.label_names is None or (self._nameless and names == numbered)
        self.label_names = names

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        labels = "no" if self.Y is None else self.Y.shape[1]
        return f"<LabeledData: {len(self):,} {self.kind}, {labels} labels>"

    @property
    def kind(self) -> Kind:
        if isinstance(self.X, np.ndarray):
            return "vectors"
        return "pictures" if isinstance(self.X[0], str) else "bags"

    @property
    def n_features(self) -> int:
        """The width of an instance or a vector; 0 for pictures."""
        return 0 if self.kind == "pictures" else int(self.X[0].shape[-1])

    def __getitem__(self, rows: Any) -> "LabeledData":
        """The samples picked by a slice, an array of positions or a mask."""
        picked = np.atleast_1d(np.arange(len(self))[rows])

        def take(values: Sequence[Any] | np.ndarray | None) -> Any:
            if values is None:
                return None
            return values[picked] if isinstance(values, np.ndarray) else [values[i] for i in picked]

        taken = {name: take(getattr(self, name)) for name in _PER_SAMPLE}
        return replace(self, **taken, _verified=taken["X"])


def concatenate(parts: Sequence[LabeledData]) -> LabeledData:
    """Aligned parts, one after the other. What any of them lacks is left out."""

    def join(values: list[Any]) -> Any:
        if any(value is None for value in values):
            return None
        is_array = isinstance(values[0], np.ndarray)
        return np.concatenate(values) if is_array else [item for part in values for item in part]

    return replace(parts[0], **{n: join([getattr(p, n) for p in parts]) for n in _PER_SAMPLE})


def as_bags(data: LabeledData) -> list[np.ndarray]:
    """A vector is a bag of one."""
    return list(data.X[:, None]) if data.kind == "vectors" else data.X


def is_nonempty(data: LabeledData) -> np.ndarray:
    """False for each bag without instances."""
    return np.array([data.kind != "bags" or len(sample) > 0 for sample in data.X])


def absolute_paths(data: LabeledData) -> list[str]:
    """Of pictures, for workers that have another working directory."""
    return [Location.of(path).absolute for path in data.X]


def fingerprint(data: LabeledData) -> str:
    """A digest of everything in `data` that can change a split or a model."""
    names = [data.label_names, data.feature_names, data.ids, data.groups]
    return _digest([data.Y] if data.Y is not None else [], [names, sample_digest(data)])


def sample_digest(data: LabeledData) -> str:
    """A digest of the samples alone. Pictures count by their files' names, so they can move."""
    if data.kind == "pictures":
        return _digest(
            [], [os.path.relpath(path, os.path.dirname(data.X[0]) or ".") for path in data.X]
        )
    return _digest(data.X if data.kind == "bags" else [data.X], None)


def _digest(arrays: Sequence[np.ndarray], facts: object) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array, dtype=np.float64).tobytes())
    return digest.hexdigest()
