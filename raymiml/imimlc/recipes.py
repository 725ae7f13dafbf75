"""IMIMLC's two recipes, from training data to a model and its rule.

`shared` holds work that a sweep has done for all its trials, on the same data and seed.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from raymiml.core.errors import InputError
from raymiml.core.executor import Executor
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty
from raymiml.evaluation import metrics
from raymiml.evaluation.splits import stratified_folds
from raymiml.imimlc import auto, kernels, low_rank, paper
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.featurizer import BagFeatures, fit_bag_features
from raymiml.imimlc.ragged import RaggedBags
from raymiml.labels import calibration
from raymiml.labels.decision_rule import DecisionRule
from raymiml.labels.thresholds import Objective, tune_thresholds

N_FOLDS = 5

Shared = dict[Any, Any]


def _always_label(Y: np.ndarray, aim: Objective) -> bool:
    """Section 3.4's rule, unless a training bag is free of labels or the rule spoils the aim."""
    return aim != "hamming" and "precision" not in aim and bool((Y == 1).any(axis=1).all())


def fit_paper(
    data: LabeledData,
    validation: LabeledData | None,
    plan: IMIMLCConfig,
    aim: Objective,
    executor: Executor,
    shared: Shared,
) -> tuple[paper.PaperModel, DecisionRule]:
    """Fit once per mixture size, and keep the fit with the best micro F1 on `validation`."""
    if validation is None and aim != "f1_micro":
        raise InputError(f'recipe="paper" needs validation data to aim its threshold at {aim}.')
    held = as_bags(validation) if validation else []
    plain = DecisionRule(
        np.zeros(data.Y.shape[1]), (paper.DEFAULT_SLOPE, 0), _always_label(data.Y, aim)
    )

    def judged(size: int) -> tuple[float, paper.PaperModel, DecisionRule]:
        embedding: Any = shared.get(("embedding", size))
        if plan.rank:
            model = low_rank.fit_paper(as_bags(data), data.Y, size, plan, plan.rank, executor)
        else:
            rest = size, plan.seed, plan.kernel_gamma
            embedding = embedding or paper.embed(as_bags(data), held, *rest)
            model = paper.fit_paper(embedding, data.Y, plan, executor)
        if validation is None:
            return 0, model, plain
        with stage("Validation", n_components=len(model.mixture.weights)) as progress:
            scores = (
                model.scores(held) if plan.rank else model.scores_of(embedding.held_vectors, held)
            )
            f1 = metrics.f1(validation.Y, plain.decide(scores, is_nonempty(validation)))
            # F1 is undefined only when nothing is present and nothing is predicted: no mistake.
            progress.details["f1_micro"] = merit = float(np.nan_to_num(f1, nan=1))
        # Without an offset, 0.5 stays the paper's cut.
        rule = replace(plain, calibration=calibration.fit_platt(scores, validation.Y, offset=False))
        if aim != "f1_micro":
            rule = replace(rule, thresholds=tune_thresholds(scores, validation.Y, aim))
        return merit, model, rule

    return max(map(judged, plan.sizes), key=lambda fit: fit[0])[1:]


def precompute_paper(
    data: LabeledData,
    validation: LabeledData,
    plan: IMIMLCConfig,
    gamma_varies: bool,
    shared: Shared,
) -> None:
    gamma = None if gamma_varies else plan.kernel_gamma
    for size in plan.sizes:
        if ("embedding", size) not in shared:
            embedding = paper.embed(as_bags(data), as_bags(validation), size, plan.seed, gamma)
            shared["embedding", size] = embedding


def taught(data: LabeledData, seed: int) -> tuple[LabeledData, np.ndarray]:
    """The bags that have instances, and their folds."""
    filled = data[is_nonempty(data)]
    return filled, stratified_folds(filled.Y, N_FOLDS, np.random.default_rng(seed), filled.groups)


def groundwork_for(
    data: LabeledData, plan: IMIMLCConfig, executor: Executor, **options: Any
) -> BagFeatures:
    filled, folds = taught(data, plan.seed)
    bags = RaggedBags.of(as_bags(filled))
    return fit_bag_features(bags, filled.Y, folds, plan.sizes[0], plan.seed, executor, **options)


def blend_for(groundwork: BagFeatures, gamma: float, nearness: Any = None) -> Any:
    with stage("Kernels"):
        nearness = nearness or kernels.pairwise(groundwork.described, groundwork.described)
        return kernels.fit_blend(nearness, gamma)


def fit_auto(
    data: LabeledData, plan: IMIMLCConfig, aim: Objective, executor: Executor, shared: Shared
) -> tuple[auto.AutoModel, DecisionRule]:
    filled, folds = taught(data, plan.seed)
    if plan.rank and folds.max() > 0:
        return _fit_large(filled, folds, plan, aim, executor)
    groundwork = shared.get(("groundwork", plan.sizes)) or groundwork_for(data, plan, executor)
    blended = shared.get(("blend", plan.sizes, plan.kernel_gamma))
    blended = blended or blend_for(groundwork, plan.kernel_gamma, shared.get(("near", plan.sizes)))
    witnesses, evidence = auto.fit_base_learners(
        groundwork, blended, filled.Y, folds, plan.subtasks, plan.base_cost, executor
    )
    del blended
    model, logits = auto.fit_last_stage(
        witnesses, evidence, filled.Y, folds, plan.threshold_cost, executor
    )
    return model, fit_decision_rule(logits, filled.Y, aim)


def _fit_large(
    data: LabeledData, folds: np.ndarray, plan: IMIMLCConfig, aim: Objective, executor: Executor
) -> tuple[auto.AutoModel, DecisionRule]:
    assert plan.rank
    witnesses, held, evidence = low_rank.fit_base_learners(
        as_bags(data), data.Y, folds, plan, plan.rank, executor
    )
    part, folds = (data, folds) if held.all() else taught(data[held], plan.seed)
    landmarks = low_rank.rare_first(part.Y, np.random.default_rng(plan.seed))[: 1 + plan.rank // 4]
    model, logits = auto.fit_last_stage(
        witnesses, evidence, part.Y, folds, plan.threshold_cost, executor, landmarks
    )
    return model, replace(
        fit_decision_rule(logits, part.Y, aim), always_label=_always_label(data.Y, aim)
    )


def fit_decision_rule(logits: np.ndarray, Y: np.ndarray, aim: Objective) -> DecisionRule:
    # For one pooled cut, half the trust goes to the probabilities, which steadies it.
    truth = (Y + expit(logits)) / 2 if aim in ("f1_micro", "hamming") else Y
    return DecisionRule(tune_thresholds(logits, truth, aim), always_label=_always_label(Y, aim))


def precompute_auto(
    data: LabeledData, plan: IMIMLCConfig, gamma_varies: bool, executor: Executor, shared: Shared
) -> None:
    if ("groundwork", plan.sizes) in shared:
        return
    shared["groundwork", plan.sizes] = groundwork = groundwork_for(data, plan, executor)
    if gamma_varies:
        shared["near", plan.sizes] = list(kernels.pairwise(*[groundwork.described] * 2))
    else:
        shared["blend", plan.sizes, plan.kernel_gamma] = blend_for(groundwork, plan.kernel_gamma)
