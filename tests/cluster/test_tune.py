import os
import subprocess
import sys
import time

import pytest
import yaml

from raymiml import Resources, run
from raymiml.cluster.tune import run_on_tune
from raymiml.core.errors import RunError
from tests.helpers import history, separable_bags, separable_vectors, trials, write_native

pytestmark = pytest.mark.usefixtures("on_two_nodes")


def test_a_killed_sweep_resumes_to_the_trials_of_one_that_ran_in_one_process(
    on_two_nodes, tmp_path
):
    """With Optuna and early stopping, where the order of arrival could matter most."""
    data = write_native(tmp_path / "data.parquet", separable_vectors(n_bags=200, n_labels=8))
    job = {
        "data": {"train": str(data)},
        "noise": {"rate": 0.5},
        "model": {"n_epochs": 8, "hidden_size": 32},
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
    assert sum(sweep["trials_by_node"].values()) == 14 - n_before > 0

    run(job | {"ray": "off"}, tmp_path / "whole")
    assert {"done", "stopped"} == {trial["status"] for trial in trials(killed)}
    for resumed, whole in zip(trials(killed), trials(tmp_path / "whole"), strict=True):
        assert (resumed["settings"], resumed["status"]) == (whole["settings"], whole["status"])
        assert resumed["map"] == pytest.approx(whole["map"], abs=1e-3)


@pytest.mark.parametrize(
    ("make", "space"), [(separable_bags, {"k": [2, 3, 4]}), (separable_vectors, {"m": [0, 0.1]})]
)
def test_trials_that_each_need_every_cpu_take_turns(make, space, tmp_path):
    job = {
        "data": {"train": write_native(tmp_path / "data.parquet", make())},
        "model": {"n_epochs": 2} if "m" in space else {"recipe": "paper", "n_components": 2},
        "resources": {"n_workers": 2},
        "search": {"space": space},
    }
    run(job, tmp_path / "run")
    assert [trial["status"] for trial in trials(tmp_path / "run")] == ["done"] * len(
        *space.values()
    )


class Numbers:
    is_timed = False

    def __init__(self):
        self.waiting, self.outcomes, self.is_exhausted = [3, 2, 1], [], False

    def next(self):
        self.is_exhausted = not self.waiting
        return self.waiting.pop() if self.waiting else None

    def finish(self, trial):
        self.outcomes.append(trial)

    def fail(self, trial, cause):
        self.outcomes.append(-trial)


def test_a_trial_that_kills_its_worker_does_not_end_the_sweep(monkeypatch):
    monkeypatch.setattr("raymiml.cluster.tune._RETRIES", 1)
    source = Numbers()
    run_on_tune(lambda by, n: os._exit(1) if n == 2 else by * n, 10, source, Resources(1), 2)
    assert sorted(source.outcomes) == [-2, 10, 30]


def test_a_cluster_without_room_for_a_trial_is_given_up():
    with pytest.raises(RunError, match="Gave up after waiting 1 s for 1 worker with 8 CPUs"):
        run_on_tune(max, 0, Numbers(), Resources(1, 8, wait_seconds=1), 2)
