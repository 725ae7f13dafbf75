"""Correct the given marks, from the trusted entries and from out-of-fold scores."""

import logging
from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from raymiml.core.executor import Executor
from raymiml.core.memory import require_memory
from raymiml.core.messages import counted
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, concatenate, is_nonempty
from raymiml.data.targets import Targets, presence_probabilities, with_probabilities
from raymiml.labels import cleaner
from raymiml.labels.calibration import fit_platt
from raymiml.labels.coverage import coverage
from raymiml.labels.ridge import RidgeScores, kernel_features, out_of_fold_scores

log = logging.getLogger(__name__)

_MIN_SAMPLES = 20
_BYTES_PER_ENTRY = 200
# Entries unlike the trusted ones count as confirmed, by a random draw with this many given labels.
_N_ASSUMED_RIGHT = 50
_MAX_ASSUMED_ROWS = 500
# Trusted entries that confirm fewer of their given marks are a list of corrections.
_MIN_CONFIRMED_SHARE = 0.02
_MIN_ADDED_SAMPLES = 30
# In standard errors: how far the mean score of added samples may be from that of the others.
_MAX_DEVIATION = 4
# And by how much more or less often than it is true a label must be given, to be corrected by them.
_MIN_EXCESS = 3


def correct_labels(
    data: LabeledData,
    validation: LabeledData | None,
    encode: Callable[[LabeledData], LabeledData],
    seed: int,
    is_same_source: bool,
    executor: Executor | None = None,
) -> tuple[LabeledData, LabeledData | None]:
    """Write the best estimate of each true label into `Y` and `weights`.

    Only `data` teaches. The validation data is corrected too if it `is_same_source`, or if its
    marks are more like the given marks than like the corrected ones.

    encode: turns samples that are files into vectors or bags.
    """
    parts = [data, validation] if validation else [data]
    if not any(
        p.weights is not None or (p.trusted is not None and Targets.of(p).is_trusted.any())
        for p in parts
    ):
        return data, validation
    whole, n_train = concatenate(parts), len(data)
    targets = Targets.of(whole)
    estimates = given = presence_probabilities(whole.Y, whole.weights)
    has_doubts = targets.is_trusted[:n_train].any() or (targets.weights[:n_train] < 1).any()
    if has_doubts and n_train >= _MIN_SAMPLES:
        remedy = "Correcting labels takes that. Train on a part of the data with data.subsample."
        require_memory(_BYTES_PER_ENTRY * whole.Y.size, remedy)
        with stage("Correcting labels"):
            encoded = concatenate([encode(part) for part in parts])
            features = kernel_features(encoded.X, n_train, seed, executor)
            estimates = _estimate_probabilities(
                features, given, targets, n_train, is_same_source, seed
            )
        # No method can learn from a bag without instances, nor can its features say anything.
        estimates = np.where(is_nonempty(whole)[:, None], estimates, given)
    estimates = np.where(targets.is_trusted, targets.marks, estimates)
    corrected = with_probabilities(data, estimates[:n_train])
    return corrected, validation and with_probabilities(validation, estimates[n_train:])


def _estimate_probabilities(
    features: np.ndarray,
    given: np.ndarray,
    targets: Targets,
    n_train: int,
    is_same_source: bool,
    seed: int,
) -> np.ndarray:
    """Estimate the probability that each entry with a given mark is present."""
    ridge = out_of_fold_scores(features, given[:n_train])
    truth = np.where(targets.is_trusted, targets.marks, np.nan)[:n_train]
    voted = _add_score_to_votes(given, ridge, n_train)
    shifted = _correct_by_added_samples(voted, truth, ridge, features)
    corrected = _correct_by_cleaner(shifted, truth, ridge, features, seed)
    if not is_same_source and n_train < len(given):
        of_corrected = out_of_fold_scores(features, corrected[:n_train]).scores
        errors = [np.nansum((given - s)[n_train:] ** 2) for s in (ridge.scores, of_corrected)]
        if errors[1] < errors[0]:
            log.info("The validation labels look like true ones, and are taken as they are.")
            corrected[n_train:] = given[n_train:]
    if not np.isnan(truth).all():
        _log_changes(given[:n_train], corrected[:n_train], truth)
    return corrected


def _add_score_to_votes(given: np.ndarray, ridge: RidgeScores, n_train: int) -> np.ndarray:
    """Update a consensus by the out-of-fold score, which takes the place of the prevalence.

    Marks that are certain stay as they are.
    """
    if not ((given > 0) & (given < 1)).any():
        return given
    scores = cleaner.score_logits(ridge)
    evidence = scores - logit(ridge.means.clip(1e-5, 1 - 1e-5))
    slope, _ = fit_platt(scores[:n_train], given[:n_train])
    return np.asarray(expit(logit(given) + min(slope, 1) * evidence))


