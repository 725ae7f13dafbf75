import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from raymiml import IMIMLC, CoASL, LabeledData, evaluate, load_model, read_dataset
from raymiml.core import progress
from raymiml.core.errors import DataWarning, InputError
from raymiml.data.dataset import Checked
from raymiml.estimators.coasl import CoASLSpec
from tests.helpers import TINY, separable_bags, separable_vectors, write_pictures

QUICK = {"n_epochs": 12, "hidden_size": 64, "learning_rate": 0.01, "random_state": 0}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return read_dataset(write_pictures(tmp_path_factory.mktemp("pictures"), 96))


@pytest.mark.parametrize("frozen", [False, True])
def test_pictures_are_learned_and_the_file_holds_the_scored_weights(pictures, frozen, tmp_path):
    model = CoASL(**TINY, freeze_backbone=frozen, random_state=0)
    model.fit(pictures[:65], validation=pictures[65:])
    model.save(tmp_path / "model")
    for copy in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(pictures), model.predict_proba(pictures))
        scored = evaluate(copy, pictures[65:])["map"]
        assert scored == pytest.approx(model.history_[model.epoch_ - 1]["map"])
        assert scored > 0.9


def test_frozen_features_are_computed_once_per_picture(tmp_path):
    data = read_dataset(write_pictures(tmp_path))

    def n_computed(**changes):
        stages = set()
        with progress.listening(stages.add):
            CoASL(**TINY | {"n_epochs": 1} | changes, freeze_backbone=True, random_state=0).fit(
                data
            )
        return sum(stage.total for stage in stages if stage.name == "Encoding")

    assert [n_computed(), n_computed(gamma_neg=2), n_computed(image_size=20)] == [48, 0, 48]
    os.utime(data.X[3], (0, 0))
    assert n_computed() == 0
    size = os.path.getsize(data.X[3])
    Image.new("RGB", (8, 8)).save(data.X[3])
    os.truncate(data.X[3], size)
    os.utime(data.X[3], (0, 0))
    assert n_computed() == 1, "another picture, with the same name, size and time"


def test_every_bad_picture_is_named_before_training(tmp_path):
    data = read_dataset(write_pictures(tmp_path))
    (tmp_path / "3.png").unlink()
    (tmp_path / "7.png").write_bytes((tmp_path / "7.png").read_bytes()[:200])
    (tmp_path / "9.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"(?s)3 of 48 pictures.*/3.png.*/7.png.*/9.png"):
        CoASL(**TINY).fit(data)


def test_keep_picks_the_epoch():
    data = separable_vectors()
    contrary = replace(data, X=data.X + 0.01, Y=1 - data.Y)
    best, last = (CoASL(**QUICK, keep=k).fit(data, validation=contrary) for k in ("best", "last"))
    scores = [line["map"] for line in best.history_]
    assert scores[best.epoch_ - 1] == max(scores) > scores[-1]
    assert last.epoch_ == 12


def test_the_threshold_comes_from_held_out_data():
    """So strong a gamma leaves absent labels with positive logits."""
    data, test = separable_vectors(n_bags=300), separable_vectors(seed=1)
    settings = QUICK | {"gamma_neg": 30, "selection": "none"}
    assert CoASL(**settings, validation_fraction=0).fit(data).score(test) < 0.8
    assert CoASL(**settings).fit(data).score(test) > 0.9


@pytest.mark.parametrize(
    "shape",
    [{"n_labels": 1, "label_free": 0.5}, {"n_labels": 2}, {"label_free": 0.9, "n_bags": 400}],
)
def test_few_labels_and_batches_without_positives_are_learned(shape):
    model = CoASL(**QUICK, batch_size=8).fit(separable_vectors(**shape))
    assert evaluate(model, separable_vectors(**shape, seed=1))["auc_macro"] > 0.9


def test_odd_features_and_labels_do_no_harm():
    data = separable_vectors()
    X = np.column_stack([data.X * 1e5 + 1e7, np.full(120, 0.1), np.zeros(120)])
    Y = np.column_stack([data.Y, np.zeros(120), np.ones(120), np.arange(120) == 0])
    with pytest.warns(DataWarning, match="never present.*only once.*always") as caught:
        model = CoASL(**QUICK).fit(X, Y)
    assert len(caught) == 1
    assert (model.predict(X) == Y).mean(axis=0).min() > 0.85


def test_unchecked_entries_are_not_taken_for_absent():
    data = separable_vectors(n_bags=400)
    hidden = (data.Y == 1) & (np.random.default_rng(0).random(data.Y.shape) < 0.7)
    model = CoASL(**QUICK).fit(LabeledData(data.X, np.where(hidden, np.nan, data.Y)))
    assert model.predict(data.X)[hidden].mean() > 0.85


def test_the_papers_letters_stand_for_their_settings():
    data, quick = separable_vectors(), {"n_epochs": 1, "random_state": 0}
    by_letter, by_name, usual = (
        CoASL(**quick, **own).fit(data).decision_function(data)
        for own in ({"m": 0.3}, {"margin": 0.3}, {})
    )
    np.testing.assert_array_equal(by_letter, by_name)
    assert not np.allclose(by_letter, usual)
    with pytest.raises(InputError, match="m is another name for margin"):
        CoASL(m=0.3, margin=0.2).fit(data)
    stages, model = [], IMIMLC("paper", k=2, d=5)
    model.fit(separable_bags(), callback=lambda record: stages.append(record["stage"]))
    assert (model.subset_size_, model.n_subtasks_) == (2, 5)
    assert "Base SVMs" in stages


def test_a_batch_of_large_bags_holds_fewer():
    def batch_size(n_instances):
        bags = [np.broadcast_to(np.float32(1), (n_instances, 1536))] * 300
        data = LabeledData(Checked(bags), np.ones((300, 1)))
        return CoASLSpec.create().effective_settings(data)["batch_size"]

    assert [batch_size(n) for n in (50, 15_000, 500_000)] == [32, 7, 2]
