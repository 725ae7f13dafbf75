"""Turn a model's raw scores into decisions and probabilities."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

from raymiml.core.errors import InputError
from raymiml.evaluation.metrics import Scores, overall
from raymiml.labels.thresholds import Objective, aim_name, has_one_threshold, tune_thresholds
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

MIN_CLASS_PROBABILITY = 1e-12
# Below this probability, the nearest label is no better than none.
MIN_NEAREST_PROBABILITY = 0.25
_MAX_KEPT_ENTRIES = 2**22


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

    def with_one_label(self, is_nonempty: np.ndarray | bool = True) -> "Predictions":
        """Give each sample only the label with the largest margin, and an empty bag none."""
        best = np.where(is_nonempty, self.margins.argmax(axis=1), -1)
        return self._replace(labels=best[:, None] == np.arange(self.margins.shape[1]))


@dataclass(frozen=True)
class HeldOutScores:
    """What thresholds are tuned on: (n, L) raw scores that did not train on their `truth`.

    all_have_labels: no training sample was free of labels, so a sample that reaches no threshold
        may get the nearest label. That is our reading of IMIMLC's section 3.4.
    are_logits: the scores are calibrated. A threshold that all labels share is then tuned on the
        mean of the truth and the probabilities, which steadies it.
    keeps_zero: for micro F1 the threshold is 0, as in IMIMLC's equation 8.
    """

    scores: np.ndarray
    truth: np.ndarray
    all_have_labels: bool = False
    are_logits: bool = False
    keeps_zero: bool = False

    def thresholds(self, objective: Objective) -> np.ndarray:
        if self.keeps_zero and objective == "f1_micro":
            return np.zeros(self.scores.shape[1])
        is_steadied = self.are_logits and has_one_threshold(objective)
        # As they are stored. It also joins scores that differ by rounding alone.
        scores, truth = self.scores.astype(np.float32), self.truth.astype(np.float32)
        truth = (truth + expit(scores)) / 2 if is_steadied else truth
        return tune_thresholds(scores, truth, objective)

    def for_storing(self) -> "HeldOutScores":
        """Round to float32, and keep random samples if there are too many entries."""
        n_rows = max(1, _MAX_KEPT_ENTRIES // self.scores.shape[1])
        rows = np.sort(np.random.default_rng(0).permutation(len(self.scores))[:n_rows])
        scores, truth = (array[rows].astype(np.float32) for array in (self.scores, self.truth))
        return replace(self, scores=scores, truth=truth)

    def to_arrays(self) -> Arrays:
        flags = np.array([self.all_have_labels, self.are_logits, self.keeps_zero])
        return {"scores": self.scores, "truth": self.truth, "flags": flags}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "HeldOutScores":
        return cls(arrays["scores"], arrays["truth"], *arrays["flags"].tolist())


@dataclass(frozen=True)
class DecisionRule:
    """Per-label thresholds and one calibration, both on a model's raw scores.

    thresholds: (L,) the raw score from which each label is predicted.
    calibration: the slope and the offset that make a raw score a logit.
    always_label: whether a sample that reaches no threshold gets the label that comes nearest,
        if that has a probability of `MIN_NEAREST_PROBABILITY`.
    held_out: what other thresholds can be tuned on. A model of format 1 has none.
    exclusive: whether each sample has one class. The probabilities are then divided by their sum,
        the thresholds are on the logits of those, and the class that lies farthest above wins.
    """

    thresholds: np.ndarray
    calibration: tuple[float, float] = (1.0, 0.0)
    always_label: bool = False
    held_out: HeldOutScores | None = None
    exclusive: bool = False

    def predict(self, raw_scores: np.ndarray, is_nonempty: np.ndarray) -> Predictions:
        """Apply the rule to (n, L) raw scores. A bag without instances gets no label."""
        logits = self.logits(raw_scores)
        margins = (logits if self.exclusive else raw_scores) - self.thresholds
        if self.exclusive:
            margins -= np.sort(margins, axis=1)[:, -2:].mean(axis=1, keepdims=True)
        margins = np.where(is_nonempty[:, None], margins, np.minimum(margins, -1))
        reached = Predictions(margins, logits, margins >= 0)
        if self.exclusive:
            return reached.with_one_label(is_nonempty)
        if not self.always_label:
            return reached
        is_plausible = logits >= logit(MIN_NEAREST_PROBABILITY)
        nearest = reached.with_one_label(is_nonempty).labels & is_plausible
        return reached._replace(labels=reached.labels | nearest)

    def logits(self, raw_scores: np.ndarray) -> np.ndarray:
        slope, offset = self.calibration
        logits = np.asarray(slope * raw_scores + offset)
        if not self.exclusive:
            return logits
        shares = softmax(log_expit(logits.astype(np.float64)), axis=1)
        return np.asarray(logit(shares.clip(MIN_CLASS_PROBABILITY, 1 - MIN_CLASS_PROBABILITY)))

    @property
    def threshold_probabilities(self) -> np.ndarray:
        return np.asarray(
            expit(self.thresholds if self.exclusive else self.logits(self.thresholds))
        )

    def can_tune(self, objective: Objective) -> bool:
        is_likeliest_class = self.exclusive and has_one_threshold(objective)
        return bool(self.held_out) or isinstance(objective, float) or is_likeliest_class

    def tuned(self, objective: Objective, positive: int = 0) -> "DecisionRule":
        """Give this rule with the thresholds for an objective that it `can_tune`.

        positive: the one of two classes that a precision, a recall or a probability is about.
        """
        if self.exclusive:
            return replace(self, thresholds=self._class_thresholds(objective, positive))
        if isinstance(objective, float):
            raw_score = (logit(objective) - self.calibration[1]) / self.calibration[0]
            thresholds = np.full(len(self.thresholds), raw_score)
            return replace(self, thresholds=thresholds, always_label=False)
        assert self.held_out
        always_label = self.held_out.all_have_labels and suits_nearest_label(objective)
        thresholds = self.held_out.thresholds(objective)
        return replace(self, thresholds=thresholds, always_label=always_label)

    def _class_thresholds(self, objective: Objective, positive: int) -> np.ndarray:
        n_classes = len(self.thresholds)
        check_class_objective(objective, n_classes)
        if has_one_threshold(objective):
            return np.zeros(n_classes)
        if isinstance(objective, float):
            threshold = logit(objective)
        else:
            assert self.held_out
            logits, truth = self.logits(self.held_out.scores), self.held_out.truth
            if objective == "f1_macro":
                return tune_thresholds(logits, truth, objective)
            [threshold] = tune_thresholds(logits[:, [positive]], truth[:, [positive]], objective)
        return np.where(np.arange(2) == positive, threshold, -threshold)

    def to_arrays(self) -> Arrays:
        line, always_label = np.array(self.calibration), np.array(self.always_label)
        arrays = {"cuts": self.thresholds, "line": line, "always_label": always_label}
        arrays |= {"exclusive": np.array(True)} if self.exclusive else {}
        return arrays | add_prefix("held_out", self.held_out.to_arrays() if self.held_out else {})

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "DecisionRule":
        (slope, offset), own = arrays["line"].tolist(), strip_prefix("held_out", arrays)
        held_out = HeldOutScores.from_arrays(own) if own else None
        always_label, exclusive = bool(arrays["always_label"]), "exclusive" in arrays
        return cls(arrays["cuts"], (slope, offset), always_label, held_out, exclusive)


def suits_nearest_label(objective: Objective) -> bool:
    """Tell whether it serves an objective to give a sample without a label its nearest."""
    return aim_name(objective) in ("f1_micro", "f1_macro", "recall")


def check_class_objective(objective: Objective, n_classes: int) -> None:
    if n_classes > 2 and not isinstance(objective, str):
        raise InputError(
            f"A threshold of {objective} cannot hold for each of {n_classes} exclusive classes, "
            'since every sample gets one. Use "f1_micro" for the likeliest class, or "f1_macro" to '
            "favour the rare ones."
        )
