"""Fit either of IMIMLC's two recipes, from training data to a model and its decision rule.

`precomputed` holds work that a sweep does once for all its trials, on the same data and seed.
The SVMs and instance models learn the marks that are sure. What is fitted on their scores, and the
thresholds, aim at each entry's probability.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from raymiml.core.errors import InputError
from raymiml.core.executor import Executor
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty
from raymiml.data.targets import Targets
from raymiml.evaluation import metrics
from raymiml.evaluation.splits import split_groups, stratified_folds
from raymiml.imimlc import auto, kernels, low_rank, paper, stacking
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.featurizer import BagFeatures, fit_bag_features
from raymiml.imimlc.ragged import RaggedBags
from raymiml.labels.calibration import fit_platt
from raymiml.labels.decision_rule import DecisionRule, Predictions
from raymiml.labels.thresholds import Objective, tune_thresholds

N_FOLDS = 5


def _always_label(Y: np.ndarray, objective: Objective) -> bool:
    """Decide whether a bag with no positive score gets its best label: our reading of section 3.4.

    It does not if a training bag is free of labels, or if that would hurt the objective.
    """
    suits_objective = objective != "hamming" and "precision" not in objective
    return suits_objective and bool((Y == 1).any(axis=1).all())


def fit_paper(
    data: LabeledData,
    validation: LabeledData | None,
    config: IMIMLCConfig,
    objective: Objective,
    executor: Executor,
    precomputed: dict[Any, Any],
) -> tuple[paper.PaperModel, DecisionRule]:
    """Fit `recipe="paper"` once per mixture size, and keep the best by micro F1 on `validation`.

    F1 is undefined only when nothing is present and nothing is predicted. That is no mistake, and
    counts as 1. The calibration has no offset, so that 0.5 stays the paper's threshold.
    """
    if validation is None and objective != "f1_micro":
        raise InputError(
            f'recipe="paper" needs validation data to aim its threshold at {objective}.'
        )
    bags, held_out = as_bags(data), as_bags(validation) if validation else []
    always_label, marks = _always_label(data.Y, objective), Targets.of(data).sure_marks
    default_rule = DecisionRule(np.zeros(data.Y.shape[1]), (paper.DEFAULT_SLOPE, 0), always_label)

    def fit_and_score(size: int) -> tuple[float, paper.PaperModel, DecisionRule]:
        if config.rank:
            model = low_rank.fit_paper(bags, marks, size, config, executor)
        else:
            args = bags, held_out, size, config.seed, config.kernel_gamma
            embedding = precomputed.get(("embedding", size)) or paper.embed_bags(*args)
            model = paper.fit_paper(embedding, marks, config, executor)
        if validation is None:
            return 0, model, default_rule
        with stage("Validation", n_components=len(model.mixture.weights)) as progress:
            if config.rank:
                scores = model.scores(held_out)
            else:
                scores = model.score_vectors(embedding.validation_vectors, held_out)
            predicted = default_rule.predict(scores, is_nonempty(validation)).labels
            f1 = metrics.f1(validation.Y, predicted)
            progress.details["f1_micro"] = f1_micro = float(np.nan_to_num(f1, nan=1))
        truth = Targets.of(validation).probabilities
        rule = replace(default_rule, calibration=fit_platt(scores, truth, offset=False))
        if objective != "f1_micro":
            rule = replace(rule, thresholds=tune_thresholds(scores, truth, objective))
        return f1_micro, model, rule

    return max(map(fit_and_score, config.mixture_sizes), key=lambda fit: fit[0])[1:]


def precompute_paper(
    data: LabeledData,
    validation: LabeledData,
    config: IMIMLCConfig,
    gamma_varies: bool,
    precomputed: dict[Any, Any],
) -> None:
    """Add each mixture size's Fisher embedding to `precomputed`, unless it is there."""
    gamma = None if gamma_varies else config.kernel_gamma
    for size in config.mixture_sizes:
        if ("embedding", size) not in precomputed:
            args = as_bags(data), as_bags(validation), size, config.seed, gamma
            precomputed["embedding", size] = paper.embed_bags(*args)


def assign_folds(
    data: LabeledData, seed: int, is_validation: np.ndarray | None = None
) -> tuple[LabeledData, np.ndarray]:
    """Drop the bags without instances, and return the rest with their inner folds.

    The bags in `is_validation` are fold 0, which others join if it would be less than half a fold.
    """
    is_kept, rng = is_nonempty(data), np.random.default_rng(seed)
    is_fixed = np.zeros(len(data), dtype=bool) if is_validation is None else is_validation
    data, is_fixed = data[is_kept], is_fixed[is_kept]
    first = int(is_fixed.mean() >= 0.5 / N_FOLDS)
    rest, folds = data[~is_fixed], np.zeros(len(data), dtype=int)
    rest_folds = stratified_folds(rest.Y, N_FOLDS - first, rng, split_groups(rest))
    folds[~is_fixed] = np.maximum(rest_folds, 0) + 1 if first else rest_folds
    return data, folds


