"""Tune decision thresholds on held-out scores, for an objective such as F1 or a precision.

`truth` is (n_samples, n_labels): the probability that each entry is really present, or NaN if
it was not checked.
"""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

PrecisionOrRecallTarget = dict[Literal["precision", "recall"], Annotated[float, Field(gt=0, le=1)]]
Objective = (
    Literal["f1_micro", "f1_macro", "hamming"]
    | Annotated[PrecisionOrRecallTarget, Field(min_length=1, max_length=1)]
    | Annotated[float, Field(gt=0, lt=1)]
)

_PRIOR_POSITIVES = 10
_N_MACRO_CANDIDATES = 200


class _ThresholdCounts(NamedTuple):
    """The numbers of predicted and of true positives at every threshold, from high to low."""

    thresholds: np.ndarray
    n_predicted: np.ndarray
    n_true_positives: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray) -> "_ThresholdCounts":
        """Count at each midpoint between scores, and above and below all of them."""
        checked = ~np.isnan(truth)
        order = np.argsort(-scores[checked], kind="stable")
        ranked = scores[checked][order].astype(np.float64)
        edges = np.concatenate([ranked[:1] + 1, ranked, ranked[-1:] - 1]) if len(order) else [1, -1]
        gaps = np.flatnonzero(np.diff(edges) < 0)
        cumulative = np.concatenate([[0], np.cumsum(truth[checked][order], dtype=np.float64)])
        return cls((np.take(edges, gaps) + np.take(edges, gaps + 1)) / 2, gaps, cumulative[gaps])

    @property
    def n_present(self) -> float:
        return float(self.n_true_positives[-1])

    @property
    def f1(self) -> np.ndarray:
        denominator = np.maximum(self.n_predicted + self.n_present, 1e-9)
        return np.asarray(2 * self.n_true_positives / denominator)

    def best_threshold(self, objective: Objective) -> float:
        """Pick the threshold that is best for the objective.

        For a precision, it is the highest that has the most true positives of those precise enough.
        """
        assert not isinstance(objective, float)
        if objective == "hamming":
            best = np.argmin(self.n_predicted - 2 * self.n_true_positives)
        elif isinstance(objective, str):
            best = np.argmax(self.f1)
        elif "recall" in objective:
            best = np.argmax(self.n_true_positives >= objective["recall"] * self.n_present - 1e-9)
        else:
            is_precise = self.n_true_positives >= objective["precision"] * self.n_predicted - 1e-9
            best = np.argmax(np.where(is_precise, self.n_true_positives, -1))
        return float(self.thresholds[best])


def aim_name(objective: Objective) -> str:
    """Name what an objective is about. A number is a "probability" from which to predict."""
    if isinstance(objective, float):
        return "probability"
    return objective if isinstance(objective, str) else next(iter(objective))


def has_one_threshold(objective: Objective) -> bool:
    """Tell whether all labels share the threshold that is best for this objective."""
    return objective in ("f1_micro", "hamming")


def tune_thresholds(scores: np.ndarray, truth: np.ndarray, objective: Objective) -> np.ndarray:
    """Choose a threshold per label, as an array of shape (n_labels,).

    Micro F1 and Hamming loss have one best threshold for calibrated scores. For the other
    objectives each label has its own, shrunk toward the pooled one: by half if it has
    `_PRIOR_POSITIVES` positives.
    """
    curve = _ThresholdCounts.of(scores, truth)
    if curve.n_present == 0:
        return np.zeros(scores.shape[1])
    pooled = curve.best_threshold(objective)
    if has_one_threshold(objective):
        return np.full(scores.shape[1], pooled)
    curves = [_ThresholdCounts.of(*column) for column in zip(scores.T, truth.T, strict=True)]
    if objective == "f1_macro":
        pooled = _best_macro_threshold(curves, curve)
    per_label = np.array([label.best_threshold(objective) for label in curves])
    n_present = np.array([label.n_present for label in curves])
    return np.asarray(pooled + (per_label - pooled) * n_present / (n_present + _PRIOR_POSITIVES))


def _best_macro_threshold(curves: list[_ThresholdCounts], pooled: _ThresholdCounts) -> float:
    """Find the single threshold with the best macro F1."""
    ranks = np.geomspace(1, len(pooled.thresholds), _N_MACRO_CANDIDATES).astype(int) - 1
    candidates = pooled.thresholds[np.unique(ranks)]
    total = sum(np.interp(-candidates, -curve.thresholds, curve.f1) for curve in curves)
    return float(candidates[np.argmax(total)])
