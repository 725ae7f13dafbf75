import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import norm

from raymiml.evaluation.metrics import by_label, f1
from raymiml.labels.calibration import calibrate_labels, fit_platt
from raymiml.labels.noise_rates import (
    NoiseRates,
    error_probabilities,
    estimate_noise_rates,
    fit_noise_model,
)
from raymiml.labels.thresholds import ScoreHistograms, supports_aim, tune_thresholds


def unbinned(logits, truth):
    return ScoreHistograms(logits, ~np.isnan(truth), np.nan_to_num(truth))


def tune(scores, Y, objective):
    return tune_thresholds(unbinned(scores, Y), objective)


def simulate(n_samples=4000, slope=2.0, offset=-1.0, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, 3)).round(2)
    return scores, (rng.random(scores.shape) < expit(slope * scores + offset)).astype(float)


def test_pooled_thresholds_are_the_best_there_are():
    scores, Y = simulate(500)
    Y[::7] = np.nan
    thresholds = np.unique(scores)
    assert f1(Y, scores >= tune(scores, Y, "f1_micro")) == max(
        f1(Y, scores >= c) for c in thresholds
    )
    n_wrong = [np.nansum(abs(Y - (scores >= c))) for c in (tune(scores, Y, "hamming"), *thresholds)]
    assert n_wrong[0] == min(n_wrong)


@pytest.mark.parametrize("objective", ["precision", "recall"])
def test_a_target_is_met_for_each_label_on_new_samples(objective):
    shift = np.array([-1, 0, 1])
    (scores, Y), (new_scores, new_Y) = simulate(), simulate(seed=1)
    thresholds = tune(scores + shift, Y, {objective: 0.8})
    for label in by_label(new_Y, new_scores, new_scores + shift >= thresholds):
        assert label[objective] == pytest.approx(0.8, abs=0.04)


def rare_labels(n_samples, distance=2.33, share=0.025, n_labels=300):
    """Calibrated logits of many labels. Positives lie `distance` deviations up: an AUC of .95.

    Also gives a function from thresholds to the true and false positives' shares of new samples.
    """
    Y = np.tile(np.arange(n_samples)[:, None] < share * n_samples, n_labels) * 1.0
    offset = logit(share) - distance**2 / 2
    logits = distance * (np.random.default_rng(0).normal(size=Y.shape) + distance * Y) + offset

    def rates(thresholds):
        z = (thresholds - offset) / distance
        return share * norm.sf(z - distance), (1 - share) * norm.sf(z)

    return ScoreHistograms.of(logits, Y), rates


@pytest.mark.parametrize("n_positives", [2, 5, 14, 20])
def test_rare_labels_meet_a_recall_without_flagging_most_samples(n_positives):
    held_out, rates = rare_labels(40 * n_positives)
    true, false = rates(tune_thresholds(held_out, {"recall": 0.9}))
    assert 0.88 < true.mean() / 0.025 < 0.94
    assert (true + false).mean() < 0.3
    supported = np.mean(supports_aim(held_out, {"recall": 0.9}))
    assert supported > 0.8 if n_positives >= 9 else supported == 0


@pytest.mark.parametrize("n_positives", [2, 20])
@pytest.mark.parametrize("precision", [0.5, 0.9])
def test_rare_labels_meet_a_precision_and_are_still_predicted(n_positives, precision):
    held_out, rates = rare_labels(40 * n_positives)
    true, false = rates(tune_thresholds(held_out, {"precision": precision}))
    assert true.sum() / (true + false).sum() > precision - 0.02
    assert true.mean() / 0.025 > 0.08


@pytest.mark.parametrize("aim", [{"recall": 0.9}, {"precision": 0.9}])
@pytest.mark.parametrize("n_positives", [3, 30])
def test_equal_scores_that_part_the_classes_are_parted_for_any_aim(aim, n_positives):
    Y = (np.arange(100)[:, None] < n_positives) * 1.0
    logits = np.where(Y, 4.9, -5.1)
    found = tune_thresholds(ScoreHistograms.of(logits, Y), aim)
    assert (logits >= found)[:n_positives].all()
    assert (n_positives < 9 and "recall" in aim) or not (logits >= found)[n_positives:].any()


def test_a_label_that_nothing_predicts_supports_no_precision_and_is_not_predicted():
    scores, Y = simulate(400, slope=0)
    held_out = ScoreHistograms.of(scores / 10 - 1, Y)
    assert not any(supports_aim(held_out, {"precision": 0.9}))
    assert (tune_thresholds(held_out, {"precision": 0.9}) >= logit(0.9)).all()


