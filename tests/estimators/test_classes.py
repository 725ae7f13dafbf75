"""One class per sample, in Python."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score

from raymiml import IMIMLC, CoASL, LabeledData, evaluate, load_model
from raymiml.core.errors import InputError
from raymiml.data.label_lists import positive_class

X, NUMBERS = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[NUMBERS]
MODELS = [IMIMLC(random_state=0), CoASL(n_epochs=15, blend=False, random_state=0)]
QUICK = IMIMLC("paper", n_components=2, random_state=0)


@pytest.mark.parametrize("model", MODELS, ids=["imimlc", "coasl"])
def test_iris_passes_through_cross_validation_without_a_warning(model):
    with warnings.catch_warnings(action="error"):
        assert cross_val_score(model, X, NUMBERS, cv=2, error_score="raise").min() > 0.75


@pytest.mark.parametrize(
    "y",
    [NAMES, list(NAMES), NUMBERS * 10 - 1, NUMBERS * 1.0, pd.Series(NAMES, dtype="category")],
    ids=["array", "list", "numbers", "floats", "categories"],
)
def test_classes_come_back_as_they_were_given_also_from_the_file(y, tmp_path):
    QUICK.fit(X, y).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    predicted, probabilities = model.predict(X), model.predict_proba(X)
    assert model.classes_.tolist() == np.unique(y).tolist()
    assert predicted.dtype.kind == np.array(list(y)).dtype.kind
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (model.classes_[probabilities.argmax(axis=1)] == predicted).all()
    assert (model.classes_[model.decision_function(X).argmax(axis=1)] == predicted).all()
    assert model.score(X, y) == metrics.accuracy_score(y, predicted) > 0.8


@pytest.mark.parametrize("y", [NUMBERS == 0, (NUMBERS == 0) * 1, (NUMBERS == 0) * 2 - 1])
def test_a_flat_y_of_marks_stays_one_label_unless_the_classes_are_exclusive(y):
    assert QUICK.fit(X, y).predict(X).shape == QUICK.predict_proba(X).shape == (150, 1)
    assert IMIMLC("paper", exclusive=True).fit(X, y).predict(X).tolist() == y.tolist()


def test_one_column_of_classes_is_a_flat_y_also_where_it_holds_only_0_and_1():
    model = QUICK.fit(X, pd.DataFrame({"species": NUMBERS}))
    assert model.predict(X[:2]).tolist() == [0, 0]
    assert model.score(X[:100], NUMBERS[:100, None]) == model.score(X[:100], NUMBERS[:100]) > 0.8


def test_two_classes_are_scored_as_scikit_learn_scores_them():
    rows, y = np.arange(50, 150), np.where(NUMBERS == 1, "cancer", "normal")
    model = IMIMLC(random_state=0).fit(X[rows[::2], :2], y[rows[::2]])
    test = X[rows[1:80:2], :2], y[rows[1:80:2]]
    scores, predicted = evaluate(model, *test, include_training=True), model.predict(test[0])
    assert scores["class_accuracy"] == metrics.accuracy_score(test[1], predicted) < 1
    assert scores["balanced_accuracy"] == metrics.balanced_accuracy_score(test[1], predicted)
    assert scores["sensitivity"] == metrics.recall_score(test[1], predicted, pos_label="cancer")
    assert scores["specificity"] == metrics.recall_score(test[1], predicted, pos_label="normal")
    assert scores["auc_macro"] == pytest.approx(metrics.get_scorer("roc_auc")(model, *test))
    keen = evaluate(model.with_threshold({"recall": 1}), *test, include_training=True)
    assert keen["recall"] == keen["sensitivity"] > scores["sensitivity"]


def test_named_classes_are_matched_by_value_and_an_unknown_one_is_wrong():
    model = QUICK.fit(X, NUMBERS, label_names=["a", "b", "c"], validation=(X[:9], NUMBERS[:9]))
    assert model.score(X[:10], NUMBERS[:10]) == 1
    with pytest.warns(UserWarning, match='"7"'):
        assert model.score(X[:10], [0] * 8 + [7, 7]) == 0.8


@pytest.mark.parametrize("exclusive", [False, True])
def test_classes_that_are_texts_follow_the_order_of_label_names(exclusive):
    order = ["virginica", "setosa", "versicolor"]
    model = IMIMLC("paper", exclusive=exclusive, random_state=0).fit(X, NAMES, label_names=order)
    assert model.classes_.tolist() == model.label_names_ == order
    assert model.predict_proba(X[:1]).argmax() == 1
    assert model.predict(X[:1]).tolist() == ["setosa"]
    with pytest.raises(InputError, match='label_names lacks: "setosa"'):
        model.fit(X, NAMES, label_names=["a", "versicolor", "virginica"])


def test_scored_data_may_lack_a_class_and_a_sample_without_one_is_left_out():
    model = QUICK.fit(X, NAMES)
    assert model.score(LabeledData(X[:20], NAMES[:20])) == 1
    Y = np.eye(3)[NUMBERS[:20]]
    Y[3], Y[4] = 0, 1
    with pytest.warns(UserWarning, match='leave out 2 samples without exactly one class: "4"'):
        assert model.score(X[:20], Y) == 1


def test_a_gap_is_not_checked_and_trusted_classes_override():
    y = pd.Series(np.where(NUMBERS == 0, "virginica", NAMES)).mask(np.arange(150) % 9 == 0)
    y[:5], trusted = "setosa", [name if name == "setosa" else None for name in NAMES]
    assert set(QUICK.fit(X, y, trusted=trusted).predict(X[:50])) == {"setosa"}


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, ["a"] * 150, 'one class "a"'),
        ({}, ["a", 2] * 75, "both texts and numbers"),
        ({}, np.linspace(0.5, 3, 150), "label 1 is 0.5"),
        ({"threshold": {"recall": 0.9}}, NAMES, "each of 3 exclusive classes"),
        ({"exclusive": True}, np.ones((150, 2)), '150 samples without exactly one: "1" has'),
    ],
)
def test_what_is_no_class_per_sample_is_refused(settings, y, message):
    with pytest.raises(InputError, match=message):
        IMIMLC(**settings).fit(X, y)


def test_the_positive_class_is_the_last_unless_that_is_called_a_negative():
    pairs = [["benign", "malignant"], ["cancer", "Normal"], ["mel", "non-mel"], ["cat", "dog"]]
    assert [names[positive_class(names)] for names in pairs] == [
        "malignant",
        "cancer",
        "mel",
        "dog",
    ]
