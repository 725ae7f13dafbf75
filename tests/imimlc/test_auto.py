from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from raymiml import IMIMLC, LabeledData, evaluate
from raymiml.core import progress
from raymiml.imimlc import sampling
from raymiml.imimlc.features import instance_model
from raymiml.imimlc.svm import signed_targets
from tests.helpers import separable_bags, separable_vectors


def auto(**settings):
    return IMIMLC(n_components=2, random_state=0, **settings)


def test_the_instance_models_loss_is_the_noisy_ors_and_its_gradient_is_right():
    rng = np.random.default_rng(0)
    bags, weights = [rng.normal(size=(n, 3)) for n in (1, 4, 2)], rng.normal(size=(3, 2))
    Y = np.array([[1, 0], [1, 1], [np.nan, 0]])
    sizes, targets = np.array([1, 4, 2]), signed_targets(Y)[None]
    batch = instance_model.TrainingBatch(np.concatenate(bags), sizes, targets)
    odds = [np.exp(bag @ weights) for bag in bags]
    absent = np.array([(1 - o / (1 + o.sum(1, keepdims=True))).prod(0) for o in odds])
    loss, gradient = instance_model.loss_and_gradient(weights.T[None], batch)
    assert loss == pytest.approx(-np.nansum(np.log(abs(Y - absent))))
    numerical = approx_fprime(
        weights.T.ravel(),
        lambda flat: instance_model.loss_and_gradient(flat.reshape(1, 2, 3), batch)[0],
    )
    np.testing.assert_allclose(gradient.ravel(), numerical, atol=1e-4)


@pytest.fixture(scope="module")
def overlapping():
    return separable_bags(300, width=1), separable_bags(1500, width=1, seed=1)


def test_probabilities_are_calibrated_on_new_bags(overlapping):
    train, test = overlapping
    p = auto().fit(train).predict_proba(test)
    bins = (p.ravel() * 5).astype(int)
    assert len(set(bins)) >= 5
    assert abs(np.bincount(bins, (p - test.Y).ravel())).sum() / p.size < 0.04


def test_each_objective_wins_on_its_own_metric(overlapping):
    train, test = overlapping
    precise, thorough = (
        auto(threshold={objective: 0.95}).fit(train).predict(test) == 1
        for objective in ("precision", "recall")
    )
    assert test.Y[precise].mean() > 0.9 > test.Y[thorough].mean()
    assert thorough[test.Y == 1].mean() > 0.9 > precise[test.Y == 1].mean()


def test_labels_unrelated_to_the_features_get_probabilities_near_their_prior():
    """In-sample scores would separate these perfectly."""
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(300, 20)), rng.random((300, 3)) < 0.3
    assert abs(auto().fit(X[:200], Y[:200]).predict_proba(X[200:]) - 0.3).mean() < 0.1


def test_vectors_are_bags_of_one():
    data = separable_vectors()
    bags = replace(data, X=list(data.X[:, None]))
    np.testing.assert_array_equal(
        auto().fit(data).predict_proba(data), auto().fit(bags).predict_proba(bags)
    )


def test_the_scaler_is_chosen_from_the_data():
    """The label lies in the small difference of two features that vary together."""
    rng, stages = np.random.default_rng(0), []
    common, small = rng.normal(size=(2, 300, 6))
    X = np.hstack([common, common + 0.05 * small])
    with progress.listening(stages.append):
        model = auto().fit(X[:200], small[:200, :3] > 0)
    assert next(s for s in stages if s.name == "Scaling").details["views"].startswith("white")
    assert evaluate(model, X[200:], small[200:, :3] > 0)["auc_macro"] > 0.75


def test_inner_folds_keep_groups_whole():
    data = replace(separable_bags(), groups=[n % 12 for n in range(120)])
    nonempty, folds = sampling.assign_folds(data, seed=0)
    assert len(set(zip(nonempty.groups, folds, strict=True))) == 12
    assert len(set(folds)) == sampling.N_FOLDS


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize("n_bags", [1, 2, 4])
def test_a_handful_of_bags_gives_finite_scores(n_bags):
    data = LabeledData(separable_bags().X[:n_bags], np.eye(4)[:n_bags])
    assert np.isfinite(IMIMLC().fit(data).decision_function(separable_bags().X)).all()
