"""Fit either recipe on large data, with Nystroem features against landmark bags for each kernel.

The models have the form of the exact ones, with the landmarks as support vectors. The mixture and
the instance models learn from at most `MAX_SAMPLED_INSTANCES` instances.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from raymiml.core.executor import Executor, batch_slices, single_threaded
from raymiml.core.progress import stage
from raymiml.imimlc import coding, linear
from raymiml.imimlc.auto import BaseLearners, base_targets
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.featurizer import BagFeaturizer, fit_bag_features
from raymiml.imimlc.fisher import DiagonalGMM, fisher_vectors, fit_mixture
from raymiml.imimlc.kernels import KernelCombination, distances_per_embedding, fit_combination
from raymiml.imimlc.nystroem import nystroem_basis
from raymiml.imimlc.paper import CodedEnsemble, PaperModel
from raymiml.imimlc.ragged import Bags, RaggedBags, bag_batches
from raymiml.imimlc.svm import KernelSVMs, rbf_kernel, signed_targets

MAX_SAMPLED_INSTANCES = 100_000


def shuffle_rare_first(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a random order of the bags in which those with rare labels tend to come early."""
    present = Y == 1
    weights = (present / np.sqrt(np.maximum(present.sum(axis=0), 1), dtype=np.float32)).max(axis=1)
    return np.argsort(rng.exponential(size=len(Y)) / np.maximum(weights, len(Y) ** -0.5))


def _subsample(bags: Bags, order: np.ndarray) -> np.ndarray:
    """Take rows from `order` until they have `MAX_SAMPLED_INSTANCES` instances, and sort them."""
    n_instances = np.cumsum([len(bags[row]) for row in order])
    return np.sort(order[: np.searchsorted(n_instances, MAX_SAMPLED_INSTANCES) + 1])


def _map_batches(function: Callable[..., Any], shared: Any, bags: Bags, executor: Executor) -> Any:
    """Yield each batch's slice with `function(shared, batch)`. A task gets only its own bags."""
    slices = bag_batches(bags)
    with stage("Kernel features", total=len(slices)) as progress:
        results = executor.map(single_threaded, (function, shared), [bags[rows] for rows in slices])
        yield from zip(slices, progress.track(results), strict=True)


def _auto_features(
    shared: tuple[BagFeaturizer, list[np.ndarray], KernelCombination, list[np.ndarray]], bags: Bags
) -> tuple[list[np.ndarray], np.ndarray]:
    """Compute the bags' Nystroem features for both kernels, and the instance models' logits."""
    featurizer, support, combination, bases = shared
    embeddings, logits = featurizer.transform(RaggedBags.of(bags))
    kernels = combination.kernels(distances_per_embedding(embeddings, support))
    features = (k.astype(np.float32) @ basis for k, basis in zip(kernels, bases, strict=True))
    return [X.astype(np.float16) for X in features], logits


