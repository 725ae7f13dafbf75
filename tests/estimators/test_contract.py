"""What every estimator promises."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict

from raymiml import IMIMLC, CoASL, LabeledData, Resources, evaluate, load_model
from raymiml.core.errors import DataWarning
from raymiml.evaluation.metrics import METRICS
from tests.helpers import python, separable_bags
from tests.helpers import separable_vectors as vectors

CASES = {
    "imimlc on bags": (
        IMIMLC(subset_size=2, n_components=2, random_state=0),
        separable_bags,
        "base_cost",
    ),
    "imimlc's paper on vectors": (
        IMIMLC("paper", subset_size=2, random_state=0),
        vectors,
        "base_cost",
    ),
    "coasl on bags": (
        CoASL(n_epochs=6, hidden_size=32, learning_rate=0.02, random_state=0),
        separable_bags,
        "gamma_neg",
    ),
    "coasl on vectors": (
        CoASL(n_epochs=12, hidden_size=64, learning_rate=0.02, dropout=0.1, random_state=0),
        vectors,
        "gamma_neg",
    ),
}

training_score = partial(evaluate, include_training=True)


@pytest.fixture(params=CASES, scope="module")
def case(request):
    return CASES[request.param]


@pytest.fixture
def model(case):
    return clone(case[0])


@pytest.fixture(scope="module")
def data(case):
    return case[1]()


@pytest.fixture(scope="module")
def fitted(case, data):
    return clone(case[0]).fit(data)


def same_scores(first, second, X):
    np.testing.assert_array_equal(first.decision_function(X), second.decision_function(X))


def test_outputs_agree_with_each_other(fitted, data):
    scores, probabilities = fitted.decision_function(data), fitted.predict_proba(data)
    assert scores.shape == probabilities.shape == fitted.predict(data).shape == data.Y.shape
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    assert fitted.predict(data)[scores >= 0].all()
    for label in range(4):
        assert (np.diff(probabilities[np.argsort(scores[:, label]), label]) >= 0).all()
    assert tuple(training_score(fitted, data)) == METRICS


def test_signed_and_sparse_labels_and_the_same_seed_give_the_same_model(model, fitted, data):
    same_scores(model.fit(data.X, 2 * data.Y - 1), fitted, data.X)
    same_scores(model.fit(data.X, sparse.csr_matrix(data.Y)), fitted, data.X)


def test_sparse_samples_equal_dense_ones(model, fitted, data):
    X = (
        sparse.csr_matrix(data.X)
        if data.kind == "vectors"
        else [sparse.csr_array(b) for b in data.X]
    )
    same_scores(model.fit(X, data.Y), fitted, X)


def test_survives_pickling_and_saving(fitted, data, tmp_path):
    same_scores(pickle.loads(pickle.dumps(fitted)), fitted, data)
    fitted.save(tmp_path / "model.safetensors")
    loaded = load_model(tmp_path)
    same_scores(loaded, fitted, data)
    np.testing.assert_array_equal(loaded.predict(data), fitted.predict(data))
    np.testing.assert_array_equal(loaded.predict_proba(data), fitted.predict_proba(data))
    assert (loaded.get_params(), loaded.label_names_) == (fitted.get_params(), data.label_names)


@pytest.mark.parametrize("scoring", [None, "f1_micro", "roc_auc", "average_precision"])
def test_works_in_a_grid_search_even_with_two_labels(case, model, scoring):
    data = case[1](n_labels=2)
    search = GridSearchCV(
        model, {case[2]: np.array([1, 3])}, cv=2, scoring=scoring, error_score="raise"
    )
    assert search.fit(data.X, data.Y).best_score_ > 0.9


def test_columns_match_by_name(fitted, data):
    X = data.X[:, ::-1] if data.kind == "vectors" else [bag[:, ::-1] for bag in data.X]
    turned = LabeledData(X, data.Y[:, ::-1], data.label_names[::-1], data.feature_names[::-1])
    np.testing.assert_allclose(fitted.decision_function(turned), fitted.decision_function(data))
    assert training_score(fitted, turned) == pytest.approx(training_score(fitted, data))


def test_data_frames_lend_their_column_names(model):
    data = vectors()
    X, Y = (
        pd.DataFrame(data.X, columns=data.feature_names),
        pd.DataFrame(data.Y, columns=list("abcd")),
    )
    assert model.fit(X, Y).label_names_ == list("abcd")
    np.testing.assert_array_equal(model.predict(X.iloc[:, ::-1]), model.predict(data.X))


def test_evaluate_names_the_labels_that_it_cannot_score(fitted, data):
    with pytest.warns(DataWarning, match='undefined.*"species2"'):
        training_score(fitted, data[data.Y[:, 2] == 0])


def test_mistakes_are_value_errors(model, fitted, data):
    with pytest.raises(NotFittedError):
        model.predict(data)
    with pytest.raises(ValueError, match="no labels"):
        model.fit(data.X)
    with pytest.raises(ValueError, match="120 samples but labels for 119"):
        model.fit(data.X, data.Y[1:])
    with pytest.raises(ValueError, match="nothing to learn"):
        model.fit(data.X, data.Y * 0)
    with pytest.raises(ValueError, match="3 labels"):
        training_score(fitted, data.X, data.Y[:, :3])
    with pytest.raises(ValueError, match="5 features, but training used 6"):
        fitted.predict([sample[..., :5] for sample in data.X])
    with pytest.raises(ValueError, match=r"ray\.init"):
        model.set_params(resources=Resources(2)).fit(data)


def test_a_lone_bag_is_not_taken_for_many():
    data = separable_bags()
    with pytest.raises(ValueError, match="single bag in a list"):
        IMIMLC("paper").fit(data).predict(data.X[0])


def test_a_saved_imimlc_scores_the_same_in_a_process_without_ray_or_torch(bag_file, tmp_path):
    model = IMIMLC(random_state=0).fit(separable_bags(seed=1))
    model.save(tmp_path / "m")
    script = """
