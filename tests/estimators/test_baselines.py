from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import directed_hausdorff
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from raymiml import LabeledData
from raymiml.estimators import baselines
from raymiml.estimators.baselines import MIMLNN, MIMLSVM, MeanSVM
from raymiml.evaluation import metrics
from tests.helpers import separable_bags


def test_hausdorff_distances_equal_scipys_across_blocks(monkeypatch):
    monkeypatch.setattr(baselines, "_INSTANCES_PER_BATCH", 16)
    rng = np.random.default_rng(0)
    first, second = ([rng.normal(size=(rng.integers(1, 7), 3)) for _ in range(n)] for n in (15, 11))
    expected = [
        [max(directed_hausdorff(a, b)[0], directed_hausdorff(b, a)[0]) for b in second]
        for a in first
    ]
    np.testing.assert_allclose(baselines.hausdorff(first, second), expected)


def test_medoids_move_to_the_middle_and_survive_copies():
    points, rng = np.array([0, 1, 2, 100, 101, 102]), np.random.default_rng(0)
    assert sorted(baselines.k_medoids(abs(points - points[:, None]), 2, rng)) == [1, 4]
    assert len(set(baselines.k_medoids(np.zeros((5, 5)), 3, rng))) == 3


def test_the_mean_baseline_is_an_ordinary_svc_on_standardised_means():
    data = separable_bags()
    means = StandardScaler().fit_transform([bag.mean(axis=0) for bag in data.X])
    expected = [SVC(C=10).fit(means, y).decision_function(means) for y in data.Y.T]
    np.testing.assert_allclose(MeanSVM().fit(data).predict(data).logits.T, expected, atol=0.01)


@pytest.mark.parametrize("baseline", [MeanSVM, MIMLSVM, MIMLNN])
def test_a_baseline_learns_despite_unchecked_entries_and_empty_bags(baseline):
    train, validation, test = (separable_bags(seed=seed) for seed in range(3))
    train.Y[np.random.default_rng(0).random(train.Y.shape) < 0.2] = np.nan
    train, validation, test = (
        replace(part, X=[np.empty((0, 6)), *part.X[1:]]) for part in (train, validation, test)
    )
    predicted = baseline().fit(train, validation).predict(test).labels
    assert metrics.f1(test.Y, predicted) > 0.9
    assert not predicted[0].any()


def test_validation_data_keeps_the_features_own_scale_where_that_is_better():
    def drawn(seed):
        X = np.random.default_rng(seed).normal(size=(80, 200)) * [1, *[0.01] * 199]
        return LabeledData(X, X[:, :1] > 0)

    blind, chosen = (
        metrics.f1(drawn(2).Y, MeanSVM().fit(drawn(0), held).predict(drawn(2)).labels)
        for held in (None, drawn(1))
    )
    assert chosen > 0.9 > blind
