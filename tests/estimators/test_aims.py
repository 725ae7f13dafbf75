"""A precision or a recall as the aim, for labels that are rare."""

import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

from raymiml import IMIMLC, CoASL
from raymiml.core.errors import DataWarning
from raymiml.estimators.base import fitted_model
from raymiml.labels.thresholds import N_FOLDS, joined_folds, needs_folds, threshold_folds
from tests.helpers import separable_bags

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")

SHARES = np.array([0.4, 0.3, *[0.025] * 8])
QUICK_COASL = {"n_epochs": 12, "learning_rate": 0.02, "hidden_size": 64, "blend": False}


def rare_labels(n_samples, seed):
    rng = np.random.default_rng(seed)
    Y = rng.random((n_samples, len(SHARES))) < SHARES
    return rng.normal(size=Y.shape) + 2.9 * Y, Y


@pytest.mark.parametrize(
    ("model", "most_flagged"),
    [(IMIMLC(), 1 / 3), (IMIMLC("paper"), 0.8), (CoASL(**QUICK_COASL), 1 / 3)],
    ids=["auto", "paper", "coasl"],
)
def test_rare_labels_reach_the_recall_on_new_samples(model, most_flagged):
    model.set_params(threshold={"recall": 0.9}, random_state=0).fit(*rare_labels(800, 0))
    X, Y = rare_labels(6000, 100)
    predicted, Y = model.predict(X)[:, 2:], Y[:, 2:]
    assert ((predicted * Y).sum(axis=0) / Y.sum(axis=0)).mean() > 0.83
    assert predicted.mean() < most_flagged
    assert fitted_model(model).rule.held_out.entries.n_entries.sum() == 800 * len(SHARES)


@pytest.mark.parametrize(
    "model", [IMIMLC("paper", n_components=2), CoASL(n_epochs=3)], ids=["paper", "coasl"]
)
def test_folds_support_an_aim_and_change_no_probability(model):
    data, aim = separable_bags(), {"recall": 0.9}
    train, validation = data[:110], data[110:]
    model.set_params(random_state=0).fit(train, validation=validation)
    probabilities = model.predict_proba(data)
    with pytest.warns(DataWarning, match="cannot support a recall of 0.9 for 4 labels"):
        model.with_threshold(aim)
    with warnings.catch_warnings(action="error", category=DataWarning):
        model.set_params(threshold=aim).fit(train, validation=validation)
    np.testing.assert_array_equal(model.predict_proba(data), probabilities)


@pytest.mark.parametrize("aim", ["recall", "precision"])
def test_a_fit_names_the_labels_that_cannot_support_the_aim(aim):
    X, Y = rare_labels(200, 0)
    Y = np.column_stack([Y[:, 0], np.arange(200) < 4])
    with pytest.warns(DataWarning, match=rf'{aim} of 0.9 for 1 label,.*: "owl" \(4\)\. '):
        IMIMLC(threshold={aim: 0.9}, random_state=0).fit(X, Y, label_names=["wren", "owl"])


def test_of_two_classes_the_aim_is_about_the_positive_one():
    (X, Y), (new, new_Y) = rare_labels(400, 0), rare_labels(2000, 1)
    model = IMIMLC(threshold={"recall": 0.97}, random_state=0)
    model.fit(X[:, :2], np.where(Y[:, 0], "ill", "normal"))
    found = model.predict(new[:, :2]) == "ill"
    assert found[new_Y[:, 0]].mean() > 0.94
    assert found[~new_Y[:, 0]].mean() < 0.5


def test_folds_keep_groups_whole_and_leave_out_empty_bags():
    data = separable_bags()
    data = type(data)([data.X[0][:0], *data.X[1:]], data.Y, groups=[n // 6 for n in range(120)])
    folds = threshold_folds(data, 0)
    scores, rows = joined_folds(folds, [np.full((mask.sum(), 1), fold) for fold, mask in folds])
    assert rows.tolist() == list(range(1, 120))
    assert len(set(zip(rows // 6, scores[:, 0], strict=True))) == 20
    assert len(set(scores[:, 0])) == N_FOLDS


def test_folds_are_fitted_only_where_the_aim_needs_them():
    data = separable_bags(n_bags=400)
    assert needs_folds({"precision": 0.9}, data[:380], data[380:])
    assert not needs_folds({"precision": 0.9}, data[:250], data[250:])
    assert not needs_folds("f1_micro", data[:380], data[380:])


def test_an_empty_bag_with_a_label_does_not_pull_the_threshold_down():
    data = separable_bags(n_bags=300)
    validation = [bag[:0] if n < 40 else bag for n, bag in enumerate(data.X[150:])], data.Y[150:]
    model = CoASL(n_epochs=8, blend=False, threshold={"recall": 0.9}, random_state=0)
    model.fit(data.X[:150], data.Y[:150], validation=validation)
    assert model.predict(data.X)[data.Y == 0].mean() < 0.2


def test_the_model_file_keeps_no_row_of_a_held_out_sample(tmp_path):
    IMIMLC(random_state=0).fit(separable_bags(n_bags=300)).save(tmp_path / "model")
    arrays = {k: v for k, v in load_file(tmp_path / "model").items() if "held_out" in k}
    assert 0 < max(len(array) for array in arrays.values() if array.ndim) < 100


def test_the_papers_recipe_tunes_on_folds_if_it_has_no_validation_data():
    data = separable_bags()
    model = IMIMLC("paper", threshold="f1_macro", random_state=0).fit(data)
    assert fitted_model(model).rule.thresholds.any()
    assert model.score(separable_bags(seed=1)) > 0.9


@pytest.mark.parametrize(
    "model",
    [IMIMLC(), IMIMLC("paper"), IMIMLC("paper", rank=3), CoASL(n_epochs=1, blend=False)],
    ids=["auto", "paper", "low rank", "coasl"],
)
@pytest.mark.parametrize("n_filled", [1, 3])
def test_an_aim_survives_hardly_any_data(model, n_filled):
    data = separable_bags(n_bags=5)
    bags = [bag if n < n_filled else bag[:0] for n, bag in enumerate(data.X)]
    model.set_params(threshold={"recall": 0.9}, random_state=0).fit(bags, data.Y)
    assert np.isfinite(model.decision_function(bags)).all()
