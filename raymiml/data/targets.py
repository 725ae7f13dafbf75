"""`Targets`: the one form in which marks, votes and trusted labels reach a method."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raymiml.data.dataset import LabeledData

_MIN_THRESHOLD, _MIN_RELATIVE_MARGIN = 0.25, 0.2


class Targets(NamedTuple):
    """What to learn, as three (n_samples, n_labels) arrays.

    marks: 1, 0, or NaN for not checked. A trusted mark has replaced the given one.
    weights: how sure each mark is, from 0 for a toss-up to 1. That of a trusted mark is 1.
    """

    marks: np.ndarray
    weights: np.ndarray
    is_trusted: np.ndarray

    @classmethod
    def of(cls, data: LabeledData) -> "Targets":
        """Give a data set's targets. Without trusted marks or weights it copies nothing."""
        if data.trusted is None and data.weights is None:
            constants = (np.broadcast_to(value, data.Y.shape) for value in (np.float32(1), False))
            return cls(data.Y, *constants)
        trusted = np.full_like(data.Y, np.nan) if data.trusted is None else data.trusted
        is_trusted = ~np.isnan(trusted)
        weights = np.where(is_trusted, 1, 1 if data.weights is None else data.weights)
        return cls(np.where(is_trusted, trusted, data.Y), weights.astype(np.float32), is_trusted)

    @property
    def probabilities(self) -> np.ndarray:
        """The probability that each entry is present, or NaN if it was not checked."""
        return presence_probabilities(self.marks, None if self._is_certain else self.weights)

    @property
    def _is_certain(self) -> bool:
        return bool(self.weights.min(initial=1) == 1)

    @property
    def sure_marks(self) -> np.ndarray:
        """The marks for a learner that takes no weights, with NaN for those that are unsure.

        A rare label may seldom reach a probability of one half. Its threshold is then lowered,
        until it has as many ones as are expected.
        """
        if self._is_certain:
            return self.marks
        probabilities = self.probabilities
        descending = -np.sort(-np.nan_to_num(probabilities), axis=0)
        n_expected = np.nansum(probabilities, axis=0).round().astype(int).clip(1)
        last = descending[n_expected - 1, np.arange(len(n_expected))]
        thresholds = last.clip(_MIN_THRESHOLD, 0.5)
        is_sure = abs(probabilities / thresholds - 1) >= _MIN_RELATIVE_MARGIN
        return np.where(is_sure, probabilities > thresholds, np.nan).astype(np.float32)


def presence_probabilities(marks: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Turn marks and their weights into probabilities. Marks without weights are certain."""
    return marks if weights is None else np.asarray(0.5 + (marks - 0.5) * weights)


def is_checked(data: LabeledData) -> np.ndarray:
    """Mark the samples that have a given or a trusted mark for any label."""
    return np.asarray(~np.isnan(np.fmax.reduce(Targets.of(data).marks, axis=1, initial=np.nan)))


def with_probabilities(data: LabeledData, probabilities: np.ndarray) -> LabeledData:
    """Copy `data` with the marks and weights that stand for these. NaN is not checked."""
    marks = np.where(np.isnan(probabilities), np.nan, probabilities >= 0.5)
    weights = np.nan_to_num(np.abs(2 * probabilities - 1), nan=1).clip(0, 1)
    return replace(data, Y=marks, weights=weights)


def with_trusted_marks(data: LabeledData) -> LabeledData:
    """Copy `data` with its trusted marks written into `Y`, which is what to score against."""
    return data if data.trusted is None else replace(data, Y=Targets.of(data).marks)


class PackedMarks:
    """Marks on their way to a worker, in two bits each. They arrive as the array that they were."""

    def __init__(self, marks: np.ndarray) -> None:
        self._state = np.packbits(marks == 1), np.packbits(np.isnan(marks)), marks.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_marks, self._state


def _unpack_marks(present: np.ndarray, unchecked: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    marks = np.unpackbits(present, count=shape[0] * shape[1]).astype(np.float32)
    marks[np.unpackbits(unchecked, count=len(marks)).view(bool)] = np.nan
    return marks.reshape(shape)
