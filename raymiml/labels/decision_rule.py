"""Turn a model's raw scores into decisions and probabilities, and count the false alarms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

from raymiml.core.errors import InputError, counted, listing
from raymiml.data.dataset import LabeledData
from raymiml.data.label_lists import positive_class
from raymiml.data.targets import Targets
from raymiml.evaluation.metrics import Scores, overall
from raymiml.labels.thresholds import (
    Objective,
    ScoreHistograms,
    aim_name,
    has_one_threshold,
    supports_aim,
    tune_thresholds,
)

NO_EMPTY_RECORDINGS = (
    "Every training recording has a label, so the model may take the other animals, voices and "
    "machines of your sites for one. Add a dozen recordings without any label: they cut such "
    "false alarms, and let raymiml count them."
)
# The logits at which `UnlabelledScores` counts.
_GRID = np.arange(-12, 12.1, 0.25)

MIN_CLASS_PROBABILITY = 1e-12
# Below this probability, the nearest label is no better than none.
MIN_NEAREST_PROBABILITY = 0.25
_AIMS_WITH_NEAREST_LABEL = ("f1_micro", "f1_macro", "recall")


class FalseAlarms(NamedTuple):
    """So many labels on so many samples, which have so many seconds if they are sound."""

    n_alarms: int
    n_samples: int
    seconds: float

    def describe(self, noun: str) -> str:
        """Give a sentence. `noun` is such as "test recording"."""
        samples = f"{counted(self.n_samples, noun)} without labels"
        if not self.seconds:
            return f"False alarms: {self.n_alarms:,} on {samples}."
        hours = self.seconds / 3600
        # With no event in a time, the rate is below three in that time, at a level of 95%.
        rate = f"which shows only that they are fewer than {_rounded(3 / hours)}"
        if self.n_alarms:
            rate = f"which is about {_rounded(self.n_alarms / hours)}"
        counts = f"{self.n_alarms:,} on {samples} ({self.seconds:,.0f} s)"
        return f"False alarms: {counts}, {rate} per hour."


class UnlabelledScores(NamedTuple):
    """What a model keeps of its held-out samples without labels, to judge any threshold by.

    n_above: (len(_GRID), L) how many of them have a logit above each of `_GRID`.
    """

    n_above: np.ndarray
    n_samples: int
    seconds: float

    @classmethod
    def of(cls, logits: np.ndarray, data: LabeledData) -> "UnlabelledScores | None":
        """Count the (n, L) logits of those samples that have no label and were not generated."""
        is_counted, seconds = has_no_label(data), data.origin.seconds
        is_counted &= True if seconds is None else seconds > 0
        if not is_counted.any():
            return None
        logits = logits[is_counted]
        n_above = np.array([(logits >= cut).sum(axis=0) for cut in _GRID], np.int32)
        return cls(n_above, len(logits), 0 if seconds is None else float(seconds[is_counted].sum()))

    def false_alarms(self, threshold_logits: np.ndarray) -> FalseAlarms:
        pairs = zip(threshold_logits, self.n_above.T, strict=True)
        n_alarms = sum(float(np.interp(cut, _GRID, counts)) for cut, counts in pairs)
        return FalseAlarms(round(n_alarms), self.n_samples, self.seconds)


def has_no_label(data: LabeledData) -> np.ndarray:
    """Mark the samples in which every label was checked, and is absent."""
    return np.asarray((Targets.of(data).marks == 0).all(axis=1))


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,g}"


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

    def with_one_label(self, is_nonempty: np.ndarray) -> "Predictions":
        """Give each sample only the label with the largest margin, and an empty bag none."""
        best = np.where(is_nonempty, self.margins.argmax(axis=1), -1)
        return self._replace(labels=best[:, None] == np.arange(self.margins.shape[1]))


@dataclass(frozen=True)
class HeldOutScores:
    """What thresholds are tuned on: scores that did not train on their marks.

    entries: the (n, L) raw scores with their truth during a fit, and then their histograms.
    all_have_labels: no training sample was free of labels, so a sample that reaches no threshold
        may get the nearest label. That is our reading of IMIMLC's section 3.4.
    is_calibrated: the probabilities hold for each label. A threshold that all labels share is
        then tuned on the mean of the truth and the probabilities, which steadies it.
    keeps_zero: for micro F1 the threshold is 0, as in IMIMLC's equation 8.
    """

    entries: ScoreHistograms | tuple[np.ndarray, np.ndarray]
    all_have_labels: bool = False
    is_calibrated: bool = False
    keeps_zero: bool = False


@dataclass(frozen=True)
class DecisionRule:
    """Per-label thresholds and a calibration, both on a model's raw scores.

    thresholds: (L,) the raw score from which each label is predicted.
    calibration: the slope, and the offset or (L,) offsets, that make a raw score a logit.
    always_label: whether a sample that reaches no threshold gets the label that comes nearest,
        if that has a probability of `MIN_NEAREST_PROBABILITY`.
    held_out: what other thresholds can be tuned on. A model of format 1 has none.
    exclusive: whether each sample has one class. The probabilities are then divided by their sum,
        the thresholds are on the logits of those, and the class that lies farthest above wins.
    unlabelled: what false alarms are counted on, if samples without labels were held out.
    """

    thresholds: np.ndarray
    calibration: tuple[float, np.ndarray | float] = (1.0, 0.0)
    always_label: bool = False
    held_out: HeldOutScores | None = None
    exclusive: bool = False
    unlabelled: UnlabelledScores | None = None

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

    def raw_scores(self, logits: np.ndarray) -> np.ndarray:
        """Undo the calibration."""
        slope, offset = self.calibration
        return np.asarray((logits - offset) / slope)

    def with_unlabelled(self, raw_scores: np.ndarray, data: LabeledData) -> "DecisionRule":
        """Give this rule with a summary of those held-out samples that have no label."""
        return replace(self, unlabelled=UnlabelledScores.of(self.logits(raw_scores), data))

    @property
    def threshold_probabilities(self) -> np.ndarray:
        logits = self.thresholds if self.exclusive else self.logits(self.thresholds)
        return np.asarray(expit(logits))

    @property
    def _histograms(self) -> ScoreHistograms:
        assert self.held_out
        if isinstance(entries := self.held_out.entries, ScoreHistograms):
            return entries
        return ScoreHistograms.of(self.logits(entries[0]), entries[1])

    def summarised(self) -> "DecisionRule":
        """Give this rule with histograms in place of its held-out samples' rows."""
        held_out = self.held_out and replace(self.held_out, entries=self._histograms)
        return replace(self, held_out=held_out)

    def can_tune(self, objective: Objective) -> bool:
        is_likeliest_class = self.exclusive and has_one_threshold(objective)
        return bool(self.held_out) or isinstance(objective, float) or is_likeliest_class

    def tuned(self, objective: Objective, positive: int = 0) -> "DecisionRule":
        """Give this rule with the thresholds for an objective that it `can_tune`.

        positive: the one of two classes that a precision, a recall or a probability is about.
        """
        if self.exclusive:
            return replace(self, thresholds=self._class_thresholds(objective, positive))
        all_have_labels = bool(self.held_out and self.held_out.all_have_labels)
        return replace(
            self,
            thresholds=self.raw_scores(self._logit_thresholds(objective)),
            always_label=all_have_labels and aim_name(objective) in _AIMS_WITH_NEAREST_LABEL,
        )

    def _logit_thresholds(self, objective: Objective) -> np.ndarray:
        if isinstance(objective, float):
            return np.full(len(self.thresholds), logit(objective))
        assert self.held_out
        if self.held_out.keeps_zero and objective == "f1_micro":
            return np.zeros(len(self.thresholds))
        logits, n_entries, n_present = self._histograms
        if self.held_out.is_calibrated and has_one_threshold(objective):
            n_present = (n_present + n_entries * expit(logits)) / 2
        return tune_thresholds(ScoreHistograms(logits, n_entries, n_present), objective)

    def _class_thresholds(self, objective: Objective, positive: int) -> np.ndarray:
        check_class_objective(objective, n_classes := len(self.thresholds))
        if has_one_threshold(objective):
            return np.zeros(n_classes)
        thresholds = self._logit_thresholds(objective)
        if objective == "f1_macro":
            return thresholds
        return np.where(np.arange(2) == positive, thresholds[positive], -thresholds[positive])

    def describe_unsupported(self, objective: Objective, label_names: Sequence[str]) -> str | None:
        """Name the labels whose held-out data cannot support a precision or a recall, if any."""
        if not isinstance(objective, dict):
            return None
        [(name, aim)] = objective.items()
        if not self.held_out:
            return f"No sample was held out to aim at a {name} of {aim:g}, so thresholds are 0.5."
        is_supported = supports_aim(histograms := self._histograms, objective)
        n_present = histograms.n_present.sum(axis=0)
        labels = [positive_class(label_names)] if self.exclusive else range(len(label_names))
        found = [f'"{label_names[n]}" ({n_present[n]:,.0f})' for n in labels if not is_supported[n]]
        if not found:
            return None
        outcome = "flag many samples" if name == "recall" else "be predicted seldom or never"
        return (
            f"The held-out data cannot support a {name} of {aim:g} for "
            f"{counted(len(found), 'label')}, each named with its positives there: "
            f"{listing(found)}. Such a label may {outcome}, and still miss the aim. Label more "
            "samples that have it, or lower the aim."
        )


def check_class_objective(objective: Objective, n_classes: int) -> None:
    if n_classes > 2 and not isinstance(objective, str):
        raise InputError(
            f"A threshold of {objective} cannot hold for each of {n_classes} exclusive classes, "
            'since every sample gets one. Use "f1_micro" for the likeliest class, or "f1_macro" to '
            "favour the rare ones."
        )
