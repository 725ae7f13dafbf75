"""The simple and the classic models that `compare` sets beside the job's. They are never saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from sklearn.preprocessing import StandardScaler

from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import Stage
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty
from raymiml.evaluation import metrics
from raymiml.imimlc import svm
from raymiml.imimlc.ragged import Bags, RaggedBags, bag_batches
from raymiml.labels.decision_rule import DecisionRule, Predictions

Transform = Callable[[Bags], np.ndarray]
DecisionFunction = Callable[[np.ndarray], np.ndarray]
_MAX_ITER = 100
_INSTANCES_PER_BATCH = 2048


@dataclass
class Baseline(ABC):
    """A model that only comparisons fit. It predicts as a `FittedModel` does."""

    random_state: int = 0

    @abstractmethod
    def fit(self, data: LabeledData, validation: LabeledData | None = None) -> Self: ...

    @abstractmethod
    def predict(self, data: LabeledData) -> Predictions: ...


class FrequencyBaseline(Baseline):
    """Ignores the features, and gives every sample the commonest training labels."""

    def fit(self, data: LabeledData, validation: LabeledData | None = None) -> Self:
        self._Y = data.Y
        return self

    def predict(self, data: LabeledData) -> Predictions:
        scores, labels = metrics.commonest_labels(self._Y, len(data))
        return Predictions(scores, scores, labels)


class BagVectorBaseline(Baseline):
    """Transforms each bag into one vector, and learns each label from that.

    Validation data chooses the cost, and whether to standardise, by micro F1. Without any, the
    first of each is taken.
    """

    costs: ClassVar[tuple[float, ...]] = (10, 1, 100)

    def fit(self, data: LabeledData, validation: LabeledData | None = None) -> Self:
        # MIMLSVM's T-criterion, but not where a bag may be free of labels: as for IMIMLC.
        always_label = bool((data.Y == 1).any(axis=1).all())
        self._rule = DecisionRule(np.zeros(data.Y.shape[1]), always_label=always_label)
        transformed: dict[Transform, np.ndarray] = {}

        def validation_f1(fit: tuple[Transform, DecisionFunction]) -> float:
            assert validation
            transform, decision_function = fit
            if transform not in transformed:
                transformed[transform] = transform(_without_empty_bags(validation))
            scores = decision_function(transformed[transform])
            predicted = self._rule.predict(scores, is_nonempty(validation)).labels
            return metrics.f1_for_choice(validation.Y, predicted)

        fits = self._fit_grid(data[is_nonempty(data)])
        best = max(fits, key=validation_f1) if validation else next(fits)
        self._transform, self._decision_function = best
        return self

    def predict(self, data: LabeledData) -> Predictions:
        scores = self._decision_function(self._transform(_without_empty_bags(data)))
        scores = np.where(is_nonempty(data)[:, None], scores, -1)
        return self._rule.predict(scores, is_nonempty(data))

    def _fit_grid(self, data: LabeledData) -> Iterator[tuple[Transform, DecisionFunction]]:
        for with_std in (True, False):
            transform, vectors = self._fit_transform(as_bags(data), with_std)
            for cost in self.costs:
                yield transform, self._fit_classifiers(vectors, data.Y, cost)

    @abstractmethod
    def _fit_transform(self, bags: Bags, with_std: bool) -> tuple[Transform, np.ndarray]:
        """Fit the map from bags to vectors, and apply it to the training bags."""

    def _fit_classifiers(self, vectors: np.ndarray, Y: np.ndarray, cost: float) -> DecisionFunction:
        """Fit an RBF SVM per label."""
        gamma = 1 / (float(vectors.var(axis=0).sum()) or 1)
        kernel = svm.rbf_kernel(vectors, vectors, gamma)
        problem = svm.SVMProblem(kernel, svm.signed_targets(Y), cost)
        duals = svm.fit_svms(problem, SerialExecutor(), Stage("SVMs"))
        return svm.KernelSVMs.of(vectors, gamma, duals).margins


class MeanSVM(BagVectorBaseline):
    """An SVM per label on the mean of each bag's instances."""

    def _fit_transform(self, bags: Bags, with_std: bool) -> tuple[Transform, np.ndarray]:
        scaler = StandardScaler(with_std=with_std)
        vectors = scaler.fit_transform(RaggedBags.of(bags).means())
        return lambda others: scaler.transform(RaggedBags.of(others).means()), vectors


