"""Stage 3: an SVM per label decides from all soft labels, in place of a fixed cut."""

import numpy as np

from raymiml.core.executor import TaskMap
from raymiml.core.progress import stage
from raymiml.imimlc.svm import Machines, Problem, rbf_kernel, signs, solve


def fit_thresholds(soft: np.ndarray, Y: np.ndarray, cost: float, task_map: TaskMap) -> Machines:
    """Equations 4 to 7 for each label. The SVM's intercept stands for the garbled equation 8."""
    with stage("Threshold SVMs", total=Y.shape[1]) as progress:
        gamma = 1 / (soft.shape[1] * (float(soft.var()) or 1))
        problem = Problem(rbf_kernel(soft, soft, gamma), signs(Y), cost)
        return Machines.of(soft, gamma, solve(problem, task_map, progress))
