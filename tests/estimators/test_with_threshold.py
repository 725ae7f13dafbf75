"""Thresholds after training."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone

from raymiml import IMIMLC, CoASL, load_model
from raymiml.core.errors import InputError
from tests.helpers import ROOT, separable_vectors

AIMS = ["f1_micro", "f1_macro", "hamming", {"precision": 0.95}, {"recall": 0.95}, 0.8]


def blurred(seed):
    data = separable_vectors(n_bags=150, seed=seed)
    return replace(data, X=data.X + np.random.default_rng(seed).normal(size=data.X.shape) * 5)


@pytest.mark.parametrize(
    "model",
    [IMIMLC(), IMIMLC("paper", n_components=2), CoASL(n_epochs=5, blend=False)],
    ids=["auto", "paper", "coasl"],
)
def test_a_loaded_model_decides_as_one_that_was_fitted_for_the_aim(model, tmp_path):
    train, validation, test = map(blurred, range(3))
    model.set_params(random_state=0, threshold="hamming").fit(train, validation=validation)
    model.save(tmp_path / "model")
    loaded, decisions = load_model(tmp_path / "model"), set()
    for aim in AIMS:
        changed = loaded.with_threshold(aim)
        refitted = clone(changed).fit(train, validation=validation)
        assert changed.threshold == aim
        np.testing.assert_array_equal(changed.predict(test), refitted.predict(test))
        np.testing.assert_array_equal(changed.predict_proba(test), loaded.predict_proba(test))
        decisions.add(changed.predict(test).tobytes())
    assert len(decisions) >= 4
    assert loaded.threshold == "hamming"
    np.testing.assert_array_equal(loaded.predict(test), model.predict(test))
    np.testing.assert_array_equal(changed.predict(test), changed.predict_proba(test) >= 0.8)


def test_an_older_model_says_that_it_takes_only_a_probability():
    model = load_model(ROOT / "tests/release/format-1/coasl-vectors.safetensors")
    with pytest.raises(InputError, match="older raymiml"):
        model.with_threshold({"recall": 0.9})
    X = np.random.default_rng(0).normal(size=(50, model.n_features_in_))
    np.testing.assert_array_equal(
        model.with_threshold(0.3).predict(X), model.predict_proba(X) >= 0.3
    )


@pytest.mark.parametrize("aim", [1.5, {"recall": 2}, "best", {"f1": 0.5}])
def test_an_aim_is_checked(aim):
    with pytest.raises(InputError, match="threshold is"):
        IMIMLC("paper").fit(blurred(0)).with_threshold(aim)
