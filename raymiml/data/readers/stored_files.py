"""What shards and the files of bags share: they are compared with each other, and loaded late."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import mode
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError, counted, quoted
from raymiml.data.align import take_columns
from raymiml.data.dataset import LabeledData, as_bags, bag_sizes, kind_of
from raymiml.data.passes import InstanceColumns
from raymiml.storage.location import Location
from raymiml.storage.prefetch import in_memory

Key = TypeVar("Key", bound=Hashable)


class SampleFile(NamedTuple):
    """A file's absolute path or URI, its name in messages, and its digest once it is checked.

    partitions: the keys and values of its folders, such as site=north.
    block: if this is no file, but a block of a Ray Dataset, the reference to that.
    """

    reference: str
    shown: str
    digest: str = ""
    partitions: tuple[tuple[str, str], ...] = ()
    block: Any = None

    def fetch(self) -> tuple[Location, str]:
        """Read the file with one request, and give it with the digest of its content."""
        try:
            content = Location.of(self.reference).read_bytes()
        except FileNotFoundError:
            raise InputError(
                f"{self.shown}: there is no such file where it is read. On a cluster, put the "
                "files at a URI such as s3://..., or in a folder that every node mounts."
            ) from None
        digest = hashlib.sha256(content).hexdigest()
        if self.digest not in ("", digest):
            raise InputError(f"{self.shown}: this file has changed since it was first read.")
        return replace(in_memory(content, self.reference), shown=self.shown), digest


@dataclass(frozen=True, eq=False)
class StoredFile:
    """The samples of one file, as a `SampleSource` that gives them the data set's features.

    parts: the file, and then any others that each begin with more rows of its last bag.
    has_columns: whether the file may say more of its instances than their features.
    """

    parts: list[SampleFile]
    read: Callable[[SampleFile], LabeledData]
    n_samples: int
    feature_names: list[str] | None
    n_features: int
    has_columns: bool = False

    @property
    def files(self) -> list[str]:
        return [part.reference for part in self.parts if part.reference]

    def load(self, rows: np.ndarray) -> np.ndarray:
        first, *later = self._read_parts(rows)
        if not (later or kind_of(first).has_instances):
            return self._in_order(first.X[rows], first)
        if not later:
            return self._in_order(_take([first.X], rows), first)
        parts = [(as_bags(first), first), *((as_bags(part)[:1], part) for part in later)]
        return _take([[self._in_order(bag, part) for bag in bags] for bags, part in parts], rows)

    def describe(self, rows: np.ndarray) -> InstanceColumns | None:
        if not self.has_columns:
            return None
        parts = self._read_parts(rows)
        ids = [p.instance_ids or [np.arange(size) + 1 for size in bag_sizes(p)] for p in parts]
        if parts[0].origin.carried is None:
            return InstanceColumns(_take(ids, rows), None)
        tables = [part.origin.carried for part in parts]
        starts = zip(parts, accumulate(map(len, tables), initial=-1), strict=False)
        taken = _take([[own + start for own in part.origin.rows] for part, start in starts], rows)
        carried = pa.concat_tables(tables, promote_options="permissive").take(taken)
        return InstanceColumns(_take(ids, rows), carried)

    def _read_parts(self, rows: np.ndarray) -> list[LabeledData]:
        return list(map(self.read, self.parts if self.n_samples - 1 in rows else self.parts[:1]))

    def _in_order(self, values: np.ndarray, part: LabeledData) -> np.ndarray:
        return in_order(values, part.feature_names, self.feature_names, self.n_features)


def _take(by_file: list[list[np.ndarray]], rows: np.ndarray) -> np.ndarray:
    """Join some bags of the first file, whose last goes on with the first of each other file."""
    own, *later = by_file
    bags = [*own[:-1], np.concatenate([own[-1], *(other[0] for other in later)])]
    return np.concatenate([bags[row] for row in rows.tolist()])


def in_order(
    values: np.ndarray, own: list[str] | None, names: list[str] | None, n_features: int
) -> np.ndarray:
    """Put a file's `own` features in the order of `names`. One that it lacks is 0."""
    if own and names and own != names:
        place = {name: column for column, name in enumerate(own)}
        return take_columns(np.array([place.get(name, -1) for name in names]), values)
    return values if len(values) else np.empty((0, n_features), values.dtype)


def odd_ones(traits: Mapping[Key, Mapping[str, Any]], most: str) -> dict[Key, str]:
    """Say in which trait each file differs from `most` others, if in any. The first one counts.

    A trait is a number of features, a set of names or a word, or None if the file does not show it.
    """
    faults: dict[Key, str] = {}
    for what in next(iter(traits.values()), ()):
        known = {file: own[what] for file, own in traits.items() if own[what] is not None}
        usual = mode([*known.values()] or [None])
        for file in (file for file, own in known.items() if own != usual and file not in faults):
            if isinstance(own := known[file], int):
                faults[file] = f"it has {counted(own, 'feature')}, and {most} have {usual:,}."
            elif isinstance(own, str):
                faults[file] = f"it holds {own}, and {most} hold {usual}."
            elif lacking := sorted(usual - own):
                faults[file] = f"it lacks the {what} {quoted(lacking, 5)}, which {most} have."
            else:
                surplus = quoted(sorted(own - usual), 5)
                faults[file] = f"it has the {what} {surplus}, which {most} lack."
    return faults
