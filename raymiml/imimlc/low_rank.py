"""Fit either recipe on large data in passes, with Nystroem features against landmark bags.

The models have the form of the exact ones, with the landmarks as support vectors. Stage 1 learns
from a sample. One pass over all bags then sums the base SVMs' normal equations, and keeps the
features only of the bags that stage 3 learns from.

All columns share one Gram matrix, of all bags, so that a batch's sums stay small. In `auto`, a bag
that a coded column leaves out has the target 0. `paper` decides by each column's sign, and takes
more care: see `fit_paper`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.executor import Executor, batch_slices, single_threaded, thread_limit
from raymiml.core.progress import stage
from raymiml.data.passes import map_samples, map_to_rows, sample_instances, sizes_of, take
from raymiml.imimlc import coding, least_squares, sampling, svm
from raymiml.imimlc.auto import BaseLearners, KernelCombination, fit_combination, stack_scores
from raymiml.imimlc.codebook import N_SAMPLED_INSTANCES, Codebook, fit_codebook
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features.featurizer import FoldFeaturizers, fit_featurizers
from raymiml.imimlc.features.instance_selection import InstanceSelector, load_reduced, reduce_bags
from raymiml.imimlc.fisher import DiagonalGMM, fisher_vectors, fit_mixture
from raymiml.imimlc.least_squares import (
    ROWS_PER_TASK,
    OneVsRestTargets,
    equations_by_fold,
    fit_least_squares,
    margins,
    normal_equations,
    to_duals,
)
from raymiml.imimlc.paper import CodedEnsemble, PaperModel, embed_stand_ins
from raymiml.imimlc.ragged import Bags, RaggedBags, bag_batches
from raymiml.imimlc.svm import nystroem_basis, signed_targets

# Some bags' features for each kernel, and any further arrays with a row per bag.
BagArrays = tuple[list[np.ndarray], list[np.ndarray]]
_MIN_KEPT_PER_LABEL = 20


class Sums(NamedTuple):
    """What a pass leaves of the bags.

    equations: for each kernel, the normal equations of the bags in no fold.
    kept: of the other bags, each kernel's features in float16, and then the further arrays.
    """

    equations: list[np.ndarray]
    kept: list[np.ndarray]


def sum_over_bags(
    feature_map: "FeatureMap", bags: Bags, Y: np.ndarray, folds: np.ndarray, executor: Executor
) -> Sums:
    """Make the pass, a batch to a task."""
    signs = np.empty(Y.shape, dtype=np.int8)
    for rows in batch_slices(len(Y), ROWS_PER_TASK):
        signs[rows] = signed_targets(Y[rows]).T
    held_out, total = np.flatnonzero(folds >= 0), Sums([], [])
    batches = map_samples("Kernel features", _sum_batch, feature_map, bags, executor, signs, folds)
    for own_rows, own in batches:
        if not total.kept:
            total.equations.extend(np.zeros(part.shape) for part in own.equations)
            total.kept.extend(np.empty((len(held_out), *a.shape[1:]), a.dtype) for a in own.kept)
        for whole, part in zip(total.equations, own.equations, strict=True):
            whole += part
        for whole, part in zip(total.kept, own.kept, strict=True):
            whole[np.searchsorted(held_out, own_rows[folds[own_rows] >= 0])] = part
    return total


def _sum_batch(feature_map: "FeatureMap", bags: Bags, signs: np.ndarray, folds: np.ndarray) -> Sums:
    sums, kept = list[np.ndarray](), []
    for rows in bag_batches(bags):
        (features, others), is_kept = feature_map(bags[rows], folds[rows]), folds[rows] >= 0
        targets = feature_map.targets(np.where(signs[rows], signs[rows] > 0, np.nan)[~is_kept])
        own = map(normal_equations, (X[~is_kept] for X in features), targets)
        sums = list(map(np.add, sums, own) if sums else own)
        halved = [X[is_kept].astype(np.float16) for X in features]
        kept.append(halved + [array[is_kept] for array in others])
    equations = [total.astype(np.float32) for total in sums]
    return Sums(equations, [np.concatenate(parts) for parts in zip(*kept, strict=True)])


@dataclass(frozen=True)
class FisherFeatureMap:
    """Stage 1, with the Nystroem map of Fisher vectors against the landmarks' stand-ins."""

    mixture: DiagonalGMM
    support: np.ndarray
    gamma: float
    basis: np.ndarray
    subtasks: np.ndarray

    def __call__(self, bags: Bags, folds: np.ndarray) -> BagArrays:
        vectors = fisher_vectors(self.mixture, bags)
        return [svm.rbf_kernel_float32(vectors, self.support, self.gamma) @ self.basis], []

    def targets(self, Y: np.ndarray) -> list[np.ndarray]:
        """Mark each column's positive bags, and then each one's negative bags."""
        targets = coding.column_targets(Y, self.subtasks).T
        return [np.hstack([targets == 1, targets == -1])]


