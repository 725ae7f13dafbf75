"""Trusted entries correct the other marks, and do no harm when they are no random sample."""

from dataclasses import replace

import numpy as np
import pytest

from raymiml import LabeledData
from raymiml.data.targets import Targets, with_probabilities
from raymiml.labels.correction import correct_labels, coverage, kernel_features, out_of_fold_scores

N = 500
X = np.random.default_rng(0).normal(size=(N, 6))
TRUE = (X[:, :3] > 0.4).astype(np.float32)
# An error that the features predict: label 0 is also given wherever feature 3 is high.
GIVEN = np.maximum(TRUE, np.outer(X[:, 3] > 0.5, [1, 0, 0]))
FIRST_ROWS = np.broadcast_to(np.arange(N)[:, None] < 120, TRUE.shape)


def corrected(is_checked, given=GIVEN, samples=X):
    data = LabeledData(samples, given, trusted=np.where(is_checked, TRUE, np.nan))
    return Targets.of(correct_labels(data, None, lambda part: part, 0, True)[0])


def n_wrong(marks, rows=slice(120, None)):
    return (marks != TRUE)[rows].sum()


def test_leave_one_out_scores_equal_those_of_a_fit_without_the_sample(monkeypatch):
    monkeypatch.setattr("raymiml.labels.correction._PENALTIES", [0.3])
    features = kernel_features(X[:60], 50, 0)
    scores, means = out_of_fold_scores(features, TRUE[:50])
    for row in (0, 7, 55):
        others = np.setdiff1d(np.arange(50), [row])
        train = features[others].astype(float)
        gram = train.T @ train + 0.3 * np.eye(train.shape[1])
        expected = features[row] @ np.linalg.solve(gram, train.T @ (TRUE[others] - means)) + means
        np.testing.assert_allclose(scores[row], expected, atol=1e-3)


@pytest.mark.parametrize("as_bags", [False, True])
def test_random_rows_correct_a_systematic_error(as_bags):
    samples = [np.array([x, np.zeros(6)]) for x in X] if as_bags else X
    targets = corrected(FIRST_ROWS, samples=samples)
    assert n_wrong(targets.marks) < n_wrong(GIVEN) / 2
    assert (targets.marks[:120] == TRUE[:120]).all()
    assert (targets.weights[:120] == 1).all()


def test_added_samples_correct_a_label_that_is_given_too_often():
    targets = corrected(FIRST_ROWS, np.where(FIRST_ROWS, np.nan, GIVEN))
    assert n_wrong(targets.marks) < n_wrong(GIVEN) / 2
    assert (targets.probabilities[:, 1:] == TRUE[:, 1:]).all()


def test_added_examples_of_one_label_are_not_taken_for_the_others_truth():
    is_added = FIRST_ROWS & ((TRUE[:, [1]] == 1) | (np.arange(N)[:, None] < 3))
    targets = corrected(is_added, np.where(is_added, np.nan, GIVEN))
    assert (targets.probabilities == np.where(is_added, TRUE, GIVEN)).all()


@pytest.mark.parametrize("is_checked", [GIVEN != TRUE, FIRST_ROWS & (GIVEN != TRUE)])
def test_a_list_of_corrections_changes_only_its_own_entries(is_checked):
    assert (corrected(is_checked).probabilities == np.where(is_checked, TRUE, GIVEN)).all()


def test_a_label_that_nobody_checked_keeps_its_marks():
    targets = corrected(FIRST_ROWS & [True, False, False])
    assert (targets.probabilities[:, 1:] == GIVEN[:, 1:]).all()
    assert n_wrong(targets.marks) < n_wrong(GIVEN) / 2


def test_suspects_do_no_harm_although_most_of_them_are_wrong(monkeypatch):
    given = np.where(np.random.default_rng(1).random(TRUE.shape) < 0.06, 1 - TRUE, TRUE)
    doubts = abs(given - out_of_fold_scores(kernel_features(X, N, 0), given).scores)
    is_checked = doubts >= np.sort(doubts, axis=None)[-90]
    assert 0.6 < (given != TRUE)[is_checked].mean() < 0.98
    pasted = n_wrong(np.where(is_checked, TRUE, given), slice(None))
    assert n_wrong(corrected(is_checked, given).marks, slice(None)) <= pasted + 5

    monkeypatch.setattr("raymiml.labels.correction._N_ASSUMED_RIGHT", 0)
    assert n_wrong(corrected(is_checked, given).marks, slice(None)) > pasted + 50


