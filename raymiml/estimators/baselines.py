"""The simple and the classic models that `compare` sets beside ours. They are never saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import numpy as np
from sklearn.preprocessing import StandardScaler

from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import Stage
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty
from raymiml.evaluation import metrics
from raymiml.imimlc.hausdorff import hausdorff, k_medoids
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.svm import (
    KernelSVMs,
    SVMProblem,
    fit_svms,
    group_by_rows,
    rbf_kernel,
    signed_targets,
)
from raymiml.labels.decision_rule import DecisionRule

Bags = list[np.ndarray]
Describer = Callable[[Bags], np.ndarray]
Scorer = Callable[[np.ndarray], np.ndarray]


class Rival(ABC):
    """As much of an `Estimator` as a comparison needs."""

    _kinds: ClassVar[tuple[str, ...]]
    _verdict: DecisionRule

    def __init__(self, random_state: int = 0) -> None:
        self.random_state = random_state

    @abstractmethod
    def fit(self, data: LabeledData, validation: LabeledData | None = None) -> Self: ...

    @abstractmethod
    def _outputs(self, data: LabeledData) -> tuple[np.ndarray, np.ndarray]: ...


class Frequency(Rival):
    _kinds = ("bags", "vectors", "pictures")

    def fit(self, data: LabeledData, validation: LabeledData | None = None) -> Self:
        self._Y, self._verdict = data.Y, DecisionRule(np.zeros(data.Y.shape[1]))
        return self

    def _outputs(self, data: LabeledData) -> tuple[np.ndarray, np.ndarray]:
        return metrics.commonest_labels(self._Y, len(data))


class OnVectors(Rival):
    """Describes a bag by one vector, and learns each label from that.

    Validation data chooses the cost, and whether to standardise, by micro F1. Without any, the
    first of each is taken.
    """

    _kinds = ("bags", "vectors")
    costs: ClassVar[tuple[float, ...]] = (10, 1, 100)

    def fit(self, data: LabeledData, validation: LabeledData | None = None) -> Self:
        # MIMLSVM's T-criterion, but not where a bag may be free of labels: as for our own model.
        self._verdict = DecisionRule(
            np.zeros(data.Y.shape[1]), always_label=bool((data.Y == 1).any(axis=1).all())
        )
        fits = self._fits(data[is_nonempty(data)])
        self._describe, self._score = (
            next(fits) if validation is None else self._best(fits, validation)
        )
        return self

    def _best(
        self, fits: Iterator[tuple[Describer, Scorer]], validation: LabeledData
    ) -> tuple[Describer, Scorer]:
        described: dict[Describer, np.ndarray] = {}

        def merit(fit: tuple[Describer, Scorer]) -> float:
            describe, score = fit
            if describe not in described:
                described[describe] = _described(describe, validation)
            predicted = self._verdict.decide(score(described[describe]), is_nonempty(validation))
            return float(np.nan_to_num(metrics.f1(validation.Y, predicted), nan=1))

        return max(fits, key=merit)

    def _fits(self, data: LabeledData) -> Iterator[tuple[Describer, Scorer]]:
        for standardises in (True, False):
            describe, vectors = self._describer(as_bags(data), standardises)
            for cost in self.costs:
                yield describe, self._scorer(vectors, data.Y, cost)

    def _outputs(self, data: LabeledData) -> tuple[np.ndarray, np.ndarray]:
        scores = np.where(
            is_nonempty(data)[:, None], self._score(_described(self._describe, data)), -1
        )
        return scores, self._verdict.decide(scores, is_nonempty(data))

    @abstractmethod
    def _describer(self, bags: Bags, standardises: bool) -> tuple[Describer, np.ndarray]:
        """The description that these training bags lead to, and their own vectors."""

    def _scorer(self, vectors: np.ndarray, Y: np.ndarray, cost: float) -> Scorer:
        """An RBF SVM per label."""
        gamma = 1 / (float(vectors.var(axis=0).sum()) or 1)
        problem = SVMProblem(rbf_kernel(vectors, vectors, gamma), signed_targets(Y), cost)
        return KernelSVMs.of(
            vectors, gamma, fit_svms(problem, SerialExecutor(), Stage("SVMs"))
        ).margins


class MeanSVM(OnVectors):
    def _describer(self, bags: Bags, standardises: bool) -> tuple[Describer, np.ndarray]:
        scaler = StandardScaler(with_std=standardises)
        vectors = scaler.fit_transform(RaggedBags.of(bags).means())
        return lambda others: scaler.transform(RaggedBags.of(others).means()), vectors


class MIMLSVM(OnVectors):
    """A bag is its Hausdorff distances to the medoids of the training bags."""

    medoid_share: ClassVar[float] = 0.2

    def _describer(self, bags: Bags, standardises: bool) -> tuple[Describer, np.ndarray]:
        scaler = StandardScaler(with_std=standardises).fit(np.concatenate(bags))

        def scaled(others: Bags) -> Bags:
            stacked = RaggedBags.of(others)
            return stacked.with_values(scaler.transform(stacked.values)).bags()

        bags = scaled(bags)
        distances, rng = hausdorff(bags, bags), np.random.default_rng(self.random_state)
        chosen = k_medoids(distances, max(1, round(self.medoid_share * len(bags))), rng)
        medoids = [bags[number] for number in chosen]
        return lambda others: hausdorff(scaled(others), medoids), distances[:, chosen]


class MIMLNN(MIMLSVM):
    """The same distances as the first of two layers. The second is regularised least squares."""

    medoid_share = 0.4
    costs = (1, 10, 0.1, 0.01)

    def _scorer(self, vectors: np.ndarray, Y: np.ndarray, cost: float) -> Scorer:
        # In units of their spread, so that one list of costs suits any features.
        centre, unit = vectors.mean(axis=0), float(np.sqrt(vectors.var(axis=0).mean())) or 1

        def layer(distances: np.ndarray) -> np.ndarray:
            return np.column_stack([(distances - centre) / unit, np.ones(len(distances))])

        targets, hidden = signed_targets(Y), layer(vectors)
        weights = np.empty((hidden.shape[1], len(targets)))
        for labels in group_by_rows(targets, range(len(targets)), len(targets)):
            H = hidden[targets[labels[0]] != 0]
            gram = H.T @ H + np.eye(H.shape[1]) / cost
            weights[:, labels] = np.linalg.solve(gram, hidden.T @ targets[labels].T)
        return lambda distances: layer(distances) @ weights


def _described(describe: Describer, data: LabeledData) -> np.ndarray:
    """A bag without instances gets a stand-in, whose scores are not used."""
    return describe([bag if len(bag) else np.zeros((1, data.n_features)) for bag in as_bags(data)])