def draw_kept(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mark `MAX_HELD_OUT` random bags, and more of any label that those have too few of."""
    is_kept = rng.permutation(len(Y)) < sampling.MAX_HELD_OUT
    for marks in () if is_kept.all() else Y.T:
        rows = np.flatnonzero(marks == 1)
        n_lacking = max(0, _MIN_KEPT_PER_LABEL - int(is_kept[rows].sum()))
        is_kept[rng.permutation(rows[~is_kept[rows]])[:n_lacking]] = True
    return is_kept


def fit_fisher_map(
    bags: Bags, landmarks: np.ndarray, n_components: int, config: IMIMLCConfig, executor: Executor
) -> FisherFeatureMap:
    """Fit the mixture on a sample, and embed a stand-in for each bag in the rows `landmarks`."""
    sample = sample_instances(bags, sampling.MAX_SAMPLED_INSTANCES, config.seed, executor)
    with stage("Fisher vectors", n_components=n_components), thread_limit(1):
        mixture = fit_mixture([sample], n_components, config.seed)
        rng = np.random.default_rng([config.seed, 3])
        sample = sample[rng.permutation(len(sample))[:N_SAMPLED_INSTANCES]]
        codebook = fit_codebook(sample, mixture.standardize, rng)

    def embed(codebook: Codebook, bags: Bags, seeds: np.ndarray) -> np.ndarray:
        # Each bag has a seed of its own, so that the batches do not change its stand-in.
        pairs = zip(bags, map(np.random.default_rng, seeds), strict=True)
        return np.vstack([embed_stand_ins(mixture, codebook, [bag], rng) for bag, rng in pairs])

    chosen, seeds = take(bags, landmarks), rng.integers(2**31, size=len(landmarks))
    support = map_to_rows("Landmarks", embed, codebook, chosen, executor, seeds)
    with thread_limit(1):
        basis = nystroem_basis(svm.rbf_kernel(support, support, config.kernel_gamma))
    return FisherFeatureMap(mixture, support, config.kernel_gamma, basis, config.subtasks)


def fit_paper(
    feature_map: FisherFeatureMap,
    sums: Sums,
    Y: np.ndarray,
    config: IMIMLCConfig,
    rng: np.random.Generator,
    executor: Executor,
) -> PaperModel:
    """Fit stages 2 and 3 with least-squares SVMs. `Y` is that of the bags that the pass has kept.

    A column's direction is the linear discriminant of its positive and negative bags, under the
    covariance of all bags. Its slope and intercept are then fitted on those of its own bags that
    were kept. Stage 3 departs from equation 4, whose hinge loss becomes a squared loss.
    """
    [features], [of_others], subtasks = sums.kept, sums.equations, config.subtasks
    one_fold = np.zeros(len(Y), int)
    with stage("Base SVMs", total=subtasks.size) as progress, thread_limit(1):
        [of_kept] = equations_by_fold(features, feature_map.targets(Y)[0], one_fold, executor)
        gram, moments = np.split(of_others + of_kept, [len(of_kept)], axis=1)
        positive_means, negative_means = np.split(moments / np.maximum(moments[-1], 1), 2, axis=1)
        equations = [np.hstack([gram, positive_means - negative_means])]
        [weights] = fit_least_squares(equations, config.base_cost, executor, progress)
        weights = _rescaled(weights, features, coding.column_targets(Y, subtasks).T)
        duals = to_duals(weights, feature_map.basis)
        base_svms = svm.KernelSVMs(feature_map.support, feature_map.gamma, duals)
        ensemble = CodedEnsemble(subtasks, base_svms)
        batches = (features[rows] for rows in batch_slices(len(Y), ROWS_PER_TASK))
        soft = np.vstack([coding.soft_labels(margins(X, weights), ensemble.code) for X in batches])
    with stage("Threshold SVMs", total=Y.shape[1]) as progress, thread_limit(1):
        support = soft[sampling.shuffle_rare_first(Y, rng)[: config.rank]]
        gamma = svm.scale_gamma(soft)
        basis = nystroem_basis(svm.rbf_kernel(support, support, gamma))
        features = svm.rbf_kernel_float32(soft, support, gamma) @ basis
        equations = equations_by_fold(features, OneVsRestTargets.of(Y)(Y), one_fold, executor)
        [weights] = fit_least_squares(equations, config.threshold_cost, executor, progress)
        threshold_svms = svm.KernelSVMs(support, gamma, to_duals(weights, basis))
    return PaperModel(feature_map.mixture, ensemble, threshold_svms)


def _rescaled(weights: np.ndarray, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit each column's slope and intercept by least squares, on its own bags alone.

    As with an SVM, a column without bags predicts absent.
    """
    sums = np.zeros((5, weights.shape[1]))
    for rows in batch_slices(len(features), ROWS_PER_TASK):
        t = targets[rows]
        m = margins(features[rows], weights).astype(np.float64) * (t != 0)
        sums += [term.sum(axis=0) for term in (t != 0, m, t, m * m, m * t)]
    _, m, t, mm, mt = sums / np.maximum(sums[0], 1)
    slopes = (mt - m * t) / np.maximum(mm - m * m, 1e-30)
    rescaled = weights * slopes
    rescaled[-1] += np.where(sums[0], t - slopes * m, -1)
    return np.asarray(rescaled)


@dataclass(frozen=True)
class KernelFeatureMap:
    """Stage 1, with the Nystroem maps of both kernels against the landmarks' stand-ins."""

    selectors: list[InstanceSelector]
    featurizers: FoldFeaturizers
    support: list[np.ndarray]
    combination: KernelCombination
    bases: list[np.ndarray]
    subtasks: np.ndarray
    one_vs_rest: OneVsRestTargets

    def __call__(self, bags: Bags, folds: np.ndarray) -> BagArrays:
        """Compute the bags' features for both kernels, and the instance models' logits."""
        reduced = RaggedBags.of(reduce_bags(self.selectors, bags, folds))
        embeddings, logits = self.featurizers.transform(reduced, folds)
        kernels = self.combination.kernels_float32(embeddings, self._support32)
        features = [k @ basis for k, basis in zip(kernels, self.bases, strict=True)]
        return features, [logits.astype(np.float32)]

    @cached_property
    def _support32(self) -> list[np.ndarray]:
        return [vectors.astype(np.float32) for vectors in self.support]

    def targets(self, Y: np.ndarray) -> list[np.ndarray]:
        """Give the targets of `BaseLearners.mean_svms` and of `match_svms`."""
        one_vs_rest = self.one_vs_rest(Y)
        return [np.hstack([coding.column_targets(Y, self.subtasks).T, one_vs_rest]), one_vs_rest]

    def fit_svms(
        self, sums: Sums, Y: np.ndarray, folds: np.ndarray, cost: float, executor: Executor
    ) -> list[np.ndarray]:
        """Fit each kernel's least-squares SVMs without each fold, and then on all bags.

        `Y` and `folds` are those of the bags that the pass has kept.
        """
        weights, targets = [], self.targets(Y)
        n_columns = sum(own.shape[1] for own in targets)
        with stage("Base SVMs", total=(folds.max() + 2) * n_columns) as progress:
            for X, own, in_no_fold in zip(sums.kept[:-1], targets, sums.equations, strict=True):
                equations = [*equations_by_fold(X, own, folds, executor), in_no_fold]
                weights.append(fit_least_squares(equations, cost, executor, progress))
        return weights

    def with_svms(self, weights: list[np.ndarray]) -> BaseLearners:
        """Write the last of each kernel's `fit_svms` as SVMs over the landmarks."""
        with thread_limit(1):
            svms = map(to_duals, (own[-1] for own in weights), self.bases)
            featurizer = self.featurizers.featurizer
            return BaseLearners(featurizer, self.support, self.combination, self.subtasks, *svms)


def fit_kernel_map(
    bags: Bags,
    Y: np.ndarray,
    folds: np.ndarray,
    selectors: list[InstanceSelector],
    config: IMIMLCConfig,
    executor: Executor,
) -> KernelFeatureMap:
    """Fit stage 1 on a sample of `MAX_SAMPLED_INSTANCES`, whose first bags give the landmarks.

    If the bags in no fold fill the sample, one fit of the instance models serves all folds.
    """
    sizes = np.minimum(sizes_of(bags), selectors[0].n_kept) if selectors else sizes_of(bags)
    order = sampling.shuffle_rare_first(Y, np.random.default_rng([config.seed, 1]))
    if sizes[folds < 0].sum() >= sampling.MAX_SAMPLED_INSTANCES:
        order = order[folds[order] < 0]
    rows = order[: np.searchsorted(np.cumsum(sizes[order]), sampling.MAX_SAMPLED_INSTANCES) + 1]
    sample = load_reduced(selectors, take(bags, rows), folds[rows], executor)
    fitted, codebook = fit_featurizers(
        RaggedBags.of(sample), Y[rows], folds[rows], selectors, config, executor
    )
    landmarks, rng = sample[: config.rank], np.random.default_rng([config.seed, 3])
    with stage("Landmarks", rank=len(landmarks)), thread_limit(1):
        embeddings = fitted.featurizer.transform(RaggedBags.of(landmarks), np.float32)[0]
        combination = fit_combination(embeddings, config.kernel_gamma)
        support = fitted.featurizer.embed_stand_ins(codebook, landmarks, rng)
        kernels = combination.kernels(support, support)
        bases = list(executor.map(single_threaded, nystroem_basis, kernels))
    targets = config.subtasks, OneVsRestTargets.of(Y)
    return KernelFeatureMap(selectors, fitted, support, combination, bases, *targets)


def meta_features(
    sums: Sums,
    weights: list[np.ndarray],
    folds: np.ndarray,
    decoder: coding.Decoder,
    executor: Executor,
) -> np.ndarray:
    """Score the bags that the pass has kept, each by the SVMs that left its fold out."""

    def stack(item: Any) -> np.ndarray:
        fold, *features, logits = item
        by_kernel = map(margins, features, (own[fold] for own in weights))
        return stack_scores(decoder, list(by_kernel), logits)

    parts = [rows for own in least_squares.fold_tasks(folds) for rows in own if len(rows)]
    items = [(folds[rows[0]], *(array[rows] for array in sums.kept)) for rows in parts]
    with stage("Meta-features"):
        stacked = list(executor.map(single_threaded, stack, items))
        return np.asarray(np.concatenate(stacked)[np.argsort(np.concatenate(parts))])


FeatureMap = FisherFeatureMap | KernelFeatureMap
