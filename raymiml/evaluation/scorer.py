"""The metrics that suit a task: several labels, one of several classes, or one of two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymiml.data.classes import positive_class
from raymiml.evaluation import metrics
from raymiml.evaluation.metrics import Scores

CLASS_METRICS = ("class_accuracy", "balanced_accuracy", "sensitivity", "specificity")
AIMED_METRICS = ("precision", "recall")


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
            return aimed + [name for name in metrics.METRICS if name != "accuracy"]
        own = CLASS_METRICS if len(self.classes) == 2 else (*CLASS_METRICS[:2], "f1_macro")
        return [*aimed, *own, "auc_macro"]

    def note(self, key: str) -> str:
        """Say which class a metric is about, or what was aimed at."""
        if self.aim and key == self.aim[0]:
            return f" (aimed at {self.aim[1]:g})"
        return f" (to {self.classes[self.positive]})" if key == "sensitivity" else ""

    def __call__(self, Y: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Scores:
        return metrics.overall(Y, scores, predicted) | self._added(Y, predicted)

    def baseline(self, Y_train: np.ndarray, Y: np.ndarray) -> Scores:
        """Score giving every sample the commonest training labels, or the commonest class."""
        scores, predicted = metrics.commonest_labels(Y_train, len(Y))
        likeliest = scores >= 0.5 if Y.shape[1] == 1 else predicted
        return metrics.overall(Y, scores, predicted) | self._added(Y, likeliest)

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
            [pooled] = metrics.by_label(
                *(a[:, columns].reshape(-1, 1) for a in (Y, predicted * 1.0, predicted))
            )
            added |= {key: pooled[key] for key in AIMED_METRICS}
        return added


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
