import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from raymiml import IMIMLC, evaluate, load_model
from raymiml.core import progress
from raymiml.core.errors import DataWarning
from tests.helpers import separable_bags, separable_vectors

pytestmark = pytest.mark.filterwarnings("ignore:With . labels?, subset_size is capped")


def paper(**settings):
    return IMIMLC("paper", random_state=0, **settings)


@pytest.fixture(params=["paper", "auto"])
def either(request):
    return partial(IMIMLC, request.param, n_components=4, random_state=0)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ({"n_labels": 1, "label_free": 0.5}, {}),
        ({"n_labels": 2}, {}),
        ({"n_labels": 3}, {"subset_size": 6}),
        ({"n_labels": 6, "label_free": 0.5}, {}),
    ],
)
def test_learns_separable_data_of_awkward_shape(either, shape, settings):
    model = either(**settings).fit(separable_bags(200, **shape))
    assert evaluate(model, separable_bags(seed=1, **shape))["auc_macro"] > 0.95


def test_says_when_it_caps_k_and_d():
    with pytest.warns(DataWarning, match="subset_size is capped at 4.*n_subtasks is capped at 1"):
        model = paper(subset_size=9, n_subtasks=50).fit(separable_bags())
    assert (model.subset_size_, model.n_subtasks_) == (4, 1)


def test_labels_that_cannot_be_learned_give_one_warning_and_keep_their_columns(either):
    data = separable_bags()
    extra = np.zeros((120, 3))
    extra[:, 1], extra[0, 2] = 1, 1
    names = [*data.label_names, "never", "always", "once"]
    with pytest.warns(DataWarning) as caught:
        model = either().fit(data.X, np.hstack([data.Y, extra]), label_names=names)
    assert len(caught) == 1
    for text in ('"never" (0)', '"always" (120)', '"once" (1)'):
        assert text in str(caught[0].message)
    predicted = model.predict(separable_bags(seed=1).X)
    assert predicted.shape == (120, 7)
    assert predicted[:, 5].all()
    assert not predicted[:, 4].any()


def test_silence_stays_silent_if_training_had_some(either):
    silent = separable_bags(seed=1, label_free=1.0).X
    assert either().fit(separable_bags(label_free=0.4)).predict(silent).sum() == 0


def test_bags_without_instances_train_and_get_no_label(either):
    data = separable_bags()
    model = either().fit([[], *data.X[1:]], data.Y)
    assert model.predict([np.empty((0, 6)), data.X[1]]).tolist() == [[0] * 4, data.Y[1].tolist()]
    assert model.predict([[]]).tolist() == [[0] * 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda bag: bag.mean(axis=0, keepdims=True),
        lambda bag: np.column_stack([bag, np.full(len(bag), 0.1)]),
        lambda bag: np.repeat(bag.round(), 3, axis=0),
        lambda bag: (bag * 8 + 128).clip(0, 255).astype(np.uint8),
        lambda bag: bag * [1e5, 1, 1e-5, 1e5, 1, 1],
    ],
    ids=["one instance", "constant feature", "duplicates", "uint8", "wild scales"],
)
def test_learns_from_awkward_features(either, change):
    train, test = separable_bags(200), separable_bags(seed=1)
    model = either().fit([change(bag) for bag in train.X], train.Y)
    assert evaluate(model, [change(bag) for bag in test.X], test.Y)["auc_macro"] > 0.93


def test_fewer_instances_than_components():
    bags, Y = [[[0.0, 1]], [[0.1, 1]], [[5.0, 0]], [[5.1, 0]]], [[1, 0], [1, 0], [0, 1], [0, 1]]
    model = paper(n_components=16).fit(bags, Y)
    assert model.n_components_ == 1
    assert model.predict(bags).tolist() == Y


