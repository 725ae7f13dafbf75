import numpy as np
import pytest
from scipy import stats

from raymiml.evaluation import intervals


def p_value(differences, test_ratio, n_units=1000):
    error = intervals.corrected_resampled_error(differences, test_ratio, n_units)
    return error and error.p_value(intervals.defined(differences).mean())


def test_without_overlap_the_test_is_students():
    differences = np.random.default_rng(0).normal(0.3, 1, 12)
    expected = stats.ttest_1samp(differences, 0).pvalue
    assert p_value([*differences, None], 0) == pytest.approx(expected)


def test_the_correction_holds_the_level_where_splits_are_correlated():
    rng, overlap = np.random.default_rng(0), 0.2
    draws = np.sqrt(overlap) * rng.normal(size=(1500, 1))
    draws = draws + np.sqrt(1 - overlap) * rng.normal(size=(1500, 10))
    plain, corrected = (
        np.mean([p_value(row, ratio) < 0.05 for row in draws])
        for ratio in (0, overlap / (1 - overlap))
    )
    assert plain > 0.2
    assert corrected == pytest.approx(0.05, abs=0.02)


def test_equal_models_do_not_differ_and_one_split_says_nothing():
    assert p_value([0, 0, 0], 0.25) == 1
    assert p_value([0.3, None], 0.25) is None


def test_equal_differences_get_the_sign_test():
    for n_splits in (2, 7):
        assert p_value([0.1] * n_splits, 0.25) == stats.binomtest(n_splits, n_splits).pvalue


def test_more_splits_than_groups_add_nothing():
    differences = [0.1, 0.3, -0.02, 0.2]
    assert p_value(differences * 10, 0.25, n_units=4) > 0.05 > p_value(differences * 10, 0.25)


def test_holm():
    adjusted = intervals.holm([0.04, None, 0.01, 0.03, 0.9])
    assert adjusted == pytest.approx([0.09, None, 0.04, 0.09, 0.9])


def test_a_bootstrap_of_four_groups_has_the_standard_error_of_their_means():
    means = np.array([0.2, 0.5, 0.6, 0.9])
    units = np.repeat(np.arange(4), 10)
    draws = [means[units[rows]].mean() for rows in intervals.bootstrap_rows(units, 1)]
    assert intervals.bootstrap_error(draws, 4) == pytest.approx((stats.sem(means), 3), rel=0.1)
    assert intervals.bootstrap_error(draws, 1) is None