def featurize(
    data: LabeledData, folds: np.ndarray, config: IMIMLCConfig, executor: Executor, **options: Any
) -> BagFeatures:
    """Fit the featurizer on the output of `assign_folds`. Keywords go to `fit_bag_features`."""
    bags, n_components = RaggedBags.of(as_bags(data)), config.mixture_sizes[0]
    marks = Targets.of(data).sure_marks
    return fit_bag_features(bags, marks, folds, n_components, config.seed, executor, **options)


def combine_kernels(features: BagFeatures, gamma: float, distances: Any = None) -> Any:
    """Run `kernels.fit_combination` on the training bags, from their `distances` if given."""
    with stage("Kernels"):
        distances = distances or kernels.distances_per_embedding(*[features.embeddings] * 2)
        return kernels.fit_combination(distances, gamma)


def fit_auto(
    data: LabeledData,
    config: IMIMLCConfig,
    objective: Objective,
    executor: Executor,
    precomputed: dict[Any, Any],
    is_validation: np.ndarray,
) -> tuple[auto.AutoModel, DecisionRule, Predictions | None]:
    """Fit `recipe="auto"`: the base learners, then each later part on out-of-fold scores.

    Also returns out-of-fold predictions for the bags in `is_validation` that have instances.
    """
    train, folds = assign_folds(data, config.seed, is_validation)
    is_validation = is_validation[is_nonempty(data)]
    always_label, landmarks = _always_label(train.Y, objective), None
    if config.rank and folds.max() > 0:
        learners, held_out, meta_features = low_rank.fit_base_learners(
            as_bags(train), Targets.of(train).sure_marks, folds, config, executor
        )
        if not held_out.all():
            train, folds = assign_folds(train[held_out], config.seed)
            is_validation = is_validation[held_out]
        order = low_rank.shuffle_rare_first(train.Y, np.random.default_rng(config.seed))
        landmarks = order[: 1 + config.rank // 4]
    else:
        sizes, gamma = config.mixture_sizes, config.kernel_gamma
        features = precomputed.get(("features", sizes)) or featurize(train, folds, config, executor)
        distances = precomputed.get(("distances", sizes))
        combined = precomputed.get(("kernels", sizes, gamma))
        combined = combined or combine_kernels(features, gamma, distances)
        marks = Targets.of(train).sure_marks
        learners, meta_features = auto.fit_base_learners(
            features, combined, marks, folds, config.subtasks, config.base_cost, executor
        )
        del combined
    targets = Targets.of(train)
    truth = targets.probabilities
    meta_classifier = stacking.fit_meta_classifier(meta_features, truth)
    threshold_svms, logits = stacking.fit_threshold_svms(
        *meta_classifier(meta_features), targets, folds, config.threshold_cost, executor, landmarks
    )
    rule = replace(fit_decision_rule(logits, truth, objective), always_label=always_label)
    model = auto.AutoModel(learners, meta_classifier, threshold_svms)
    if not is_validation.any():
        return model, rule, None
    # The rule above is tuned on these very scores, so each fold gets one that the others tune.
    thresholds = np.zeros_like(logits)
    for fold in np.unique(folds[is_validation & (folds >= 0)]):
        others = logits[folds != fold], truth[folds != fold]
        thresholds[folds == fold] = fit_decision_rule(*others, objective).thresholds
    out_of_fold = replace(rule, thresholds=thresholds).predict(logits, is_nonempty(train))
    return model, rule, out_of_fold.take(is_validation)


def fit_decision_rule(logits: np.ndarray, Y: np.ndarray, objective: Objective) -> DecisionRule:
    """Tune the thresholds for `objective` on out-of-fold logits.

    Where all labels share one threshold, the targets are the mean of the labels and the
    probabilities, which steadies it.
    """
    targets = (Y + expit(logits)) / 2 if objective in ("f1_micro", "hamming") else Y
    thresholds = tune_thresholds(logits, targets, objective)
    return DecisionRule(thresholds, always_label=_always_label(Y, objective))


def precompute_auto(
    data: LabeledData,
    config: IMIMLCConfig,
    gamma_varies: bool,
    executor: Executor,
    precomputed: dict[Any, Any],
) -> None:
    """Add the bag features to `precomputed`, with their kernels or, if gamma varies, distances."""
    sizes, gamma = config.mixture_sizes, config.kernel_gamma
    if ("features", sizes) in precomputed:
        return
    features = featurize(*assign_folds(data, config.seed), config, executor)
    precomputed["features", sizes] = features
    if gamma_varies:
        distances = kernels.distances_per_embedding(features.embeddings, features.embeddings)
        precomputed["distances", sizes] = list(distances)
    else:
        precomputed["kernels", sizes, gamma] = combine_kernels(features, gamma)