def test_coverage_is_whole_after_a_random_draw_and_narrow_after_a_review():
    scores = np.random.default_rng(0).normal(size=50_000)
    assert coverage(scores, np.arange(len(scores)) < 300).mean() > 0.9
    assert coverage(scores, scores < -2.5)[scores > -1].mean() < 0.01


@pytest.mark.parametrize(("marks", "is_corrected"), [(GIVEN, True), (TRUE, False)])
def test_a_validation_file_is_corrected_only_if_it_errs_as_the_training_data(marks, is_corrected):
    data = LabeledData(X, GIVEN, trusted=np.where(FIRST_ROWS, TRUE, np.nan))[:350]
    validation = correct_labels(data, LabeledData(X, marks)[350:], lambda part: part, 0, False)[1]
    assert (validation.weights < 1).any() == is_corrected
    assert (TRUE[350:] != validation.Y).sum() <= (marks != TRUE)[350:].sum() / 2


def test_trusted_validation_marks_override_and_teach_nothing():
    data = LabeledData(X, GIVEN, trusted=np.where(FIRST_ROWS, TRUE, np.nan))[:350]
    results = [
        correct_labels(data, replace(LabeledData(X, GIVEN), trusted=T)[350:], lambda p: p, 0, True)
        for T in (TRUE, 1 - TRUE)
    ]
    assert (results[0][0].weights == results[1][0].weights).all()
    assert (1 - TRUE[350:] == results[1][1].Y).all()


@pytest.mark.parametrize("is_added", [False, True])
def test_the_validation_samples_and_their_marks_change_no_training_label(is_added):
    given = np.where(FIRST_ROWS & is_added, np.nan, GIVEN)
    data = LabeledData(X, given, trusted=np.where(FIRST_ROWS, TRUE, np.nan))[:350]
    first, second = (
        correct_labels(data, validation[350:], lambda part: part, 0, True)[0].weights
        for validation in (LabeledData(X, GIVEN), LabeledData(X + 1, 1 - GIVEN))
    )
    assert (first < 1).any()
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_the_score_settles_tied_votes_and_leaves_certain_marks():
    is_tied = np.random.default_rng(2).random(TRUE.shape) < 0.2
    data = with_probabilities(LabeledData(X, GIVEN), np.where(is_tied, 0.5, TRUE))
    result = correct_labels(data, None, lambda part: part, 0, True)[0]
    assert (result.Y == TRUE)[is_tied].mean() > 0.85
    assert (Targets.of(result).probabilities == TRUE)[~is_tied].all()


def test_sure_marks_leave_out_toss_ups_and_keep_a_rare_labels_likeliest():
    probabilities = np.array([[1, 0.45], [0.55, 0.4], [0.45, 0.25], [0.1, 0.25], [np.nan, 0.25]])
    probabilities = np.vstack([probabilities, np.tile([0, 0.1], (10, 1))])
    marks = Targets.of(with_probabilities(LabeledData(X[:15], TRUE[:15, :2]), probabilities))
    expected = [[1, 1], [np.nan, 1], [np.nan, np.nan], [0, np.nan], [np.nan, np.nan], [0, 0]]
    np.testing.assert_array_equal(marks.sure_marks[:6], expected)


@pytest.mark.parametrize("share_of_zeros", [0, 0.3])
def test_unchecked_entries_of_ordinary_samples_do_not_count_as_added(share_of_zeros):
    is_known = (TRUE == 1) | (np.random.default_rng(0).random(TRUE.shape) < share_of_zeros)
    marks = corrected(FIRST_ROWS, np.where(is_known, TRUE, np.nan)).marks
    assert (marks == TRUE)[is_known].mean() > 0.99
