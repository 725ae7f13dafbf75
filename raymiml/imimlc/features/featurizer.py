"""Stage 1 of `recipe="auto"`: choose the scalers, fit the instance models and embed the bags.

None of it depends on k, d, the kernel's gamma or the costs, so a sweep does it once. There are two
instance models, on the best scaler and the second best, each with its entry of `_GAMMA_SCALES`
and of `_L2_PENALTIES`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.executor import Executor, single_threaded, thread_limit
from raymiml.core.progress import stage
from raymiml.imimlc.codebook import (
    N_SAMPLED_INSTANCES,
    Codebook,
    choose_support_bags,
    fit_codebook,
    with_common_instances,
)
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features import instance_model
from raymiml.imimlc.features.instance_model import InstanceModel, fit_nystroem
from raymiml.imimlc.features.instance_selection import InstanceSelector, fit_selectors, load_reduced
from raymiml.imimlc.features.scalers import SCALERS, Scaler, fit_scaler
from raymiml.imimlc.fisher import DiagonalGMM, fisher_vectors, fit_mixture
from raymiml.imimlc.ragged import Bags, RaggedBags
from raymiml.imimlc.sampling import commonest_labels
from raymiml.imimlc.svm import signed_targets

N_LANDMARKS = 600
_GAMMA_SCALES, _L2_PENALTIES = (3, 2), (0.08, 0.04)
_LARGE_BAG_SIZE = 64
_UNMODELLED_LOGIT = -6.0

# Of the ridge regression that ranks the scalers.
_N_RIDGE_BAGS, _N_RIDGE_LANDMARKS, _RIDGE_GAMMA_SCALES = 2000, 300, (1, 3)
_RIDGE = 0.3
_N_FOLDS = 5


@dataclass(frozen=True)
class BagFeaturizer:
    """Turns bags into fixed-length embeddings and the instance models' bag logits.

    The five embeddings are the Fisher vector, and a mean and a best-match embedding per instance
    model.

    is_modelled: (L,) true for the labels that the instance models cover. Those are the commonest
    `MAX_MODELLED_LABELS`, since the cost grows with the labels and the rarest contribute least.
    selector: reduces large bags before they are transformed, if training had any.
    """

    instance_models: list[InstanceModel]
    mixture: DiagonalGMM
    is_modelled: np.ndarray
    selector: InstanceSelector | None = None

    def instance_probabilities(self, instances: np.ndarray) -> np.ndarray:
        """Average the instance models' (N, modelled labels) probabilities."""
        pieces, models = RaggedBags.of([instances]).cut()[0], self.instance_models
        per_batch = (
            [model.probabilities(model.nystroem.similarities(batch)).values for model in models]
            for _, batch in pieces.batches()
        )
        return np.concatenate([np.mean(per_model, axis=0) for per_model in per_batch])

    def transform(
        self, bags: RaggedBags, dtype: Any = np.float64
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Compute the bags' embeddings, and their (n, L, instance models) logits.

        Training takes float32, for speed. In float64 the embeddings are `rounded` as the stored
        ones are, and no bag's result depends on its batch.
        """
        scaled = bags.with_values(self.instance_models[0].nystroem.scaler(bags.values))
        embeddings = [fisher_vectors(self.mixture, scaled.bags())]
        shape = len(bags.sizes), len(self.is_modelled), len(self.instance_models)
        logits = np.full(shape, _UNMODELLED_LOGIT)
        for index, model in enumerate(self.instance_models):
            own = bags.with_values(model.nystroem.scaler(bags.values)) if index else scaled
            means, maxima, logs = _pool(model, own, dtype)
            embeddings += [model.nystroem.features(means), maxima]
            logits[:, self.is_modelled, index] = instance_model.bag_logits(logs)
        return embeddings if dtype == np.float32 else rounded(embeddings), logits

    def embed_stand_ins(
        self, codebook: Codebook, bags: Bags, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Compute the embeddings of a stand-in for each bag, as the model file stores them."""
        batches = map(RaggedBags.of, codebook.stand_ins(bags, rng))
        per_batch = [self.transform(batch, np.float32)[0] for batch in batches]
        return rounded([np.concatenate(parts) for parts in zip(*per_batch, strict=True)])


def rounded(embeddings: list[np.ndarray]) -> list[np.ndarray]:
    """Round embeddings to float16, which keeps the model file small."""
    return [vectors.astype(np.float16) for vectors in embeddings]


def _pool(model: InstanceModel, bags: RaggedBags, dtype: Any) -> list[np.ndarray]:
    """Give each scaled bag's mean and highest similarity to each landmark, and its `log_absent`.

    A large bag is taken in pieces, so that the memory does not grow with it.
    """
    (pieces, n_pieces), per_batch = bags.cut(), []
    for _, batch in pieces.batches():
        similarities = model.nystroem.scaled_similarities(batch, dtype)
        logs = instance_model.log_absent(model.probabilities(similarities))
        per_batch.append((similarities.reduce(np.add), similarities.reduce(np.maximum), logs))
    pooled = [np.concatenate(parts) for parts in zip(*per_batch, strict=True)]
    if n_pieces.max() > 1:
        pairs = zip(pooled, (np.add, np.maximum, np.add), strict=True)
        pooled = [RaggedBags(values, n_pieces).reduce(operation) for values, operation in pairs]
    pooled[0] /= bags.sizes[:, None].astype(dtype)
    return pooled


class FoldFeaturizers(NamedTuple):
    """The featurizer of all training bags, and its instance models as fitted without each fold.

    fold_weights: per instance model, its (folds, M + 1, K) weights. There may be no folds.
    """

    featurizer: BagFeaturizer
    fold_weights: list[np.ndarray]

    def transform(self, bags: RaggedBags, folds: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Embed training bags, and give those that are in a fold their out-of-fold logits."""
        folds = np.where(folds < len(self.fold_weights[0]), folds, -1)
        rows, by_fold = np.argsort(np.argsort(folds, kind="stable")), []
        for fold in np.unique(folds):
            embeddings, logits = self._without(fold).transform(bags[folds == fold], np.float32)
            by_fold.append([*embeddings, logits])
        *embeddings, logits = (np.concatenate(own)[rows] for own in zip(*by_fold, strict=True))
        return embeddings, logits

    def _without(self, fold: int) -> BagFeaturizer:
        if fold < 0:
            return self.featurizer
        pairs = zip(self.featurizer.instance_models, self.fold_weights, strict=True)
        models = [replace(model, weights=weights[fold]) for model, weights in pairs]
        return replace(self.featurizer, instance_models=models)


@dataclass(frozen=True)
class BagFeatures:
    """The training bags' embeddings and out-of-fold logits, and the featurizer that made them.

    support: the embeddings of the bags that stand in for them in the model.
    """

    featurizer: BagFeaturizer
    embeddings: list[np.ndarray]
    logits: np.ndarray
    support: list[np.ndarray]


def _narrowness(codebook: Codebook, bags: RaggedBags) -> float:
    """Give the factor on the instance models' gamma, whose square is that on their penalty.

    Few means cannot express a narrow kernel. And lifting a few instances above hundreds takes large
    weights: under the full penalty, the fit on all bags may reach them while the folds' fits stay
    flat, and the meta-classifier then weighs their logits at random.
    """
    if bags.sizes.mean() > _LARGE_BAG_SIZE:
        return 1 / 2
    return float(np.clip(len(codebook.means) / N_LANDMARKS, 2 / 3, 1))


def fit_featurizers(
    bags: RaggedBags,
    Y: np.ndarray,
    folds: np.ndarray,
    selectors: list[InstanceSelector],
    config: IMIMLCConfig,
    executor: Executor,
) -> tuple[FoldFeaturizers, Codebook]:
    """Pick the best two scalers, and fit the mixture, the codebook and the instance models.

    bags: as `selectors` have reduced them.
    folds: (n,) from 0, or -1 for a bag that every fit learns from.
    """
    rng = np.random.default_rng(config.seed)
    sample = bags.values[rng.permutation(len(bags.values))[:N_SAMPLED_INSTANCES]]
    best = choose_scalers(sample, bags, Y, folds, rng, executor)
    with stage("Fisher vectors"), thread_limit(1):
        mixture = fit_mixture([best[0](sample)], config.mixture_sizes[0], config.seed)
        codebook = with_common_instances(fit_codebook(sample, best[0], rng), sample, bags)

    is_modelled = commonest_labels(Y)
    is_learned = [*(folds != fold for fold in range(folds.max() + 1)), np.ones(len(Y), dtype=bool)]
    targets = signed_targets(Y[:, is_modelled]) * np.array(is_learned)[:, None]
    narrowness = _narrowness(codebook, bags)
    models, fold_weights = [], []
    total = len(best) * instance_model.MAX_ITER
    with stage("Instance models", total=total) as progress, thread_limit(1):
        for scaler, gamma_scale, l2 in zip(best, _GAMMA_SCALES, _L2_PENALTIES, strict=True):
            landmarks = scaler(codebook.landmarks(N_LANDMARKS, rng))
            nystroem = fit_nystroem(scaler, scaler(sample), landmarks, gamma_scale * narrowness)
            fits = instance_model.fit_instance_models(
                nystroem, l2 * narrowness**2, bags, targets, executor, progress
            )
            models.append(fits[-1])
            fold_weights.append(np.array([fit.weights for fit in fits])[:-1])
    featurizer = BagFeaturizer(models, mixture, is_modelled, selectors[-1] if selectors else None)
    return FoldFeaturizers(featurizer, fold_weights), codebook


def featurize(
    bags: Bags, Y: np.ndarray, folds: np.ndarray, config: IMIMLCConfig, executor: Executor
) -> BagFeatures:
    """Fit stage 1 on all training bags, and embed them and their stand-ins."""
    selectors = fit_selectors(bags, Y, folds, config.seed, executor)
    reduced = RaggedBags.of(load_reduced(selectors, bags, folds, executor))
    fitted, codebook = fit_featurizers(reduced, Y, folds, selectors, config, executor)
    with stage("Embeddings"), thread_limit(1):
        embeddings, logits = fitted.transform(reduced, folds)
        rng = np.random.default_rng([config.seed, 3])
        chosen = choose_support_bags(reduced.bags(), Y, rng)
        support = fitted.featurizer.embed_stand_ins(codebook, chosen, rng)
    return BagFeatures(fitted.featurizer, rounded(embeddings), logits, support)


def choose_scalers(
    instances: np.ndarray,
    bags: RaggedBags,
    Y: np.ndarray,
    folds: np.ndarray,
    rng: np.random.Generator,
    executor: Executor,
) -> list[Scaler]:
    """Fit the scalers on a sample of `instances`, and give the best two.

    If only one suits the data, it is given twice. Bags in no fold are dealt to folds in turn.
    """
    with stage("Scaling", total=len(SCALERS)) as progress:
        subset = rng.permutation(len(Y)) < _N_RIDGE_BAGS
        folds = np.where(folds >= 0, folds, np.arange(len(Y)) % _N_FOLDS)
        score = partial(score_scaler, instances, bags[subset], Y[subset], folds[subset])
        scored = progress.track(executor.map(single_threaded, score, SCALERS))
        ranked = sorted(zip(scored, SCALERS, strict=True), key=lambda pair: pair[0][0])
        best = ([(scaler, name) for (_, scaler), name in ranked if scaler] * 2)[:2]
        progress.details["views"] = " and ".join(name for _, name in best)
    return [scaler for scaler, _ in best]


def score_scaler(
    instances: np.ndarray, bags: RaggedBags, Y: np.ndarray, folds: np.ndarray, name: str
) -> tuple[float, Scaler | None]:
    """Fit a scaler, and measure the out-of-fold error of ridge regression on mean embeddings.

    Returns the squared error at the best gamma, and the scaler, or None if it does not suit
    the data.
    """
    scaler = fit_scaler(name, instances)
    if scaler is None:
        return np.inf, None
    errors, scaled, scaled_bags = [], scaler(instances), bags.with_values(scaler(bags.values))
    for gamma_scale in _RIDGE_GAMMA_SCALES:
        nystroem = fit_nystroem(scaler, scaled, scaled[:_N_RIDGE_LANDMARKS], gamma_scale)
        parts = (part for _, part in scaled_bags.batches())
        means = [nystroem.scaled_similarities(part, np.float32).means() for part in parts]
        X = np.concatenate(means, dtype=np.float64) @ nystroem.basis
        X -= X.mean(axis=0)
        X /= np.sqrt(X.var(axis=0).sum()) or 1
        errors.append(_ridge_cv_error(X, Y, folds))
    return min(errors), scaler


def _ridge_cv_error(X: np.ndarray, Y: np.ndarray, folds: np.ndarray) -> float:
    """Sum a ridge regression's out-of-fold squared errors on the centred, checked entries."""
    checked = ~np.isnan(Y)
    targets = np.where(checked, Y - (Y == 1).sum(axis=0) / np.maximum(checked.sum(axis=0), 1), 0)
    gram, moments = X.T @ X + _RIDGE * np.eye(X.shape[1]), X.T @ targets
    error = 0.0
    for fold in np.unique(folds):
        held_out = folds == fold
        X_fold, Y_fold = X[held_out], targets[held_out]
        weights = np.linalg.solve(gram - X_fold.T @ X_fold, moments - X_fold.T @ Y_fold)
        error += float(((X_fold @ weights - Y_fold) ** 2)[checked[held_out]].sum())
    return error