def _correct_by_added_samples(
    given: np.ndarray, truth: np.ndarray, ridge: RidgeScores, features: np.ndarray
) -> np.ndarray:
    """Learn from trusted samples that have no given mark, and so cannot show which marks err.

    They do show where a label is given more or less often than it is true. There, its ones or
    its zeros are doubted by as much as makes up the difference. Samples that were picked for their
    labels, as further examples of a rare one are, would mislead, and are only trained on.
    """
    n_train = len(truth)
    is_added = ~np.isnan(truth) & np.isnan(given[:n_train]).all(axis=1, keepdims=True)
    n_added, scores = is_added.sum(axis=0), ridge.scores[:n_train]
    means = (scores * is_added).sum(axis=0) / np.maximum(n_added, 1)
    deviations = abs(means - scores.mean(axis=0)) * np.sqrt(n_added) / (scores.std(axis=0) + 1e-6)
    has_both = ((truth == 0) & is_added).any(axis=0) & ((truth == 1) & is_added).any(axis=0)
    is_given_both = (given[:n_train] < 0.5).any(axis=0) & (given[:n_train] > 0.5).any(axis=0)
    has_enough = (n_added >= _MIN_ADDED_SAMPLES) & has_both & is_given_both
    if not has_enough.any() or deviations.max() > _MAX_DEVIATION:
        return given
    inputs = cleaner.CleanerInputs.of_scores(ridge, features, n_train)
    true = cleaner.fit_predict(inputs, truth, is_added * 1.0)
    # The same model for the given marks, so that its own faults cancel.
    is_known = ~np.isnan(given[:n_train])
    share = min(1.0, is_added.sum() / max(1, is_known.sum()))
    expected = cleaner.fit_predict(inputs, given[:n_train], is_known * share).clip(1e-6, 1 - 1e-6)
    excess = np.where(is_added, expected[:n_train] - truth, 0).sum(axis=0)
    excess /= np.sqrt(1 + ((expected * (1 - expected))[:n_train] * is_added).sum(axis=0))
    false = (1 - true / expected).clip(0) * (has_enough & (excess > _MIN_EXCESS))
    missing = (1 - (1 - true) / (1 - expected)).clip(0) * (has_enough & (excess < -_MIN_EXCESS))
    return np.asarray(given * (1 - false) + (1 - given) * missing)


def _correct_by_cleaner(
    given: np.ndarray, truth: np.ndarray, ridge: RidgeScores, features: np.ndarray, seed: int
) -> np.ndarray:
    """Correct the marks of each label that has trusted entries with a given mark."""
    n_train = len(truth)
    marks = np.where(np.isnan(given), np.nan, given >= 0.5)[:n_train]
    teaches, covered = np.zeros(truth.shape, dtype=bool), np.zeros(truth.shape)
    scores = cleaner.score_logits(ridge)[:n_train]
    for mark in (0, 1):
        is_trusted = (marks == mark) & ~np.isnan(truth)
        if (truth[is_trusted] == mark).sum() > _MIN_CONFIRMED_SHARE * is_trusted.sum():
            teaches |= is_trusted
    is_cleaned = teaches.any(axis=0)
    if not is_cleaned.any():
        return given.copy()
    for mark in (0, 1):
        entries = (marks == mark) & is_cleaned
        covered[entries] = coverage(scores[entries], teaches[entries])
    is_drawn = np.random.default_rng(seed).permutation(n_train) < _MAX_ASSUMED_ROWS
    is_assumed = is_drawn[:, None] & is_cleaned & ~np.isnan(marks) & np.isnan(truth)
    weight = min(1, _N_ASSUMED_RIGHT / max(1, (marks[is_assumed] == 1).sum()))
    sample_weights = np.where(teaches, 1, is_assumed * weight * (1 - covered))
    inputs = cleaner.CleanerInputs.of_marks(given, ridge, features, n_train)
    cleaned = cleaner.fit_predict(inputs, np.where(teaches, truth, given[:n_train]), sample_weights)
    return np.where(is_cleaned & ~np.isnan(given), cleaned, given)


def _log_changes(given: np.ndarray, corrected: np.ndarray, truth: np.ndarray) -> None:
    is_open = np.isnan(truth) & ~np.isnan(given)
    ones, zeros = (corrected[is_open & is_mark] for is_mark in (given >= 0.5, given < 0.5))
    if np.array_equal(given[is_open], corrected[is_open]):
        if is_open.any():
            log.info(
                "The trusted entries override their own marks and correct no others. For that, "
                "they have to include marks that were found right."
            )
        return
    log.info(
        "Learned from the trusted entries: of the other %s given, about %d are false, and about "
        "%d more are missing.",
        counted(len(ones), "label"),
        round(float((1 - ones).sum())),
        round(float(zeros.sum())),
    )
