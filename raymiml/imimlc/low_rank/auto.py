"""The base learners of `recipe="auto"` on the large-data path, in the order of their steps."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from raymiml.core.executor import Executor, single_threaded, thread_limit
from raymiml.core.progress import stage
from raymiml.data.passes import sizes_of, take
from raymiml.imimlc import coding, least_squares, sampling
from raymiml.imimlc.auto import BaseLearners, stack_scores
from raymiml.imimlc.coding import Decoder
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features.featurizer import FoldFeaturizers, fit_featurizers
from raymiml.imimlc.features.instance_selection import InstanceSelector, load_reduced, reduce_bags
from raymiml.imimlc.kernels import KernelCombination, fit_combination
from raymiml.imimlc.low_rank.sums import BagArrays, Sums
from raymiml.imimlc.nystroem import nystroem_basis
from raymiml.imimlc.ragged import Bags, RaggedBags


@dataclass(frozen=True)
class KernelFeatureMap:
    """Stage 1, with the Nystroem maps of both kernels against the landmarks' stand-ins."""

    selectors: list[InstanceSelector]
    featurizers: FoldFeaturizers
    support: list[np.ndarray]
    combination: KernelCombination
    bases: list[np.ndarray]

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

    def with_svms(self, subtasks: np.ndarray, weights: list[np.ndarray]) -> BaseLearners:
        """Write the last of each kernel's `fit_base_svms` as SVMs over the landmarks."""
        with thread_limit(1):
            svms = map(least_squares.to_duals, (own[-1] for own in weights), self.bases)
            featurizer = self.featurizers.featurizer
            return BaseLearners(featurizer, self.support, self.combination, subtasks, *svms)


def fit_feature_map(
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
    return KernelFeatureMap(selectors, fitted, support, combination, bases)


def column_targets(
    subtasks: np.ndarray, one_vs_rest: least_squares.OneVsRestTargets, Y: np.ndarray
) -> list[np.ndarray]:
    """Give the targets of `BaseLearners.mean_svms` and of `match_svms`."""
    return [np.hstack([coding.column_targets(Y, subtasks).T, one_vs_rest(Y)]), one_vs_rest(Y)]


def fit_base_svms(
    sums: Sums, targets: list[np.ndarray], folds: np.ndarray, cost: float, executor: Executor
) -> list[np.ndarray]:
    """Fit each kernel's least-squares SVMs without each fold, and then on all bags.

    `targets` and `folds` are those of the bags that the pass has kept.
    """
    weights, n_columns = [], sum(own.shape[1] for own in targets)
    with stage("Base SVMs", total=(folds.max() + 2) * n_columns) as progress:
        for X, own, in_no_fold in zip(sums.kept[:-1], targets, sums.equations, strict=True):
            equations = [*least_squares.equations_by_fold(X, own, folds, executor), in_no_fold]
            weights.append(least_squares.fit_least_squares(equations, cost, executor, progress))
    return weights


def meta_features(
    sums: Sums,
    weights: list[np.ndarray],
    folds: np.ndarray,
    subtasks: np.ndarray,
    executor: Executor,
) -> np.ndarray:
    """Score the bags that the pass has kept, each by the SVMs that left its fold out."""
    parts = [rows for own in least_squares.fold_tasks(folds) for rows in own if len(rows)]
    items = [(folds[rows[0]], *(array[rows] for array in sums.kept)) for rows in parts]
    with stage("Meta-features"):
        stacked = executor.map(single_threaded, partial(_stack_fold, subtasks, weights), items)
        return np.asarray(np.concatenate(list(stacked))[np.argsort(np.concatenate(parts))])


def _stack_fold(subtasks: np.ndarray, weights: list[np.ndarray], item: Any) -> np.ndarray:
    fold, *features, logits = item
    margins = map(least_squares.margins, features, (own[fold] for own in weights))
    return stack_scores(Decoder.of(subtasks, logits.shape[1]), list(margins), logits)
