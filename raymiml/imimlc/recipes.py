"""Fit either of IMIMLC's two recipes, from training data to a model and its decision rule.

The SVMs and instance models learn the marks that are sure. What is fitted on their scores, and the
thresholds, aim at each entry's probability.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from raymiml.core.progress import run_silently, stage
from raymiml.data.dataset import LabeledData, is_nonempty
from raymiml.data.targets import Targets
from raymiml.evaluation import metrics
from raymiml.imimlc import auto, paper, stacking
from raymiml.imimlc.paths import FitPath, PaperFit, score_bags
from raymiml.labels.calibration import fit_platt
from raymiml.labels.decision_rule import DecisionRule, HeldOutScores, Predictions
from raymiml.labels.thresholds import (
    Objective,
    aim_name,
    joined_folds,
    needs_folds,
    threshold_folds,
)


def fit_paper(
    data: LabeledData, validation: LabeledData | None, objective: Objective, path: FitPath
) -> tuple[paper.PaperModel, DecisionRule]:
    """Fit `recipe="paper"` once per mixture size, and keep the best by micro F1 on `validation`.

    The calibration has no offset, so that 0.5 stays the paper's threshold.

    Unlike the paper, it gives no bag its nearest label. Background scores each SVM's intercept,
    which can lie as near the threshold as a real near miss.
    """
    rule, held_out = DecisionRule(np.zeros(data.Y.shape[1]), (paper.DEFAULT_SLOPE, 0.0)), []
    fits = path.fit_paper(data, validation)
    if validation:
        size, model, scores = max(fits, key=partial(_validation_f1, rule, validation))
        truth, is_kept = Targets.of(validation).probabilities, is_nonempty(validation)
        rule = replace(rule, calibration=fit_platt(scores, truth, offset=False))
        rule = rule.with_unlabelled(scores, validation)
        held_out.append((scores[is_kept], truth[is_kept]))
    else:
        size, model, _ = next(fits)
    lacks_scores = not validation and aim_name(objective) not in ("f1_micro", "probability")
    wants_folds = lacks_scores or needs_folds(objective, data, validation)
    if wants_folds and (folds := threshold_folds(data, path.config.seed)):
        scores, rows = joined_folds(folds, [_score_paper_fold(data, size, path, *f) for f in folds])
        held_out.append((scores, Targets.of(data).probabilities[rows]))
    if not held_out:
        return model, rule
    scores, truth = map(np.concatenate, zip(*held_out, strict=True))
    entries = HeldOutScores((scores, truth), keeps_zero=True)
    return model, replace(rule, held_out=entries).tuned(objective)


def _validation_f1(rule: DecisionRule, validation: LabeledData, fit: PaperFit) -> float:
    _, model, scores = fit
    with stage("Validation", n_components=len(model.mixture.weights)) as progress:
        predicted = rule.predict(scores, is_nonempty(validation)).labels
        progress.details["f1_micro"] = f1 = metrics.f1_for_choice(validation.Y, predicted)
    return f1


def _score_paper_fold(
    data: LabeledData, size: int, path: FitPath, fold: int, is_in_fold: np.ndarray
) -> np.ndarray:
    """Fit `recipe="paper"` with one mixture size on the bags outside a fold, and score the fold."""
    # A new path, since what the given one keeps is of other bags.
    own = type(path)(replace(path.config, mixture_sizes=(size,)), path.executor)
    with stage(f"Fold {fold + 1} for the thresholds"):
        model, _ = run_silently(fit_paper, data[~is_in_fold], None, "f1_micro", own)
        return score_bags(model, data[is_in_fold], path.executor)


def fit_auto(
    data: LabeledData, is_validation: np.ndarray, objective: Objective, path: FitPath
) -> tuple[auto.AutoModel, DecisionRule, Predictions | None]:
    """Fit `recipe="auto"`: the base learners, then each later part on out-of-fold scores.

    Also returns out-of-fold predictions for the bags in `is_validation` that have instances.
    """
    all_have_labels = bool((data.Y == 1).any(axis=1)[is_nonempty(data)].all())
    learners, stacked = path.fit_base_learners(data, is_validation)
    train, folds, is_validation, meta_features, landmarks = stacked
    targets, cost = Targets.of(train), path.config.threshold_cost
    truth = targets.probabilities
    with stage("Meta-classifier"):
        meta_classifier = stacking.fit_meta_classifier(meta_features, truth)
    threshold_svms, logits = stacking.fit_threshold_svms(
        *meta_classifier(meta_features), targets, folds, cost, path.executor, landmarks
    )
    rule = fit_decision_rule(logits, truth, objective, all_have_labels)
    rule = rule.with_unlabelled(logits, train)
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


def fit_decision_rule(
    logits: np.ndarray, Y: np.ndarray, objective: Objective, all_have_labels: bool = False
) -> DecisionRule:
    """Tune the thresholds for `objective` on out-of-fold logits."""
    held_out = HeldOutScores((logits, Y), all_have_labels, is_calibrated=True)
    return DecisionRule(np.zeros(Y.shape[1]), held_out=held_out).tuned(objective)
