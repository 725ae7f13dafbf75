import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from raymiml import IMIMLC, CoASL, evaluate, load_model, read_dataset, run
from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import Stage
from raymiml.imimlc import cost, featurizer, linear, low_rank
from tests.helpers import separable_bags, write_pictures


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6)).astype(np.float32)
    targets = np.sign(X[:, :3] + rng.normal(size=(200, 3))).T.astype(np.int8)
    targets[0, 50:100] = targets[1, 50:100] = targets[2, 150:] = 0
    return linear.LinearProblem(X, targets, np.arange(200) % 3 - 1, linear.RIDGE_TIMES_COST)


def test_each_column_and_fold_equals_a_ridge_regression_on_its_rows(problem):
    weights = linear.fit_least_squares(problem, SerialExecutor(), Stage("test"))
    for part, fold in enumerate((None, 0, 1)):
        for target, actual in zip(problem.targets, weights[part].T, strict=True):
            rows = (target != 0) & (problem.folds != fold)
            reference = Ridge().fit(problem.features[rows], target[rows])
            np.testing.assert_allclose(actual, [*reference.coef_, reference.intercept_], atol=1e-4)


def test_newtons_method_reaches_liblinears_solution(problem):
    rows = problem.targets[0] != 0
    reference = LinearSVC(C=0.5, intercept_scaling=100).fit(
        problem.features[rows], problem.targets[0, rows]
    )
    actual = linear.fit_squared_hinge(problem)[0]
    np.testing.assert_allclose(actual, [*reference.coef_[0], *reference.intercept_], atol=1e-2)


@pytest.mark.parametrize("n_sampled", [100_000, 400])
@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_low_rank_learns_with_unchecked_entries_and_empty_bags_and_is_saved(
    recipe, n_sampled, tmp_path, monkeypatch
):
    monkeypatch.setattr(low_rank, "MAX_SAMPLED_INSTANCES", n_sampled)
    train, test = (separable_bags(400, 6, seed, label_free=0.2) for seed in (0, 1))
    train.Y[::5, 0] = np.nan
    model = IMIMLC(recipe, rank=60, random_state=0).fit([[], *train.X[1:]], train.Y)
    assert evaluate(model, test.X, test.Y)["f1_micro"] > 0.9
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        load_model(tmp_path / "model").predict_proba(test), model.predict_proba(test)
    )


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_low_rank_is_chosen_from_the_estimate_announced_and_not_quadratic(
    recipe, monkeypatch, caplog
):
    """One kernel matrix over these bags would take 512 MB."""
    caplog.set_level("INFO", "raymiml")
    for owner, name, value in (
        (cost, "_MAX_EXACT_BYTES", 1e8),
        (cost, "DEFAULT_RANK", 32),
        (low_rank, "MAX_SAMPLED_INSTANCES", 2000),
    ):
        monkeypatch.setattr(owner, name, value)
    data = separable_bags(8000)
    tracemalloc.start()
    IMIMLC(recipe, random_state=0).fit(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "large-data path at rank 32" in caplog.text
    assert peak < 128e6


def test_labels_beyond_the_instance_models_are_still_predicted_and_explained(monkeypatch):
    monkeypatch.setattr(featurizer, "MAX_MODELLED_LABELS", 2)
    model, test = IMIMLC(random_state=0).fit(separable_bags(200)), separable_bags(seed=1)
    assert model.score(test) > 0.9
    tops = [s.argmax(axis=0)[y == 1] for s, y in zip(model.explain(test), test.Y, strict=True)]
    assert np.mean([top.tolist() == list(range(len(top))) for top in tops]) > 0.8


def test_a_fit_that_cannot_have_its_memory_is_refused_before_a_run_is_made(
    bag_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("raymiml.core.memory.machine_bytes", lambda: 10**6)
    with pytest.raises(ValueError, match=r"needs about [0-9.]+ GB.*Set rank to"):
        run({"data": {"train": bag_file}, "model": {"rank": "exact"}}, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match=r"needs about [12]\.. GB.*Lower batch_size, which is 48"):
        CoASL(backbone="resnet18", pretrained=False, batch_size=48).fit(
            read_dataset(write_pictures(tmp_path))
        )


def test_a_sweep_checks_the_memory_of_its_refit_on_the_validation_bags_too(
    bag_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("raymiml.core.memory.machine_bytes", lambda: 80)
    monkeypatch.setattr("raymiml.imimlc.cost.estimate_bytes", lambda size, *_: size.n_bags)
    job = {"data": {"train": bag_file}, "search": {"space": {"k": [2]}}, "ray": "off"}
    with pytest.raises(ValueError, match="This fit needs"):
        run(job, tmp_path / "run")
