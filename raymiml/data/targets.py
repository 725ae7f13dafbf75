"""`Targets`: the one form in which marks, votes and trusted labels reach a method."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raymiml.data.dataset import LabeledData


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
        return np.asarray(0.5 + (self.marks - 0.5) * self.weights)


def with_probabilities(data: LabeledData, probabilities: np.ndarray) -> LabeledData:
    """Copy `data` with the marks and weights that stand for these. NaN is not checked."""
    marks = np.where(np.isnan(probabilities), np.nan, probabilities >= 0.5)
    return replace(data, Y=marks, weights=np.nan_to_num(np.abs(2 * probabilities - 1), nan=1))


def with_trusted_marks(data: LabeledData) -> LabeledData:
    """Copy `data` with its trusted marks written into `Y`, which is what to score against."""
    return data if data.trusted is None else replace(data, Y=Targets.of(data).marks)
