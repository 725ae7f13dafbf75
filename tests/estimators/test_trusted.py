"""`fit(trusted=)` with both estimators."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from raymiml import IMIMLC, CoASL, LabeledData, evaluate, read_dataset
from raymiml.coasl import loop
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.loss import asymmetric_loss, expected_loss
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import InputError
from raymiml.estimators.coasl import CoASLSpec
from tests.coasl.helpers import inputs_for
from tests.helpers import TINY, write_pictures

MLP = {"n_epochs": 10, "hidden_size": 32, "learning_rate": 0.02, "dropout": 0}
X = np.random.default_rng(0).normal(size=(700, 5))
TRUTH = LabeledData(X, X[:, :3] > 0.3, ["a", "b", "c"])
# Half of the samples with "a" lack it, in a way that the features predict.
TRAIN = replace(TRUTH, Y=TRUTH.Y * (1 - np.outer(X[:, 3] > 0, [1, 0, 0])))[:400]
TEST = TRUTH[400:]
TRUSTED = np.where(np.arange(400)[:, None] < 100, TRUTH.Y[:400], np.nan)


@pytest.mark.parametrize(
    "model", [CoASL(**MLP), CoASL("sample", **MLP), IMIMLC(), IMIMLC(rank=64), IMIMLC("paper")]
)
def test_decisions_and_probabilities_aim_at_the_trusted_truth(model):
    """Without trusted rows, a model would learn to miss that half of "a" too."""
    model.set_params(random_state=0).fit(TRAIN, trusted=TRUSTED)
    missed = TEST[(TEST.Y[:, 0] == 1) & (TEST.X[:, 3] > 0)]
    assert model.predict(missed)[:, 0].mean() > 0.55
    assert model.predict_proba(missed)[:, 0].mean() > 0.5
    assert evaluate(model, TEST)["f1_micro"] > 0.8


def test_an_array_a_data_frame_and_a_data_set_give_one_model():
    frame = pd.DataFrame(TRUSTED, columns=["a", "b", "c"])[["c", "a", "b"]]
    scores = [
        CoASL(**MLP | {"n_epochs": 1}, random_state=0).fit(TRAIN, trusted=form).predict_proba(TEST)
        for form in (TRUSTED, frame, TRUTH[99::-1])
    ]
    np.testing.assert_array_equal(scores[0], scores[1])
    np.testing.assert_array_equal(scores[0], scores[2])


def test_marks_that_nobody_checked_change_nothing():
    model, nothing = IMIMLC("paper", random_state=0), np.full(TRAIN.Y.shape, np.nan)
    plain = model.fit(TRAIN).decision_function(TEST)
    np.testing.assert_array_equal(model.fit(TRAIN, trusted=nothing).decision_function(TEST), plain)


@pytest.mark.parametrize("model", [CoASL(**MLP), IMIMLC()])
def test_a_trusted_set_adds_its_own_samples(model):
    unchecked = replace(TRAIN[:60], Y=TRAIN.Y[:60] * [1, 1, np.nan])
    model.set_params(random_state=0).fit(unchecked, trusted=TRUTH[250:400])
    assert (model.predict(TEST) == TEST.Y)[:, 2].mean() > 0.85


@pytest.mark.parametrize("freeze", [True, False])
def test_trusted_marks_reach_pictures(freeze, tmp_path):
    data = read_dataset(write_pictures(tmp_path, n_pictures=40))
    model = CoASL(**TINY, freeze_backbone=freeze, random_state=0)
    model.fit(replace(data, Y=1 - data.Y), trusted=data.Y)
    assert evaluate(model, data, include_training=True)["auc_macro"] > 0.75


def test_a_wrong_shape_or_mark_is_named():
    with pytest.raises(InputError, match=r"trusted has the shape \(100, 3\), and the labels"):
        IMIMLC().fit(TRAIN, trusted=TRUSTED[:100])
    with pytest.raises(InputError, match='trusted: sample "1": label 1 is 2'):
        IMIMLC().fit(TRAIN, trusted=np.full(TRAIN.Y.shape, 2))


def test_samples_are_scored_against_their_trusted_marks():
    model = IMIMLC("paper", random_state=0).fit(TRUTH[:100])
    flipped = replace(TEST, Y=1 - TEST.Y, trusted=TEST.Y)
    assert evaluate(model, flipped) == evaluate(model, TEST)
    assert model.score(flipped) == model.score(TEST)


@pytest.mark.parametrize("selection", ["entry", "sample", "coteaching_plus", "decoupling"])
def test_no_rule_drops_a_trusted_entry(selection):
    inputs = inputs_for(replace(TRAIN, trusted=TRUSTED), selection=selection, forget_rate=0.8)
    state = TrainState(inputs, DataParallelGroup.current(), torch.device("cpu"))
    state.selection_rule.begin_epoch(0)
    _, is_trained_on = state.step(
        torch.tensor(TRAIN.X[:200], dtype=torch.float32), torch.arange(200)
    )
    assert is_trained_on[:, :100].all()
    assert not is_trained_on[:, 100:].all()


def test_a_weight_mixes_the_losses_of_both_marks():
    logits, ones = torch.tensor([-1.0, 0.5, 2.0]), torch.ones(3)
    if_present, if_absent = (asymmetric_loss(logits, y, 1, 4, 0.05) for y in (ones, 0 * ones))
    losses = expected_loss(logits, torch.tensor([1, 0, torch.nan]), ones / 2, 1, 4, 0.05)
    expected = [
        0.75 * if_present[0] + 0.25 * if_absent[0],
        0.25 * if_present[1] + 0.75 * if_absent[1],
    ]
    assert losses.tolist() == pytest.approx([*map(float, expected), 0])


@pytest.mark.parametrize("model", [CoASL(**MLP), IMIMLC("paper")])
def test_trusted_marks_alone_are_enough(model):
    model.set_params(random_state=0).fit(TRAIN.X, TRAIN.Y * np.nan, trusted=TRUSTED)
    assert (model.predict(TEST.X) == TEST.Y).mean() > 0.8


def test_trusted_marks_do_not_redraw_the_samples_that_a_fit_holds_out(monkeypatch):
    held_out, train = [], loop.train
    monkeypatch.setattr(
        loop, "train", lambda i, *rest: held_out.append(i.validation.X) or train(i, *rest)
    )
    for trusted in (None, TRUSTED, TRUTH[350:450]):
        with warnings.catch_warnings(action="ignore"):
            CoASL(n_epochs=1, blend=False, random_state=0).fit(TRAIN, trusted=trusted)
        np.testing.assert_allclose(held_out[-1], held_out[0])


def test_trusted_copies_of_validation_samples_are_not_trained_on(monkeypatch):
    seen = []
    monkeypatch.setattr(CoASLSpec, "fit", lambda _, *parts: seen.extend(parts) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        CoASL().fit(TRAIN[100:300], validation=TRAIN[300:], trusted=TRUTH[250:420])
    assert len(seen[0]) == 200 + 20
    np.testing.assert_array_equal(seen[1].trusted, TRUTH.Y[300:400])


def test_a_trusted_set_that_reaches_beyond_a_fold_is_warned_of():
    with pytest.warns(UserWarning, match="20 samples beside those of X"):
        IMIMLC("paper").fit(TRAIN.X[:60], TRAIN.Y[:60], trusted=LabeledData(X[:80], TRUTH.Y[:80]))


def test_new_labels_replace_the_weights_of_the_old_ones():
    voted = replace(TRAIN, weights=np.zeros(TRAIN.Y.shape))
    assert IMIMLC("paper", random_state=0).fit(voted, TRUTH.Y[:400]).score(TEST) > 0.85
