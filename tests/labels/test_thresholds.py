import numpy as np
import pytest
from scipy.special import expit

from raymiml.evaluation.metrics import by_label, f1
from raymiml.labels.calibration import fit_platt
from raymiml.labels.noise_rates import (
    NoiseRates,
    error_probabilities,
    estimate_noise_rates,
    fit_noise_model,
)
from raymiml.labels.thresholds import tune_thresholds


def simulate(n_samples=4000, slope=2.0, offset=-1.0, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n_samples, 3)).round(2)
    return scores, (rng.random(scores.shape) < expit(slope * scores + offset)).astype(float)


def test_pooled_thresholds_are_the_best_there_are():
    scores, Y = simulate(500)
    Y[::7] = np.nan
    thresholds = np.unique(scores)
    assert f1(Y, scores >= tune_thresholds(scores, Y, "f1_micro")) == max(
        f1(Y, scores >= c) for c in thresholds
    )
    n_wrong = [
        np.nansum(abs(Y - (scores >= c)))
        for c in (tune_thresholds(scores, Y, "hamming"), *thresholds)
    ]
    assert n_wrong[0] == min(n_wrong)


@pytest.mark.parametrize("objective", ["precision", "recall"])
def test_a_target_is_met_for_each_label_on_new_samples(objective):
    shift = np.array([-1, 0, 1])
    (scores, Y), (new_scores, new_Y) = simulate(), simulate(seed=1)
    thresholds = tune_thresholds(scores + shift, Y, {objective: 0.8})
    for label in by_label(new_Y, new_scores, new_scores + shift >= thresholds):
        assert label[objective] == pytest.approx(0.8, abs=0.04)


def test_a_rare_label_stays_near_the_pooled_threshold_and_a_common_one_does_not():
    scores, Y = simulate()
    scores[:, 1:] += 3
    Y[40:, 2] = np.nan
    Y[np.flatnonzero(Y[:, 2] == 1)[1:], 2] = np.nan
    first, common, rare = tune_thresholds(scores, Y, {"recall": 0.9})
    assert common - first == pytest.approx(3, abs=0.2)
    assert rare - first < 1


def test_tuning_for_macro_f1_raises_it():
    scores, Y = simulate()
    scores[:, 0] -= 2
    micro, macro = (
        scores >= tune_thresholds(scores, Y, objective) for objective in ("f1_micro", "f1_macro")
    )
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
