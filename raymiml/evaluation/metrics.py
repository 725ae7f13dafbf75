"""The metrics, and the `Scorer` that picks those which suit a task.

They skip unchecked entries, and never report an undefined value as 0. `Y` is (n, L) with 1 present,
0 absent and NaN not checked; `scores` and `predicted` have its shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.core.executor import batch_slices
from raymiml.data.label_lists import positive_class

METRICS = (
    "auc_macro",
    "auc_micro",
    "f1_macro",
    "f1_micro",
    "f1_samples",
    "accuracy",
    "hamming_loss",
    "one_error",
    "ranking_loss",
    "map",
)
LOWER_IS_BETTER = frozenset({"hamming_loss", "one_error", "ranking_loss"})
_ROWS_PER_BLOCK = 8192

Scores = dict[str, float | None]

CLASS_METRICS = ("class_accuracy", "balanced_accuracy", "sensitivity", "specificity")
AIMED_METRICS = ("precision", "recall")


def overall(Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Scores:
    """Compute every metric in `METRICS`, with None for one that is undefined."""
    aucs, average_precision = _auc_and_ap_by_label(Y, scores)
    hamming = _ratio(((Y == 1) != (predicted == 1))[~np.isnan(Y)].sum(), (~np.isnan(Y)).sum())
    values = {
        "auc_macro": _nanmean(aucs),
        "auc_micro": auc(Y, scores),
        "f1_macro": _nanmean(f1(Y, predicted, axis=0)),
        "f1_micro": f1(Y, predicted),
        "f1_samples": _nanmean(f1(Y, predicted, axis=1)),
        "accuracy": 1 - hamming,
        "hamming_loss": hamming,
        "one_error": _nanmean(_one_error(Y, scores)),
        "ranking_loss": _nanmean(_ranking_loss(Y, scores)),
        "map": _nanmean(average_precision),
    }
    return {name: _or_none(values[name]) for name in METRICS}


def by_label(Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> list[Scores]:
    """Compute each label's support, precision, recall, F1, AUC and average precision."""
    n_true_positives, n_true, n_predicted = _positives(Y, predicted, axis=0)
    auc, average_precision = _auc_and_ap_by_label(Y, scores)
    columns = {
        "precision": _ratio(n_true_positives, n_predicted),
        "recall": _ratio(n_true_positives, n_true),
        "f1": f1(Y, predicted, axis=0),
        "auc": auc,
        "average_precision": average_precision,
    }
    return [
        {"support": int(support)} | {name: _or_none(row[label]) for name, row in columns.items()}
        for label, support in enumerate(n_true)
    ]


