"""`LabeledData`: samples, their labels and their names, whatever file they came from."""

import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError, counted
from raymiml.data import checks
from raymiml.data.encoding import Encoding
from raymiml.data.kinds import check_samples
from raymiml.data.kinds.arrays import array_kind
from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.label_lists import (
    as_classes,
    as_name_lists,
    from_lists,
    join_spellings,
    numbered_labels,
)
from raymiml.data.passes import StoredSamples, batch_rows, join, split_rows, take
from raymiml.data.votes.consensus import Annotators, SampleVotes

# The source of data that was made in Python.
IN_MEMORY = "the data"

_PER_SAMPLE = ("Y", "ids", "instance_ids", "groups", "instance_labels", "trusted", "weights")
_PER_SAMPLE_OF_ORIGIN = (
    *("clean_Y", "copy_keys", "whole_keys", "with_gaps", "votes", "seconds"),
    *("rows", "problems"),
)


class SplitColumn(NamedTuple):
    """A column that bears on a split, with its text for each sample, which may be empty."""

    name: str
    values: np.ndarray

    @property
    def distinct(self) -> set[str]:
        return set(self.values) - {""}

    @property
    def repeats(self) -> bool:
        return bool(len(self.distinct) < np.count_nonzero(self.values))


@dataclass(frozen=True, eq=False)
class Checked:
    """An `X` that needs no check. A reader or an encoder wraps its bags or vectors in this."""

    X: Any
    kind: SampleKind | None = None


@dataclass(frozen=True)
class Origin:
    """Where a data set came from, and what its reader knows of that file.

    source: the file's name, for messages.
    columns: which of the file's columns took which role.
    nominal: the columns that became a 0/1 feature per value, each called `column=value`.
    carried: a table of the columns that are not learned from.
    other_parts: the files that this one names for validation and test.
    has_open_labels: the file names only the labels that occur in it, so any other is absent.
    unlisted: what such another label is instead, if not absent.
    spellings: the column of Y that each spelling had, of the labels that had several.
    inferred_options: the reader's keywords that this file's content settled.
    labels_hint: how to give the labels, if none were found.
    has_sparse_features: the file leaves out zeros, so a feature that it lacks is 0.
    were_files_searched: the samples' files were not where the list says.
    has_unnamed_labels: the labels' names are made up, and must not be used to match them.
    has_numbered_features: the features are a data frame's columns 0, 1, 2 and so on.
    rows: per sample, its rows in a table or in `carried`, counted from 1.
    clean_Y: the labels from before noise was injected. They only measure a selection's purity.
    split_columns: those that give each sample's person, site or part, by these roles.
    group_role: the one of those that is the groups, if no option or column `group` gave any.
    copy_keys: per sample, a number that only its copies share. A run or a fit sets them.
    whole_keys: per sample, the content key of the one that it is a checked part of, or 0.
    with_gaps: the samples with NaN where a gap was filled, so that a run can fill it otherwise.
    encoder_key: of the encoder whose bags these are, if they were encoded in this run.
    encoding: how an encoder made these features, if that is known.
    backgrounds: the generated bags that a fit on these encoded samples adds.
    seconds: per encoded recording, its length. A generated one has 0.
    problems: per sample of a file to predict, why it could not be read, or an empty text.
    classes: the value that each label stands for, if Y was given as a class per sample.
    annotators: who cast the whole file's votes, if its labels are their consensus.
    votes: per sample, its votes or None. A fit finds their consensus again, without held-out ones.
    """

    source: str = IN_MEMORY
    columns: dict[str, Any] = field(default_factory=dict)
    nominal: frozenset[str] = frozenset()
    carried: Any = None
    other_parts: dict[str, str] = field(default_factory=dict)
    has_open_labels: bool = False
    unlisted: float = 0
    spellings: dict[str, np.ndarray] = field(default_factory=dict)
    inferred_options: dict[str, Any] = field(default_factory=dict)
    labels_hint: str = ""
    has_sparse_features: bool = False
    were_files_searched: bool = False
    has_unnamed_labels: bool = False
    has_numbered_features: bool = False
    rows: Any = None
    clean_Y: Any = None
    split_columns: dict[str, SplitColumn] = field(default_factory=dict)
    group_role: str | None = None
    copy_keys: Any = None
    whole_keys: Any = None
    with_gaps: Any = None
    annotators: Annotators | None = None
    votes: Sequence[SampleVotes | None] | None = field(default=None, repr=False)
    encoder_key: str | None = None
    encoding: Encoding | None = None
    backgrounds: Sequence[np.ndarray] = field(default=(), repr=False)
    seconds: Any = None
    problems: Any = None
    classes: list[Any] | None = None


