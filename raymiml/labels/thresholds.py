"""Gather held-out logits, and tune thresholds on them for an aim such as F1 or a precision."""

import logging
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import expit, logit

from raymiml.data.dataset import LabeledData, is_nonempty, is_on_storage
from raymiml.data.targets import Targets
from raymiml.evaluation.splits import split_groups, stratified_folds

log = logging.getLogger(__name__)

N_FOLDS = 5
# From so many held-out positives of each label, more would not repay the folds' time.
_ENOUGH_POSITIVES = 30
_BINS_PER_DEVIATION = 16
PrecisionOrRecallTarget = dict[Literal["precision", "recall"], Annotated[float, Field(gt=0, le=1)]]
Objective = (
    Literal["f1_micro", "f1_macro", "hamming"]
    | Annotated[PrecisionOrRecallTarget, Field(min_length=1, max_length=1)]
    | Annotated[float, Field(gt=0, lt=1)]
)

_PRIOR_POSITIVES = 10
_N_MACRO_CANDIDATES = 200
# The most precise of many thresholds is partly luck, so each is charged with more false positives.
_N_ADDED_ERRORS = 2
_MAX_PROBABILITY, _TINY = 0.999, 1e-9


class ScoreHistograms(NamedTuple):
    """Each label's held-out entries, counted by their logit: three (n_bins, n_labels) arrays.

    n_present: how many of a bin's entries are expected to have the label.
    """

    logits: np.ndarray
    n_entries: np.ndarray
    n_present: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, truth: np.ndarray) -> "ScoreHistograms":
        """Count each label in narrow bins of its own.

        Model files are shared. A sample's exact scores would give its features away, and its row
        of marks which labels occur together.
        """
        columns = []
        for own, present in zip(logits.T, truth.T, strict=True):
            deviation = max(own.std() if len(own) else 0, 1e-3)
            # A power of two, so that the rounding of another machine gives the same bins.
            width = 2 ** np.round(np.log2(deviation / _BINS_PER_DEVIATION))
            checked = ~np.isnan(present)
            bins, places = np.unique(np.round(own[checked] / width), return_inverse=True)
            n_present = np.bincount(places, present[checked]).round(2)
            columns.append([bins * width, np.bincount(places), n_present])
        table = np.zeros((3, max(len(column[0]) for column in columns), len(columns)), np.float32)
        for label, column in enumerate(columns):
            table[:, : len(column[0]), label] = column
        return cls(*table)


def needs_folds(objective: Objective, train: LabeledData, validation: LabeledData | None) -> bool:
    """Tell whether a precision or a recall is aimed at, with too few held-out positives for it.

    Samples in shards or files of their own are too many to be fitted several more times.
    """
    if not isinstance(objective, dict) or (is_on_storage(train) and train.X.files):
        return False
    n_held_out = (Targets.of(validation).marks == 1).sum(axis=0) if validation else 0
    n_trained_on = (Targets.of(train).marks == 1).sum(axis=0)
    return bool(((n_held_out < _ENOUGH_POSITIVES) & (n_trained_on > n_held_out)).any())


def threshold_folds(train: LabeledData, seed: int) -> list[tuple[int, np.ndarray]]:
    """Divide the nonempty samples into folds, and give each one's number and mask."""
    log.info("Few positives were held out, so models are fitted on folds to tune the thresholds.")
    rows, folds = np.flatnonzero(is_nonempty(train)), np.full(len(train), -1)
    marks, groups = Targets.of(train).marks[rows], split_groups(train[rows])
    folds[rows] = stratified_folds(marks, N_FOLDS, np.random.default_rng(seed), groups)
    return [(int(fold), folds == fold) for fold in np.unique(folds[folds >= 0])]


