"""The out-of-sample scores on which thresholds are tuned, and the summary that a model keeps."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raymiml.data.dataset import LabeledData, is_nonempty, is_on_storage
from raymiml.data.targets import Targets
from raymiml.evaluation.splits import split_groups, stratified_folds

log = logging.getLogger(__name__)

N_FOLDS = 5
# From so many held-out positives of each label, more would not repay the folds' time.
_ENOUGH_POSITIVES = 30
_BINS_PER_DEVIATION = 16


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

    def take(self, labels: list[int]) -> "ScoreHistograms":
        return ScoreHistograms(*(array[:, labels] for array in self))


def needs_folds(objective: object, train: LabeledData, validation: LabeledData | None) -> bool:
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
