"""Make a label matrix of lists of names or of a class per sample, and join spellings of a label."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError, did_you_mean, listing, quoted
from raymiml.data.votes.consensus import Annotators, SampleVotes

log = logging.getLogger(__name__)

# The labels present in each sample, or None where none was checked.
NameLists = list[list[str] | None]

_NEGATIVE_WORDS = frozenset(
    {"absent", "background", "benign", "control", "false", "healthy", "negative", "neg"}
    | {"no", "non", "none", "normal", "not", "other"}
)


class LabelMatrix(NamedTuple):
    """An (n_rows, n_labels) matrix of labels, with their names.

    is_open: the names were not declared, and are merely those that occur.
    is_unnamed: the names are made up.
    unlisted: the mark of a label that the file does not name.
    weights, annotators, votes: how sure each mark is, who voted, and each row's votes, if Y is
        their consensus.
    """

    Y: np.ndarray
    names: list[str]
    is_open: bool = False
    is_unnamed: bool = False
    unlisted: float = 0
    weights: np.ndarray | None = None
    annotators: Annotators | None = None
    votes: Sequence[SampleVotes | None] | None = None


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names so that label2 comes before label10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def numbered_labels(n_labels: int) -> list[str]:
    """Make up names for labels that came without any."""
    return [f"label{number}" for number in range(1, n_labels + 1)]


def from_lists(lists: NameLists, source: object, declared: Sequence[str] = ()) -> LabelMatrix:
    """Build the label matrix from a list of names per row."""
    listed = {label for row in lists for label in row or ()}
    names = list(declared) or in_natural_order(listed)
    if unknown := sorted(listed.difference(names)):
        raise InputError(
            f'{source}: "{unknown[0]}" is not a declared label. {did_you_mean(unknown[0], names)}'
        )
    limits.require_numbers(len(lists) * len(names), source)
    position = {name: column for column, name in enumerate(names)}
    Y = np.zeros((len(lists), len(names)), dtype=np.float32)
    for row, labels in enumerate(lists):
        if labels is None:
            Y[row] = np.nan
        else:
            Y[row, [position[label] for label in labels]] = 1
    return LabelMatrix(Y, names, not declared)


def as_name_lists(Y: Any) -> NameLists | None:
    """Give a caller's `Y` as lists of names, or None if it does not list names per sample."""
    is_numeric = getattr(getattr(Y, "dtype", None), "kind", "O") not in "OU"
    if is_numeric or hasattr(Y, "columns") or not hasattr(Y, "__len__") or isinstance(Y, str):
        return None
    lists: NameLists = []
    for row in Y:
        if row is None or (isinstance(row, float) and np.isnan(row)):
            lists.append(None)
        elif isinstance(row, list | tuple | set | frozenset | np.ndarray) and all(
            isinstance(name, str) for name in row
        ):
            lists.append([str(name).strip() for name in row])
        else:
            return None
    names = {name for row in lists for name in row or ()}
    is_rectangular = len({len(row or ()) for row in lists}) == 1
    are_marks = all(re.fullmatch(r"(?i)[-+]?[01](\.0*)?|nan", name) for name in names)
    return None if is_rectangular and are_marks and names else lists


def spelling_key(name: str) -> str:
    """Give what the spellings of a label share, if they differ only in case or spacing.

    An accent may also be stored apart from its letter, as macOS does in the names of files.
    """
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def join_spellings(
    Y: np.ndarray, names: list[str], source: object
) -> tuple[np.ndarray, list[str], dict[str, np.ndarray]]:
    """Make one label of each label's spellings, and call it by the commonest.

    Returns the new Y and names, and the column that each joined spelling had.
    """
    groups = defaultdict(list)
    for column, name in enumerate(names):
        groups[spelling_key(name)].append(column)
    if len(groups) == len(names):
        return Y, names, {}
    counts, Y = (Y == 1).sum(axis=0), Y.copy()
    spellings: dict[str, np.ndarray] = {}
    kept, notes = [], []
    for group in groups.values():
        first, *others = sorted(group, key=lambda n: (-counts[n], len(names[n])))
        kept.append(first)
        if others:
            spellings |= {names[column]: Y[:, column].copy() for column in group}
            notes.append(f'{quoted(names[column] for column in others)} as "{names[first]}"')
            Y[:, first] = np.fmax.reduce(Y[:, group], axis=1)
    log.info("%s: labels that differ only in case or spacing are one: %s.", source, listing(notes))
    return Y[:, sorted(kept)], [names[column] for column in sorted(kept)], spellings


