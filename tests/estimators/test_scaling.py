"""A few extreme values, a large offset or a constant feature do not spoil either method."""

import json

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from raymiml import IMIMLC, CoASL, LabeledData, load_model
from raymiml.data.outliers import OutlierCompressor
from tests.helpers import cli, write_native

NETWORK = CoASL(n_epochs=15, hidden_size=32, learning_rate=0.02, random_state=0)
MODELS = {
    "coasl": (NETWORK, False),
    "coasl on bags": (NETWORK, True),
    "auto": (IMIMLC(subset_size=2, random_state=0), False),
    "paper": (IMIMLC("paper", n_components=1, random_state=0), True),
}
N_TRAIN = 200


def constant_then_shifted(X):
    X[:, -1] = 21.3
    X[N_TRAIN:, -1] = 21.4


def rounding_errors_then_shifted(X):
    constant_then_shifted(X)
    X[:N_TRAIN:3, -1] = np.nextafter(21.3, 22)


def offset(X):
    X += 1.7e9


def one_row_of_markers(X):
    X[7] = -9999


def many_markers_of_two_sizes(X):
    X[5::15, :2] = -9999
    X[3, :2] = 1e30


def huge_value_later(X):
    X[:, 0] *= 1e-12
    X[-1, 0] = 1e30


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "spoil",
    [
        constant_then_shifted,
        rounding_errors_then_shifted,
        offset,
        one_row_of_markers,
        many_markers_of_two_sizes,
        huge_value_later,
    ],
)
def test_the_other_samples_are_still_ranked_well_by_the_saved_model(name, spoil, tmp_path):
    model, as_bags = MODELS[name]
    X = np.random.default_rng(0).normal(size=(300, 6))
    Y = X[:, :5] > np.quantile(X, 0.8)
    spoil(X)
    is_scored = (np.arange(300) >= N_TRAIN) & (X[:, 0] != -9999)
    X = X[:, None] if as_bags else X
    clone(model).fit(X[:N_TRAIN], Y[:N_TRAIN]).save(tmp_path / "model")
    scores = load_model(tmp_path / "model").decision_function(X[is_scored])
    assert roc_auc_score(Y[is_scored], scores) > (0.85 if name == "paper" else 0.93)


def test_ordinary_values_stay_and_outliers_keep_their_order():
    rng = np.random.default_rng(0)
    for _ in range(20):
        counts = rng.integers(1, 4, 400) * (rng.random(400) < 0.05)
        X = np.column_stack([rng.normal(5, 2, 400), rng.lognormal(0, 0.5, 400), counts])
        assert OutlierCompressor.fit(X).transform(X) is X
        spoiled = X.copy()
        spoiled[:4] = [[500], [1000], [-9999], [4000]]
        mapped = OutlierCompressor.fit(spoiled).transform(spoiled)
        np.testing.assert_array_equal(mapped[4:], X[4:])
        np.testing.assert_array_equal(mapped.argsort(0, "stable"), spoiled.argsort(0, "stable"))
        assert abs(mapped).max() < 4 * abs(X).max()
        assert spoiled[2, 0] == -9999


def test_a_reversed_view_is_taken():
    X = np.random.default_rng(0).normal(size=(60, 3))[::-1]
    model = CoASL(n_epochs=1, validation_fraction=0).fit(X, X > 0)
    for view in X[::-1], X[:, ::-1], X[:1], X.astype(np.float32)[::-1]:
        np.testing.assert_array_equal(model.predict_proba(view), model.predict_proba(view.copy()))


def test_inspect_names_outliers_and_offsets(tmp_path):
    X = np.random.default_rng(0).normal(size=(100, 3)) + np.array([0, 1.7e9, 0])
    X[[21, 40], 0] = -9999, -999
    data = LabeledData(list(X.reshape(50, 2, 3)), feature_names=["pitch", "clock", "width"])
    file = write_native(tmp_path / "bags.parquet", data)
    outliers, offsets = json.loads(cli("inspect", file, "--json").stdout)["warnings"]
    assert (
        '1 feature with values far from all others: "pitch" is -9999 in bag "11" (and 1' in outliers
    )
    assert '1 feature with a large offset: "clock" is 1.7e+09 ± ' in offsets
