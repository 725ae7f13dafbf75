"""Fit Co-ASL's calibration and thresholds, for what the held-out labels probably are."""

import numpy as np

from raymiml.data.dataset import LabeledData, is_nonempty
from raymiml.data.targets import Targets
from raymiml.labels.calibration import calibrate_labels, fit_platt, label_log_odds
from raymiml.labels.decision_rule import DecisionRule, HeldOutScores
from raymiml.labels.noise_rates import estimate_noise_rates, fit_noise_model
from raymiml.labels.thresholds import Objective

# The noise rates and the calibration that all labels share need no more entries than these.
_MAX_POOLED_ENTRIES = 500_000
_MAX_COUNTED_SAMPLES = 100_000


def fit_decision_rule(
    train: LabeledData,
    validation: LabeledData | None,
    validation_scores: np.ndarray,
    objective: Objective,
    out_of_fold: tuple[np.ndarray, np.ndarray] | None,
) -> DecisionRule:
    """Calibrate on the validation data, and tune the thresholds on it and on any folds.

    The folds take no part in the calibration, so that the objective changes no probability.
    An empty bag takes part in neither, since no threshold decides about it.

    out_of_fold: as `joined_folds` gives them, if folds were scored.
    """
    thresholds, parts = np.zeros(train.Y.shape[1]), []
    calibration: tuple[float, float | np.ndarray] = (1.0, 0.0)
    if validation and (is_kept := is_nonempty(validation)).any():
        scores = validation_scores[is_kept]
        truth, (slope, offset) = _probable_truth(scores, validation[is_kept])
        step = 1 + len(train) // _MAX_COUNTED_SAMPLES
        log_odds = label_log_odds(Targets.of(train).probabilities[::step])
        factor, offsets = calibrate_labels(slope * scores + offset, truth, log_odds)
        calibration = factor * slope, factor * offset + offsets
        parts.append((scores, truth))
    if out_of_fold:
        scores, rows = out_of_fold
        parts.append((scores, _probable_truth(scores, train[rows])[0]))
    if not parts:
        return DecisionRule(thresholds)
    scores, truth = map(np.concatenate, zip(*parts, strict=True))
    held_out = HeldOutScores((scores, truth), is_calibrated=True)
    rule = DecisionRule(thresholds, calibration, held_out=held_out).tuned(objective)
    return rule.with_unlabelled(validation_scores, validation) if validation else rule


def _probable_truth(
    scores: np.ndarray, data: LabeledData
) -> tuple[np.ndarray, tuple[float, float]]:
    """Estimate each entry's probability given its mark, and one calibration for all labels.

    Held-out marks are as noisy as the rest. Where one is in doubt by its own weight and by the
    noise that the scores show, the greater doubt counts.
    """
    targets, n_rows = Targets.of(data), 1 + _MAX_POOLED_ENTRIES // scores.shape[1]
    rows = np.random.default_rng(0).permutation(len(scores))[:n_rows]
    pooled = scores[rows], targets.marks[rows]
    noise = fit_noise_model(*pooled, estimate_noise_rates(*pooled))
    truth = noise.posterior(scores, targets.marks)
    if data.weights is None:
        return truth, (noise.slope, noise.offset)
    weights = np.minimum(targets.weights, 1 - 2 * abs(truth - targets.marks))
    truth = targets._replace(weights=np.where(targets.is_trusted, 1, weights)).probabilities
    return truth, fit_platt(scores[rows], truth[rows])
