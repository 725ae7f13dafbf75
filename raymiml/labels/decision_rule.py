"""How a model's raw scores become decisions and probabilities."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from raymiml.storage.model_file import Arrays


@dataclass(frozen=True)
class Verdict:
    """cuts: (L,) on the raw scores. line: the slope and offset that make a raw score a logit.
    always_label: a sample that passes no cut gets its best label."""

    cuts: np.ndarray
    line: tuple[float, float] = (1.0, 0.0)
    always_label: bool = False

    def decide(self, scores: np.ndarray, is_filled: np.ndarray) -> np.ndarray:
        """From scores less their cuts. A bag without instances gets no label."""
        predicted = scores >= 0
        if self.always_label:
            predicted[np.arange(len(scores)), scores.argmax(axis=1)] = True
        return np.asarray(predicted & is_filled[:, None])

    def logits(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(self.line[0] * (scores + self.cuts) + self.line[1])

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(expit(self.logits(scores)))

    def to_arrays(self) -> Arrays:
        return {name: np.array(value) for name, value in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Verdict":
        slope, offset = arrays["line"].tolist()
        return cls(arrays["cuts"], (slope, offset), bool(arrays["always_label"]))
