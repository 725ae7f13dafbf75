"""Stage 1 of `recipe="auto"`: choose the scalers, fit the instance models and embed the bags.

None of it depends on k, d, the kernel's gamma or the costs, so a sweep does it once. There are two
instance models, on the best scaler and the second best, each with its entry of `_GAMMA_SCALES`
and of `_L2_PENALTIES`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits

from raymiml.core.executor import Executor, single_threaded
from raymiml.core.progress import stage
from raymiml.imimlc import instance_model
from raymiml.imimlc.fisher import DiagonalGMM, fisher_vectors, fit_mixture
from raymiml.imimlc.instance_model import InstanceModel, InstanceProblem
from raymiml.imimlc.nystroem import NystroemMap, fit_nystroem
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.scalers import SCALERS, Scaler, fit_scaler
from raymiml.storage.model_file import Arrays, add_prefix, numbered_sections, strip_prefix

_N_LANDMARKS = 600
_GAMMA_SCALES, _L2_PENALTIES = (3, 2), (0.08, 0.04)
_N_SAMPLED_INSTANCES = 4000
_N_SELECTION_BAGS, _N_SELECTION_LANDMARKS = 2000, 300
_SELECTION_GAMMA_SCALES = (1, 3)
_SELECTION_RIDGE = 0.3
MAX_MODELLED_LABELS = 200
_UNMODELLED_LOGIT = -6.0


@dataclass(frozen=True)
class BagFeaturizer:
    """Turns bags into fixed-length embeddings and the instance models' bag logits.

    The five embeddings are the Fisher vector, and a mean and a best-match embedding per instance
    model. They are float16 to keep the model file small, and training sees the same rounding.

    is_modelled: (L,) true for the labels that the instance models cover. Those are the commonest
    `MAX_MODELLED_LABELS`, since the cost grows with the labels and the rarest contribute least.
    """

    instance_models: list[InstanceModel]
    mixture: DiagonalGMM
    is_modelled: np.ndarray

    def instance_probabilities(self, bags: RaggedBags) -> np.ndarray:
        """Average the instance models' (N, modelled labels) probabilities."""
        per_model = [m.probabilities(m.nystroem.similarities(bags)) for m in self.instance_models]
        return np.asarray(np.mean([proba.values for proba in per_model], axis=0))

    def transform(self, bags: RaggedBags) -> tuple[list[np.ndarray], np.ndarray]:
        """Compute the bags' embeddings, and their (n, L, instance models) logits."""
        models = self.instance_models
        embeddings = [_fisher_embedding(self.mixture, models[0].nystroem.scaler, bags)]
        logits = np.full((len(bags.sizes), len(self.is_modelled), len(models)), _UNMODELLED_LOGIT)
        for index, model in enumerate(models):
            similarities = model.nystroem.similarities(bags)
            embeddings += _pooled_embeddings(model.nystroem, similarities)
            logits[:, self.is_modelled, index] = instance_model.bag_logits(
                model.probabilities(similarities)
            )
        return embeddings, logits

    def to_arrays(self) -> Arrays:
        arrays = {"modelled": self.is_modelled, **add_prefix("mixture", self.mixture.to_arrays())}
        for index, model in enumerate(self.instance_models):
            section = model.nystroem.to_arrays() | {"head": model.weights}
            arrays |= add_prefix(f"lens.{index}", section)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "BagFeaturizer":
        parts = numbered_sections(strip_prefix("lens", arrays))
        models = [InstanceModel(NystroemMap.from_arrays(part), part["head"]) for part in parts]
        mixture = DiagonalGMM.from_arrays(strip_prefix("mixture", arrays))
        return cls(models, mixture, arrays["modelled"])


def _fisher_embedding(mixture: DiagonalGMM, scaler: Scaler, bags: RaggedBags) -> np.ndarray:
    return fisher_vectors(mixture, bags.with_values(scaler(bags.values)).bags()).astype(np.float16)


def _pooled_embeddings(nystroem: NystroemMap, similarities: RaggedBags) -> list[np.ndarray]:
    """Pool each bag into its mean Nystroem features, and its best match to each landmark."""
    pooled = similarities.means() @ nystroem.basis, similarities.reduce(np.maximum)
    return [embedding.astype(np.float16) for embedding in pooled]


@dataclass(frozen=True)
class BagFeatures:
    """The training bags' embeddings and out-of-fold logits, and the featurizer that made them."""

    featurizer: BagFeaturizer
    embeddings: list[np.ndarray]
    logits: np.ndarray


