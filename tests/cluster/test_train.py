import os
import time

import numpy as np
import psutil
import pytest
import ray

from raymiml import CoASL, Resources, run
from raymiml.cluster import capacity
from raymiml.cluster.capacity import CapacityWaiter, for_backbone
from raymiml.cluster.train_worker import MAX_RESTARTS, ReportToFile
from raymiml.core import progress
from raymiml.core.errors import InputError, RunError
from tests.helpers import history, separable_vectors, write_native

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]

# Without dropout, the number of workers changes only the rounding.
MLP = {"n_epochs": 40, "dropout": 0, "hidden_size": 16, "batch_size": 32}


def train_workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.name().startswith("ray::RayTrainW")]


@pytest.fixture(autouse=True)
def nothing_stays_reserved(caplog):
    caplog.set_level("INFO", "raymiml")
    yield
    for _ in range(100):
        states = {row["state"] for row in ray.util.placement_group_table().values()}
        if states <= {"REMOVED"}:
            break
        time.sleep(0.1)
    assert states <= {"REMOVED"}


@pytest.fixture
def job(tmp_path):
    data = write_native(tmp_path / "data.parquet", separable_vectors(n_bags=300))
    return {"data": {"train": data}, "model": MLP, "resources": {"n_workers": 2}}


def test_a_fit_ends_on_the_node_that_is_left(on_two_nodes, caplog):
    data, epochs = separable_vectors(n_bags=200), []

    def lose_a_node(record):
        epochs.append(record["epoch"])
        if record["epoch"] == 10:
            on_two_nodes.remove_node(next(iter(on_two_nodes.worker_nodes)), allow_graceful=False)

    model = CoASL(**MLP, random_state=0)
    expected = model.fit(data).predict_proba(data)
    try:
        model.set_params(resources=Resources(2)).fit(data, callback=lose_a_node)
    finally:
        on_two_nodes.add_node(num_cpus=1)
    assert caplog.text.index("on 2 workers") < caplog.text.index("Training on 1 worker")
    assert epochs == list(range(1, 41))
    np.testing.assert_allclose(model.predict_proba(data), expected, atol=0.02)


def test_a_run_goes_on_after_ctrl_c_on_ray_and_then_without(job, tmp_path, caplog, monkeypatch):
    workers = set()

    def interrupt_in(name):
        def interrupt(stage):
            workers.update(train_workers())
            if stage.name == name and stage.done > 60:
                raise KeyboardInterrupt

        return progress.listening(interrupt)

    with interrupt_in("Training"), pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "run")
    assert workers
    assert psutil.wait_procs(workers, timeout=30)[1] == []
    # As on a real cluster, Ray Train sets the process group up.
    monkeypatch.setattr(capacity, "is_on_loopback", lambda: False)
    with interrupt_in("Cross-entropy"), pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "run", resume=True)
    assert "Going on after epoch" in caplog.text
    caplog.clear()
    scores = run(job | {"ray": "off"}, tmp_path / "run", resume=True)
    assert "Going on after epoch 40" in caplog.text
    assert sum(line["stage"] == "Epoch" for line in history(tmp_path / "run")) == 40
    whole = run(job | {"ray": "off"}, tmp_path / "whole")
    assert scores["test"] == pytest.approx(whole["test"], abs=0.01)


def test_a_folder_that_a_node_cannot_reach_is_refused_before_any_work(job, tmp_path, monkeypatch):
    """Each process has a working directory of its own, as each node has a disk."""
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"1 node of the cluster .* cannot reach .* -o a URI"):
        run(job, "/proc/self/cwd/run")
    assert not os.path.exists("run/run.json")


def test_a_loss_that_is_not_finite_ends_the_workers_without_a_restart(
    caplog, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    workers = set()
    model = CoASL(learning_rate=1e30, resources=Resources(1, storage_path="/proc/self/cwd/saved"))
    with (
        progress.listening(lambda _: workers.update(train_workers())),
        pytest.raises(RunError, match="stopped being finite in epoch 1"),
    ):
        model.fit(separable_vectors())
    assert "was lost" not in caplog.text
    assert "would start training anew" in caplog.text
    assert psutil.wait_procs(workers, timeout=30)[1] == []
    assert not list((tmp_path / "saved").iterdir())


def test_a_cluster_without_gpus_is_waited_for_and_then_given_up():
    model = CoASL(resources=Resources(2, gpus_per_worker=1, wait_seconds=1))
    with pytest.raises(RunError, match="1 s for 2 workers with 1 CPU and 1 GPU each"):
        model.fit(separable_vectors())


def test_ctrl_c_while_waiting_for_room_withdraws_the_request(monkeypatch):
    def interrupt(waiter, is_queued):
        raise KeyboardInterrupt

    monkeypatch.setattr(CapacityWaiter, "has_room", interrupt)
    with pytest.raises(KeyboardInterrupt):
        CoASL(resources=Resources(3)).fit(separable_vectors())


def test_an_open_worker_count_takes_every_gpu(monkeypatch):
    assert for_backbone(Resources(None), 128) == Resources(2)
    node = {"Alive": True, "Resources": {"CPU": 48, "GPU": 4}}
    monkeypatch.setattr("ray.nodes", lambda: [node, node])
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 96, "GPU": 8})
    assert for_backbone(Resources(None), 128) == Resources(8, 12, 1)
    assert for_backbone(Resources(3), 128) == Resources(3)


def test_only_restarts_that_get_no_further_end_a_training(tmp_path):
    (file := tmp_path / "reports").touch()
    callback = ReportToFile(str(file))

    def lose_a_worker_at(step):
        callback.after_report(None, [{"updates": [["Training", 99, 9, step, 0, []]]}], None)
        callback.after_exception(None, {0: OSError("The node is gone.")})

    for step in [*range(1, 21), *[20] * (MAX_RESTARTS - 1)]:
        lose_a_worker_at(step)
    with pytest.raises(RunError, match=r"gave up after 5 restarts.*node is gone"):
        lose_a_worker_at(20)
