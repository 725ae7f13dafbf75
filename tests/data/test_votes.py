import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raymiml import read_dataset
from raymiml.data.targets import presence_probabilities
from raymiml.data.votes.consensus import Votes, consensus


def draw_crowd(sensitivity, specificity, n_samples=600, prevalence=(0.3, 0.15), seed=0):
    """The truth, and every annotator's (n_samples, n_annotators, n_labels) votes on it."""
    rng = np.random.default_rng(seed)
    truth = rng.random((n_samples, len(prevalence))) < prevalence
    chance = np.where(truth[:, None], np.c_[list(sensitivity)], 1 - np.c_[list(specificity)])
    return truth, (rng.random(chance.shape) < chance).astype(float)


def weigh(marks):
    index = np.nonzero(~np.isnan(marks))
    names = [f"w{n}" for n in range(marks.shape[1])]
    Y, weights, annotators = consensus(Votes.of_marks(index, marks[index], marks.shape, names))
    return presence_probabilities(Y, weights), annotators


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
    votes = Votes.of_ballots(ballots, np.nonzero(marks == 1), marks.shape, list("abc"))
    assert presence_probabilities(*consensus(votes)[:2]) == pytest.approx(weigh(marks)[0])


def draw_long_tail(n_samples, n_annotators, n_labels, seed):
    """Three ballots a sample on ever rarer labels, by a crowd with a third of spammers."""
    rng = np.random.default_rng(seed)
    truth = rng.random((n_samples, n_labels)) < 0.4 / np.arange(1, n_labels + 1)
    samples = np.repeat(np.arange(n_samples), 3)
    annotators = rng.random((n_samples, n_annotators)).argsort(axis=1)[:, :3].ravel()
    chance = np.where(truth[samples], 0.85, 0.3 / n_labels)
    chance[annotators % 3 == 0] = 3 / n_labels
    rows, labels = np.nonzero(marks := rng.random(chance.shape) < chance)
    ticks, shape = (samples[rows], annotators[rows], labels), (n_samples, n_annotators, n_labels)
    votes = Votes.of_ballots((samples, annotators), ticks, shape, [""] * n_annotators)
    return truth, marks.reshape(n_samples, 3, n_labels), votes


@pytest.mark.parametrize("seed", range(3))
def test_labels_that_share_tiers_are_decided_as_well(seed, monkeypatch):
    truth, marks, votes = draw_long_tail(500, 15, 80, seed)
    apart = consensus(votes)
    monkeypatch.setattr("raymiml.data.votes.consensus._MAX_RATERS", 0)
    in_tiers = consensus(votes)
    assert not np.array_equal(in_tiers.weights, apart.weights)
    n_wrong = [np.sum(truth != Y) for Y in (in_tiers.Y, apart.Y, marks.sum(axis=1) > 1)]
    assert n_wrong[0] < min(1.15 * n_wrong[1], 0.85 * n_wrong[2])
    assert np.array_equal(in_tiers.annotators.n_votes, apart.annotators.n_votes)


def test_ballots_equal_their_single_votes_in_tiers_too(monkeypatch):
    monkeypatch.setattr("raymiml.data.votes.consensus._MAX_RATERS", 0)
    _, marks = draw_crowd([0.9, 0.6, 0.5], [0.99, 0.9, 0.8], 100, np.linspace(0.02, 0.3, 40))
    votes = Votes.of_ballots(
        np.nonzero(marks[:, :, 0] >= 0), np.nonzero(marks), marks.shape, list("abc")
    )
    assert presence_probabilities(*consensus(votes)[:2]) == pytest.approx(weigh(marks)[0])


def test_samples_without_any_vote_have_no_consensus():
    nowhere = np.zeros((3, 0), int)
    for votes in (
        Votes.of_ballots(tuple(nowhere[:2]), tuple(nowhere), (2, 1, 3), ["a"], averages=True),
        Votes.of_marks(tuple(nowhere), np.zeros(0), (2, 1, 3), ["a"]),
    ):
        assert np.isnan(consensus(votes).Y).all()


@pytest.mark.parametrize("n_samples", [3, 1000])
@pytest.mark.parametrize("form", ["names", "ticks", "single votes", "native"])
def test_the_memory_follows_the_ballots(form, n_samples, tmp_path):
    """One float for each of these annotators and labels would take 40 MB."""
    ids, tags = np.arange(6000) % n_samples, [f"tag{n % 1000}" for n in range(6000)]
    columns = {
        "names": {"x": ids + 0.5, "labels": [f"{tag};tag0" for tag in tags]},
        "ticks": {"x": ids + 0.5, "label": tags},
        "single votes": {"x": ids + 0.5, "label": tags, "vote": np.arange(6000) % 7 > 0},
        "native": {"features": [[n + 0.5] for n in ids], "labels": [[tag] for tag in tags]},
    }
    workers = [f"w{n % 4999}" for n in range(6000)]
    pq.write_table(
        pa.table({"id": ids, "worker": workers, **columns[form]}), tmp_path / "v.parquet"
    )
    read_dataset({"x": [0.5, 1.5], "labels": ["a", "b"]})  # What it imports is not to be counted.
    tracemalloc.start()
    try:
        data = read_dataset(tmp_path / "v.parquet", annotator="worker")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.Y.shape == (n_samples, 1000)
    assert peak < 20e6 + 6 * data.Y.nbytes
