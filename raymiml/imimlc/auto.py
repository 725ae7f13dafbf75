"""The model of `recipe="auto"`: base learners, a stacked meta-classifier and threshold SVMs.

The base learners have two bag kernels, each a weighted sum of RBF kernels on embeddings.
The mean kernel averages the Fisher vector's kernel with those of the two mean embeddings. The
best-match kernel compares the bags' highest similarity to each landmark, in which a lone instance
is not diluted. `_PROPORTIONS` has a column for each, and a row per embedding in the order of
`BagFeaturizer.transform`: the Fisher vector, then a mean and a best match per instance model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from raymiml.core.executor import Executor, batch_slices, single_threaded, thread_limit
from raymiml.core.progress import stage
from raymiml.imimlc import coding
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features.featurizer import BagFeatures, BagFeaturizer
from raymiml.imimlc.features.instance_selection import MAX_BAG_SIZE
from raymiml.imimlc.fisher import DiagonalGMM
from raymiml.imimlc.least_squares import fit_kernel_least_squares
from raymiml.imimlc.ragged import Bags, RaggedBags, bag_batches
from raymiml.imimlc.stacking import MetaClassifier, ThresholdSVMs
from raymiml.imimlc.svm import (
    DualCoefficients,
    NystroemKernel,
    SVMProblem,
    fit_svms,
    neg_sq_distances,
    rbf_kernel_float32,
    signed_targets,
    sq_norms,
)

_PROPORTIONS = np.array([(0.5, 0), (0.25, 0), (0, 0.5), (0.25, 0), (0, 0.5)])
# Stand-ins express only a part of each kernel, so the SVMs would be regularised too much.
_VARIANCES = np.array([1.5, 3])
_N_BAGS = 512

EMPTY_BAG_LOGIT = -30.0
# With more of any label's entries unchecked, the one-vs-rest SVMs are ones that can leave them out.
_MAX_UNCHECKED_SHARE = 0.1
_FILLED_SHARE = 0.25


@dataclass(frozen=True)
class KernelCombination:
    """Each embedding's RBF gamma, and its (2,) weights in the mean and best-match kernels."""

    gammas: np.ndarray
    weights: np.ndarray

    def kernels(
        self, A: list[np.ndarray], B: list[np.ndarray], B_norms: list[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Compute the mean and best-match kernels between two sets of bags' embeddings."""
        sums: list[Any] = [0, 0]
        B_norms = B_norms or [sq_norms(b.astype(np.float64)) for b in B]
        terms = zip(A, B, B_norms, self.gammas, self.weights, strict=True)
        for a, b, norms, gamma, weights in terms:
            neg_sq = neg_sq_distances(a, b, norms).astype(np.float32)
            sums[weights.argmax()] += weights.max() * np.exp(gamma * neg_sq.astype(np.float64))
        return sums

    def kernels_float32(self, A: list[np.ndarray], B: list[np.ndarray]) -> list[np.ndarray]:
        """Compute `kernels` quickly, for training."""
        sums: list[Any] = [0, 0]
        for a, b, gamma, weights in zip(A, B, self.gammas, self.weights, strict=True):
            sums[weights.argmax()] += np.float32(weights.max()) * rbf_kernel_float32(a, b, gamma)
        return sums


def fit_combination(embeddings: list[np.ndarray], gamma: float) -> KernelCombination:
    """Fit each embedding's gamma and weight, on at most `_N_BAGS` training bags.

    Each term gets its kernel's variance. `gamma` is for unit vectors, whose mean squared distance
    is about 2, and is scaled to suit the other embeddings.
    """
    gammas, weights = [], []
    for index, vectors in enumerate(embeddings):
        sample = vectors[:: -(-len(vectors) // _N_BAGS)]
        neg_sq = neg_sq_distances(sample, sample).astype(np.float32)
        mean_sq = -float(neg_sq.mean(dtype=np.float64))
        gammas.append(gamma if index == 0 or mean_sq < 1e-9 else 2 * gamma / mean_sq)
        variance = 1 - np.exp(gammas[-1] * neg_sq).mean(dtype=np.float64)
        weights.append(_VARIANCES * _PROPORTIONS[index] / max(variance, 1e-3))
    return KernelCombination(np.array(gammas), np.array(weights))


class BagKernels(NamedTuple):
    """The training bags' two kernels, as far as their stand-ins can express them."""

    combination: KernelCombination
    mean: NystroemKernel
    match: NystroemKernel


def fit_kernels(features: BagFeatures, gamma: float) -> BagKernels:
    """Fit the combination, and compute the training bags' two kernels."""
    with stage("Kernels"), thread_limit(1):
        combination = fit_combination(features.embeddings, gamma)
        to_support = combination.kernels_float32(features.embeddings, features.support)
        among_support = combination.kernels_float32(features.support, features.support)
        return BagKernels(combination, *map(NystroemKernel.of, to_support, among_support))


@dataclass(frozen=True)
class BaseLearners:
    """The instance models and base SVMs whose scores the meta-classifier stacks: stages 1 and 2.

    support: each embedding of the stand-in bags that the kernels are computed against.
    mean_svms: on the mean kernel, the k*d coded columns and then a one-vs-rest column per label.
    match_svms: on the best-match kernel, a one-vs-rest column per label.
    """

    featurizer: BagFeaturizer
    support: list[np.ndarray]
    combination: KernelCombination
    subtasks: np.ndarray
    mean_svms: DualCoefficients
    match_svms: DualCoefficients

    @cached_property
    def _support64(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The support in float64, and its squared norms, which all batches share."""
        support = [vectors.astype(np.float64) for vectors in self.support]
        return support, list(map(sq_norms, support))

    @cached_property
    def _decoder(self) -> coding.Decoder:
        return coding.Decoder.of(self.subtasks, len(self.featurizer.is_modelled))

    def meta_features(self, bags: RaggedBags) -> np.ndarray:
        """Score bags with every base learner, in the form that `stack_scores` gives."""
        embeddings, logits = self.featurizer.transform(bags)
        mean, match = self.combination.kernels(embeddings, *self._support64)
        margins = [self.mean_svms.margins(mean), self.match_svms.margins(match)]
        return stack_scores(self._decoder, margins, logits)


def stack_scores(
    decoder: coding.Decoder, margins: list[np.ndarray], logits: np.ndarray
) -> np.ndarray:
    """Stack the base learners' scores as input to the meta-classifier.

    `margins` are those of `mean_svms` and `match_svms`, and `logits` the instance models'.
    The result is (n, L, 7), with these in their order:

    coded: the mean margin of the coded columns in which the label is +1.
    soft_label: the paper's soft label (equations 2 and 3).
    one_vs_rest, best_match: the label's one-vs-rest margin on each kernel.
    logit_1, logit_2, proba: each instance model's bag logit, and their mean probability.
    """
    code = decoder.code
    columns, one_vs_rest = np.split(margins[0], [code.shape[1]], axis=1)
    coded = decoder.mean_margins(columns)
    soft, proba = coding.soft_labels(columns, code), expit(logits).mean(axis=2)
    return np.dstack([coded, soft, one_vs_rest, margins[1], np.minimum(logits, 20), proba])


def fit_base_learners(
    features: BagFeatures,
    kernels: BagKernels,
    Y: np.ndarray,
    folds: np.ndarray,
    config: IMIMLCConfig,
    executor: Executor,
) -> tuple[BaseLearners, np.ndarray]:
    """Fit the base SVMs, and return the learners with the out-of-fold meta-features.

    If no bag is in a fold (all are -1), the SVMs' scores are in-sample.
    """
    mean, match = kernels.mean.matrix, kernels.match.matrix
    subtasks, cost = config.subtasks, config.base_cost
    held_out = [folds == fold for fold in np.unique(folds[folds >= 0])]
    is_learned = [*(~rows for rows in held_out), np.ones(len(Y), dtype=bool)]
    total = len(is_learned) * (subtasks.size + 2 * Y.shape[1])
    with stage("Base SVMs", total=total) as progress:

        def fit_hinge(kernel: np.ndarray, targets: np.ndarray) -> list[DualCoefficients]:
            by_fold = np.vstack([targets * rows for rows in is_learned])
            duals = fit_svms(SVMProblem(kernel, by_fold, cost), executor, progress)
            return list(map(duals.select_columns, batch_slices(len(by_fold), len(targets))))

        def fit_one_vs_rest(kernel: np.ndarray) -> list[DualCoefficients]:
            if np.isnan(Y).mean(axis=0).max() > _MAX_UNCHECKED_SHARE:
                return fit_hinge(kernel, signed_targets(Y))
            fit = partial(fit_kernel_least_squares, kernel, Y, cost)
            fits = list(executor.map(single_threaded, fit, is_learned))
            progress.advance(len(fits) * Y.shape[1])
            return fits

        coded = fit_hinge(mean, coding.column_targets(Y, subtasks))
        on_mean = list(map(DualCoefficients.followed_by, coded, fit_one_vs_rest(mean)))
        on_match = fit_one_vs_rest(match)
        with thread_limit(1):
            margins = [_out_of_fold(*own, held_out) for own in ((on_mean, mean), (on_match, match))]
            svms = kernels.mean.over_support(on_mean[-1]), kernels.match.over_support(on_match[-1])
    learners = BaseLearners(
        features.featurizer, features.support, kernels.combination, subtasks, *svms
    )
    decoder = coding.Decoder.of(subtasks, features.logits.shape[1])
    return learners, stack_scores(decoder, margins, features.logits)


def _out_of_fold(
    fits: list[DualCoefficients], kernel: np.ndarray, held_out: list[np.ndarray]
) -> np.ndarray:
    """Score each fold by the fit without it. With no folds, the one fit scores all bags."""
    if not held_out:
        return fits[0].margins(kernel)
    margins = np.zeros((len(kernel), len(fits[0].svm_index)))
    for rows, svms in zip(held_out, fits, strict=False):
        margins[rows] = svms.margins(kernel[rows])
    return margins


@dataclass(frozen=True)
class AutoModel:
    """A fitted `recipe="auto"`, whose three parts each take the output of the one before."""

    base_learners: BaseLearners
    meta_classifier: MetaClassifier
    threshold_svms: ThresholdSVMs

    @property
    def mixture(self) -> DiagonalGMM:
        return self.base_learners.featurizer.mixture

    @property
    def subtasks(self) -> np.ndarray:
        return self.base_learners.subtasks

    def scores(self, bags: Bags) -> np.ndarray:
        """Compute (n, L) calibrated logits. A bag without instances gets `EMPTY_BAG_LOGIT`."""
        scores = np.full((len(bags), len(self.meta_classifier.prior)), EMPTY_BAG_LOGIT)
        if selector := self.base_learners.featurizer.selector:
            bags = [selector.reduce(bag) for bag in bags]
        for rows, batch in _nonempty_batches(bags):
            meta_features = self.base_learners.meta_features(batch)
            scores[rows] = self.threshold_svms(*self.meta_classifier(meta_features))
        return scores

    def explain(self, bags: Bags) -> list[np.ndarray]:
        """Compute, per bag, the (n_i, L) probability that each instance has each label.

        For a label that the instance models lack, an instance is scored as a bag of one.
        """
        featurizer = self.base_learners.featurizer
        per_bag = [np.empty((0, len(self.meta_classifier.prior)))] * len(bags)
        for rows, batch in _nonempty_batches(bags):
            proba = np.empty((len(batch.values), len(featurizer.is_modelled)))
            if not featurizer.is_modelled.all():
                proba = expit(self.scores(list(batch.values[:, None])))
            proba[:, featurizer.is_modelled] = featurizer.instance_probabilities(batch.values)
            for row, bag_proba in zip(rows, batch.with_values(proba).bags(), strict=True):
                per_bag[row] = bag_proba
        return per_bag

    def instance_shares(self, bags: Bags) -> list[np.ndarray]:
        """Give each instance the noisy-OR of a part of its bag that is filled with its like.

        Where many instances show a label, a small probability for each explains the bag, so that
        is all that the instance models learn.
        """
        counts = (max(1, _FILLED_SHARE * min(len(bag), MAX_BAG_SIZE)) for bag in bags)
        return [1 - (1 - own) ** n for own, n in zip(self.explain(bags), counts, strict=True)]


def _nonempty_batches(bags: Bags) -> Iterator[tuple[np.ndarray, RaggedBags]]:
    """Yield the bags that have instances in batches, each with its row numbers."""
    rows = np.flatnonzero([len(bag) for bag in bags])
    for batch in bag_batches([bag for bag in bags if len(bag)]):
        yield rows[batch], RaggedBags.of([bags[row] for row in rows[batch]])
