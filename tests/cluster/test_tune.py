import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace

import pytest
import ray
import yaml
from ray.tune import ExperimentAnalysis

from raymiml import Resources, run
from raymiml.cluster.tune import run_on_tune
from raymiml.core.errors import RunError
from tests.helpers import history, separable_bags, separable_vectors, trials, write_native

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]


def test_a_killed_sweep_resumes_to_the_trials_of_one_that_ran_in_one_process(
    on_two_nodes, tmp_path
):
    """With Optuna and early stopping, where the order of arrival could matter most."""
    data = write_native(tmp_path / "data.parquet", separable_vectors(n_bags=200, n_labels=8))
    job = {
        "data": {"train": str(data)},
        "noise": {"rate": 0.5},
        "model": {"n_epochs": 8, "hidden_size": 32, "blend": False},
        "search": {"n_trials": 14, "n_parallel": 3},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    killed = tmp_path / "killed"
    command = [
        sys.executable,
        "-m",
        "raymiml",
        "tune",
        "--job",
        tmp_path / "job.yaml",
        "-o",
        killed,
    ]
    with subprocess.Popen([*command, "--ray", on_two_nodes.address]) as process:
        while not (killed / "trials.parquet").exists() or len(trials(killed)) < 5:
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    n_before = len(trials(killed))
    run(job, killed, resume=True)
    sweep = next(line for line in history(killed) if line["stage"] == "Sweep")
    assert sum(sweep["trials_by_node"].values()) == 1 + 14 - n_before > 0

    run(job | {"ray": "off"}, tmp_path / "whole")
    assert {"done", "stopped"} == {trial["status"] for trial in trials(killed)}
    for resumed, whole in zip(trials(killed), trials(tmp_path / "whole"), strict=True):
        assert (resumed["settings"], resumed["status"]) == (whole["settings"], whole["status"])
        assert resumed["map"] == pytest.approx(whole["map"], abs=1e-3)


@pytest.mark.parametrize(
    ("make", "space"), [(separable_bags, {"k": [2, 3, 4]}), (separable_vectors, {"m": [0.05, 0.1]})]
)
def test_trials_that_each_need_every_cpu_take_turns(make, space, tmp_path):
    job = {
        "data": {"train": write_native(tmp_path / "data.parquet", make())},
        "model": {"n_epochs": 2, "blend": False}
        if "m" in space
        else {"recipe": "paper", "n_components": 2},
        "resources": {"n_workers": 2},
        "search": {"space": space},
    }
    run(job, tmp_path / "run")
    # The defaults are trial 0, so their point of the grid is not run again.
    expected = ["done", "done", "same", "done"] if "k" in space else ["done", "same", "done"]
    assert [trial["status"] for trial in trials(tmp_path / "run")] == expected


@dataclass
class Trial:
    number: int
    settings: dict
    status: str = "waiting"
    scores: dict = field(default_factory=dict)


class ThreeTrials:
    is_timed = False

    def __init__(self):
        self.waiting = [Trial(n, {"n_epochs": n}) for n in (3, 2, 1)]
        self.outcomes, self.is_exhausted = {}, False

    def next(self):
        self.is_exhausted = not self.waiting
        return self.waiting.pop() if self.waiting else None

    def finish(self, trial):
        self.outcomes[trial.number] = trial.scores["map"]

    def fail(self, trial, cause):
        self.outcomes[trial.number] = cause


@pytest.fixture
def run_trial():
    """Made here so that it is pickled by value, since workers cannot import this file."""

    def run_trial(fatal_number, trial, report_epoch):
        if trial.number == fatal_number:
            os._exit(1)
        for epoch in range(1, trial.settings["n_epochs"] + 1):
            report_epoch({"epoch": epoch})
        return replace(trial, status="done", scores={"map": trial.number / 10})

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return run_trial


def test_tune_records_each_trials_settings_epochs_and_scores(run_trial, tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.cluster.capacity.session_dir", lambda: str(tmp_path))
    environment, on_interrupt = dict(os.environ), signal.getsignal(signal.SIGINT)
    run_on_tune(run_trial, None, ThreeTrials(), Resources(1), 2)
    assert (dict(os.environ), signal.getsignal(signal.SIGINT)) == (environment, on_interrupt)
    analysis = ExperimentAnalysis(str(next(tmp_path.glob("raymiml-sweep-*"))))
    assert len(analysis.trials) == 3
    for trial in analysis.trials:
        n_epochs = trial.config["n_epochs"]
        assert str(trial) == f"raymiml-trial-{n_epochs}"
        assert (trial.last_result["status"], trial.last_result["map"]) == ("done", n_epochs / 10)
        epochs = analysis.trial_dataframes[trial.trial_id]["epoch"].dropna()
        assert list(epochs) == list(range(1, n_epochs + 1))


def test_a_trial_that_kills_its_worker_does_not_end_the_sweep(run_trial, monkeypatch):
    monkeypatch.setattr("raymiml.cluster.tune._MAX_RETRIES", 1)
    source = ThreeTrials()
    run_on_tune(run_trial, 2, source, Resources(1), 2)
    cause = "Its worker died 2 times. It may have run out of memory."
    assert source.outcomes == {1: 0.1, 2: cause, 3: 0.3}


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_in_the_driver_is_raised_and_frees_the_cluster(run_trial, error):
    def finish(trial):
        if error is OSError:
            raise OSError("The disk is full.")
        signal.raise_signal(signal.SIGINT)

    source = ThreeTrials()
    source.finish = finish
    # A shell's background jobs inherit an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            run_on_tune(run_trial, None, source, Resources(1), 2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert {row["state"] for row in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_cluster_without_room_for_a_trial_is_given_up(run_trial):
    with pytest.raises(RunError, match="Gave up after waiting 1 s for 1 worker with 8 CPUs"):
        run_on_tune(run_trial, None, ThreeTrials(), Resources(1, 8, wait_seconds=1), 2)
