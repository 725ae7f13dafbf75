"""From detections that a person has checked, give each label's precision against its score."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy.stats import binomtest

from raymiml.core.errors import InputError
from raymiml.data.readers.ambiguity import silenced
from raymiml.data.readers.options import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, ReadOptions
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Table
from raymiml.runs.inputs.answers import Answers
from raymiml.storage.location import Location

_THRESHOLDS = (*(np.arange(1, 10) / 10).tolist(), 0.95, 0.99)

Precisions = dict[str, list[dict[str, Any]]]


def open_checked(path: str) -> Table | None:
    """Open a file if it is a table with the columns `score` and `checked`."""
    if (file := Location.of(path)).name.lower().endswith((*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)):
        with suppress(InputError, FileNotFoundError), silenced():
            table = open_table(file, ReadOptions())
            return table if table.find("score") and table.find("checked") else None
    return None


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
        found[label_names[label]] = [
            _counted(threshold, marks[own >= threshold]) for n, threshold in by_count.items() if n
        ]
    return found


def _counted(threshold: float, marks: np.ndarray) -> dict[str, Any]:
    result = binomtest(int(marks.sum()), len(marks))
    counts = {"threshold": threshold, "n_checked": result.n, "n_present": result.k}
    interval = list(map(float, result.proportion_ci(method="wilson")))
    return counts | {"precision": float(result.statistic), "interval": interval}
