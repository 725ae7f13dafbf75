import tracemalloc

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import LinearSVC

from raymiml import IMIMLC, CoASL, evaluate, load_model, read_dataset, run
from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import Stage, listening
from raymiml.imimlc import cost, least_squares, sampling
from raymiml.imimlc.paths import Checkpoints
from raymiml.storage.location import Location
from tests.helpers import history, separable_bags, write_pictures


@pytest.fixture
def problem():
    """Features, three columns of targets, and folds."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6)).astype(np.float32)
    return X, np.sign(X[:, :3] + rng.normal(size=(200, 3))).astype(np.int8), np.arange(200) % 3 - 1


def test_each_column_and_fold_equals_a_ridge_regression_on_its_rows(problem):
    X, targets, folds = problem
    sums = [least_squares.normal_equations(X[folds == n], targets[folds == n]) for n in (0, 1, -1)]
    cost = least_squares.RIDGE_TIMES_COST
    weights = least_squares.fit_least_squares(sums, cost, SerialExecutor(), Stage("test"))
    for own, fold in zip(weights, (0, 1, None), strict=True):
        reference = Ridge().fit(X[folds != fold], targets[folds != fold])
        np.testing.assert_allclose(own, [*reference.coef_.T, reference.intercept_], atol=1e-4)


def test_newtons_method_reaches_liblinears_solution(problem):
    X, targets, folds = problem
    target = targets[:, 0] * (np.arange(200) >= 50)
    reference = LinearSVC(C=0.5, intercept_scaling=100).fit(X[50:], target[50:])
    actual = least_squares.fit_squared_hinge(X, target, folds, least_squares.RIDGE_TIMES_COST)
    np.testing.assert_allclose(actual[0], [*reference.coef_[0], *reference.intercept_], atol=1e-2)


def test_the_one_vs_rest_block_is_a_kernel_ridge_regression_about_the_mean(problem):
    X, targets, folds = problem
    kernel, rows = rbf_kernel(X, gamma=0.1).astype(float), folds != 0
    svms = least_squares.fit_kernel_least_squares(kernel, (targets > 0) * 1.0, 10, rows)
    mean, reference = targets[rows].mean(axis=0), KernelRidge(alpha=0.5, kernel="precomputed")
    reference.fit(kernel[rows][:, rows] + 1, targets[rows] - mean)
    expected = reference.predict(kernel[:, rows] + 1) + mean
    np.testing.assert_allclose(svms.margins(kernel), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("n_bags", "recipe", "rank"),
    [(2000, "auto", None), (5000, "auto", 1024), (5000, "paper", None), (10**6, "paper", 1024)],
)
def test_the_path_goes_by_time_for_the_default_and_by_memory_for_both(n_bags, recipe, rank):
    size = cost.ProblemSize(n_bags, 5 * n_bags, 64, 50, 150, 0.25, 50)
    assert cost.resolve_rank(size, recipe, "auto") == rank


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_a_killed_fit_goes_on_after_its_last_finished_stage(
    recipe, bag_file, tmp_path, monkeypatch
):
    model = {"recipe": recipe, "rank": 32, "n_components": 2}
    job = {"data": {"train": bag_file}, "model": model, "ray": "off"}
    run(job, tmp_path / "whole")

    def kill(stage):
        if stage.name == "Base SVMs":
            raise KeyboardInterrupt

    with listening(kill), pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "killed")
    run(job, tmp_path / "killed", resume=True)
    whole, resumed = (
        {line["stage"]: line for line in history(tmp_path / n)} for n in ("whole", "killed")
    )
    assert {"Landmarks", "Kernel features"} <= whole.keys() - resumed.keys()
    assert whole["Choosing the path"]["path"] == "large-data"
    files = [tmp_path / name / "model.safetensors" for name in ("whole", "killed")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_stage_of_another_fit_or_a_damaged_one_is_run_again(tmp_path):
    folder, values = Location.of(tmp_path), iter(range(9))

    def step() -> int:
        return next(values)

    def result(key):
        return Checkpoints(folder, key).run("stage", step)

    assert [result("a"), result("a"), result("b")] == [0, 0, 1]
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert result("b") == 2


@pytest.mark.parametrize("n_sampled", [100_000, 400])
@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_low_rank_learns_with_unchecked_entries_and_empty_bags_and_is_saved(
    recipe, n_sampled, tmp_path, monkeypatch
):
    monkeypatch.setattr(sampling, "MAX_SAMPLED_INSTANCES", n_sampled)
    monkeypatch.setattr(sampling, "MAX_HELD_OUT", n_sampled // 4)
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
        (sampling, "MAX_SAMPLED_INSTANCES", 2000),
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
    monkeypatch.setattr(sampling, "MAX_MODELLED_LABELS", 2)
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


def test_the_papers_recipe_keeps_bags_of_labels_that_a_random_draw_would_miss(monkeypatch):
    """Fifty random bags would have one or two of the six rare labels."""
    monkeypatch.setattr(sampling, "MAX_HELD_OUT", 50)
    rng = np.random.default_rng(0)
    Y = np.eye(8)[np.append(np.repeat(np.arange(2, 8), 5), rng.integers(2, size=970))]
    bags = list(6 * Y[:, None] + 0.1 * rng.normal(size=(1000, 2, 8)))
    model = IMIMLC("paper", rank=200, n_components=1, random_state=0).fit(bags, Y)
    assert (model.predict(bags[:30]) * Y[:30]).any(axis=0)[2:].sum() >= 4
