"""Co-ASL's default blends the peers with cross-entropy, and both go on to learn all samples."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from raymiml import CoASL, evaluate, load_model, run
from raymiml.coasl import loop, recipe
from raymiml.coasl.inference import Blend
from raymiml.coasl.recipe import choose_weight
from raymiml.core import progress
from raymiml.estimators.base import fitted_model
from raymiml.evaluation.metrics import expected_map
from tests.helpers import history, separable_bags, separable_vectors, write_native

MLP = {"n_epochs": 4, "hidden_size": 16, "learning_rate": 0.02}
DATA = separable_vectors()


@pytest.fixture
def trainings(monkeypatch):
    """The inputs of each training, with the blend fixed at one half."""
    seen, train = [], loop.train
    monkeypatch.setattr(loop, "train", lambda own, *rest: seen.append(own) or train(own, *rest))
    monkeypatch.setattr(recipe, "choose_weight", lambda *_: 0.5)
    return seen


def test_the_weight_follows_the_validation_labels_and_a_tie_goes_to_cross_entropy(caplog):
    caplog.set_level("INFO", "raymiml")
    rng = np.random.default_rng(0)
    Y = (rng.random((2000, 3)) < 0.3) * 1.0
    good, also_good, useless = (s * Y + rng.normal(size=Y.shape) for s in (1.5, 1.5, 0))
    assert choose_weight(good, useless, Y, 0) < 0.2
    assert choose_weight(useless, good, Y, 0) == choose_weight(good, good, Y, 0) == 0.95
    assert (
        0.4 <= choose_weight(good, also_good, Y, 0.3) < choose_weight(good, also_good, Y, 0) < 0.7
    )
    assert "5% peers and 95% cross-entropy; blend=false" in caplog.text


def test_the_expected_map_is_the_map_of_marks_and_near_that_of_drawn_ones():
    rng = np.random.default_rng(0)
    p = rng.random((4000, 2)) ** 3
    scores, drawn = p + rng.normal(size=p.shape) / 3, (rng.random(p.shape) < p) * 1.0
    assert expected_map(drawn, scores) == pytest.approx(average_precision_score(drawn, scores))
    assert expected_map(p, scores) == pytest.approx(expected_map(drawn, scores), abs=0.02)


def test_held_out_samples_are_learned_but_given_validation_data_is_not(trainings):
    assert CoASL(**MLP).fit(DATA).blend_ == 0.5
    assert [len(inputs.train.Y) for inputs in trainings] == [108, 108, 120, 120]
    assert [inputs.config.n_epochs for inputs in trainings] == [4, 4, 1, 1]
    losses = [(i.config.selection, i.config.gamma_neg, i.config.margin) for i in trainings]
    assert losses == [("entry", 4, 0.05), ("none", 0, 0)] * 2
    trainings.clear()
    CoASL(**MLP).fit(DATA[:90], validation=DATA[90:])
    assert [len(inputs.train.Y) for inputs in trainings] == [90, 90]


@pytest.mark.parametrize("off", [{"blend": False}, {"selection": "sample"}, {"selection": "none"}])
def test_other_settings_train_once(off, trainings):
    assert CoASL(**MLP, **off).fit(DATA).blend_ == 0
    assert len(trainings) == 1


def test_the_loss_settings_have_an_effect_at_any_weight():
    models = [CoASL(**MLP, gamma_neg=gamma, random_state=0).fit(DATA) for gamma in (1, 4)]
    assert not np.allclose(*(model.decision_function(DATA) for model in models))


def test_a_saved_blend_predicts_and_explains_as_before(trainings, tmp_path):
    bags = separable_bags(60)
    model = CoASL(**MLP).fit(bags)
    model.save(tmp_path / "model")
    loaded, fitted = load_model(tmp_path / "model"), fitted_model(model)
    assert loaded.blend_ == 0.5
    np.testing.assert_array_equal(loaded.predict_proba(bags), model.predict_proba(bags))
    np.testing.assert_array_equal(loaded.explain(bags)[0], model.explain(bags)[0])
    alone = Blend(fitted.predictor.blend.peers)
    peers = replace(fitted, predictor=replace(fitted.predictor, blend=alone))
    assert not np.allclose(peers.predict(bags).margins, model.decision_function(bags))


def test_a_run_scores_validation_before_the_refit_and_resumes_within_it(trainings, tmp_path):
    file = write_native(tmp_path / "data.parquet", DATA)
    job = {"ray": "off", "data": {"train": file}, "model": MLP, "noise": {"rate": 0}}
    scores = run(job, tmp_path / "whole")
    assert [len(inputs.train.Y) for inputs in trainings] == [72, 72, 96, 96]
    validation = replace(DATA[:24], X=trainings[0].validation.X, Y=trainings[0].validation.Y)
    model = fitted_model(load_model(tmp_path / "whole"))
    predictor = replace(model.predictor, blend=model.predictor.blend.before_refit())
    first = replace(model, predictor=predictor).predict(validation)
    assert scores["validation"] == pytest.approx(first.metrics(validation.Y))
    refitted = evaluate(load_model(tmp_path / "whole"), validation, include_training=True)
    assert scores["validation"] != refitted
    assert "the peers, and 50% a network" in (tmp_path / "whole/report.html").read_text()

    def interrupt(stage):
        if stage.name == "Refitting cross-entropy" and stage.done:
            raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "cut")
    assert run(job, tmp_path / "cut", resume=True) == scores
    assert sum(line["stage"] == "Epoch" for line in history(tmp_path / "cut")) == 4
    saved = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "cut")]
    assert saved[0] == saved[1]
