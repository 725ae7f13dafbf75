"""The base learners of `recipe="auto"` on the large-data path."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from raymiml.core.executor import Executor, single_threaded, thread_limit
from raymiml.core.progress import stage
from raymiml.data.passes import sizes_of, take
from raymiml.imimlc import coding, least_squares, sampling
from raymiml.imimlc.auto import BaseLearners, stack_scores
from raymiml.imimlc.checkpoints import StageCheckpoints
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features.featurizer import FoldFeaturizers, fit_featurizers
from raymiml.imimlc.features.instance_selection import (
    InstanceSelector,
    fit_selectors,
    load_reduced,
    reduce_bags,
)
from raymiml.imimlc.kernels import KernelCombination, distances_per_embedding, fit_combination
from raymiml.imimlc.low_rank.sums import (
    ROWS_PER_TASK,
    equations_by_fold,
    sum_over_bags,
)
from raymiml.imimlc.nystroem import nystroem_basis
from raymiml.imimlc.one_vs_rest import OneVsRestTargets
from raymiml.imimlc.ragged import Bags, RaggedBags
from raymiml.imimlc.sampling import shuffle_rare_first
from raymiml.storage.model_file import Arrays, add_prefix, numbered_sections, strip_prefix


@dataclass(frozen=True)
class _AutoFeatureMap:
    """Stage 1 of `recipe="auto"` with the Nystroem maps of both kernels, as a `FeatureMap`."""

    featurizers: FoldFeaturizers
    support: list[np.ndarray]
    combination: KernelCombination
    bases: list[np.ndarray]
    selectors: Sequence[InstanceSelector] = ()

    def __call__(self, bags: Bags, folds: np.ndarray) -> tuple[list[np.ndarray], Arrays]:
        reduced = RaggedBags.of(reduce_bags(list(self.selectors), bags, folds))
        embeddings, logits = self.featurizers.transform(reduced, folds)
        kernels = self.combination.kernels_float32(embeddings, self._support32)
        features = [k @ basis for k, basis in zip(kernels, self.bases, strict=True)]
        return features, {"logits": logits.astype(np.float32)}

    @cached_property
    def _support32(self) -> list[np.ndarray]:
        return [vectors.astype(np.float32) for vectors in self.support]

    def to_arrays(self) -> Arrays:
        return {
            **self.featurizers.to_arrays(),
            **add_prefix("combination", self.combination.to_arrays()),
            **{f"support.{n}": vectors for n, vectors in enumerate(self.support)},
            **{f"bases.{n}": basis for n, basis in enumerate(self.bases)},
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "_AutoFeatureMap":
        combination = KernelCombination.from_arrays(strip_prefix("combination", arrays))
        support, bases = _numbered("support", arrays), _numbered("bases", arrays)
        return cls(FoldFeaturizers.from_arrays(arrays), support, combination, bases)


def _numbered(prefix: str, arrays: Arrays) -> list[np.ndarray]:
    own = strip_prefix(prefix, arrays)
    return [own[str(number)] for number in range(len(own))]


def _fit_auto_feature_map(
    bags: Bags,
    Y: np.ndarray,
    folds: np.ndarray,
    selectors: list[InstanceSelector],
    config: IMIMLCConfig,
    executor: Executor,
) -> Arrays:
    """Fit stage 1 on a sample of `MAX_SAMPLED_INSTANCES`, whose first bags give the landmarks.

    If the bags in no fold fill the sample, one fit of the instance models serves all folds.
    """
    sizes = np.minimum(sizes_of(bags), selectors[0].n_kept) if selectors else sizes_of(bags)
    order = shuffle_rare_first(Y, np.random.default_rng([config.seed, 1]))
    if sizes[folds < 0].sum() >= sampling.MAX_SAMPLED_INSTANCES:
        order = order[folds[order] < 0]
    rows = order[: np.searchsorted(np.cumsum(sizes[order]), sampling.MAX_SAMPLED_INSTANCES) + 1]
    sample = load_reduced(selectors, take(bags, rows), folds[rows], executor)
    n_components, seed = config.mixture_sizes[0], config.seed
    fitted, codebook = fit_featurizers(
        RaggedBags.of(sample), Y[rows], folds[rows], n_components, seed, executor
    )
    with stage("Landmarks", rank=len(sample[: config.rank])), thread_limit(1):
        landmarks, rng = sample[: config.rank], np.random.default_rng([seed, 3])
        embeddings = fitted.featurizer.transform(RaggedBags.of(landmarks), np.float32)[0]
        combination = fit_combination(embeddings, config.kernel_gamma)
        support = fitted.featurizer.embed_stand_ins(codebook, landmarks, rng)
        widened = [vectors.astype(np.float64) for vectors in support]
        kernels = combination.kernels(distances_per_embedding(widened, widened))
        bases = list(executor.map(single_threaded, (_basis, None), kernels))
    return _AutoFeatureMap(fitted, support, combination, bases).to_arrays()


def _basis(_: None, kernel: np.ndarray) -> np.ndarray:
    return nystroem_basis(kernel)


def _targets(
    subtasks: np.ndarray, one_vs_rest: OneVsRestTargets, Y: np.ndarray
) -> list[np.ndarray]:
    """Give the targets of `BaseLearners.mean_svms` and of `match_svms`."""
    return [np.hstack([coding.column_targets(Y, subtasks).T, one_vs_rest(Y)]), one_vs_rest(Y)]


def fit_base_learners(
    bags: Bags,
    Y: np.ndarray,
    folds: np.ndarray,
    config: IMIMLCConfig,
    executor: Executor,
    checkpoints: StageCheckpoints,
) -> tuple[BaseLearners, np.ndarray]:
    """Fit the base learners of `recipe="auto"` with least-squares SVMs on Nystroem features.

    Returns the learners, and the out-of-fold meta-features of the bags whose fold is not -1.
    """

    def select() -> Arrays:
        fitted = enumerate(fit_selectors(bags, Y, folds, config.seed, executor))
        return {f"{n}.{key}": a for n, own in fitted for key, a in own.to_arrays().items()}

    selected = checkpoints.restore_or_run("selection of instances", select)
    selectors = [InstanceSelector.from_arrays(part) for part in numbered_sections(selected)]
    fit_map = partial(_fit_auto_feature_map, bags, Y, folds, selectors, config, executor)
    feature_map = _AutoFeatureMap.from_arrays(
        checkpoints.restore_or_run("instance models", fit_map)
    )
    feature_map, targets_of = (
        replace(feature_map, selectors=selectors),
        partial(_targets, config.subtasks, OneVsRestTargets.of(Y)),
    )
    summed = checkpoints.restore_or_run(
        "kernel features",
        partial(sum_over_bags, (feature_map, targets_of), bags, Y, folds, executor),
    )
    features, Y, folds = _numbered("features", summed), Y[folds >= 0], folds[folds >= 0]

    def fit_svms() -> Arrays:
        all_targets, weights = targets_of(Y), {}
        total = (folds.max() + 2) * sum(targets.shape[1] for targets in all_targets)
        with stage("Base SVMs", total=total) as progress:
            for n, (X, targets) in enumerate(zip(features, all_targets, strict=True)):
                sums = [*equations_by_fold(X, targets, folds, executor), summed[f"equations.{n}"]]
                weights[f"weights.{n}"] = least_squares.fit_least_squares(
                    sums, config.base_cost, executor, progress
                )
        return weights

    all_weights = _numbered("weights", checkpoints.restore_or_run("base SVMs", fit_svms))
    featurizer = replace(
        feature_map.featurizers.featurizer, selector=selectors[-1] if selectors else None
    )
    with thread_limit(1):
        svms = map(
            least_squares.to_duals, (weights[-1] for weights in all_weights), feature_map.bases
        )
        learners = BaseLearners(
            featurizer, feature_map.support, feature_map.combination, config.subtasks, *svms
        )
    by_fold = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
    parts = [p for rows in by_fold for p in np.array_split(rows, 1 + len(rows) // ROWS_PER_TASK)]
    items = [
        (folds[rows[0]], [X[rows] for X in features], summed["logits"][rows]) for rows in parts
    ]
    with stage("Meta-features"):
        shared = _stack_scores, (config.subtasks, all_weights)
        stacked = np.concatenate(list(executor.map(single_threaded, shared, items)))
    return learners, stacked[np.argsort(np.concatenate(parts))]


def _stack_scores(shared: tuple[np.ndarray, list[np.ndarray]], item: tuple[Any, ...]) -> np.ndarray:
    """Compute the meta-features of some bags of one fold."""
    (subtasks, all_weights), (fold, features, logits) = shared, item
    margins = [
        least_squares.margins(X, w[fold]) for X, w in zip(features, all_weights, strict=True)
    ]
    return stack_scores(subtasks, margins, logits)