@dataclass(eq=False, repr=False)
class LabeledData:
    """Samples with their labels and names, checked when they are put together.

    Parameters
    ----------
    X : list of arrays, array of shape (n_samples, n_features), list of paths, or Texts
        Bags, each of shape (n_instances, n_features); vectors; pictures or recordings; or texts.
        A picture may also be a PIL image, a (height, width, 3) uint8 array, or a file's bytes.
    Y : array of shape (n_samples, n_labels), or list of lists of str, optional
        1 for present, 0 or -1 for absent, and NaN for not checked. Or the names of each sample's
        labels, or its one class, with None for a sample that was not checked.
    label_names, feature_names : list of str, optional
        Columns are matched by these wherever both sides have them.
    ids : list of str, optional
        A name per sample. By default it is the sample's number, from 1. Without `groups`,
        samples that share an id are never split apart.
    instance_ids : list of lists, optional
        Per bag, a name for each instance.
    groups : list of str, optional
        A name per sample. Samples that share one are never split apart.
    instance_labels : list of lists, optional
        Per bag, the label of each instance or None. They are never used for training.
    trusted : array of shape (n_samples, n_labels), optional
        An expert's answers, which override `Y`: 1 or 0, and NaN where no expert looked.
    weights : array of shape (n_samples, n_labels), optional
        How sure each label in `Y` is, from 0 for a toss-up to 1. Votes are read into these.
    origin : Origin, optional
        Set by `read_dataset`: the file that the data came from. Its fields are internal.

    Examples
    --------
    >>> from raymiml import LabeledData
    >>> bags = [[[0.1, 0.2], [3.0, 1.0]], [[0.2, 0.1]], [[2.9, 1.2]]]
    >>> data = LabeledData(bags, [[1, 1], [1, 0], [0, 1]], label_names=["owl", "wren"])
    >>> data
    <LabeledData: 3 bags, 2 labels>
    >>> data[1:].ids
    ['2', '3']
    """

    X: Any
    Y: Any = None
    label_names: Any = None
    feature_names: Any = None
    ids: Any = None
    instance_ids: Any = None
    groups: Any = None
    instance_labels: Any = field(default=None, kw_only=True)
    trusted: Any = field(default=None, kw_only=True)
    weights: Any = field(default=None, kw_only=True)
    origin: Origin = field(default_factory=Origin, kw_only=True)
    # `dataclasses.replace` hands this on, so a copy checks its samples only if they are others.
    _samples: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        try:
            self._check()
        except InputError as error:
            if self.origin.source == IN_MEMORY:
                raise
            raise type(error)(f"{self.origin.source}: {error}") from None

    def _check(self) -> None:
        if isinstance(self.X, StoredSamples | Checked):
            self.X = self.X.X if isinstance(self.X, Checked) else self.X
            self._samples = Checked(self.X, array_kind(self.X))
        is_new = self._samples is None or self._samples.X is not self.X
        self.X = checks.as_sequence(self.X) if is_new else self.X
        if (n_samples := len(self.X)) == 0:
            raise InputError("there are no samples.")
        ids = range(1, n_samples + 1) if self.ids is None else self.ids
        self.ids = checks.as_names(ids, n_samples, "ids", "sample", distinct=False)
        if is_new:
            self._samples = Checked(*check_samples(self.X, self.ids))
            self.X = self._samples.X
        if (names := self.feature_names) is not None:
            self.feature_names = checks.as_names(names, self.n_features, "feature names", "feature")
        if is_new and not all(map(checks.in_range, kind_of(self).matrices(self.X))):
            checks.require_finite(self.X, self.ids, self.feature_names)
        if self.groups is not None:
            self.groups = checks.as_names(self.groups, n_samples, "groups", "sample", False)
        if self.Y is not None:
            self._check_labels()
            if self.trusted is not None:
                self.trusted = checks.as_trusted(self.trusted, self.Y.shape, self.ids)
            if self.weights is not None:
                self.weights = checks.as_weights(self.weights, self.Y.shape)
        if self.instance_ids is not None or self.instance_labels is not None:
            check = partial(checks.per_instance, sizes=bag_sizes(self), ids=self.ids)
            self.instance_ids = check(self.instance_ids, what="instance ids")
            self.instance_labels = check(self.instance_labels, what="instance labels")

    def _check_labels(self) -> None:
        if found := as_classes(self.Y):
            found = found.in_order_of(self.label_names)
            self.Y = found.Y
            self.origin = replace(self.origin, classes=found.classes, has_open_labels=True)
            self.label_names = found.names if self.label_names is None else self.label_names
        elif (lists := as_name_lists(self.Y)) is not None and (any(lists) or None not in lists):
            declared = () if self.label_names is None else list(self.label_names)
            self.Y, self.label_names, is_open, *_ = from_lists(lists, "Y", declared)
            self.origin = replace(self.origin, has_open_labels=is_open)
        # The labels of stored samples are most of what the driver holds, so copies share them.
        self.Y = checks.as_label_matrix(self.Y, self.ids, copy=not is_on_storage(self))
        numbered = numbered_labels(self.Y.shape[1])
        if not numbered and not self.origin.has_open_labels:
            raise InputError("Y has no columns. It needs one for each label.")
        given = numbered if self.label_names is None else self.label_names
        names = checks.as_names(given, len(numbered), "label names", "label")
        if "" in names:
            raise InputError(f"label {names.index('') + 1} has an empty name.")
        unnamed = self.label_names is None or (self.origin.has_unnamed_labels and names == numbered)
        self.label_names, self.origin = names, replace(self.origin, has_unnamed_labels=unnamed)
        if self.origin.has_open_labels and not (self.origin.spellings or self.origin.classes):
            self.Y, self.label_names, spellings = join_spellings(self.Y, names, self.origin.source)
            self.origin = replace(self.origin, spellings=spellings)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        labels = "no" if self.Y is None else self.Y.shape[1]
        return f"<LabeledData: {len(self):,} {self.kind}, {labels} labels>"

    @property
    def kind(self) -> str:
        """The kind of the samples: "bags", "vectors", "pictures", "recordings" or "texts"."""
        return kind_of(self).name

    @property
    def n_features(self) -> int:
        """The width of an instance or a vector; 0 for the other kinds."""
        return kind_of(self).n_features(self.X)

    def __getitem__(self, rows: Any) -> "LabeledData":
        """Take the samples that a slice, an array of positions or a mask picks."""
        picked = np.atleast_1d(np.arange(len(self))[rows])
        if not len(picked):
            source = "" if self.origin.source == IN_MEMORY else f"{self.origin.source}: "
            raise InputError(f"{source}there are no samples.")
        part, origin = copy(self), self.origin
        for name in ("X", *_PER_SAMPLE):
            setattr(part, name, take(getattr(self, name), picked))
        part._samples = Checked(part.X, kind_of(self))  # noqa: SLF001
        columns = origin.split_columns.items()
        part.origin = replace(
            origin,
            **{name: take(getattr(origin, name), picked) for name in _PER_SAMPLE_OF_ORIGIN},
            spellings={name: take(y, picked) for name, y in origin.spellings.items()},
            split_columns={role: c._replace(values=take(c.values, picked)) for role, c in columns},
        )
        return part