def score_scaler(
    inputs: tuple[np.ndarray, RaggedBags, np.ndarray, np.ndarray], name: str
) -> tuple[float, Scaler | None]:
    """Fit a scaler, and measure the out-of-fold error of ridge regression on mean embeddings.

    Returns the squared error at the best gamma, and the scaler, or None if it does not suit
    the data.
    """
    instances, bags, Y, folds = inputs
    scaler = fit_scaler(name, instances)
    if scaler is None:
        return np.inf, None
    errors = []
    for gamma_scale in _SELECTION_GAMMA_SCALES:
        nystroem = fit_nystroem(scaler, instances, _N_SELECTION_LANDMARKS, gamma_scale)
        X = nystroem.similarities(bags).means() @ nystroem.basis
        X -= X.mean(axis=0)
        X /= np.sqrt(X.var(axis=0).sum()) or 1
        errors.append(_ridge_cv_error(X, Y, folds))
    return min(errors), scaler


def _ridge_cv_error(X: np.ndarray, Y: np.ndarray, folds: np.ndarray) -> float:
    """Sum a ridge regression's out-of-fold squared errors on the centred, checked entries."""
    checked = ~np.isnan(Y)
    targets = np.where(checked, Y - (Y == 1).sum(axis=0) / np.maximum(checked.sum(axis=0), 1), 0)
    gram, moments = X.T @ X + _SELECTION_RIDGE * np.eye(X.shape[1]), X.T @ targets
    error = 0.0
    for fold in np.unique(folds):
        held_out = folds == fold
        X_fold, Y_fold = X[held_out], targets[held_out]
        weights = np.linalg.solve(gram - X_fold.T @ X_fold, moments - X_fold.T @ Y_fold)
        error += float(((X_fold @ weights - Y_fold) ** 2)[checked[held_out]].sum())
    return error


def fit_bag_features(
    bags: RaggedBags,
    Y: np.ndarray,
    folds: np.ndarray,
    n_components: int,
    seed: int,
    executor: Executor,
    scalers: Sequence[str] = SCALERS,
    cross_validate: bool = True,
) -> BagFeatures:
    """Pick the best two of `scalers`, fit the mixture and the instance models, and embed the bags.

    Without `cross_validate`, the instance models are fitted once, and give no out-of-fold logits.
    """
    rng = np.random.default_rng(seed)
    n_instances = len(bags.values)
    samples = [bags.values[rng.permutation(n_instances)[:_N_SAMPLED_INSTANCES]] for _ in range(2)]
    with stage("Scaling", total=len(scalers)) as progress:
        subset = rng.permutation(len(Y)) < _N_SELECTION_BAGS
        inputs = samples[0], bags[subset], Y[subset], folds[subset]
        scored = progress.track(executor.map(single_threaded, (score_scaler, inputs), scalers))
        ranked = sorted(zip(scored, scalers, strict=True), key=lambda pair: pair[0][0])
        # If only one scaler suits the data, both instance models use it.
        best = ([(scaler, name) for (_, scaler), name in ranked if scaler] * 2)[:2]
        progress.details["views"] = " and ".join(name for _, name in best)
        with threadpool_limits(1):
            maps = [
                fit_nystroem(scaler, sample, _N_LANDMARKS, gamma_scale)
                for (scaler, _), sample, gamma_scale in zip(
                    best, samples, _GAMMA_SCALES, strict=True
                )
            ]

    with stage("Fisher vectors"), threadpool_limits(1):
        mixture = fit_mixture([maps[0].scaler(samples[0])], n_components, seed)
        embeddings = [_fisher_embedding(mixture, maps[0].scaler, bags)]

    is_modelled = np.argsort(np.argsort(-(Y == 1).sum(axis=0), kind="stable")) < MAX_MODELLED_LABELS
    # No bag is in this fold, so leaving it out gives the fit on all bags.
    empty_fold = len(Y)
    all_folds = [*np.unique(folds[(folds >= 0) & cross_validate]).tolist(), empty_fold]
    tasks = list(product(range(len(maps)), all_folds))
    problems, preconditioners, models = [], [], []
    logits = np.full((*Y.shape, len(maps)), _UNMODELLED_LOGIT)
    with stage("Instance models", total=len(tasks)) as progress:
        for nystroem, l2 in zip(maps, _L2_PENALTIES, strict=True):
            similarities = nystroem.similarities(bags)
            embeddings += _pooled_embeddings(nystroem, similarities)
            X, penalties, preconditioner = instance_model.precondition(
                similarities.values @ nystroem.basis, l2
            )
            del similarities
            problems.append(
                InstanceProblem(bags.with_values(X), penalties, Y[:, is_modelled], folds)
            )
            preconditioners.append(preconditioner)
        fits = progress.track(
            executor.map(single_threaded, (instance_model.fit_fold, problems), tasks)
        )
        for (index, fold), (weights, fold_logits) in zip(tasks, fits, strict=True):
            logits[..., index][np.ix_(folds == fold, is_modelled)] = fold_logits
            if fold == empty_fold:
                nystroem, weights = maps[index], preconditioners[index] @ weights
                weights = np.vstack([nystroem.basis @ weights[:-1], weights[-1]])
                models.append(InstanceModel(nystroem, weights))
    return BagFeatures(BagFeaturizer(models, mixture, is_modelled), embeddings, logits)
