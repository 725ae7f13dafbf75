import json

import numpy as np
import pytest

from raymiml import load_model, run
from raymiml.config.search_section import Range
from raymiml.core.errors import RunError
from raymiml.encoders.picture_encoder import PictureEncoder
from raymiml.imimlc import paper
from raymiml.imimlc.features import scaler_choice
from raymiml.labels import correction
from raymiml.runs.tuning import samplers
from tests.helpers import (
    TINY,
    cli,
    read_json,
    refused,
    separable_bags,
    separable_vectors,
    trials,
    write_native,
    write_pictures,
)

pytestmark = pytest.mark.filterwarnings("ignore:With 4 labels")


@pytest.fixture
def job(bag_file):
    return {
        "data": {"train": bag_file},
        "model": {"recipe": "paper", "n_components": 2},
        "ray": "off",
    }


def counted_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("metric", ["auc_macro", "hamming_loss"])
def test_the_winner_is_refitted_and_best_yaml_trains_it_again(job, metric, tmp_path):
    space = {"kernel_gamma": [300, 0.5, 1e-6], "k": [2, 3]}
    scores = run(job | {"search": {"metric": metric, "space": space}}, tmp_path / "run")
    values = [trial[metric] for trial in trials(tmp_path / "run")]
    assert len(set(values)) > 1
    assert scores["validation"][metric] == (max if metric == "auc_macro" else min)(values)
    run(tmp_path / "run/best.yaml", tmp_path / "again")
    run(tmp_path / "run/job.yaml", tmp_path / "repeat")
    models = {(tmp_path / n / "model.safetensors").read_bytes() for n in ("run", "again", "repeat")}
    assert len(models) == 1


def test_the_default_recipes_refit_is_what_best_yaml_trains(job, tmp_path):
    run(job | {"model": {}, "search": {"space": {"k": [2, 3]}}}, tmp_path / "run")
    run(tmp_path / "run/best.yaml", tmp_path / "again")
    assert len({(tmp_path / n / "model.safetensors").read_bytes() for n in ("run", "again")}) == 1


def test_the_test_file_chooses_nothing(job, tmp_path):
    for seed in (1, 2):
        job["data"]["test"] = write_native(tmp_path / "test.parquet", separable_bags(seed=seed))
        run(job | {"search": {"n_trials": 12}}, tmp_path / str(seed))
    assert trials(tmp_path / "1") == trials(tmp_path / "2")
    assert len({trial["settings"] for trial in trials(tmp_path / "1")}) == 12


def test_the_papers_grid_embeds_once_and_runs_capped_settings_once(job, tmp_path, monkeypatch):
    embeddings = counted_calls(monkeypatch, paper, "embed_bags")
    fits = counted_calls(monkeypatch, paper, "fit_paper")
    run(job | {"search": {"algorithm": "grid"}}, tmp_path / "run")
    rows = trials(tmp_path / "run")
    assert [(row["subset_size"], row["n_subtasks"]) for row in rows] == [
        (k, d) for k in range(2, 7) for d in (4, 8, 12, 16)
    ]
    assert [row["trial"] for row in rows if row["status"] == "done"] == [1, 2, 5, 9]
    assert rows[-1]["same_as"] == 9
    assert (len(embeddings), len(fits)) == (1, 5)


def test_frozen_features_are_computed_once_even_without_a_cache(tmp_path, monkeypatch):
    listed = write_pictures(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(listed))
    calls = counted_calls(monkeypatch, PictureEncoder, "encode")
    model = TINY | {"freeze_backbone": True, "n_epochs": 2}
    search = {"space": {"gamma_neg": [1, 2, 3]}}
    run(
        {"data": {"train": listed}, "model": model, "search": search, "ray": "off"},
        tmp_path / "run",
    )
    assert sum(len(X) for _, X in calls) == 48


def test_a_failed_trial_is_listed_and_the_sweep_goes_on(tmp_path):
    data = write_native(tmp_path / "data.parquet", separable_vectors())
    job = {"data": {"train": data}, "model": {"n_epochs": 2}, "ray": "off"}
    run(job | {"search": {"space": {"learning_rate": [1e30, 0.01]}}}, tmp_path / "run")
    failed, done = trials(tmp_path / "run")
    assert (failed["status"], failed["map"], done["status"]) == ("failed", None, "done")
    assert "finite" in failed["error"]
    assert load_model(tmp_path / "run").learning_rate == 0.01
    with pytest.raises(RunError, match=r"No trial gave a score.*finite"):
        run(job | {"search": {"space": {"learning_rate": [1e30]}}}, tmp_path / "none")


