"""Background gets no forced label, and an empty bag no class."""

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest

from raymiml import IMIMLC, CoASL, LabeledData
from raymiml.labels.decision_rule import DecisionRule
from tests.helpers import cli, separable_bags, write_native


def bags_of_classes():
    data = separable_bags(n_bags=300, n_labels=3)
    data = data[data.Y.sum(axis=1) == 1]
    return [bag.astype(np.float32) for bag in data.X], data.Y


@pytest.mark.parametrize(("recipe", "n_labels"), [("auto", 6), ("paper", 6), ("paper", 3)])
def test_background_stays_unlabelled_though_every_training_bag_had_a_label(recipe, n_labels):
    data = separable_bags(n_bags=260, n_labels=n_labels)
    model = IMIMLC(recipe, random_state=0).fit(data[:160])
    background = [bag[-1:] for bag in data.X[160:]]
    assert model.predict(background).any(axis=1).sum() <= 30
    assert model.predict(data.X[160:]).any(axis=1).mean() > 0.9


def test_the_nearest_label_is_given_only_at_a_fair_probability_and_to_a_filled_bag():
    rule = DecisionRule(np.zeros(2), always_label=True)
    scores = np.array([[-2, -0.5], [-2, -0.5], [-9, -3], [1, 2]])
    labels = rule.predict(scores, np.array([True, False, True, True])).labels
    assert labels.tolist() == [[False, True], [False, False], [False, False], [True, True]]


@pytest.mark.parametrize(
    "model", [IMIMLC(), IMIMLC("paper"), CoASL(n_epochs=5, blend=False)], ids=str
)
def test_an_empty_bag_gets_no_class(model, tmp_path):
    bags, Y = bags_of_classes()
    model.set_params(exclusive=True, random_state=0).fit(bags, Y)
    new = [bags[0][:0], bags[0]]
    assert model.predict(new).sum(axis=1).tolist() == [0, 1]
    assert (model.decision_function(new)[0] < 0).all()
    if isinstance(model, CoASL):
        model.save(tmp_path / "m.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
        decisions = [session.run(["decisions"], {"instances": bag})[0][0] for bag in new]
        np.testing.assert_array_equal(decisions, model.predict(new))


@pytest.mark.parametrize("classes", [["normal", "polyp", "tumour"], [3, 5, 8]])
def test_a_flat_y_gives_none_for_an_empty_bag_and_scores_it_as_wrong(classes):
    bags, Y = bags_of_classes()
    y = np.array(classes)[Y.argmax(axis=1)]
    model = IMIMLC("paper", random_state=0).fit(bags[1:], y[1:])
    new = [bags[0][:0], bags[0]]
    assert model.predict(new).tolist() == [None, y[0]]
    assert model.predict(new[1:]).dtype == y.dtype
    assert [model.score(new, [own, y[0]]) for own in classes] == [0.5] * 3


def test_the_file_of_predictions_has_no_class_for_an_empty_bag(tmp_path):
    bags, Y = bags_of_classes()
    IMIMLC("paper", exclusive=True, random_state=0).fit(bags, Y).save(tmp_path / "model")
    new = write_native(tmp_path / "new.parquet", LabeledData([bags[0][:0], bags[0]]))
    cli("predict", tmp_path / "model", new, "-o", tmp_path / "found.parquet", "--ray", "off")
    labels = pq.read_table(tmp_path / "found.parquet")["labels"].to_pylist()
    assert list(map(len, labels)) == [0, 1]
