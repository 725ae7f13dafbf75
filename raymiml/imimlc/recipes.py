"""Fit either of IMIMLC's two recipes, from training data to a model and its decision rule.

`precomputed` holds work that a sweep does once for all its trials, on the same data and seed.
The SVMs and instance models learn the marks that are sure. What is fitted on their scores, and the
thresholds, aim at each entry's probability.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raymiml.core.executor import Executor, thread_limit
from raymiml.core.progress import run_silently, stage
from raymiml.data.dataset import LabeledData, as_bags, is_nonempty
from raymiml.data.passes import map_to_rows
from raymiml.data.stored_samples import load_if_stored
from raymiml.data.targets import Targets
from raymiml.evaluation import metrics
from raymiml.evaluation.splits import split_groups, stratified_folds, stratified_split
from raymiml.imimlc import auto, kernels, paper, sampling, stacking
from raymiml.imimlc.checkpoints import StageCheckpoints
from raymiml.imimlc.codebook import choose_support_bags
from raymiml.imimlc.config import IMIMLCConfig
from raymiml.imimlc.features.featurizer import BagFeatures, fit_featurizers, rounded
from raymiml.imimlc.features.instance_selection import fit_selectors, load_reduced
from raymiml.imimlc.low_rank import auto as low_rank_auto
from raymiml.imimlc.low_rank import paper as low_rank_paper
from raymiml.imimlc.ragged import RaggedBags
from raymiml.imimlc.sampling import N_FOLDS
from raymiml.labels.calibration import fit_platt
from raymiml.labels.decision_rule import DecisionRule, HeldOutScores, Predictions
from raymiml.labels.held_out import needs_folds, score_out_of_fold
from raymiml.labels.thresholds import Objective, aim_name


def fit_paper(
    data: LabeledData,
    validation: LabeledData | None,
    config: IMIMLCConfig,
    objective: Objective,
    executor: Executor,
    precomputed: dict[Any, Any],
    checkpoints: StageCheckpoints,
) -> tuple[paper.PaperModel, DecisionRule]:
    """Fit `recipe="paper"` once per mixture size, and keep the best by micro F1 on `validation`.

    F1 is undefined only when nothing is present and nothing is predicted. That is no mistake, and
    counts as 1. The calibration has no offset, so that 0.5 stays the paper's threshold.

    Unlike the paper, it gives no bag its nearest label. Background scores each SVM's intercept,
    which can lie as near the threshold as a real near miss.
    """
    lacks_scores = not validation and aim_name(objective) not in ("f1_micro", "probability")
    has_folds = lacks_scores or needs_folds(objective, data, validation)
    bags, held_out = as_bags(data), as_bags(validation) if validation else []
    if not config.rank:
        bags, held_out = load_if_stored(bags), load_if_stored(held_out)
    marks = Targets.of(data).sure_marks
    rule = DecisionRule(np.zeros(data.Y.shape[1]), (paper.DEFAULT_SLOPE, 0.0))

    def fit_and_score(size: int) -> tuple[float, int, paper.PaperModel, np.ndarray]:
        if config.rank:
            model = low_rank_paper.fit_paper(bags, marks, size, config, executor, checkpoints)
        else:
            args = bags, data.Y, held_out, size, config.seed, config.kernel_gamma
            embedding = precomputed.get(("embedding", size)) or paper.embed_bags(*args)
            model = paper.fit_paper(embedding, marks, config, executor)
        if validation is None:
            return 0, size, model, marks[:0]
        with stage("Validation", n_components=len(model.mixture.weights)) as progress:
            if config.rank:
                scores = map_to_rows(
                    "Predicting", paper.PaperModel.scores, model, held_out, executor
                )
            else:
                scores = model.score_vectors(embedding.validation_vectors, held_out)
            predicted = rule.predict(scores, is_nonempty(validation)).labels
            f1 = metrics.f1(validation.Y, predicted)
            progress.details["f1_micro"] = f1_micro = float(np.nan_to_num(f1, nan=1))
        return f1_micro, size, model, scores

    _, size, model, scores = max(map(fit_and_score, config.mixture_sizes), key=lambda fit: fit[0])
    parts = []
    if validation:
        truth, is_kept = Targets.of(validation).probabilities, is_nonempty(validation)
        rule = replace(rule, calibration=fit_platt(scores, truth, offset=False))
        parts.append((scores[is_kept], truth[is_kept]))
    if has_folds:
        scores, rows = score_out_of_fold(
            data, config.seed, partial(_score_paper_fold, data, size, config, executor)
        )
        parts.append((scores, Targets.of(data).probabilities[rows]))
    if not parts:
        return model, rule
    scores, truth = map(np.concatenate, zip(*parts, strict=True))
    entries = HeldOutScores((scores, truth), keeps_zero=True)
    return model, replace(rule, held_out=entries).tuned(objective)


def _score_paper_fold(
    data: LabeledData,
    size: int,
    config: IMIMLCConfig,
    executor: Executor,
    fold: int,
    is_in_fold: np.ndarray,
) -> np.ndarray:
    """Fit `recipe="paper"` with one mixture size on the bags outside a fold, and score the fold."""
    config, no_checkpoints = replace(config, mixture_sizes=(size,)), StageCheckpoints(None, "")
    with stage(f"Fold {fold + 1} for the thresholds"):
        fit = partial(fit_paper, data[~is_in_fold], None, config, "f1_micro", executor, {})
        model, _ = run_silently(lambda: fit(no_checkpoints))
        bags = as_bags(data[is_in_fold])
        return map_to_rows("Predicting", paper.PaperModel.scores, model, bags, executor)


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
            bags, held_out = (load_if_stored(as_bags(part)) for part in (data, validation))
            precomputed["embedding", size] = paper.embed_bags(
                bags, data.Y, held_out, size, config.seed, gamma
            )


def assign_folds(
    data: LabeledData, seed: int, is_validation: np.ndarray | None = None, n_held_out: int = 0
) -> tuple[LabeledData, np.ndarray]:
    """Drop the bags without instances, and return the rest with their inner folds.

    The bags in `is_validation` are fold 0, which others join if it would be less than half a fold.

    n_held_out: make only that one fold, of about so many bags. The others get -1.
    """
    is_kept, rng = is_nonempty(data), np.random.default_rng(seed)
    is_fixed = np.zeros(len(data), dtype=bool) if is_validation is None else is_validation
    data, is_fixed = data if is_kept.all() else data[is_kept], is_fixed[is_kept]
    rest, folds = data[~is_fixed] if is_fixed.any() else data, np.zeros(len(data), dtype=int)
    groups = split_groups(rest)
    if n_held_out:
        share = max(0, n_held_out - is_fixed.sum()) / len(rest)
        # A few large groups are better cut than left to fill the fold, or to leave it empty.
        groups = groups if len(set(groups or ())) >= N_FOLDS else None
        folds[~is_fixed] = stratified_split(rest.Y, [1 - share, share], rng, groups) - 1
        return data, folds
    first = int(is_fixed.mean() >= 0.5 / N_FOLDS)
    rest_folds = stratified_folds(rest.Y, N_FOLDS - first, rng, groups)
    folds[~is_fixed] = np.maximum(rest_folds, 0) + 1 if first else rest_folds
    return data, folds


def featurize(
    data: LabeledData, folds: np.ndarray, config: IMIMLCConfig, executor: Executor, **options: Any
) -> BagFeatures:
    """Fit the featurizer on the output of `assign_folds`. Keywords go to `fit_featurizers`."""
    marks, n_components = Targets.of(data).sure_marks, config.mixture_sizes[0]
    selectors = fit_selectors(as_bags(data), marks, folds, config.seed, executor)
    bags = RaggedBags.of(load_reduced(selectors, as_bags(data), folds, executor))
    fitted, codebook = fit_featurizers(
        bags, marks, folds, n_components, config.seed, executor, **options
    )
    featurizer = replace(fitted.featurizer, selector=selectors[-1] if selectors else None)
    with stage("Embeddings"), thread_limit(1):
        embeddings, logits = fitted.transform(bags, folds)
        rng = np.random.default_rng([config.seed, 3])
        chosen = choose_support_bags(bags.bags(), marks, rng)
        support = featurizer.embed_stand_ins(codebook, chosen, rng)
    return BagFeatures(featurizer, rounded(embeddings), logits, support)


def combine_kernels(features: BagFeatures, gamma: float) -> Any:
    """Run `kernels.fit_kernels` on the training bags."""
    with stage("Kernels"), thread_limit(1):
        return kernels.fit_kernels(features.embeddings, features.support, gamma)


def fit_auto(
    data: LabeledData,
    config: IMIMLCConfig,
    objective: Objective,
    executor: Executor,
    precomputed: dict[Any, Any],
    checkpoints: StageCheckpoints,
    is_validation: np.ndarray,
) -> tuple[auto.AutoModel, DecisionRule, Predictions | None]:
    """Fit `recipe="auto"`: the base learners, then each later part on out-of-fold scores.

    Also returns out-of-fold predictions for the bags in `is_validation` that have instances.
    """
    n_in_fold = sampling.n_held_out(int(is_nonempty(data).sum())) if config.rank else 0
    train, folds = assign_folds(data, config.seed, is_validation, n_in_fold)
    is_validation = is_validation[is_nonempty(data)]
    all_have_labels, landmarks = bool((train.Y == 1).any(axis=1).all()), None
    if config.rank and folds.max() >= 0:
        learners, meta_features = low_rank_auto.fit_base_learners(
            as_bags(train), Targets.of(train).sure_marks, folds, config, executor, checkpoints
        )
        if n_in_fold:
            is_validation = is_validation[folds >= 0]
            train, folds = assign_folds(train[folds >= 0], config.seed)
        order = sampling.shuffle_rare_first(train.Y, np.random.default_rng(config.seed))
        landmarks = order[: 1 + config.rank // 4]
    else:
        sizes, gamma = config.mixture_sizes, config.kernel_gamma
        features = precomputed.get(("features", sizes)) or featurize(train, folds, config, executor)
        combined = precomputed.get(("kernels", sizes, gamma))
        combined = combined or combine_kernels(features, gamma)
        marks = Targets.of(train).sure_marks
        learners, meta_features = auto.fit_base_learners(
            features, combined, marks, folds, config.subtasks, config.base_cost, executor
        )
        del combined
    targets = Targets.of(train)
    truth = targets.probabilities
    with stage("Meta-classifier"):
        meta_classifier = stacking.fit_meta_classifier(meta_features, truth)
    threshold_svms, logits = stacking.fit_threshold_svms(
        *meta_classifier(meta_features), targets, folds, config.threshold_cost, executor, landmarks
    )
    rule = fit_decision_rule(logits, truth, objective, all_have_labels)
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


def precompute_auto(
    data: LabeledData,
    config: IMIMLCConfig,
    gamma_varies: bool,
    executor: Executor,
    precomputed: dict[Any, Any],
) -> None:
    """Add the bag features to `precomputed`, with their kernels unless gamma varies."""
    sizes, gamma = config.mixture_sizes, config.kernel_gamma
    if ("features", sizes) in precomputed:
        return
    features = featurize(*assign_folds(data, config.seed), config, executor)
    precomputed["features", sizes] = features
    if not gamma_varies:
        precomputed["kernels", sizes, gamma] = combine_kernels(features, gamma)
