"""A model's outputs on labelled samples, and the scores that a run keeps of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.estimators.base import Estimator
from raymiml.estimators.baselines import Rival
from raymiml.estimators.evaluation import Assessment
from raymiml.evaluation import metrics

MIN_GROUPS = 10


class Outputs(NamedTuple):
    """(n, L) each. A score is a raw score less the label's cut."""

    scores: np.ndarray
    logits: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, model: Estimator | Rival, data: LabeledData) -> "Outputs":
        scores, predicted = model._outputs(data)
        return cls(scores, model._verdict.logits(scores), predicted)

    def taken(self, rows: np.ndarray | slice) -> "Outputs":
        return Outputs(*(array[rows] for array in self))

    def overall(self, Y: np.ndarray) -> metrics.Scores:
        return metrics.overall(Y, self.scores, self.predicted)


@dataclass(frozen=True)
class Scored:
    data: LabeledData
    outputs: Outputs

    @cached_property
    def assessment(self) -> Assessment:
        return Assessment.of(self.data, self.outputs.scores, self.outputs.predicted)


def drawn_units(data: LabeledData) -> list[str]:
    """What a bootstrap draws: the groups if there are enough, or else the samples."""
    return list(data.groups if len(set(data.groups or ())) >= MIN_GROUPS else data.ids)