def test_poor_trials_are_stopped_unless_that_is_switched_off(tmp_path):
    data = write_native(tmp_path / "data.parquet", separable_vectors())
    search = {"space": {"learning_rate": [0.01, 0.02, 0.03, 1e-7]}, "n_parallel": 1}
    job = {"data": {"train": data}, "model": {"n_epochs": 8}, "ray": "off"}
    for is_on, expected in ((True, ("stopped", 1)), (False, ("done", 2))):
        run(job | {"search": search | {"early_stopping": is_on}}, tmp_path / str(is_on))
        last = trials(tmp_path / str(is_on))[-1]
        assert (last["status"], len(last["rungs"])) == expected


def test_a_time_budget_ends_a_sweep_and_a_small_space_ends_it_sooner(job, tmp_path):
    run(job | {"search": {"seconds": 1e-9}}, tmp_path / "short")
    assert len(trials(tmp_path / "short")) == 1
    search = {"seconds": 1e9, "algorithm": "random", "space": {"k": {"low": 2, "high": 4}}}
    run(job | {"search": search}, tmp_path / "small")
    assert sorted(trial["subset_size"] for trial in trials(tmp_path / "small")) == [2, 3, 4]


def test_a_setting_that_the_job_fixes_is_not_searched(bag_file, tmp_path):
    changes = ("model.k=3", "model.recipe=paper", "search.n_trials=2", "ray=off")
    cli("tune", bag_file, "-o", tmp_path / "run", *(f"--set={change}" for change in changes))
    assert "subset_size" not in json.loads(trials(tmp_path / "run")[0]["settings"])
    assert read_json(tmp_path / "run/run.json")["status"] == "done"


def test_optuna_goes_where_results_are_good():
    space, rng = (
        {"x": Range(0.0, 10.0), "n": Range(1, 9), "c": ["auto", 2]},
        np.random.default_rng(0),
    )
    results = [
        (p, -abs(p["x"] - 8)) for p in (samplers.random_point(space, rng) for _ in range(30))
    ]
    proposed = [samplers.optuna_point(space, results, rng)["x"] for _ in range(10)]
    assert abs(np.median(proposed) - 8) < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("search.space.kk=[2]", 'no setting "search.space.kk"'),
        ("search.space.k=3", "Give a list"),
        ("search.space.k=[0, 2]", "greater than or equal to 1"),
        ("search.space.base_cost={low: 5, high: 1}", "rising"),
        ("search.space.base_cost={low: 1, high: 5, lg: true}", 'Did you mean "log"'),
        ("search={algorithm: grid, space: {base_cost: {low: 1, high: 5}}}", "A grid needs a list"),
        ("search.metric=f1", "search.metric"),
        ("split.validation=0", "validation data"),
    ],
)
def test_a_faulty_search_is_refused_before_a_run_is_made(change, message, bag_file, tmp_path):
    assert message in refused("tune", bag_file, "-o", tmp_path / "run", "--set", change)
    assert not (tmp_path / "run").exists()


def test_a_resume_notices_a_space_in_another_order(job, tmp_path):
    run(job | {"search": {"space": {"k": [2, 3], "base_cost": [1, 2]}}}, tmp_path / "run")
    with pytest.raises(ValueError, match=r"search\.order"):
        run(job | {"search": {"space": {"base_cost": [1, 2], "k": [2, 3]}}}, tmp_path / "run", True)


def test_the_default_recipe_featurizes_once_for_the_trials_and_once_for_the_refit(
    job, tmp_path, monkeypatch
):
    calls = counted_calls(monkeypatch, scaler_choice, "score_scaler")
    space = {"threshold": ["hamming", {"recall": 0.9}], "base_cost": {"low": 1, "high": 9}}
    search = {"space": space, "n_trials": 8, "n_parallel": 1}
    run(job | {"model": {"n_components": 2}, "search": search}, tmp_path / "run")
    assert [trial["status"] for trial in trials(tmp_path / "run")] == ["done"] * 8
    assert len(calls) == 2 * len(scaler_choice.SCALERS)


def test_the_trials_of_a_sweep_share_one_correction_of_the_labels(tmp_path, monkeypatch):
    data, calls, correct = separable_vectors(), [], correction.kernel_features
    monkeypatch.setattr(correction, "kernel_features", lambda *a: calls.append(a) or correct(*a))
    job = {"task": "tune", "ray": "off", "model": {"n_epochs": 1}}
    job["data"] = {"train": write_native(tmp_path / "a.parquet", data)}
    job["data"]["trusted"] = write_native(tmp_path / "b.parquet", data[:60])
    run(job | {"search": {"space": {"m": [0, 0.1, 0.2]}}}, tmp_path / "run")
    # The second is the refit's.
    assert len(calls) == 2
