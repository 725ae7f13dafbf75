"""`Targets`: the one form in which marks, votes and trusted labels reach a method."""

from dataclasses import replace
from typing import NamedTuple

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
        trusted = np.full_like(data.Y, np.nan) if data.trusted is None else data.trusted
        is_trusted = ~np.isnan(trusted)
        weights = np.where(is_trusted, 1, 1 if data.weights is None else data.weights)
        return cls(np.where(is_trusted, trusted, data.Y), weights.astype(np.float32), is_trusted)

    @property
    def probabilities(self) -> np.ndarray:
        """The probability that each entry is present, or NaN if it was not checked."""
        return presence_probabilities(self.marks, self.weights)

    @property
    def sure_marks(self) -> np.ndarray:
        """The marks for a learner that takes no weights, with NaN for those that are unsure.

        A rare label may seldom reach a probability of one half. Its threshold is then lowered,
        until it has as many ones as are expected.
        """
        if (self.weights == 1).all():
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
    return np.asarray(~np.isnan(Targets.of(data).marks).all(axis=1))


def with_probabilities(data: LabeledData, probabilities: np.ndarray) -> LabeledData:
    """Copy `data` with the marks and weights that stand for these. NaN is not checked."""
    marks = np.where(np.isnan(probabilities), np.nan, probabilities >= 0.5)
    weights = np.nan_to_num(np.abs(2 * probabilities - 1), nan=1).clip(0, 1)
    return replace(data, Y=marks, weights=weights, _verified=data.X)


def with_trusted_marks(data: LabeledData) -> LabeledData:
    """Copy `data` with its trusted marks written into `Y`, which is what to score against."""
    return data if data.trusted is None else replace(data, Y=Targets.of(data).marks)
