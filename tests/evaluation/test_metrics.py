import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.metrics import precision_recall_curve

from raymiml.evaluation import metrics
from raymiml.evaluation.metrics import Scorer


def case(seed):
    rng = np.random.default_rng(seed)
    Y = (rng.random((40, 5)) < 0.3).astype(float)
    Y[np.arange(40), rng.integers(4, size=40)] = 1
    Y[Y.all(axis=1), 4] = 0
    scores = (Y + rng.normal(size=Y.shape)).round(1)
    return Y, scores, scores > 0.5


@pytest.mark.parametrize("seed", range(5))
def test_agrees_with_scikit_learn_also_on_tied_scores(seed):
    Y, scores, predicted = case(seed)
    found = metrics.overall(Y, scores, predicted)
    del found["one_error"]
    assert found == pytest.approx(
        {
            "auc_macro": reference.roc_auc_score(Y, scores),
            "auc_micro": reference.roc_auc_score(Y, scores, average="micro"),
            "f1_macro": reference.f1_score(Y, predicted, average="macro"),
            "f1_micro": reference.f1_score(Y, predicted, average="micro"),
            "f1_samples": reference.f1_score(Y, predicted, average="samples"),
            "accuracy": 1 - reference.hamming_loss(Y, predicted),
            "hamming_loss": reference.hamming_loss(Y, predicted),
            "ranking_loss": reference.label_ranking_loss(Y, scores),
            "map": reference.average_precision_score(Y, scores),
        }
    )


def test_one_error_shares_ties_and_skips_samples_without_a_label():
    Y = np.array([[1.0, 0], [1, 0], [1, 0], [1, 0], [0, 0]])
    scores = np.array([[2.0, 1], [2, 1], [1, 2], [1, 1], [5, 1]])
    assert metrics.overall(Y, scores, scores > 1)["one_error"] == pytest.approx(1.5 / 4)


def test_what_is_said_of_unchecked_entries_changes_nothing():
    Y, scores, predicted = case(0)
    hidden = np.random.default_rng(1).random(Y.shape) < 0.3
    Y[hidden] = np.nan
    low = metrics.overall(Y, np.where(hidden, -9, scores), predicted & ~hidden)
    assert low == metrics.overall(Y, np.where(hidden, 9, scores), predicted | hidden)
    assert low["auc_micro"] == pytest.approx(reference.roc_auc_score(Y[~hidden], scores[~hidden]))


def test_a_label_that_never_occurs_is_undefined_and_left_out():
    Y, scores, predicted = case(0)
    wider = [
        np.column_stack([a, np.full(40, v)]) for a, v in ((Y, 0), (scores, -9), (predicted, 0))
    ]
    for name in ("auc_macro", "f1_macro", "map"):
        assert metrics.overall(*wider)[name] == metrics.overall(Y, scores, predicted)[name]
    assert set(metrics.by_label(*wider)[-1].values()) == {0, None}
    assert metrics.overall(*(a[:, -1:] for a in wider))["auc_macro"] is None


def test_imbalance_ratio_is_equation_9():
    Y = np.array([[1, 1, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0], [0, np.nan, 0]])
    assert metrics.imbalance_ratio(Y) == pytest.approx((1 / 4 + 1 / 3 + 0) / 3)


def test_the_baseline_names_the_commonest_training_label():
    train = np.array([[0.0, 1], [0, 1], [1, 0]])
    scores = Scorer().baseline(train, np.array([[1.0, 0], [1, 0], [1, 0], [0, 1]]))
    assert (scores["auc_macro"], scores["f1_micro"]) == (0.5, 0.25)


def test_the_steps_of_a_curve_lie_on_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.random(5000) < 0.2
    scores = (truth + rng.normal(size=5000)).round(2)
    steps = set(zip(*metrics.precision_recall_steps(truth, scores, 100), strict=True))
    assert 80 < len(steps) <= 101
    assert steps <= set(zip(*precision_recall_curve(truth, scores)[:2], strict=True))