def kind_of(data: LabeledData) -> SampleKind:
    return data._samples.kind  # noqa: SLF001


def concatenate(parts: Sequence[LabeledData]) -> LabeledData:
    """Join aligned data sets, one after the other. What any of them lacks is left out.

    Trusted marks and weights are filled in instead. So are groups, if the first has them: each
    sample that has none is a group by its id.
    """

    def joined(name: str, missing: Callable[[LabeledData], Any] = lambda part: None) -> Any:
        pairs = [(attrgetter(name)(part), part) for part in parts]
        if all(own is None for own, _ in pairs):
            return None
        return join([missing(part) if own is None else own for own, part in pairs])

    fields = {name: joined(name) for name in ("X", *_PER_SAMPLE)}
    fields["trusted"] = joined("trusted", lambda part: np.full(part.Y.shape, np.nan))
    fields["weights"] = joined("weights", lambda part: np.ones(part.Y.shape))
    if parts[0].groups:
        fields["groups"] = joined("groups", lambda p: [f"{p.origin.source}: {n}" for n in p.ids])
    own = {name: joined(f"origin.{name}") for name in ("clean_Y", "copy_keys", "seconds")}
    own["with_gaps"] = joined("origin.with_gaps", lambda part: part.X)
    own["whole_keys"] = joined("origin.whole_keys", lambda part: np.zeros(len(part), np.uint64))
    own["votes"] = joined("origin.votes", lambda part: [None] * len(part))
    own |= {"rows": None, "problems": None, "spellings": {}, "split_columns": {}}
    origin = replace(parts[0].origin, **own, has_open_labels=False)
    return replace(parts[0], **fields, origin=origin)


def as_read(data: LabeledData) -> Any:
    """Give the samples with their gaps, if they had any."""
    return data.X if data.origin.with_gaps is None else data.origin.with_gaps


