"""Both recipes for large data: each kernel is seen through some landmark bags only.

The models have the form of the exact ones, with the landmarks for support vectors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from raymiml.core.executor import Executor, batch_slices, single_threaded
from raymiml.core.progress import stage
from raymiml.imimlc import auto, coding, kernels, linear
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.ensemble import Ensemble
from raymiml.imimlc.featurizer import BagFeaturizer, fit_bag_features
from raymiml.imimlc.fisher import Mixture, fisher_vectors, fit_mixture
from raymiml.imimlc.nystroem import nystrom_basis
from raymiml.imimlc.paper import PaperModel
from raymiml.imimlc.ragged import RaggedBags, spans
from raymiml.imimlc.svm import KernelSVMs, rbf_kernel, signed_targets

# The mixture and the instance models learn from at most this many instances.
SAMPLE_INSTANCES = 100_000

Bags = Sequence[np.ndarray]


def rare_first(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order of the bags in which those with rare labels tend to come early."""
    present = Y == 1
    weights = (present / np.sqrt(np.maximum(present.sum(axis=0), 1), dtype=np.float32)).max(axis=1)
    return np.argsort(rng.exponential(size=len(Y)) / np.maximum(weights, len(Y) ** -0.5))


def _sample(bags: Bags, order: np.ndarray) -> np.ndarray:
    n_instances = np.cumsum([len(bags[row]) for row in order])
    return np.sort(order[: np.searchsorted(n_instances, SAMPLE_INSTANCES) + 1])


def _spread(function: Callable[..., Any], shared: Any, bags: Bags, executor: Executor) -> Any:
    """Each block of bags with its result. A task gets only its own bags."""
    parts = spans(bags)
    with stage("Kernel features", total=len(parts)) as progress:
        results = executor.map(single_threaded, (function, shared), [bags[part] for part in parts])
        yield from zip(parts, progress.track(results), strict=True)


class _Chart(NamedTuple):
    observer: BagFeaturizer
    support: list[np.ndarray]
    blend: kernels.Blend
    bases: list[np.ndarray]


def _charted(chart: _Chart, bags: Bags) -> tuple[list[np.ndarray], np.ndarray]:
    described, logits = chart.observer.observe(RaggedBags.of(bags))
    both = chart.blend.kernels(kernels.pairwise(described, chart.support)).astype(np.float32)
    return [kernels.compact(k @ b) for k, b in zip(both, chart.bases, strict=True)], logits


def fit_base_learners(
    bags: Bags, Y: np.ndarray, folds: np.ndarray, plan: IMIMLCConfig, rank: int, executor: Executor
) -> tuple[auto.BaseLearners, np.ndarray, np.ndarray]:
    """The witnesses, the bags that they have out-of-fold evidence for, and that evidence.

    If the instance models cannot take all instances, one fold gives the last stage enough.
    """
    order = rare_first(Y, np.random.default_rng([plan.seed, 1]))
    is_sampled = sum(map(len, bags)) > SAMPLE_INSTANCES // 2 and folds.max() > 0
    some = _sample(bags, order[folds[order] != 0]) if is_sampled else np.arange(len(Y))
    sample = RaggedBags.of([bags[row] for row in some.tolist()])
    rest = Y[some], folds[some], plan.sizes[0], plan.seed, executor
    groundwork = fit_bag_features(sample, *rest, by_fold=not is_sampled)
    folds = np.where(folds == 0, 0, -1) if is_sampled else folds
    held = folds >= 0

    with stage("Landmarks", rank=rank), threadpool_limits(1):
        landmarks = np.searchsorted(some, order[np.isin(order, some)][:rank])
        support = [vectors[landmarks] for vectors in groundwork.described]
        blend, both = kernels.fit_blend(kernels.pairwise(support, support), plan.kernel_gamma)
        chart = _Chart(groundwork.observer, support, blend, [nystrom_basis(k) for k in both])
    features = [np.empty((len(Y), basis.shape[1]), dtype=np.float16) for basis in chart.bases]
    logits = []
    for part, (own, own_logits) in _spread(_charted, chart, bags, executor):
        features[0][part], features[1][part] = own
        logits.append(own_logits[held[part]])

    all_targets = (
        np.vstack([coding.column_targets(Y, plan.subtasks), signed_targets(Y)]),
        signed_targets(Y),
    )
    duals, margins = [], []
    with stage("Base SVMs", total=sum(map(len, all_targets))) as progress:
        for X, targets, basis in zip(features, all_targets, chart.bases, strict=True):
            problem = linear.LinearProblem(X, targets, folds, plan.base_cost)
            weights = linear.solve_linear(problem, executor, progress)
            duals.append(linear.as_duals(weights[0], basis))
            margins.append(linear.held_margins(X, weights, folds))
    witnesses = auto.BaseLearners(chart.observer, support, blend, plan.subtasks, *duals)
    seen = np.concatenate(logits) if is_sampled else groundwork.logits[held]
    return witnesses, held, witnesses.weighed(margins[0], margins[1], seen)


def _fisher_features(shared: tuple[Mixture, np.ndarray, float, np.ndarray], bags: Bags) -> Any:
    mixture, support, gamma, basis = shared
    return kernels.compact(rbf_kernel(fisher_vectors(mixture, bags), support, gamma) @ basis)


def fit_paper(
    bags: Bags, Y: np.ndarray, size: int, plan: IMIMLCConfig, rank: int, executor: Executor
) -> PaperModel:
    rng = np.random.default_rng([plan.seed, 1])
    landmarks, gamma = rare_first(Y, rng)[:rank], plan.kernel_gamma
    with stage("Landmarks", rank=rank, n_components=size):
        some = _sample(bags, rng.permutation(len(Y)))
        mixture = fit_mixture([bags[row] for row in some], size, plan.seed)
        support = fisher_vectors(mixture, [bags[row] for row in landmarks])
        basis = nystrom_basis(rbf_kernel(support, support, gamma))
    results = _spread(_fisher_features, (mixture, support, gamma, basis), bags, executor)
    features = np.concatenate([own for _, own in results])
    parts, no_folds = batch_slices(len(Y), 4096), np.full(len(Y), -1)

    def fit(name: str, X: np.ndarray, targets: np.ndarray, cost: float) -> np.ndarray:
        with stage(name, total=len(targets)) as progress:
            problem = linear.LinearProblem(X, targets, no_folds, cost)
            return np.asarray(linear.solve_linear(problem, executor, progress)[0])

    weights = fit("Base SVMs", features, coding.column_targets(Y, plan.subtasks), plan.base_cost)
    ensemble = Ensemble(plan.subtasks, KernelSVMs(support, gamma, linear.as_duals(weights, basis)))
    soft = np.concatenate(
        [coding.soft_labels(linear.margins(features[p], weights), ensemble.code) for p in parts]
    )
    support, gamma = soft[landmarks], 1 / (soft.shape[1] * (float(soft.var()) or 1))
    basis = nystrom_basis(rbf_kernel(support, support, gamma))
    features = np.concatenate(
        [kernels.compact(rbf_kernel(soft[part], support, gamma) @ basis) for part in parts]
    )
    weights = fit("Threshold SVMs", features, signed_targets(Y), plan.threshold_cost)
    return PaperModel(
        mixture, ensemble, KernelSVMs(support, gamma, linear.as_duals(weights, basis))
    )
