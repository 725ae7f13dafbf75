"""Runs log to MLflow's local store, and to a stand-in for W&B."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest

from raymiml import run
from raymiml.config.job import load_job
from raymiml.runs.outputs import tracking
from tests.helpers import cli, history, refused, separable_vectors, trials, write_native

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # A database would take seconds to set up.
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    yield mlflow
    mlflow.set_tracking_uri(None)


@pytest.fixture
def wandb(mlflow, monkeypatch):
    from ray.air.integrations import wandb as integration

    stand_in = MagicMock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    monkeypatch.setattr(integration, "wandb", stand_in)
    for name in ("Image", "Video", "WBValue"):
        monkeypatch.setattr(integration, name, type(name, (), {}), raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_START_METHOD", "fork")
    return stand_in


def logged(mlflow, store):
    client = mlflow.MlflowClient(store.as_uri())
    experiments = [own.experiment_id for own in client.search_experiments()]
    return client, {own.info.run_name: own for own in client.search_runs(experiments)}


def test_mlflow_gets_the_settings_the_epochs_and_the_scores(mlflow, tmp_path):
    file, store = write_native(tmp_path / "v.parquet", separable_vectors()), tmp_path / "store"
    command = ["train", file, "--ray", "off", "-o", tmp_path / "first"]
    command += ["--set", "model.n_epochs=2", "--set", "model.blend=false"]
    cli(*command, "--set", f"tracking.mlflow.tracking_uri={store.as_uri()}")
    assert not mlflow.active_run()
    assert "MLFLOW_TRACKING_URI" not in os.environ
    assert not sys.modules["ray"].is_initialized()
    client, runs = logged(mlflow, store)
    info, data = runs["first"].info, runs["first"].data
    assert (info.status, data.params["model.n_epochs"]) == ("FINISHED", "2")
    epochs = [line for line in history(tmp_path / "first") if line["stage"] == "Epoch"]
    steps = client.get_metric_history(info.run_id, "epoch/loss")
    assert [(own.step, own.value) for own in steps] == [(e["epoch"], e["loss"]) for e in epochs]
    assert "test/map" in data.metrics
    assert "already finished" in cli(*command, "--resume").stderr
    assert "already finished" in cli(*command, "--resume", "--job", command[5] / "job.yaml").stderr


def test_a_sweep_is_a_child_of_the_callers_own_run(mlflow, quick_job, tmp_path):
    mlflow.set_tracking_uri((store := tmp_path / "store").as_uri())
    with mlflow.start_run(run_name="own") as own:
        run(quick_job("tune") | {"tracking": {"mlflow": {}}}, tmp_path / "sweep")
        assert mlflow.active_run() is own
    client, runs = logged(mlflow, store)
    assert runs["sweep"].data.tags["mlflow.parentRunId"] == own.info.run_id
    steps = client.get_metric_history(runs["sweep"].info.run_id, "trial/subset_size")
    assert [step.value for step in steps] == [t["subset_size"] for t in trials(tmp_path / "sweep")]


def test_wandb_gets_no_credentials_and_learns_of_a_failure(wandb, quick_job, tmp_path):
    job = quick_job("train") | {"tracking": {"wandb": {"project": "birds"}}}
    scores, own = run(job, tmp_path / "first"), wandb.init.return_value
    arguments = wandb.init.call_args.kwargs
    assert (arguments["project"], arguments["name"]) == ("birds", "first")
    assert own.log.call_args.args[0]["test/map"] == scores["test"]["map"]
    own.finish.assert_called_once_with(exit_code=0)

    settings = {"model.encoder": "s3://key:secret@bucket/a.onnx"}
    directory = tracking.RunDirectory(tmp_path / "second")
    with pytest.raises(KeyboardInterrupt), tracking.tracking(load_job(job), settings, directory):
        raise KeyboardInterrupt
    assert wandb.init.call_args.kwargs["config"] == {"model.encoder": "s3://bucket/a.onnx"}
    own.finish.assert_called_with(exit_code=1)


@pytest.mark.parametrize("step", ["init", "log"])
def test_a_tracker_that_fails_warns_once(step, wandb, quick_job, tmp_path, caplog):
    own = wandb.init.return_value
    {"init": wandb.init, "log": own.log}[step].side_effect = own.finish.side_effect = OSError("off")
    assert run(quick_job("train") | {"tracking": {"wandb": {}}}, tmp_path / "run")["test"]
    assert caplog.text.count("Logging to wandb failed") == 1
    assert "The run goes on. off" in caplog.text


def test_a_missing_package_or_a_token_is_refused_before_any_work(bag_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    command = "train", bag_file, "-o", tmp_path / "run", "--set"
    assert "pip install wandb" in refused(*command, "tracking.wandb={}")
    assert 'no setting "tracking.wandb.api_key"' in refused(*command, "tracking.wandb.api_key=k")
    assert 'Did you mean "mlflow"' in refused(*command, "tracking.mlfow.run_name=a")
    assert not (tmp_path / "run").exists()
