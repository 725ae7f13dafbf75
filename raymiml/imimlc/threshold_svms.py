"""Stage 3: an SVM per label decides from all soft labels, in place of a fixed cut."""

import numpy as np

from raymiml.core.executor import Executor
from raymiml.core.progress import stage
from raymiml.imimlc.svm import KernelSVMs, SVMProblem, fit_svms, rbf_kernel, signed_targets


def fit_thresholds(soft: np.ndarray, Y: np.ndarray, cost: float, executor: Executor) -> KernelSVMs:
    """Equations 4 to 7 for each label. The SVM's intercept stands for the garbled equation 8."""
    with stage("Threshold SVMs", total=Y.shape[1]) as progress:
        gamma = 1 / (soft.shape[1] * (float(soft.var()) or 1))
        problem = SVMProblem(rbf_kernel(soft, soft, gamma), signed_targets(Y), cost)
        return KernelSVMs.of(soft, gamma, fit_svms(problem, executor, progress))
