"""`recipe="paper"`: the three stages in order, and the choice of the mixture's size."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
from scipy.special import expit

from raymiml import calibration, metrics
from raymiml.imimlc import thresholds
from raymiml.imimlc.ensemble import Ensemble, fit_ensemble
from raymiml.imimlc.fisher import Mixture, fisher_vectors, fit_mixture
from raymiml.imimlc.svm import Machines, Solution, closeness, rbf_kernel
from raymiml.mapping import TaskMap, blocks
from raymiml.progress import stage
from raymiml.storage.model_file import Arrays, nested, section

COMPONENT_CHOICES = (1, 2, 4, 8, 16)
COMPONENTS_WITHOUT_VALIDATION = 4

Bags = Sequence[np.ndarray]


@dataclass(frozen=True)
class Plan:
    """Everything that is settled before work is sent out, all randomness included."""

    subtasks: np.ndarray
    component_choices: Sequence[int]
    mixture_seed: int
    kernel_gamma: float
    base_cost: float
    threshold_cost: float


@dataclass(frozen=True)
class PaperModel:
    """`always_label`: no training bag was free of labels, so every bag gets at least one."""

    mixture: Mixture
    ensemble: Ensemble
    deciders: Machines
    always_label: bool
    slope: float = thresholds.DEFAULT_SLOPE

    def scores(self, bags: Bags) -> np.ndarray:
        """(n, C) decision values. A bag without instances shows no label, and scores -1."""
        parts = (bags[block] for block in blocks(len(bags), 1024))
        return np.concatenate([self.scores_of(fisher_vectors(self.mixture, p), p) for p in parts])

    def scores_of(self, vectors: np.ndarray, bags: Bags) -> np.ndarray:
        scores = self.deciders.margins(self.ensemble.soft_labels(vectors))
        scores[~_filled(bags)] = -1
        return scores

    def decide(self, scores: np.ndarray, bags: Bags) -> np.ndarray:
        return thresholds.decide(scores, self.always_label & _filled(bags))

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(expit(self.slope * scores))

    def to_arrays(self) -> Arrays:
        return {
            **nested("mixture", asdict(self.mixture)),
            "subtasks": self.ensemble.subtasks,
            **nested("base", self.ensemble.machines.to_arrays()),
            **nested("threshold", self.deciders.to_arrays()),
            "always_label": np.array(self.always_label),
            "slope": np.array(self.slope),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "PaperModel":
        return cls(
            Mixture(**section("mixture", arrays)),
            Ensemble(arrays["subtasks"], Machines.from_arrays(section("base", arrays))),
            Machines.from_arrays(section("threshold", arrays)),
            bool(arrays["always_label"]),
            float(arrays["slope"]),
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
    bags: Bags,
    Y: np.ndarray,
    validation: tuple[Bags, np.ndarray] | None,
    plan: Plan,
    task_map: TaskMap,
    ready: Mapping[int, Embedding],
) -> PaperModel:
    """Fit once per mixture size, and keep the fit with the best micro F1 on `validation`.

    `ready` may hold the embedding for a size.
    """
    held_bags, held_Y = validation or ([], Y[:0])

    def judged(size: int) -> tuple[float, PaperModel]:
        embedding = ready.get(size) or embed(
            bags, held_bags, size, plan.mixture_seed, plan.kernel_gamma
        )
        model = _fit_svms(embedding, Y, plan, task_map)
        if validation is None:
            return 0, model
        with stage("Validation", n_components=len(model.mixture.weights)) as progress:
            scores = model.scores_of(embedding.held_vectors, held_bags)
            # F1 is undefined only when nothing is present and nothing is predicted: no mistake.
            f1 = float(np.nan_to_num(metrics.f1(held_Y, model.decide(scores, held_bags)), nan=1))
            progress.facts["f1_micro"] = f1
        # Without an offset, 0.5 stays the cut.
        return f1, replace(model, slope=calibration.platt(scores, held_Y, offset=False)[0])

    return max(map(judged, plan.component_choices), key=lambda pair: pair[0])[1]


def _fit_svms(embedding: Embedding, Y: np.ndarray, plan: Plan, task_map: TaskMap) -> PaperModel:
    gamma = plan.kernel_gamma
    ensemble, soft = fit_ensemble(
        embedding.vectors,
        embedding.kernel(gamma),
        gamma,
        Y,
        plan.subtasks,
        plan.base_cost,
        task_map,
        embedding.solved(gamma, plan.base_cost),
    )
    deciders = thresholds.fit_thresholds(soft, Y, plan.threshold_cost, task_map)
    always_label = bool((Y == 1).any(axis=1).all())
    return PaperModel(embedding.mixture, ensemble, deciders, always_label)


def _filled(bags: Bags) -> np.ndarray:
    return np.array([len(bag) > 0 for bag in bags])
