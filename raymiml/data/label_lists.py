"""Turn lists of label names into a label matrix, and join the spellings of one label."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import did_you_mean, listing, quoted
from raymiml.data.votes.consensus import Annotators, SampleVotes

log = logging.getLogger(__name__)

# The labels present in each sample, or None where none was checked.
NameLists = list[list[str] | None]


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
