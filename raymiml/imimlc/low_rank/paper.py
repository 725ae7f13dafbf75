"""`recipe="paper"` on the large-data path.

A column's direction is the linear discriminant of its positive and negative bags, under the
covariance of all bags. Its slope and intercept are then fitted on those of its own bags that the
pass has kept.
"""

from dataclasses import dataclass

import numpy as np

from raymiml.core.executor import Executor, batch_slices, thread_limit
from raymiml.core.progress import stage
from raymiml.data.passes import map_to_rows, sample_instances, take
from raymiml.imimlc import coding, sampling
from raymiml.imimlc.codebook import N_SAMPLED_INSTANCES, Codebook, fit_codebook
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.fisher import DiagonalGMM, fisher_vectors, fit_mixture
from raymiml.imimlc.least_squares import (
    ROWS_PER_TASK,
    OneVsRestTargets,
    equations_by_fold,
    fit_least_squares,
    margins,
    to_duals,
)
from raymiml.imimlc.low_rank.sums import BagArrays, Sums
from raymiml.imimlc.nystroem import nystroem_basis
from raymiml.imimlc.paper import CodedEnsemble, PaperModel, embed_stand_ins
from raymiml.imimlc.ragged import Bags
from raymiml.imimlc.sampling import shuffle_rare_first
from raymiml.imimlc.svm import KernelSVMs, rbf_kernel, rbf_kernel_float32, scale_gamma

_MIN_KEPT_PER_LABEL = 20


@dataclass(frozen=True)
class FisherFeatureMap:
    """Stage 1, with the Nystroem map of Fisher vectors against the landmarks' stand-ins."""

    mixture: DiagonalGMM
    support: np.ndarray
    gamma: float
    basis: np.ndarray

    def __call__(self, bags: Bags, folds: np.ndarray) -> BagArrays:
        kernel = rbf_kernel_float32(fisher_vectors(self.mixture, bags), self.support, self.gamma)
        return [kernel @ self.basis], []


def draw_kept(Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mark `MAX_HELD_OUT` random bags, and more of any label that those have too few of."""
    is_kept = rng.permutation(len(Y)) < sampling.MAX_HELD_OUT
    for marks in () if is_kept.all() else Y.T:
        rows = np.flatnonzero(marks == 1)
        n_lacking = max(0, _MIN_KEPT_PER_LABEL - int(is_kept[rows].sum()))
        is_kept[rng.permutation(rows[~is_kept[rows]])[:n_lacking]] = True
    return is_kept


def fit_feature_map(
    bags: Bags, landmarks: np.ndarray, n_components: int, config: IMIMLCConfig, executor: Executor
) -> FisherFeatureMap:
    """Fit the mixture on a sample, and embed a stand-in for each bag in the rows `landmarks`."""
    sample = sample_instances(bags, sampling.MAX_SAMPLED_INSTANCES, config.seed, executor)
    with stage("Fisher vectors", n_components=n_components), thread_limit(1):
        mixture = fit_mixture([sample], n_components, config.seed)
        rng = np.random.default_rng([config.seed, 3])
        sample = sample[rng.permutation(len(sample))[:N_SAMPLED_INSTANCES]]
        shared = mixture, fit_codebook(sample, mixture.standardize, rng)
    chosen, seeds = take(bags, landmarks), rng.integers(2**31, size=len(landmarks))
    support = map_to_rows("Landmarks", _embed_landmarks, shared, chosen, executor, seeds)
    with thread_limit(1):
        basis = nystroem_basis(rbf_kernel(support, support, config.kernel_gamma))
    return FisherFeatureMap(mixture, support, config.kernel_gamma, basis)


def _embed_landmarks(
    shared: tuple[DiagonalGMM, Codebook], bags: Bags, seeds: np.ndarray
) -> np.ndarray:
    """Give each bag a seed of its own, so that the batches do not change its stand-in."""
    rngs = map(np.random.default_rng, seeds)
    return np.vstack(
        [embed_stand_ins(*shared, [b], rng) for b, rng in zip(bags, rngs, strict=True)]
    )


def column_targets(subtasks: np.ndarray, Y: np.ndarray) -> list[np.ndarray]:
    """Mark each column's positive bags, and then each one's negative bags."""
    targets = coding.column_targets(Y, subtasks).T
    return [np.hstack([targets == 1, targets == -1])]


def fit_svms(
    feature_map: FisherFeatureMap,
    sums: Sums,
    Y: np.ndarray,
    config: IMIMLCConfig,
    rng: np.random.Generator,
    executor: Executor,
) -> PaperModel:
    """Fit stages 2 and 3 with least-squares SVMs. `Y` is that of the bags that the pass has kept.

    This departs from equation 4, whose hinge loss becomes a squared loss.
    """
    [features], [of_others], subtasks = sums.kept, sums.equations, config.subtasks
    with stage("Base SVMs", total=subtasks.size) as progress, thread_limit(1):
        [targets] = column_targets(subtasks, Y)
        [of_kept] = equations_by_fold(features, targets, np.zeros(len(Y), int), executor)
        total = [_with_mean_differences(of_others + of_kept)]
        [weights] = fit_least_squares(total, config.base_cost, executor, progress)
        weights = _rescaled(weights, features, coding.column_targets(Y, subtasks).T)
        duals = to_duals(weights, feature_map.basis)
        ensemble = CodedEnsemble(
            subtasks, KernelSVMs(feature_map.support, feature_map.gamma, duals)
        )
        batches = (features[rows] for rows in batch_slices(len(Y), ROWS_PER_TASK))
        soft = [coding.soft_labels(margins(batch, weights), ensemble.code) for batch in batches]
    with thread_limit(1):
        threshold_svms = _fit_threshold_svms(np.concatenate(soft), Y, config, rng, executor)
    return PaperModel(feature_map.mixture, ensemble, threshold_svms)


def _with_mean_differences(equations: np.ndarray) -> np.ndarray:
    """Turn the sums for `column_targets` into the difference of each column's two class means."""
    gram, sums = np.split(equations, [len(equations)], axis=1)
    positives, negatives = np.split(sums / np.maximum(sums[-1], 1), 2, axis=1)
    return np.hstack([gram, positives - negatives])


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


def _fit_threshold_svms(
    soft: np.ndarray,
    Y: np.ndarray,
    config: IMIMLCConfig,
    rng: np.random.Generator,
    executor: Executor,
) -> KernelSVMs:
    """Fit the paper's threshold SVMs on Nystroem features of the soft labels."""
    with stage("Threshold SVMs", total=Y.shape[1]) as progress:
        support = soft[shuffle_rare_first(Y, rng)[: config.rank]]
        gamma = scale_gamma(soft)
        basis = nystroem_basis(rbf_kernel(support, support, gamma))
        features = rbf_kernel_float32(soft, support, gamma) @ basis
        targets = OneVsRestTargets.of(Y)(Y)
        equations = equations_by_fold(features, targets, np.zeros(len(Y), int), executor)
        [weights] = fit_least_squares(equations, config.threshold_cost, executor, progress)
        return KernelSVMs(support, gamma, to_duals(weights, basis))
