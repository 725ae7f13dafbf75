"""Rows that belong to the same bag, wherever they stand in a file."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError

_OR_NAME = "If that column is no label, name the labels with --labels."

RowPlace = Callable[[int], object]


class Owners(NamedTuple):
    """of_row: each row's sample. order: the rows, sample after sample. starts: within `order`."""

    of_row: np.ndarray
    ids: list[str]
    order: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, of_row: np.ndarray, ids: list[str]) -> "Owners":
        sizes = np.bincount(of_row)
        return cls(of_row, ids, np.argsort(of_row, kind="stable"), np.cumsum(sizes) - sizes)

    def split(self, ordered: np.ndarray) -> list[np.ndarray]:
        edges = [*self.starts.tolist(), len(ordered)]
        return [ordered[start:end] for start, end in pairwise(edges)]

    def per_sample(
        self, values: np.ndarray, names: list[str], place: RowPlace, hint: str = _OR_NAME
    ) -> np.ndarray:
        """Each sample's values, from (rows, names) in which all its rows have to agree."""
        first = self.order[self.starts]
        mates = first[self.of_row]
        for name, column in zip(names, values.T, strict=True):
            if not np.array_equal(column, column[mates], equal_nan=True):
                row = np.flatnonzero(~np.isclose(column, column[mates], 0, 0, equal_nan=True))[0]
                raise InputError(
                    f'{place(int(row))}: the rows of "{self.ids[self.of_row[row]]}" disagree on '
                    f'"{name}". A bag has one set of labels and one group, so give each of its '
                    f"rows the same. {hint}"
                )
        return np.asarray(values[first])


def factorize(values: Sequence[Any], uniques: Iterable[Any] = ()) -> tuple[np.ndarray, list[Any]]:
    code_of = {value: code for code, value in enumerate(dict.fromkeys(uniques or values))}
    return np.array([code_of[value] for value in values]), list(code_of)