def test_memory_is_linear_in_the_instances():
    """A matrix over pairs of these 120,000 instances would take 115 GB."""
    data = separable_bags(200)
    bags = [np.resize(bag, (600, 6)) for bag in data.X]
    tracemalloc.start()
    paper(n_components=2).fit(bags, data.Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * sum(bag.nbytes for bag in bags)


def test_unchecked_entries_are_not_taken_for_absent(either):
    train, test = separable_bags(300), separable_bags(seed=1)
    hidden = (train.Y == 1) & (np.random.default_rng(0).random(train.Y.shape) < 0.6)
    unchecked = either().fit(train.X, np.where(hidden, np.nan, train.Y))
    absent = either().fit(train.X, np.where(hidden, 0, train.Y))
    assert evaluate(unchecked, test.X, test.Y)["f1_micro"] > 0.9
    assert evaluate(absent, test.X, test.Y)["f1_micro"] < 0.7


def test_the_mixture_size_is_the_best_on_validation_data_or_else_four():
    train, held_out = separable_bags(60, 6, width=2), separable_bags(60, 6, seed=1, width=2)
    f1 = {n: paper(n_components=n).fit(train).score(held_out) for n in (1, 2, 4, 8, 16)}
    assert len(set(f1.values())) > 1
    assert paper().fit(train, validation=held_out).n_components_ == max(f1, key=f1.get)
    assert paper().fit(train).n_components_ == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subset_size": 1}, "subset_size is 1"),
        ({"n_subtasks": 2.5}, "n_subtasks is 2.5"),
        ({"base_cost": 0}, "greater than 0"),
        ({"kernel_gamma": float("nan")}, "finite"),
        ({"recipe": "best"}, "'paper'"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_work(settings, message):
    stages = []
    with progress.listening(stages.append), pytest.raises(ValueError, match=message):
        IMIMLC(**settings).fit(separable_bags())
    assert stages == []


def test_validation_data_calibrates_the_probabilities(tmp_path):
    train, held_out = separable_bags(width=1), separable_bags(400, seed=1, width=1)
    paper(n_components=2).fit(train, validation=held_out).save(tmp_path / "model")
    models = load_model(tmp_path / "model"), paper(n_components=2).fit(train)
    fitted, fixed = (
        log_loss(held_out.Y.ravel(), m.predict_proba(held_out).ravel()) for m in models
    )
    assert fitted < fixed


def test_bags_given_as_data_frames_match_by_name():
    data = separable_bags()
    frames = [pd.DataFrame(bag, columns=data.feature_names) for bag in data.X]
    model = paper().fit(frames, data.Y)
    mixed = [frame.iloc[:, ::-1] if number % 2 else frame for number, frame in enumerate(frames, 1)]
    np.testing.assert_allclose(model.decision_function(mixed), model.decision_function(data.X))


@pytest.mark.parametrize("columns", [["a", "b", 3, "d", "e", "f"], [440, 880, 55, 110, 220, 0]])
@pytest.mark.parametrize("as_bags", [False, True])
def test_a_data_frames_columns_match_by_names_that_are_numbers(columns, as_bags):
    data = separable_bags() if as_bags else separable_vectors()

    def frames(order):
        tables = [
            pd.DataFrame(X, columns=columns)[order] for X in (data.X if as_bags else [data.X])
        ]
        return tables if as_bags else tables[0]

    Y = pd.DataFrame(data.Y, columns=["owl", 7, "jay", 9])
    model = IMIMLC("paper").fit(frames(columns), Y)
    np.testing.assert_array_equal(model.predict(frames(columns[::-1])), model.predict(data.X))
    assert model.score(data.X, Y.iloc[:, ::-1]) == model.score(data.X, data.Y)


def test_pandas_own_numbering_names_nothing_but_is_not_silently_reordered():
    data = separable_vectors()
    frame = pd.DataFrame(data.X)
    turned = frame.iloc[:, ::-1]
    model = IMIMLC("paper").fit(frame, pd.DataFrame(data.Y))
    assert (model.feature_names_, model.label_names_[0]) == (None, "label1")
    np.testing.assert_array_equal(model.predict(frame), model.predict(turned))
    model.fit(turned, data.Y)
    np.testing.assert_array_equal(model.predict(frame), model.predict(turned))
