"""Stage 2: the k*d coded base SVMs, which turn Fisher vectors into soft labels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from raymiml.core.executor import Executor, batch_slices
from raymiml.core.progress import stage
from raymiml.imimlc import coding
from raymiml.imimlc.svm import KernelSVMs, Solution, SVMProblem, fit_svms


@dataclass(frozen=True)
class Ensemble:
    subtasks: np.ndarray
    machines: KernelSVMs

    @cached_property
    def code(self) -> sparse.csr_array:
        # Every label is in some subtask, so the highest one gives their number.
        return coding.code_matrix(self.subtasks, int(self.subtasks.max()) + 1)

    def soft_labels(self, vectors: np.ndarray) -> np.ndarray:
        return coding.soft_labels(self.machines.margins(vectors), self.code)


def fit_ensemble(
    vectors: np.ndarray,
    kernel: np.ndarray,
    gamma: float,
    Y: np.ndarray,
    subtasks: np.ndarray,
    cost: float,
    executor: Executor,
    solved: dict[bytes, Solution],
) -> tuple[Ensemble, np.ndarray]:
    """The ensemble, and its (n, C) soft labels for the training bags."""
    with stage("Base SVMs", total=subtasks.size) as progress:
        problem = SVMProblem(kernel, coding.column_targets(Y, subtasks), cost)
        duals = fit_svms(problem, executor, progress, solved)
        ensemble = Ensemble(subtasks, KernelSVMs.of(vectors, gamma, duals))
        soft = [
            coding.soft_labels(duals.margins(kernel[rows]), ensemble.code)
            for rows in batch_slices(len(vectors), 1024)
        ]
    return ensemble, np.concatenate(soft)
