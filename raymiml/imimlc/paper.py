"""`recipe="paper"`: the three stages in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from raymiml.core.executor import Executor, batch_slices
from raymiml.core.progress import stage
from raymiml.imimlc import threshold_svms
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.ensemble import Ensemble, fit_ensemble
from raymiml.imimlc.fisher import Mixture, fisher_vectors, fit_mixture
from raymiml.imimlc.svm import KernelSVMs, Solution, closeness, rbf_kernel
from raymiml.storage.model_file import Arrays, add_prefix, strip_prefix

# Without held-out bags to fit it on: a score on the SVM's margin reads as 0.88.
DEFAULT_SLOPE = 2.0

Bags = Sequence[np.ndarray]


@dataclass(frozen=True)
class PaperModel:
    mixture: Mixture
    ensemble: Ensemble
    deciders: KernelSVMs

    @property
    def subtasks(self) -> np.ndarray:
        return self.ensemble.subtasks

    def scores(self, bags: Bags) -> np.ndarray:
        """(n, C) decision values. A bag without instances shows no label, and scores -1."""
        parts = (bags[block] for block in batch_slices(len(bags), 1024))
        return np.concatenate([self.scores_of(fisher_vectors(self.mixture, p), p) for p in parts])

    def scores_of(self, vectors: np.ndarray, bags: Bags) -> np.ndarray:
        scores = self.deciders.margins(self.ensemble.soft_labels(vectors))
        scores[~_filled(bags)] = -1
        return scores

    def explain(self, bags: Bags) -> list[np.ndarray]:
        """The paper has no model of instances, so each is scored as a bag of one."""
        alone = [instance[None] for bag in bags for instance in bag]
        scores = self.scores(alone or bags[:1])[: len(alone)]
        return np.split(expit(DEFAULT_SLOPE * scores), np.cumsum([len(bag) for bag in bags])[:-1])

    def to_arrays(self) -> Arrays:
        return {
            **add_prefix("mixture", self.mixture.to_arrays()),
            "subtasks": self.ensemble.subtasks,
            **add_prefix("base", self.ensemble.machines.to_arrays()),
            **add_prefix("threshold", self.deciders.to_arrays()),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "PaperModel":
        return cls(
            Mixture.from_arrays(strip_prefix("mixture", arrays)),
            Ensemble(arrays["subtasks"], KernelSVMs.from_arrays(strip_prefix("base", arrays))),
            KernelSVMs.from_arrays(strip_prefix("threshold", arrays)),
        )


@dataclass(frozen=True)
class Embedding:
    """Stage 1, which k, d and the costs do not change.

    `pairs` is the training vectors' kernel at `gamma`. With no gamma it is minus their squared
    distances, from which any kernel follows.
    """

    mixture: Mixture
    vectors: np.ndarray
    held_vectors: np.ndarray
    gamma: float | None
    pairs: np.ndarray
    _solved: dict[tuple[float, float], dict[bytes, Solution]] = field(default_factory=dict)

    def kernel(self, gamma: float) -> np.ndarray:
        return self.pairs if gamma == self.gamma else np.asarray(np.exp(self.pairs * gamma))

    def solved(self, gamma: float, cost: float) -> dict[bytes, Solution]:
        """The columns fitted so far with the latest settings. A larger d only adds to them."""
        if (gamma, cost) not in self._solved:
            self._solved.clear()
        return self._solved.setdefault((gamma, cost), {})


def embed(bags: Bags, held: Bags, n_components: int, seed: int, gamma: float | None) -> Embedding:
    with stage("Fisher vectors", n_components=n_components):
        mixture = fit_mixture(bags, n_components, seed)
        vectors = fisher_vectors(mixture, bags)
        pairs = (
            closeness(vectors, vectors) if gamma is None else rbf_kernel(vectors, vectors, gamma)
        )
        return Embedding(mixture, vectors, fisher_vectors(mixture, held), gamma, pairs)


def fit_paper(
    embedding: Embedding, Y: np.ndarray, plan: IMIMLCConfig, executor: Executor
) -> PaperModel:
    """Stages 2 and 3."""
    gamma, cost = plan.kernel_gamma, plan.base_cost
    kernel, solved = embedding.kernel(gamma), embedding.solved(gamma, cost)
    ensemble, soft = fit_ensemble(
        embedding.vectors, kernel, gamma, Y, plan.subtasks, cost, executor, solved
    )
    deciders = threshold_svms.fit_thresholds(soft, Y, plan.threshold_cost, executor)
    return PaperModel(embedding.mixture, ensemble, deciders)


def _filled(bags: Bags) -> np.ndarray:
    return np.array([len(bag) > 0 for bag in bags])