def f1(Y: np.ndarray, predicted: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Compute F1 over all entries, per label (axis 0) or per sample (axis 1). 0/0 gives NaN."""
    n_true_positives, n_true, n_predicted = _positives(Y, predicted, axis)
    return _ratio(2 * n_true_positives, n_true + n_predicted)


def f1_for_choice(Y: np.ndarray, predicted: np.ndarray) -> float:
    """Compute micro F1 to choose a model by. With nothing present or predicted, it counts as 1."""
    return float(np.nan_to_num(f1(Y, predicted), nan=1))


def auc(Y: np.ndarray, scores: np.ndarray) -> float:
    """Compute the ROC AUC over all entries, or NaN if they are all of one class."""
    return _auc_and_ap(Y.ravel(), scores.ravel())[0]


def mean_average_precision(Y: np.ndarray, scores: np.ndarray) -> float | None:
    """Compute the mean average precision of the labels that have a positive."""
    return _or_none(_nanmean(_auc_and_ap_by_label(Y, scores)[1]))


def expected_map(probabilities: np.ndarray, scores: np.ndarray) -> float | None:
    """Compute the mean average precision where each entry is only present with some probability."""
    if np.isin(probabilities[~np.isnan(probabilities)], (0, 1)).all():
        return mean_average_precision(probabilities, scores)
    ranked = np.take_along_axis(probabilities, np.argsort(-scores, axis=0, kind="stable"), axis=0)
    ranks, present = np.cumsum(~np.isnan(ranked), axis=0), np.nan_to_num(ranked)
    precision = (1 + np.cumsum(present, axis=0) - present) / np.maximum(ranks, 1)
    # A label with under half an expected positive would add only noise.
    n_present = np.where(present.sum(axis=0) >= 0.5, present.sum(axis=0), 0)
    return _or_none(_nanmean(_ratio((present * precision).sum(axis=0), n_present)))


def precision_recall_steps(
    truth: np.ndarray, scores: np.ndarray, max_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Compute precision and recall at the scores of present entries, from the lowest up.

    scikit-learn's curve has a point for every entry, and takes about 100 bytes for each.
    """
    positives, negatives = np.sort(scores[truth == 1]), np.sort(scores[truth == 0])
    thresholds = positives[:: 1 + len(positives) // max_steps]
    n_true, n_false = (
        len(own) - np.searchsorted(own, thresholds) for own in (positives, negatives)
    )
    return np.append(n_true / (n_true + n_false), 1), np.append(n_true / max(1, len(positives)), 0)


def imbalance_ratio(Y: np.ndarray) -> float | None:
    """Compute the mean over labels of minority count / majority count (IMIMLC, equation 9)."""
    minority, majority = np.sort([(Y == 1).sum(axis=0), (Y == 0).sum(axis=0)], axis=0)
    return _or_none(_nanmean(_ratio(minority, majority)))


def commonest_labels(Y_train: np.ndarray, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Score and predict the commonest training labels for every sample, ignoring features.

    A sample gets as many of them as a training sample has on average, and at least one.
    """
    frequency = np.nan_to_num(_ratio((Y_train == 1).sum(axis=0), (~np.isnan(Y_train)).sum(axis=0)))
    commonest = np.argsort(-frequency, kind="stable")[: max(1, round(frequency.sum()))]
    predicted = np.zeros((n_samples, len(frequency)), dtype=bool)
    predicted[:, commonest] = True
    return np.broadcast_to(frequency, predicted.shape), predicted


def _positives(Y: np.ndarray, predicted: np.ndarray, axis: int | None) -> tuple[Any, Any, Any]:
    """Count the true, the actual and the predicted positives among checked entries."""
    true, positive = Y == 1, (predicted == 1) & ~np.isnan(Y)
    return (true & positive).sum(axis=axis), true.sum(axis=axis), positive.sum(axis=axis)


def _auc_and_ap_by_label(Y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute a (2, n_labels) array of AUCs and average precisions."""
    return np.array([_auc_and_ap(*pair) for pair in zip(Y.T, scores.T, strict=True)]).T


def _auc_and_ap(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Compute the AUC and average precision of a vector, with tied scores as one step."""
    positives, negatives = np.sort(scores[truth == 1]), np.sort(scores[truth == 0])
    if not len(positives):
        return np.nan, np.nan
    below = np.searchsorted(negatives, positives, side="left")
    not_above = np.searchsorted(negatives, positives, side="right")
    n_true_positives = len(positives) - np.searchsorted(positives, positives, side="left")
    average_precision = np.mean(n_true_positives / (n_true_positives + len(negatives) - below))
    auc = _ratio((below + not_above).mean() / 2, len(negatives))
    return float(auc), float(average_precision)


def _one_error(Y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute, per sample with a label, the share of its top-scoring labels that are absent."""
    checked = ~np.isnan(Y)
    top = checked & (scores == np.where(checked, scores, -np.inf).max(axis=1, keepdims=True))
    error = _ratio((top & (Y == 0)).sum(axis=1), top.sum(axis=1))
    return error[(Y == 1).any(axis=1)]


def _ranking_loss(Y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Compute each sample's share of (present, absent) pairs that are misordered or tied."""
    if len(Y) > _ROWS_PER_BLOCK:
        blocks = batch_slices(len(Y), _ROWS_PER_BLOCK)
        return np.concatenate([_ranking_loss(Y[rows], scores[rows]) for rows in blocks])
    present, absent = Y == 1, Y == 0
    order = np.lexsort((present, -scores), axis=1)
    absent_ahead = np.take_along_axis(absent, order, axis=1).cumsum(axis=1)
    wrong = (absent_ahead * np.take_along_axis(present, order, axis=1)).sum(axis=1)
    return _ratio(wrong, present.sum(axis=1) * absent.sum(axis=1))


def _ratio(top: Any, bottom: Any) -> np.ndarray:
    """Divide, with NaN where the denominator is 0."""
    return np.divide(top, bottom, out=np.full(np.shape(top), np.nan), where=np.greater(bottom, 0))


def _nanmean(values: np.ndarray) -> float:
    """Average the values that are not NaN, or return NaN without a warning if all are."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else np.nan


def _or_none(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


@dataclass(frozen=True)
class Scorer:
    """Computes the multi-label metrics, and those that the task or the threshold's aim adds.

    classes: their names, if each sample has exactly one. A lone label makes two.
    aim: the precision or the recall that the thresholds were tuned for, by its name.
    """

    classes: Sequence[str] = ()
    aim: tuple[str, float] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], label_names: Sequence[str]) -> "Scorer":
        threshold = settings.get("threshold")
        aim = next(iter(threshold.items())) if isinstance(threshold, Mapping) else None
        if len(label_names) == 1:
            return cls((f"not {label_names[0]}", label_names[0]), aim)
        return cls(tuple(label_names) if settings.get("exclusive") else (), aim)

    @property
    def positive(self) -> int:
        return positive_class(self.classes)

    @property
    def baseline_name(self) -> str:
        return "commonest class" if self.classes else "commonest labels"

    @property
    def shown(self) -> list[str]:
        """The keys that mean something for this task, in the order to show them."""
        aimed = [*AIMED_METRICS] if self.aim else []
        if not self.classes:
            return aimed + [name for name in METRICS if name != "accuracy"]
        own = CLASS_METRICS if len(self.classes) == 2 else (*CLASS_METRICS[:2], "f1_macro")
        return [*aimed, *own, "auc_macro"]

    def note(self, key: str) -> str:
        """Say which class a metric is about, or what was aimed at."""
        if self.aim and key == self.aim[0]:
            return f" (aimed at {self.aim[1]:g})"
        return f" (to {self.classes[self.positive]})" if key == "sensitivity" else ""

    def __call__(self, Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Scores:
        return overall(Y, scores, predicted) | self._added(Y, predicted)

    def baseline(self, Y_train: np.ndarray, Y: np.ndarray) -> Scores:
        """Score giving every sample the commonest training labels, or the commonest class."""
        scores, predicted = commonest_labels(Y_train, len(Y))
        likeliest = scores >= 0.5 if Y.shape[1] == 1 else predicted
        return overall(Y, scores, predicted) | self._added(Y, likeliest)

    def confusion(self, Y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Count the samples by their true class, in rows, and the predicted one, or last none."""
        if Y.shape[1] == 1:
            Y, predicted = np.hstack([1 - Y, Y]), np.hstack([predicted == 0, predicted])
        is_known, n = (Y == 1).sum(axis=1) == 1, len(self.classes)
        columns = np.where(predicted.any(axis=1), predicted.argmax(axis=1), n)[is_known]
        pairs = (Y[is_known] == 1).argmax(axis=1) * (n + 1) + columns
        return np.bincount(pairs, minlength=n * (n + 1)).reshape(n, n + 1)

    def _added(self, Y: np.ndarray, predicted: np.ndarray) -> Scores:
        added: Scores = {}
        if self.classes:
            counts = self.confusion(Y, predicted)
            totals = counts.sum(axis=1)
            recalls = [_share(*pair) for pair in zip(counts.diagonal(), totals, strict=True)]
            known = [recall for recall in recalls if recall is not None]
            # A sample of a class that training lacked cannot be right.
            n_unknown = (Y == 0).all(axis=1).sum() if Y.shape[1] > 1 else 0
            added["class_accuracy"] = _share(counts.trace(), totals.sum() + n_unknown)
            added["balanced_accuracy"] = _share(sum(known), len(known))
            if len(self.classes) == 2:
                added["sensitivity"] = recalls[self.positive]
                added["specificity"] = recalls[1 - self.positive]
        if self.aim:
            columns = [self.positive] if len(self.classes) == Y.shape[1] else slice(None)
            [pooled] = by_label(
                *(a[:, columns].reshape(-1, 1) for a in (Y, predicted * 1.0, predicted))
            )
            added |= {key: pooled[key] for key in AIMED_METRICS}
        return added


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