def test_a_recall_does_not_flag_a_label_that_was_never_present():
    scores, Y = simulate(400)
    scores[:, 0], Y[:, 0] = scores[:, 0] - 8, 0
    assert not (scores >= tune(scores, Y, {"recall": 0.9}))[:, 0].any()


def test_labels_without_a_checked_entry_get_finite_thresholds():
    scores, Y = simulate(50)
    Y[:, 0], Y[:, 1] = np.nan, 0
    for aim in ("f1_micro", "f1_macro", "hamming", {"recall": 1.0}, {"precision": 1.0}):
        assert np.isfinite(tune_thresholds(ScoreHistograms.of(scores, Y), aim)).all()


def test_histograms_hold_neither_the_rows_nor_their_exact_scores():
    rng = np.random.default_rng(0)
    scores, Y = rng.normal(size=(2000, 3)), (rng.random((2000, 3)) < 0.3) * 1.0
    order = rng.permuted(np.tile(np.arange(2000)[:, None], 3), axis=0)
    shuffled = (np.take_along_axis(array, order, axis=0) for array in (scores, Y))
    held_out = ScoreHistograms.of(scores, Y)
    np.testing.assert_array_equal(held_out, ScoreHistograms.of(*shuffled))
    np.testing.assert_array_equal(held_out.n_present.sum(axis=0), Y.sum(axis=0))
    assert len(held_out.logits) < 150
    assert not np.isin(scores.astype(np.float32), held_out.logits).any()


@pytest.mark.parametrize(("n_samples", "follows_frequency"), [(100, True), (10_000, False)])
def test_each_label_is_calibrated_to_its_frequency(n_samples, follows_frequency):
    rng, centres = np.random.default_rng(0), np.linspace(-5, -1, 40)
    errors = (centres + 3) / 2 if follows_frequency else rng.uniform(-1, 1, 40)
    true, new = (centres + 1.5 * rng.normal(size=(n, 40)) for n in (n_samples, 5000))
    Y, frequencies = (rng.random(true.shape) < expit(true)) * 1.0, expit(new).mean(axis=0)
    slope, offsets = calibrate_labels(true + errors, Y, logit(frequencies))
    before, after = (
        abs(np.log(expit(logits).mean(axis=0) / frequencies)).mean()
        for logits in (new + errors, slope * (new + errors) + offsets)
    )
    assert after < before / 2


def test_tuning_for_macro_f1_raises_it():
    scores, Y = simulate()
    scores[:, 0] -= 2
    micro, macro = (scores >= tune(scores, Y, objective) for objective in ("f1_micro", "f1_macro"))
    assert f1(Y, macro, axis=0).mean() > f1(Y, micro, axis=0).mean() + 0.05


def test_platt_recovers_a_line():
    assert fit_platt(*simulate()) == pytest.approx((2, -1), abs=0.1)
    assert fit_platt(*simulate(slope=3.5, offset=0), offset=False) == pytest.approx(
        (3.5, 0), rel=0.1
    )


@pytest.mark.parametrize(
    "rates", [NoiseRates(), NoiseRates(0.1, 0), NoiseRates(0, 0.4), NoiseRates(0.05, 0.2)]
)
def test_the_rates_and_the_coefficients_behind_noisy_labels_are_recovered(rates):
    scores, true = simulate(20_000, slope=6, offset=-5)
    flipped = np.random.default_rng(1).random(true.shape) < np.where(true, *rates[::-1])
    Y = abs(true - flipped)
    found = estimate_noise_rates(scores, Y)
    assert found == pytest.approx(rates, abs=0.025)
    assert found.shares(Y) == pytest.approx([flipped[y == Y].mean() for y in (1, 0)], abs=0.03)
    assert fit_noise_model(scores, Y, found)[:2] == pytest.approx((6, -5), rel=0.15)
    if any(rates):
        assert (
            flipped.ravel()[np.argsort(-error_probabilities(scores, Y), axis=None)[:500]].mean()
            > 0.9
        )


def test_scores_that_know_nothing_show_no_noise():
    assert estimate_noise_rates(*simulate(slope=0)) == NoiseRates()


def test_a_recall_that_flags_most_other_samples_is_not_supported():
    truth = np.tile((np.arange(400) < 40)[:, None] * 1.0, 2)
    logits = np.random.default_rng(0).normal(size=truth.shape) + truth * [4, 0]
    assert supports_aim(unbinned(logits, truth), {"recall": 0.9}) == [True, False]