def joined_folds(
    folds: Sequence[tuple[int, np.ndarray]], scores: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Put the scores of `threshold_folds` in the samples' order, and give them with their rows."""
    rows = np.concatenate([np.flatnonzero(mask) for _, mask in folds])
    return np.concatenate(scores, dtype=np.float64)[np.argsort(rows)], np.sort(rows)


class _ThresholdCounts(NamedTuple):
    """The numbers of predicted and of true positives at every threshold, from high to low.

    logits: the distinct ones. A threshold lies between each two, and above and below them all.
    """

    logits: np.ndarray
    thresholds: np.ndarray
    n_predicted: np.ndarray
    n_true_positives: np.ndarray

    @classmethod
    def of(cls, held_out: ScoreHistograms) -> "_ThresholdCounts":
        logits, *counts = (array[held_out.n_entries > 0].astype(np.float64) for array in held_out)
        negated, places = np.unique(-logits, return_inverse=True)
        edges = -np.r_[negated[0] - 1, negated, negated[-1] + 1] if len(logits) else np.zeros(2)
        sums = (np.r_[0, np.bincount(places, own).cumsum()] for own in counts)
        return cls(-negated, (edges[:-1] + edges[1:]) / 2, *sums)

    @classmethod
    def by_label(cls, held_out: ScoreHistograms) -> list["_ThresholdCounts"]:
        columns = zip(*(array.T for array in held_out), strict=True)
        return [cls.of(ScoreHistograms(*label)) for label in columns]

    @property
    def n_present(self) -> float:
        return float(self.n_true_positives[-1])

    @property
    def f1(self) -> np.ndarray:
        denominator = np.maximum(self.n_predicted + self.n_present, _TINY)
        return np.asarray(2 * self.n_true_positives / denominator)

    def best_threshold(self, objective: Objective) -> float:
        assert not isinstance(objective, float)
        if objective == "hamming":
            return float(self.thresholds[np.argmin(self.n_predicted - 2 * self.n_true_positives)])
        if isinstance(objective, str):
            return float(self.thresholds[np.argmax(self.f1)])
        if "recall" in objective:
            return self._recall_threshold(objective["recall"])
        return self._precision_threshold(objective["precision"])

    def supports(self, aim: PrecisionOrRecallTarget) -> bool:
        """Tell whether the marks alone vouch for a threshold that meets the aim.

        One that flags most of the samples without the label does not count.
        """
        if "precision" in aim:
            return bool(self._is_surely_precise(aim["precision"]).any())
        if not self._has_positives_for(aim["recall"]):
            return False
        n_false = self.n_predicted - self.n_true_positives
        threshold = self._recall_threshold(aim["recall"])
        return bool(np.interp(-threshold, -self.thresholds, n_false) <= n_false[-1] / 2)

    def _has_positives_for(self, recall: float) -> bool:
        return self.n_present + _TINY >= recall * (self.n_present + 1)

    def _recall_threshold(self, recall: float) -> float:
        """Find the logit that a new positive reaches with the probability `recall`.

        Of n held-out positives, it reaches the k-th highest with the probability k / (n + 1), as in
        conformal prediction. If even the lowest will not do, the calibration says how far below
        that one the new positive may lie. A label without any has no recall to aim at.
        """
        if self.n_present < 0.5:
            return 0.0
        rank = recall * (self.n_present + 1)
        if self._has_positives_for(recall):
            # The positives on either side of a fractional rank share it.
            weights = np.diff(self.n_true_positives.clip(rank - 1, rank))
            return float(np.average(self.thresholds[1:], weights=weights))
        lowest = np.argmax(self.n_true_positives >= self.n_present - 0.5)
        expected = np.r_[0, (np.diff(self.n_predicted) * expit(self.logits))[lowest:].cumsum()]
        share = rank - self.n_present
        return float(np.interp(share * expected[-1], expected, self.thresholds[lowest:]))

    def _precision_threshold(self, precision: float) -> float:
        """Find the highest threshold with the most true positives, of those precise enough.

        If the marks vouch for none, they and the calibration count half each. If none is precise
        enough even then, the calibration alone decides, above all that was held out.
        """
        p = expit(self.logits)
        n_expected = np.r_[0, (np.diff(self.n_predicted) * p).cumsum()]
        n_right = (self.n_true_positives + n_expected) / 2 + np.r_[0, p]
        is_likely = n_right >= precision * (self.n_predicted + 1)
        for is_precise in (self._is_surely_precise(precision), is_likely):
            if is_precise.any():
                return float(self.thresholds[np.argmax(self.n_true_positives * is_precise)])
        return float(max(self.thresholds[0], logit(min(precision, _MAX_PROBABILITY))))

    def _is_surely_precise(self, precision: float) -> np.ndarray:
        n_predicted = self.n_predicted + _N_ADDED_ERRORS
        return np.asarray(self.n_true_positives + _TINY >= precision * n_predicted)


def aim_name(objective: Objective) -> str:
    """Name what an objective is about. A number is a "probability" from which to predict."""
    if isinstance(objective, float):
        return "probability"
    return objective if isinstance(objective, str) else next(iter(objective))


def has_one_threshold(objective: Objective) -> bool:
    """Tell whether all labels share the threshold that is best for this objective."""
    return objective in ("f1_micro", "hamming")


def tune_thresholds(held_out: ScoreHistograms, objective: Objective) -> np.ndarray:
    """Choose a logit per label, as an array of shape (n_labels,).

    Micro F1 and Hamming loss have one best threshold. Each label meets a precision or a recall
    alone. For macro F1 a label's threshold is shrunk toward the pooled one: by half if it has
    `_PRIOR_POSITIVES` positives.
    """
    curve, n_labels = _ThresholdCounts.of(held_out), held_out.logits.shape[1]
    if curve.n_present == 0 and isinstance(objective, str):
        return np.zeros(n_labels)
    if has_one_threshold(objective):
        return np.full(n_labels, curve.best_threshold(objective))
    curves = _ThresholdCounts.by_label(held_out)
    per_label = np.array([label.best_threshold(objective) for label in curves])
    if objective != "f1_macro":
        return per_label
    pooled = _best_macro_threshold(curves, curve)
    n_present = np.array([label.n_present for label in curves])
    return np.asarray(pooled + (per_label - pooled) * n_present / (n_present + _PRIOR_POSITIVES))


def supports_aim(held_out: ScoreHistograms, aim: PrecisionOrRecallTarget) -> list[bool]:
    """Tell for each label whether its held-out data supports a precision or a recall."""
    return [label.supports(aim) for label in _ThresholdCounts.by_label(held_out)]


def _best_macro_threshold(curves: list[_ThresholdCounts], pooled: _ThresholdCounts) -> float:
    """Find the single threshold with the best macro F1."""
    ranks = np.geomspace(1, len(pooled.thresholds), _N_MACRO_CANDIDATES).astype(int) - 1
    candidates = pooled.thresholds[np.unique(ranks)]
    total = sum(np.interp(-candidates, -curve.thresholds, curve.f1) for curve in curves)
    return float(candidates[np.argmax(total)])