class ClassLabels(NamedTuple):
    """An (n_samples, n_classes) label matrix, and the values that its columns stand for."""

    Y: np.ndarray
    classes: list[Any]

    @property
    def names(self) -> list[str]:
        return [str(int(c)) if isinstance(c, float) else str(c) for c in self.classes]

    def names_from(self, name_of: Mapping[Any, str]) -> list[str]:
        """Give each class the label's name that training gave it, or else its own."""
        return [name_of.get(*pair) for pair in zip(self.classes, self.names, strict=True)]

    def in_order_of(self, label_names: Sequence[str] | None) -> "ClassLabels":
        """Give classes that are texts a column per name. Numbers take the names in their order."""
        if label_names is None or not isinstance(self.classes[0], str):
            return self
        names = [str(name) for name in label_names]
        if unknown := [value for value in self.classes if value not in names]:
            raise InputError(
                f"y has classes that label_names lacks: {quoted(unknown)}. Add them, or leave "
                "label_names out."
            )
        never = np.where(np.isnan(self.Y[:, 0]), self.Y[:, 0], 0)
        columns = dict(zip(self.classes, self.Y.T, strict=True))
        return ClassLabels(np.column_stack([columns.get(name, never) for name in names]), names)


def as_classes(y: Any, includes_marks: bool = False) -> ClassLabels | None:
    """Convert a flat `y` of texts or whole numbers, or give None for any other.

    None and NaN are not checked. 0 and 1, or -1 and 1, are one label's marks, unless
    `includes_marks`.
    """
    if isinstance(y, str) or not (isinstance(y, Sequence) or getattr(y, "ndim", 0) == 1):
        return None
    if hasattr(y, "isna"):
        y = [None if is_gap else value for value, is_gap in zip(y, y.isna(), strict=True)]
    values = y.tolist() if hasattr(y, "tolist") else y
    if not all(v is None or isinstance(v, str | Real | np.bool_) for v in values):
        return None
    values = [v.item() if isinstance(v, np.generic) else v for v in values]
    found = {value for value in values if value is not None and value == value}
    texts = {value for value in found if isinstance(value, str)}
    if not found or any(value % 1 for value in found - texts):
        return None
    if not includes_marks and _are_marks(found):
        return None
    if texts and texts != found:
        raise InputError(
            f'y has both texts and numbers, such as "{min(texts)}" and {min(found - texts)}. '
            "Give all classes in one form, and None for a sample that was not checked."
        )
    column = {value: number for number, value in enumerate(sorted(found))}
    numbers = np.array([column.get(value, -1) for value in values])[:, None]
    Y = np.where(numbers < 0, np.nan, numbers == np.arange(len(column)))
    return ClassLabels(Y.astype(np.float32), list(column))


def _are_marks(values: set[Any]) -> bool:
    try:
        numbers = {number for number in map(float, values) if number == number}
    except ValueError:
        return False
    return numbers <= {0, 1} or numbers <= {-1, 1}


def positive_class(names: Sequence[str]) -> int:
    """Pick the class that sensitivity is about: the last, unless only it has a negative's name."""
    keys = [spelling_key(name).replace("-", " ").replace("_", " ").split() for name in names]
    is_negative = [bool(words) and words[0] in _NEGATIVE_WORDS for words in keys]
    return 0 if is_negative == [False, True] else len(names) - 1


def not_one_class(Y: np.ndarray) -> np.ndarray:
    """List the samples that have several labels, or for which every label is absent."""
    return np.flatnonzero(((Y == 1).sum(axis=1) > 1) | (Y == 0).all(axis=1))


def with_others_absent(marks: np.ndarray) -> np.ndarray:
    """Mark a sample's unchecked classes as absent, if one class is present."""
    return np.where(np.isnan(marks) & (marks == 1).any(axis=1, keepdims=True), 0, marks)