def with_samples(data: LabeledData, convert: Callable[[Any], Any], **changes: Any) -> LabeledData:
    """Rearrange the samples, and likewise their copy with gaps."""
    origin = data.origin
    if origin.with_gaps is not None:
        origin = replace(origin, with_gaps=convert(origin.with_gaps))
    return replace(data, X=convert(data.X), origin=origin, **changes)


def as_bags(data: LabeledData) -> Any:
    """List the samples as bags. A vector is a bag of one. Those on storage stay there."""
    if is_on_storage(data):
        return replace(data.X, has_instances=True)
    return list(data.X[:, None] if isinstance(data.X, np.ndarray) else data.X)


def is_on_storage(data: LabeledData) -> bool:
    """Tell whether the samples are bags or vectors that are loaded only where work runs."""
    return isinstance(data.X, StoredSamples)


def pieces(data: LabeledData) -> Iterator[tuple[np.ndarray, LabeledData]]:
    """Yield the positions and the samples of each piece that may be `loaded` at once.

    Samples on storage go by their files, and those in memory are one piece.
    """
    if is_on_storage(data):
        return ((rows, data[rows]) for rows in batch_rows(data.X))
    return iter([(np.arange(len(data)), data)])


def loaded(data: LabeledData, with_instance_columns: bool = False) -> LabeledData:
    """Load stored bags or vectors, and if asked their instances' ids and carried columns."""
    if not is_on_storage(data):
        return data
    X, changes = data.X.load(), dict[str, Any]()
    if with_instance_columns and any(described := data.X.describe()):
        pairs = list(zip(described, data.X.sizes, strict=True))
        changes["instance_ids"] = [own.ids if own else np.arange(size) + 1 for own, size in pairs]
        if all(own and own.carried is not None for own in described):
            tables = [own.carried for own in described]
            carried = pa.concat_tables(tables, promote_options="permissive")
            rows = split_rows(np.arange(len(carried)) + 1, data.X.sizes)
            changes["origin"] = replace(data.origin, carried=carried, rows=rows)
    return replace(data, X=Checked(X), **changes)


def is_from_files(data: LabeledData) -> bool:
    """Tell whether each sample is a file, or was read from one of its own."""
    return kind_of(data).is_file or "path" in data.origin.columns


def has_row_numbers(data: LabeledData) -> bool:
    """Tell whether the ids only count the samples, and so mean nothing in another data set."""
    counts = all(name == str(number) for number, name in enumerate(data.ids, start=1))
    return counts and "id" not in data.origin.columns


def bag_sizes(data: LabeledData) -> np.ndarray:
    """Count each sample's instances. A sample that is no bag counts as one."""
    return kind_of(data).bag_sizes(data.X)


def is_nonempty(data: LabeledData) -> np.ndarray:
    """Mark the samples that are not bags without instances."""
    return bag_sizes(data) > 0


def require_loadable(parts: Sequence[LabeledData]) -> dict[str, str]:
    """Refuse data whose samples are files, if any cannot be loaded, and name them all.

    Returns the digest of each file's content, by its reference.
    """
    kind = kind_of(parts[0])
    pairs = (pair for part in parts for pair in zip(part.X, part.ids, strict=True))
    files = dict(pairs) if kind.is_file else {}
    check = kind.check_loading(list(files))
    digests, errors = check.digests, check.errors
    if any(isinstance(file, bytes) for file in check.problems):
        errors = [f'sample "{files[file]}", {problem}' for file, problem in check.problems.items()]
    are_sentences = errors and all(
        isinstance(file, str) and " " in file and not os.path.splitext(file)[1][1:].isalnum()
        for file in files
    )
    hint = "\nA list of strings means paths. Give texts as Texts([...])." if are_sentences else ""
    if len(errors) == len(files) > 10:
        raise InputError(
            f"None of the {len(files):,} {kind.name} can be read. If they are not in or below the "
            f"list's own folder, name theirs with --root. The first is {errors[0]}{hint}"
        )
    if errors:
        raise InputError(
            f"{len(errors):,} of {counted(len(files), kind.noun)} cannot be read. Replace them, "
            "or take them off the list:\n  " + "\n  ".join(errors) + hint
        )
    return digests


def fingerprint(data: LabeledData) -> str:
    """Digest everything in `data` that can change a split or a model."""
    names = [data.label_names, data.feature_names, data.ids, data.groups]
    arrays = [array for array in (data.Y, data.trusted, data.weights) if array is not None]
    return digest(arrays, [names, kind_of(data).fingerprint(data.X)])
