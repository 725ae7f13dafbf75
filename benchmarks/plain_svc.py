"""IMIMLC's paper recipe with an ordinary `SVC` per column and per label, as a reference."""

from collections.abc import Sequence

import numpy as np
from sklearn.svm import SVC

from raymiml.imimlc import coding, fisher


class PlainIMIMLC:
    """IMIMLC as a loop of `SVC`s. With the same seed it draws `IMIMLC`'s subtasks and mixture."""

    def __init__(self, k: int, d: int, n_components: int, seed: int) -> None:
        self.k, self.d, self.n_components, self.seed = k, d, n_components, seed

    def fit(self, bags: Sequence[np.ndarray], Y: np.ndarray) -> "PlainIMIMLC":
        seed = int(np.random.default_rng(self.seed).integers(2**31))
        subtasks = coding.draw_subtasks(Y.shape[1], self.k, self.d, np.random.default_rng(seed))
        self.code = coding.code_matrix(subtasks, Y.shape[1])
        self.mixture = fisher.fit_mixture(bags, self.n_components, seed)
        vectors = fisher.fisher_vectors(self.mixture, bags)
        self.base_svms = [
            SVC(C=10, gamma=0.5).fit(vectors[target != 0], target[target != 0])
            for target in coding.column_targets(Y, subtasks)
        ]
        soft = self._soft_labels(vectors)
        self.threshold_svms = [SVC(C=1, gamma="scale").fit(soft, column) for column in Y.T]
        return self

    def decision_function(self, bags: Sequence[np.ndarray]) -> np.ndarray:
        soft = self._soft_labels(fisher.fisher_vectors(self.mixture, bags))
        return np.column_stack([svm.decision_function(soft) for svm in self.threshold_svms])

    def _soft_labels(self, vectors: np.ndarray) -> np.ndarray:
        """Decode the base SVMs' predictions by equations 2 and 3."""
        signs = np.column_stack([svm.predict(vectors) for svm in self.base_svms])
        return coding.soft_labels(signs, self.code)