import sys, numpy, raymiml
scores = raymiml.load_model("m").decision_function(raymiml.read_dataset("bags.parquet"))
numpy.save("scores.npy", scores)
assert not {"ray", "torch"} & set(sys.modules)
"""
    python("-c", script, cwd=tmp_path)
    expected = model.decision_function(separable_bags())
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npy"), expected)


def test_a_plain_label_matrix_matches_by_position_whatever_the_names(model, data):
    model.fit(data.X, data.Y, label_names=["label4", "label3", "label2", "label1"])
    assert model.score(data.X, data.Y) > 0.9


def test_gives_out_of_fold_probabilities(model, data):
    held_out = cross_val_predict(model, data.X, data.Y, cv=2, method="predict_proba")
    assert ((held_out > 0.5) == data.Y).mean() > 0.9


def test_the_models_own_splits_treat_a_repeated_id_as_a_group(model, data):
    twice = data[np.arange(80) % 40]
    by_id = clone(model).fit(twice)
    same_scores(by_id, model.fit(twice, groups=twice.ids), data)


def test_the_threshold_changes_no_probability_and_no_ranking_metric(case, model):
    data = case[1](n_bags=180, width=2)
    if data.kind == "bags":
        data = replace(data, X=[*data.X[:-1], []])
    results = []
    for threshold in ("f1_micro", {"recall": 0.6}):
        model.set_params(threshold=threshold).fit(data[:80], validation=data[80:120])
        results.append((evaluate(model, data[120:]), model.predict_proba(data[120:])))
    (first, p_first), (second, p_second) = results
    assert first["f1_micro"] != second["f1_micro"]
    for name in ("ranking_loss", "one_error", "auc_micro", "auc_macro", "map"):
        assert first[name] == second[name]
    np.testing.assert_array_equal(p_first, p_second)


def test_the_labels_may_be_passed_as_y_or_as_Y(model, fitted, data):
    same_scores(model.fit(data.X, y=data.Y), fitted, data.X)
    same_scores(model.fit(data.X, Y=data.Y), fitted, data.X)
    assert fitted.score(data.X, Y=data.Y) == fitted.score(data.X, y=data.Y) == fitted.score(data)
    assert training_score(fitted, data.X, y=data.Y) == training_score(fitted, data.X, Y=data.Y)
    with pytest.raises(ValueError, match="both"):
        model.fit(data.X, data.Y, y=data.Y)


def test_a_validation_pair_may_hold_a_data_set_whose_labels_have_no_names(model, data):
    held_out, names = data[80:], data.label_names
    by_pair = clone(model).fit(
        data.X[:80],
        data.Y[:80],
        label_names=names,
        validation=(LabeledData(held_out.X, held_out.Y), held_out.Y),
    )
    same_scores(by_pair, model.fit(data[:80], validation=held_out), data.X)