class MIMLSVM(BagVectorBaseline):
    """An SVM per label on each bag's Hausdorff distances to the medoids of the training bags."""

    medoid_share: ClassVar[float] = 0.2

    def _fit_transform(self, bags: Bags, with_std: bool) -> tuple[Transform, np.ndarray]:
        scaler = StandardScaler(with_std=with_std).fit(np.concatenate(bags))

        def scale(others: Bags) -> Bags:
            ragged = RaggedBags.of(others)
            return ragged.with_values(scaler.transform(ragged.values)).bags()

        bags = scale(bags)
        distances, rng = hausdorff(bags, bags), np.random.default_rng(self.random_state)
        rows = k_medoids(distances, max(1, round(self.medoid_share * len(bags))), rng)
        medoids = [bags[row] for row in rows]
        return lambda others: hausdorff(scale(others), medoids), distances[:, rows]


class MIMLNN(MIMLSVM):
    """The same distances as the first of two layers. The second is regularised least squares."""

    medoid_share = 0.4
    costs = (1, 10, 0.1, 0.01)

    def _fit_classifiers(self, vectors: np.ndarray, Y: np.ndarray, cost: float) -> DecisionFunction:
        # In units of their spread, so that one list of costs suits any features.
        center, scale = vectors.mean(axis=0), float(np.sqrt(vectors.var(axis=0).mean())) or 1

        def hidden_layer(distances: np.ndarray) -> np.ndarray:
            return np.column_stack([(distances - center) / scale, np.ones(len(distances))])

        targets, hidden = svm.signed_targets(Y), hidden_layer(vectors)
        weights = np.empty((hidden.shape[1], len(targets)))
        for labels in svm.group_by_samples(targets, range(len(targets)), len(targets)):
            H = hidden[targets[labels[0]] != 0]
            gram = H.T @ H + np.eye(H.shape[1]) / cost
            weights[:, labels] = np.linalg.solve(gram, hidden.T @ targets[labels].T)
        return lambda distances: hidden_layer(distances) @ weights


def _without_empty_bags(data: LabeledData) -> Bags:
    """Give each empty bag one instance of zeros. Its scores are not used."""
    return [bag if len(bag) else np.zeros((1, data.n_features)) for bag in as_bags(data)]


def hausdorff(first: Bags, second: Bags) -> np.ndarray:
    """Compute the Hausdorff distance for each pair of a bag of `first` and one of `second`.

    That is the farthest that an instance of either is from the other bag.
    """
    lefts = [RaggedBags.of(first[rows]) for rows in bag_batches(first, _INSTANCES_PER_BATCH)]
    rights = [RaggedBags.of(second[rows]) for rows in bag_batches(second, _INSTANCES_PER_BATCH)]
    return np.block([[_hausdorff_block(left, right) for right in rights] for left in lefts])


def _hausdorff_block(left: RaggedBags, right: RaggedBags) -> np.ndarray:
    """Compute the distances between two batches of bags, as the larger of the directed ones."""

    def directed(A: RaggedBags, B: RaggedBags, neg_sq: np.ndarray) -> np.ndarray:
        return B.with_values(A.with_values(neg_sq).reduce(np.maximum).T).reduce(np.minimum)

    neg_sq = svm.neg_sq_distances(left.values, right.values)
    farthest = np.minimum(directed(left, right, neg_sq).T, directed(right, left, neg_sq.T))
    return np.asarray(np.sqrt(np.maximum(-farthest, 0)))


def k_medoids(distances: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster by a distance matrix, and return the rows of the k medoids.

    From a random start, each medoid moves to its cluster's most central member.
    """
    medoids = rng.choice(len(distances), k, replace=False)
    for _ in range(_MAX_ITER):
        cluster_of = distances[:, medoids].argmin(axis=1)
        # A medoid keeps its own cluster even where bags are identical.
        cluster_of[medoids] = range(k)
        clusters = (np.flatnonzero(cluster_of == cluster) for cluster in range(k))
        updated = np.array([c[distances[np.ix_(c, c)].sum(axis=1).argmin()] for c in clusters])
        if (updated == medoids).all():
            break
        medoids = updated
    return medoids
