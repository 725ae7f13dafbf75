"""From detections that a person has checked, give each label's precision against its score."""

from typing import Any

import numpy as np
from scipy.stats import binomtest

from raymiml.data.readers.tables.table import Table
from raymiml.runs.inputs.trusted_files import Answers

_THRESHOLDS = (*(np.arange(1, 10) / 10).tolist(), 0.95, 0.99)

Precisions = dict[str, list[dict[str, Any]]]


def precision_by_score(table: Table, label_names: list[str]) -> Precisions:
    """Count each label's detections from some thresholds up, and the right ones among them."""
    answers, found = Answers.of(table, label_names), Precisions()
    scores = answers.numbers("score")
    assert scores is not None
    for label in np.unique(answers.labels):
        own, marks = scores[answers.labels == label], answers.marks[answers.labels == label]
        thresholds = [float(np.floor(100 * own.min()) / 100), *_THRESHOLDS]
        # Of thresholds that keep the same detections, only the highest has been tried by them.
        by_count = {int((own >= threshold).sum()): threshold for threshold in sorted(thresholds)}
        rows = found[label_names[label]] = []
        for n, threshold in ((n, threshold) for n, threshold in by_count.items() if n):
            result = binomtest(int(marks[own >= threshold].sum()), n)
            interval = list(map(float, result.proportion_ci(method="wilson")))
            counts = {"threshold": threshold, "n_checked": n, "n_present": result.k}
            rows.append(counts | {"precision": float(result.statistic), "interval": interval})
    return found
