"""Turn a model's raw scores into decisions and probabilities."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from raymiml.storage.model_file import Arrays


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

    def decide(self, scores: np.ndarray, is_nonempty: np.ndarray) -> np.ndarray:
        """Predict (n, L) labels from scores less their thresholds. An empty bag gets none."""
        predicted = scores >= 0
        if self.always_label:
            predicted[np.arange(len(scores)), scores.argmax(axis=1)] = True
        return np.asarray(predicted & is_nonempty[:, None])

    def logits(self, scores: np.ndarray) -> np.ndarray:
        slope, offset = self.calibration
        return np.asarray(slope * (scores + self.thresholds) + offset)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(expit(self.logits(scores)))

    def to_arrays(self) -> Arrays:
        return {
            "cuts": self.thresholds,
            "line": np.array(self.calibration),
            "always_label": np.array(self.always_label),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "DecisionRule":
        slope, offset = arrays["line"].tolist()
        return cls(arrays["cuts"], (slope, offset), bool(arrays["always_label"]))
