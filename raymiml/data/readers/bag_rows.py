"""Group a file's rows into bags, wherever in the file they stand."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError

_NAME_LABELS_HINT = "If that column is no label, name the labels with --labels."
RowPlace = Callable[[int], str]


class RowGrouping(NamedTuple):
    """The assignment of a file's rows to samples: one row to a vector, several to a bag.

    sample_of_row: each row's sample number.
    ids: each sample's id.
    order: the row numbers, sorted by sample.
    starts: where each sample's rows start in `order`.
    """

    sample_of_row: np.ndarray
    ids: list[str]
    order: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, sample_of_row: np.ndarray, ids: list[str]) -> "RowGrouping":
        """Build the grouping from each row's sample number and each sample's id."""
        sizes, order = np.bincount(sample_of_row), np.argsort(sample_of_row, kind="stable")
        return cls(sample_of_row, ids, order, np.cumsum(sizes) - sizes)

    @property
    def sizes(self) -> np.ndarray:
        """Count each sample's rows."""
        return np.diff(self.starts, append=len(self.order))

    @property
    def first_rows(self) -> np.ndarray:
        return np.asarray(self.order[self.starts])

    def keeping(self, is_kept: np.ndarray) -> "RowGrouping":
        """Keep the rows that are marked, in sorted order. A sample may be left with none."""
        starts = np.concatenate([[0], np.cumsum(is_kept)])[self.starts]
        return self._replace(order=self.order[is_kept], starts=starts)

    def split(self, ordered: np.ndarray) -> list[np.ndarray]:
        """Split rows that are already sorted by `order` into one array per sample."""
        boundaries = [*self.starts.tolist(), len(ordered)]
        return [ordered[start:end] for start, end in pairwise(boundaries)]

    def per_sample(
        self, values: np.ndarray, names: list[str], place: RowPlace, hint: str = _NAME_LABELS_HINT
    ) -> np.ndarray:
        """Reduce (n_rows, len(names)) values to one row per sample.

        A sample whose rows disagree is refused. `place` names a row in that message.
        """
        first_of_bag = self.first_rows[self.sample_of_row]
        for name, column in zip(names, values.T, strict=True):
            expected = column[first_of_bag]
            if not np.array_equal(column, expected, equal_nan=True):
                row = int(np.argmin(np.isclose(column, expected, rtol=0, atol=0, equal_nan=True)))
                raise InputError(
                    f'{place(row)}: the rows of "{self.ids[self.sample_of_row[row]]}" disagree '
                    f'on "{name}". A bag has one set of labels and one group, so give each of its '
                    f"rows the same. {hint}"
                )
        return np.asarray(values[self.first_rows])


def factorize(values: Sequence[Any], uniques: Iterable[Any] = ()) -> tuple[np.ndarray, list[Any]]:
    """Encode values as integer codes, and return those with the distinct values.

    The codes follow the order of `uniques`, or else the order of appearance.
    """
    code_of = {value: code for code, value in enumerate(dict.fromkeys(uniques or values))}
    return np.array([code_of[value] for value in values]), list(code_of)


def joint_codes(*columns: np.ndarray) -> np.ndarray:
    """Give a code from 0 to each combination of codes that occurs in these columns."""
    joint = np.zeros(len(columns[0]), dtype=np.int64)
    for codes in columns:
        joint = np.unique(joint * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
    return joint


def n_distinct_per_code(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Count the distinct `values`, which are codes too, among the rows of each code."""
    n_values = int(values.max()) + 1
    return np.bincount(np.unique(codes.astype(np.int64) * n_values + values) // n_values)
