"""Stage 3: an SVM per label decides from all soft labels, in place of a fixed cut."""

import numpy as np

from raymiml.imimlc.svm import Machines, Problem, fit_machines, rbf_kernel
from raymiml.mapping import TaskMap
from raymiml.progress import stage

# Without held-out bags to fit it on: a score on the SVM's margin reads as 0.88.
DEFAULT_SLOPE = 2.0


def fit_thresholds(soft: np.ndarray, Y: np.ndarray, cost: float, task_map: TaskMap) -> Machines:
    """Equations 4 to 7 for each label. The SVM's intercept stands for the garbled equation 8."""
    with stage("Threshold SVMs", total=Y.shape[1]) as progress:
        gamma = 1 / (soft.shape[1] * (float(soft.var()) or 1))
        targets = (Y == 1).T.astype(np.int8) - (Y == 0).T
        problem = Problem(rbf_kernel(soft, soft, gamma), targets, cost)
        return fit_machines(soft, gamma, problem, task_map, progress)[0]


def decide(scores: np.ndarray, needs_label: np.ndarray) -> np.ndarray:
    """Section 3.4: the labels that score 0 or more, and the best one for bags that need a label."""
    predicted = scores >= 0
    rows = np.flatnonzero(needs_label)
    predicted[rows, scores[rows].argmax(axis=1)] = True
    return predicted
