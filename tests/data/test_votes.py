import numpy as np
import pytest

from raymiml.data.votes import Votes, consensus


def draw_crowd(sensitivity, specificity, n_samples=600, prevalence=(0.3, 0.15), seed=0):
    """The truth, and every annotator's (n_samples, n_annotators, n_labels) votes on it."""
    rng = np.random.default_rng(seed)
    truth = rng.random((n_samples, len(prevalence))) < prevalence
    chance = np.where(truth[:, None], np.c_[list(sensitivity)], 1 - np.c_[list(specificity)])
    return truth, (rng.random(chance.shape) < chance).astype(float)


def weigh(marks):
    index = np.nonzero(~np.isnan(marks))
    names = [f"w{n}" for n in range(marks.shape[1])]
    return consensus(Votes.of_marks(index, marks[index], marks.shape), names)


def test_reliabilities_are_recovered_and_beat_the_majority():
    sensitivity, specificity = [0.9, 0.8, 0.4, 0.3, 0.3], [0.99, 0.95, 0.99, 0.97, 0.9]
    truth, marks = draw_crowd(sensitivity, specificity, 3000)
    probabilities, annotators = weigh(marks)
    assert annotators.sensitivity == pytest.approx(sensitivity, abs=0.04)
    assert annotators.specificity == pytest.approx(specificity, abs=0.015)
    assert annotators.n_votes.tolist() == [6000] * 5
    assert np.mean((probabilities > 0.5) != truth) < np.mean((marks.mean(1) > 0.5) != truth) / 2
    is_unsure = (probabilities > 0.1) & (probabilities < 0.9)
    assert probabilities[is_unsure].mean() == pytest.approx(truth[is_unsure].mean(), abs=0.06)


@pytest.mark.parametrize("chance", [0, 0.5, 1])
def test_spammers_get_little_say_even_as_the_majority(chance):
    truth, marks = draw_crowd([0.95] * 3 + [chance] * 4, [0.98] * 3 + [1 - chance] * 4)
    assert np.mean((weigh(marks)[0] > 0.5) != truth) < 0.015


def test_an_annotator_who_reverses_the_answers_flips_nothing():
    truth, marks = draw_crowd([0.9, 0.9, 0.9, 0.05], [0.95, 0.95, 0.95, 0.05])
    assert np.mean((weigh(marks)[0] > 0.5) != truth) < 0.03


@pytest.mark.parametrize("seed", range(10))
def test_few_votes_follow_the_majority(seed):
    _, marks = draw_crowd([0.9, 0.4, 0.6], [0.99, 0.9, 0.6], 20, seed=seed)
    assert np.array_equal(weigh(marks)[0] > 0.5, marks.mean(axis=1) > 0.5)


def test_unanimous_votes_stand_even_a_spammers_lone_one():
    _, marks = draw_crowd([0.9, 0.9, 0.5], [0.99, 0.99, 0.5], prevalence=[0.05, 0.9])
    marks[:50, :2] = np.nan
    probabilities, _ = weigh(marks)
    assert np.array_equal(probabilities[:50] > 0.5, marks[:50, 2] == 1)
    assert probabilities[:50, 0].max() < 0.51


def test_votes_that_cannot_be_compared_are_certain_and_rate_nobody():
    marks = np.array([[1, np.nan], [np.nan, 0], [np.nan, np.nan]])[:, :, None]
    probabilities, annotators = weigh(marks)
    np.testing.assert_array_equal(probabilities[:, 0], [1, 0, np.nan])
    assert np.isnan(annotators.sensitivity).all()


def test_ballots_equal_their_single_votes():
    _, marks = draw_crowd([0.9, 0.6, 0.5], [0.99, 0.9, 0.8])
    marks[::3, 1] = np.nan
    ballots = np.nonzero(~np.isnan(marks[:, :, 0]))
    votes = Votes.of_ballots(ballots, np.nonzero(marks == 1), marks.shape)
    assert consensus(votes, list("abc"))[0] == pytest.approx(weigh(marks)[0])
