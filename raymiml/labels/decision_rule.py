"""Turn a model's raw scores into decisions and probabilities."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raymiml.evaluation.metrics import Scores, overall
from raymiml.storage.model_file import Arrays


class Predictions(NamedTuple):
    """A model's (n, L) outputs for some samples.

    margins: the raw scores less their thresholds, which `decision_function` gives.
    logits: the calibrated scores. The thresholds do not change them, so metrics rank by these.
    labels: what is predicted.
    """

    margins: np.ndarray
    logits: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Predictions":
        return Predictions(*(array[rows] for array in self))

    def metrics(self, Y: np.ndarray) -> Scores:
        return overall(Y, self.logits, self.labels)


@dataclass(frozen=True)
class DecisionRule:
    """Per-label thresholds and one calibration, both on a model's raw scores.

    thresholds: (L,) the raw score from which each label is predicted.
    calibration: the slope and the offset that make a raw score a logit.
    always_label: whether a sample that reaches no threshold gets the label that comes nearest.
    """

    thresholds: np.ndarray
    calibration: tuple[float, float] = (1.0, 0.0)
    always_label: bool = False

    def predict(self, raw_scores: np.ndarray, is_nonempty: np.ndarray) -> Predictions:
        """Apply the rule to (n, L) raw scores. A bag without instances gets no label."""
        margins = raw_scores - self.thresholds
        labels = margins >= 0
        if self.always_label:
            labels[np.arange(len(margins)), margins.argmax(axis=1)] = True
        margins = np.where(is_nonempty[:, None], margins, np.minimum(margins, -1))
        return Predictions(margins, self.logits(raw_scores), labels & is_nonempty[:, None])

    def logits(self, raw_scores: np.ndarray) -> np.ndarray:
        slope, offset = self.calibration
        return np.asarray(slope * raw_scores + offset)

    def to_arrays(self) -> Arrays:
        line, always_label = np.array(self.calibration), np.array(self.always_label)
        return {"cuts": self.thresholds, "line": line, "always_label": always_label}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "DecisionRule":
        slope, offset = arrays["line"].tolist()
        return cls(arrays["cuts"], (slope, offset), bool(arrays["always_label"]))
