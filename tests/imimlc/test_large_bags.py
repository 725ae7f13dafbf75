import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from raymiml import IMIMLC, load_model
from raymiml.core.executor import SerialExecutor
from raymiml.data.passes import sample_instances
from raymiml.estimators.base import fitted_model
from raymiml.imimlc.features import featurizer, instance_selection
from tests.helpers import separable_bags


@pytest.fixture
def small_models(monkeypatch):
    monkeypatch.setattr(featurizer, "N_LANDMARKS", 150)
    monkeypatch.setattr(instance_selection, "_N_CANDIDATES", 400)


def slides(n_bags, seed, size=1000, shift=1.2):
    """Every other bag has its first three instances shifted, which no mean of a bag would show."""
    rng, y = np.random.default_rng(seed), np.arange(n_bags) % 2
    bags = rng.normal(size=(n_bags, size, 32)) + 0.1 * rng.normal(size=(n_bags, 1, 32))
    bags[y == 1, :3] += shift
    return list(bags), y


@pytest.mark.filterwarnings("ignore:With 1 label")
@pytest.mark.parametrize(("rank", "seed"), [("auto", 0), ("auto", 2), (30, 6)])
def test_a_label_that_shows_in_three_of_a_thousand_instances_is_found(rank, seed, tmp_path):
    """Under the penalty for small bags, these seeds rank the new bags backwards."""
    IMIMLC(rank=rank, random_state=seed).fit(*slides(40, 2 * seed)).save(tmp_path / "model")
    model, (bags, y) = load_model(tmp_path / "model"), slides(30, 2 * seed + 1)
    probabilities = model.predict_proba(bags)
    assert roc_auc_score(y, probabilities) > 0.95
    assert np.mean([scores.argmax() < 3 for scores in model.explain(bags[1::2])]) > 0.9
    np.testing.assert_allclose(
        model.predict_proba([b[::-1] for b in bags]), probabilities, atol=1e-3
    )


def test_a_label_in_the_middle_of_few_features_is_selected():
    """No direction picks out these instances, and none of them is an outlier."""
    rng, y = np.random.default_rng(0), np.arange(60) % 2
    points = rng.normal(size=(60, 2000, 3))
    bags = points * (1 + 1 / np.linalg.norm(points, axis=2, keepdims=True))
    bags[y == 1, :40] = 0.1 * rng.normal(size=(30, 40, 3))
    folds = np.full(40, -1)
    [selector] = instance_selection.fit_selectors(
        list(bags[:40]), y[:40, None], folds, 0, SerialExecutor()
    )
    assert all(
        (np.linalg.norm(selector.reduce(bag), axis=1) < 0.9).sum() >= 30 for bag in bags[41::2]
    )


@pytest.mark.usefixtures("small_models")
@pytest.mark.filterwarnings("ignore:With 1 label")
def test_the_selection_does_not_make_random_labels_look_learned():
    model = IMIMLC(random_state=0).fit(*slides(60, 0, size=400, shift=0))
    assert abs(model.predict_proba(slides(30, 1, size=400, shift=0)[0]) - 0.5).mean() < 0.25


@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize("settings", [{}, {"rank": 60}, {"recipe": "paper", "rank": 60}])
def test_one_huge_bag_neither_starves_the_sample_nor_fills_the_memory(settings):
    """Its similarities to the landmarks alone would take 180 MB."""
    data, test = separable_bags(200), separable_bags(seed=1)
    huge = (
        np.resize(data.X[0], (300_000, 6)) + np.random.default_rng(0).normal(size=(300_000, 6)) / 9
    )
    model = IMIMLC(**settings, random_state=0).fit(data)
    tracemalloc.start()
    model.predict([huge])
    model.fit([huge, *data.X[1:]], data.Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.score(test.X, test.Y) > 0.9
    assert peak < 100e6


def test_a_sample_of_instances_comes_from_all_bags():
    bags = [np.full((size, 1), number) for number, size in enumerate([10_000, 0, 3, 50, 2])]
    sample = sample_instances(bags, 45, 0, SerialExecutor())
    assert np.bincount(sample.ravel()).tolist() == [20, 0, 3, 20, 2]


def test_small_bags_get_no_selector():
    model = fitted_model(IMIMLC().fit(separable_bags(30)))
    assert model.predictor.stages.base_learners.featurizer.selector is None
