import json
from dataclasses import replace

import numpy as np
import pytest

from raymiml import load_model, run
from raymiml.config.search_section import Range, SearchSection
from raymiml.core.errors import RunError
from raymiml.core.progress import Stage, listening
from raymiml.encoders.picture_encoder import PictureEncoder
from raymiml.estimators.context import FitContext
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.registry import METHODS
from raymiml.evaluation.metrics import Scorer
from raymiml.imimlc import paper
from raymiml.imimlc.features import featurizer
from raymiml.labels import correction
from raymiml.labels.decision_rule import Predictions
from raymiml.runs.tuning.sweep import Sweep, judge, optuna_point, random_point
from raymiml.runs.tuning.trial import TrialInputs, _score_without_each_block
from raymiml.storage.location import Location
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


def searched_by(space, file, algorithm="grid", method="imimlc", data=None):
    """A sweep whose trials the test finishes itself."""
    spec, data = METHODS[method].create(0), data or separable_bags(40)
    section = SearchSection("f1_micro", algorithm, space=space)
    search = section.resolve(spec, spec.search_space(data))
    inputs = TrialInputs(spec, data, data, FitContext(), "f1_micro")
    return Sweep(search, inputs, Location.of(file), Stage("Sweep"))


def with_errors(trial, data, is_wrong):
    """Finish a trial as if it had predicted these entries wrongly."""
    labels = (data.Y == 1) ^ is_wrong
    scored = Evaluation(data, Predictions(labels * 1.0, labels * 1.0, labels), Scorer())
    jackknife = _score_without_each_block(scored, "f1_micro")
    return replace(trial, status="done", scores=scored.overall, jackknife=jackknife)


@pytest.mark.parametrize("algorithm", ["grid", "random", "optuna"])
def test_the_defaults_are_trial_0_also_after_a_resume(algorithm, job, tmp_path):
    def interrupt(stage):
        if stage.name == "Trial":
            raise KeyboardInterrupt

    space = {"threshold_cost": [0.2, 5], "n_components": [1, 2]}
    job["model"] = {"recipe": "paper"}
    plain = run(job, tmp_path / "plain")["validation"]
    job["search"] = {"algorithm": algorithm, "space": space, "n_trials": 2}
    run(job, tmp_path / "whole")
    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "run")
    run(job, tmp_path / "run", resume=True)
    defaults, *searched = rows = trials(tmp_path / "run")
    assert rows == trials(tmp_path / "whole")
    assert [row["trial"] for row in rows] == [0, 1, 2]
    assert {name: defaults[name] for name in plain} == plain
    assert json.loads(defaults["settings"]) == {"threshold_cost": 1.0, "n_components": "auto"}
    assert (defaults["n_components"], type(searched[0]["n_components"])) == (None, int)


def test_the_defaults_are_run_if_only_later_trials_had_finished(tmp_path):
    sweep = searched_by({"base_cost": [1, 2]}, file := tmp_path / "trials.parquet", "grid")
    sweep.next()
    sweep.finish(replace(sweep.next(), status="done"))
    resumed = searched_by({"base_cost": [1, 2]}, file)
    assert [trial.number for trial in iter(resumed.next, None)] == [0, 2]


def test_the_defaults_are_never_stopped_and_hold_up_no_trial(tmp_path):
    sweep = searched_by({}, tmp_path / "trials.parquet", "auto", "coasl", separable_vectors())
    assert sweep.next().cutoffs == []
    for trial in iter(sweep.next, None):
        sweep.finish(replace(trial, status="done", rungs=[0.9, 0.9], scores={"f1_micro": 0.5}))
    assert (sweep.trials[24].cutoffs, sweep.trials[0].status) == ([0.9, 0.9], "waiting")


@pytest.mark.parametrize("method", ["imimlc", "coasl"])
def test_the_default_space_holds_the_defaults_which_win_a_tie(method, tmp_path):
    sweep = searched_by({}, tmp_path / "trials.parquet", "random", method)
    for _ in range(2):
        sweep.finish(replace(sweep.next(), status="done", scores={"f1_micro": 0.5}))
    assert sweep.winner().number == 0


def test_defaults_that_win_give_the_model_of_train(job, tmp_path, caplog):
    caplog.set_level("INFO")
    run(job, tmp_path / "plain")
    run(job | {"search": {"space": {"kernel_gamma": [300, 0.5]}}}, tmp_path / "run")
    assert len({(tmp_path / n / "model.safetensors").read_bytes() for n in ("plain", "run")}) == 1
    assert "Tuning did not beat the defaults. On the validation part" in caplog.text
    assert "The saved model has the default settings." in caplog.text


def test_a_space_without_the_defaults_is_respected_and_their_lead_is_said(job, tmp_path, caplog):
    caplog.set_level("INFO")
    run(job | {"search": {"space": {"kernel_gamma": [300]}}}, tmp_path / "run")
    assert load_model(tmp_path / "run").kernel_gamma == 300
    assert "The defaults lie outside search.space" in caplog.text