def fit_base_learners(
    bags: Bags, Y: np.ndarray, folds: np.ndarray, config: IMIMLCConfig, executor: Executor
) -> tuple[BaseLearners, np.ndarray, np.ndarray]:
    """Fit the base learners of `recipe="auto"` with least-squares SVMs on Nystroem features.

    Returns the learners, a mask of the bags that have out-of-fold meta-features, and those
    meta-features. If the instance models cannot take all instances, only one fold is held out,
    which gives the last stage enough.
    """
    order = shuffle_rare_first(Y, np.random.default_rng([config.seed, 1]))
    is_sampled = sum(map(len, bags)) > MAX_SAMPLED_INSTANCES // 2 and folds.max() > 0
    subset = _subsample(bags, order[folds[order] != 0]) if is_sampled else np.arange(len(Y))
    sample = RaggedBags.of([bags[row] for row in subset.tolist()])
    args = Y[subset], folds[subset], config.mixture_sizes[0], config.seed, executor
    fitted = fit_bag_features(sample, *args, cross_validate=not is_sampled)
    folds = np.where(folds == 0, 0, -1) if is_sampled else folds
    held_out = folds >= 0

    with stage("Landmarks", rank=config.rank), threadpool_limits(1):
        landmarks = np.searchsorted(subset, order[np.isin(order, subset)][: config.rank])
        support = [vectors[landmarks] for vectors in fitted.embeddings]
        distances = distances_per_embedding(support, support)
        combination, kernels = fit_combination(distances, config.kernel_gamma)
        bases = [nystroem_basis(kernel) for kernel in kernels]
    features = [np.empty((len(Y), basis.shape[1]), dtype=np.float16) for basis in bases]
    shared, logits = (fitted.featurizer, support, combination, bases), []
    for rows, (batch, batch_logits) in _map_batches(_auto_features, shared, bags, executor):
        features[0][rows], features[1][rows] = batch
        logits.append(batch_logits[held_out[rows]])

    all_targets, svms, margins = base_targets(Y, config.subtasks), [], []
    with stage("Base SVMs", total=sum(map(len, all_targets))) as progress:
        for X, targets, basis in zip(features, all_targets, bases, strict=True):
            problem = linear.LinearProblem(X, targets, folds, config.base_cost)
            weights = linear.fit_least_squares(problem, executor, progress)
            svms.append(linear.to_duals(weights[0], basis))
            margins.append(linear.out_of_fold_margins(X, weights, folds))
    learners = BaseLearners(fitted.featurizer, support, combination, config.subtasks, *svms)
    held_out_logits = np.concatenate(logits) if is_sampled else fitted.logits[held_out]
    return learners, held_out, learners.stack_scores(margins, held_out_logits)


def _paper_features(shared: tuple[DiagonalGMM, np.ndarray, float, np.ndarray], bags: Bags) -> Any:
    """Compute the Nystroem features of the bags' Fisher vectors."""
    mixture, support, gamma, basis = shared
    return (rbf_kernel(fisher_vectors(mixture, bags), support, gamma) @ basis).astype(np.float16)


def fit_paper(
    bags: Bags, Y: np.ndarray, n_components: int, config: IMIMLCConfig, executor: Executor
) -> PaperModel:
    """Fit `recipe="paper"` with least-squares SVMs on Nystroem features in stages 2 and 3.

    This departs from equation 4, whose hinge loss becomes a squared loss.
    """
    rng, subtasks = np.random.default_rng([config.seed, 1]), config.subtasks
    landmarks, gamma = shuffle_rare_first(Y, rng)[: config.rank], config.kernel_gamma
    with stage("Landmarks", rank=config.rank, n_components=n_components):
        subset = _subsample(bags, rng.permutation(len(Y)))
        mixture = fit_mixture([bags[row] for row in subset], n_components, config.seed)
        support = fisher_vectors(mixture, [bags[row] for row in landmarks])
        basis = nystroem_basis(rbf_kernel(support, support, gamma))
    results = _map_batches(_paper_features, (mixture, support, gamma, basis), bags, executor)
    features = np.concatenate([batch for _, batch in results])
    batches, no_folds = batch_slices(len(Y), 4096), np.full(len(Y), -1)

    def fit(name: str, X: np.ndarray, targets: np.ndarray, cost: float) -> np.ndarray:
        with stage(name, total=len(targets)) as progress:
            problem = linear.LinearProblem(X, targets, no_folds, cost)
            return np.asarray(linear.fit_least_squares(problem, executor, progress)[0])

    weights = fit("Base SVMs", features, coding.column_targets(Y, subtasks), config.base_cost)
    ensemble = CodedEnsemble(subtasks, KernelSVMs(support, gamma, linear.to_duals(weights, basis)))
    margins = (linear.margins(features[rows], weights) for rows in batches)
    soft = np.concatenate([coding.soft_labels(batch, ensemble.code) for batch in margins])
    support, gamma = soft[landmarks], 1 / (soft.shape[1] * (float(soft.var()) or 1))
    basis = nystroem_basis(rbf_kernel(support, support, gamma))
    kernels = (rbf_kernel(soft[rows], support, gamma) for rows in batches)
    features = np.concatenate([(kernel @ basis).astype(np.float16) for kernel in kernels])
    weights = fit("Threshold SVMs", features, signed_targets(Y), config.threshold_cost)
    threshold_svms = KernelSVMs(support, gamma, linear.to_duals(weights, basis))
    return PaperModel(mixture, ensemble, threshold_svms)
