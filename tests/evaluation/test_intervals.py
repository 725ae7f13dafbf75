import numpy as np
import pytest
from scipy import stats

from benchmarks.intervals import DESIGNS, measure
from raymiml import LabeledData
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation.intervals import format_interval
from raymiml.evaluation.metrics import Scorer
from raymiml.labels.decision_rule import Predictions


def scored(Y, predicted, groups=None, samples=None):
    Y, predicted = (np.reshape(each, (len(Y), -1)) for each in (Y, predicted))
    data = LabeledData(np.arange(len(Y))[:, None], Y, groups=groups and list(map(str, groups)))
    predictions = Predictions(predicted * 1.0, predicted * 2.0 - 1, predicted == 1)
    return Evaluation(data, predictions, Scorer.of({}, data.label_names), samples)


@pytest.mark.parametrize(
    ("design", "task", "separation", "max_width"),
    [
        ("15 samples", "1 label", 5.5, 0.6),
        ("4 groups of 25", "5 labels", 1, 0.7),
        ("4 groups of 25", "3 classes", 5.5, 0.3),
        ("10 groups of 40, one in ten failing", "1 label", 5.5, 0.25),
    ],
)
def test_intervals_cover_the_truth_in_simulation(design, task, separation, max_width):
    for key, coverage in measure(DESIGNS[design], task, separation, 150, np.random.default_rng(0)):
        assert coverage.share >= 0.9, key
        assert coverage.width <= max_width, key
        assert coverage.given >= 0.8, key


def test_the_interval_of_a_share_is_the_binomial_one_and_widens_with_groups():
    Y = np.arange(2000) % 2
    predicted = Y ^ (np.arange(2000) < 400)
    alone, grouped = (scored(Y, predicted, g).intervals for g in (None, [*np.arange(2000) // 100]))
    expected = stats.binomtest(400, 2000).proportion_ci()
    assert alone["hamming_loss"] == pytest.approx(expected, abs=0.006)
    assert np.ptp(grouped["hamming_loss"]) > 5 * np.ptp(expected)
    assert alone["ranking_loss"] is None


@pytest.mark.parametrize("n_samples", [4, 15, 100_000])
def test_a_perfect_and_a_worthless_score_have_the_exact_binomial_interval(n_samples):
    Y = np.arange(n_samples) % 2
    for predicted, n_right in (Y, n_samples), (1 - Y, 0):
        evaluation = scored(Y, predicted)
        expected = stats.binomtest(n_right, n_samples).proportion_ci()
        assert evaluation.intervals["class_accuracy"] == pytest.approx(expected, abs=1e-6)
        every = [*evaluation.intervals.values(), *evaluation.jackknife.by_label()[0].values()]
        assert all(len(set(format_interval(ends).split(" to "))) == 2 for ends in every if ends)


def test_a_label_has_the_intervals_that_it_would_have_alone():
    rng = np.random.default_rng(0)
    Y = (rng.random((80, 3)) < 0.3) * 1
    predicted = Y ^ (rng.random(Y.shape) < 0.1)
    own, alone = scored(Y, predicted).jackknife.by_label()[1], scored(Y[:, 1], predicted[:, 1])
    names = {"recall": "sensitivity", "f1": "f1_micro", "auc": "auc_macro"}
    for name, overall in (names | {"average_precision": "map"}).items():
        assert own[name] == pytest.approx(alone.intervals[overall])


def test_unchecked_and_repeated_samples_add_nothing():
    Y = np.arange(10) % 2
    once = scored(Y, Y)
    padded = scored([*Y, *[np.nan] * 30], [*Y, *[1] * 30])
    rows = np.tile(np.arange(10), 4)
    repeated = scored(Y[rows], Y[rows], [*rows], rows)
    for other in (padded, repeated):
        assert (other.jackknife.n_samples, other.jackknife.n_units) == (10, 10)
        assert other.intervals == once.intervals


def test_one_group_or_one_positive_gives_no_interval():
    Y = np.arange(20) % 2
    assert not any(scored(Y, Y, [0] * 20).intervals.values())
    lone = scored(np.arange(20) == 0, np.arange(20) == 0)
    assert (lone.overall["auc_macro"], lone.intervals["auc_macro"]) == (1, None)