def test_the_best_of_many_equal_models_seldom_passes_for_a_gain(tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.runs.tuning.sweep.write_trials", lambda *_: None)
    data, rng, answers = separable_bags(75, n_labels=2), np.random.default_rng(0), []
    for _ in range(20):
        sweep = searched_by({"base_cost": list(range(11, 21))}, tmp_path / "none")
        for trial in iter(sweep.next, None):
            sweep.finish(with_errors(trial, data, rng.random(data.Y.shape) < 0.2))
        answers.append(judge(sweep).answer)
    assert answers.count("Tuning did not beat the defaults by more than noise.") > 14
    assert answers.count("Tuning beat the defaults by more than noise.") <= 1


@pytest.mark.parametrize(
    ("n_groups", "answer"),
    [(120, "Tuning beat"), (3, "did not beat the defaults by more than noise"), (1, "too small")],
)
def test_a_gain_within_one_group_is_noise(n_groups, answer, tmp_path):
    data = replace(separable_bags(), groups=[str(n * n_groups // 120) for n in range(120)])
    sweep = searched_by({"base_cost": [1]}, tmp_path / "trials.parquet")
    sweep.finish(with_errors(sweep.next(), data, np.arange(120)[:, None] < 40))
    sweep.finish(with_errors(sweep.next(), data, False))
    assert answer in judge(sweep).answer


def test_a_released_sweep_gets_its_report_back_with_the_trials_that_it_had(stored):
    before = trials(folder := stored / "tune")
    (folder / "labels.json").unlink()
    run(folder / "job.yaml", folder, resume=True)
    assert trials(folder) == before
    assert "The defaults have no score" in (folder / "report.html").read_text()


@pytest.mark.parametrize("metric", ["auc_macro", "hamming_loss"])
def test_the_winner_is_refitted_and_best_yaml_trains_it_again(job, metric, tmp_path):
    space = {"kernel_gamma": [300, 0.5, 1e-6], "k": [2, 3]}
    scores = run(job | {"search": {"metric": metric, "space": space}}, tmp_path / "run")
    values = [trial[metric] for trial in trials(tmp_path / "run") if trial["status"] == "done"]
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
    assert len({trial["settings"] for trial in trials(tmp_path / "1")}) == 1 + 12


def test_the_papers_grid_embeds_once_and_runs_capped_settings_once(job, tmp_path, monkeypatch):
    embeddings = counted_calls(monkeypatch, paper, "embed_bags")
    fits = counted_calls(monkeypatch, paper, "fit_paper")
    run(job | {"search": {"algorithm": "grid"}}, tmp_path / "run")
    rows = trials(tmp_path / "run")
    assert [(row["subset_size"], row["n_subtasks"]) for row in rows[1:]] == [
        (k, d) for k in range(2, 7) for d in (4, 8, 12, 16)
    ]
    assert [row["trial"] for row in rows if row["status"] == "done"] == [0, 1, 2, 9]
    assert rows[5]["same_as"] == 0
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
    _, failed, done = trials(tmp_path / "run")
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
    assert len(trials(tmp_path / "short")) == 2
    search = {"seconds": 1e9, "algorithm": "random", "space": {"k": {"low": 2, "high": 4}}}
    run(job | {"search": search}, tmp_path / "small")
    assert sorted(trial["subset_size"] for trial in trials(tmp_path / "small")[1:]) == [2, 4]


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
    results = [(p, -abs(p["x"] - 8)) for p in (random_point(space, rng) for _ in range(30))]
    proposed = [optuna_point(space, results, rng)["x"] for _ in range(10)]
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
    calls = counted_calls(monkeypatch, featurizer, "score_scaler")
    space = {"threshold": ["hamming", {"recall": 0.9}], "base_cost": {"low": 1, "high": 9}}
    search = {"space": space, "n_trials": 8, "n_parallel": 1}
    run(job | {"model": {"n_components": 2}, "search": search}, tmp_path / "run")
    assert [trial["status"] for trial in trials(tmp_path / "run")] == ["done"] * 9
    assert len(calls) == 2 * len(featurizer.SCALERS)


def test_the_trials_of_a_sweep_share_one_correction_of_the_labels(tmp_path, monkeypatch):
    data, calls, correct = separable_vectors(), [], correction.kernel_features
    monkeypatch.setattr(correction, "kernel_features", lambda *a: calls.append(a) or correct(*a))
    job = {"task": "tune", "ray": "off", "model": {"n_epochs": 1}}
    job["data"] = {"train": write_native(tmp_path / "a.parquet", data)}
    job["data"]["trusted"] = write_native(tmp_path / "b.parquet", data[:60])
    run(job | {"search": {"space": {"m": [0, 0.1, 0.2]}}}, tmp_path / "run")
    # The second is the refit's.
    assert len(calls) == 2
