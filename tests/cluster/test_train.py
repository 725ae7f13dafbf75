import os
import time

import psutil
import pytest
import ray
import torch
from ray.train import Result

from raymiml import CoASL, Resources
from raymiml.cluster.capacity import CapacityWaiter, for_backbone
from raymiml.cluster.train import MAX_RESTARTS, train_on_ray
from raymiml.coasl import loop
from raymiml.coasl.config import TrainingProgress
from raymiml.coasl.loaders import WorkerDevice
from raymiml.core import progress
from raymiml.core.errors import RunError
from tests.coasl.helpers import assert_close, in_group, inputs_for
from tests.helpers import replace_second_node, separable_vectors

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]


def train_workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.name().startswith("ray::RayTrainW")]


@pytest.fixture(autouse=True)
def nothing_stays_reserved():
    yield
    for _ in range(100):
        states = {row["state"] for row in ray.util.placement_group_table().values()}
        if states <= {"REMOVED"}:
            break
        time.sleep(0.1)
    assert states <= {"REMOVED"}


@pytest.fixture
def unshared_storage(tmp_path, monkeypatch):
    """Ray Train's storage, at a path that leads there from the controller but not from a worker.

    The path goes through the working directory, which Ray Train changes in each worker.
    """
    raylet = next(p for p in psutil.Process().children(recursive=True) if p.name() == "raylet")
    path = f"/proc/self/cwd/{os.path.relpath(tmp_path / 'storage', raylet.cwd())}"
    monkeypatch.setattr("raymiml.cluster.capacity.session_dir", lambda: path)
    return path


def test_lost_workers_and_nodes_are_replaced_and_change_nothing(
    on_two_nodes, unshared_storage, caplog, tmp_path
):
    caplog.set_level("INFO", "raymiml")
    data = separable_vectors(n_bags=200)
    inputs = inputs_for(data, data[:50], n_epochs=60, dropout=0.3, ramp_epochs=10)
    n_faults, steps = 0, []

    def disturb(report):
        nonlocal n_faults
        steps.append(report.step)
        if report.checkpoint and n_faults == caplog.text.count("A worker was lost") < 2:
            n_faults += 1
            assert not os.path.exists(unshared_storage.replace("self", str(train_workers()[0].pid)))
            if n_faults == 1:
                train_workers()[-1].kill()
            else:
                replace_second_node(on_two_nodes)

    disturbed = train_on_ray(inputs, Resources(2), disturb, None)
    assert caplog.text.count("A worker was lost") == 2
    assert steps.count(0) <= 1
    undisturbed = in_group(2, {"inputs": inputs}, tmp_path)[0]["inputs"]
    assert_close(disturbed.last, undisturbed.last)
    assert_close(disturbed.best, undisturbed.best)

    (run_path,) = (tmp_path / "storage").glob("raymiml-coasl-*")
    assert Result.from_path(run_path).metrics == {"step": steps[-1], **disturbed.history[-1]}
    assert not list(run_path.glob("*/*"))


def test_an_error_in_the_callback_ends_a_resumed_run_and_its_workers():
    data, reports, workers = separable_vectors(), [], []

    def stop_at_a_checkpoint(report):
        reports.append(report)
        workers[:] = train_workers()
        if report.checkpoint:
            raise KeyboardInterrupt

    inputs = inputs_for(data, None, n_epochs=100_000)
    with pytest.raises(KeyboardInterrupt):
        loop.train(inputs, WorkerDevice(torch.device("cpu")), stop_at_a_checkpoint, None, True)
    saved = reports[-1]
    with pytest.raises(KeyboardInterrupt):
        train_on_ray(inputs, Resources(1), stop_at_a_checkpoint, saved.checkpoint)
    assert reports[-1].history[0] == saved.history[0]
    assert [record["epoch"] for record in reports[-1].history[:2]] == [1, 2]
    assert workers
    assert psutil.wait_procs(workers, timeout=30)[1] == []


def test_a_loss_that_is_not_finite_ends_the_workers_without_a_restart(caplog):
    caplog.set_level("INFO", "raymiml")
    workers = set()
    model = CoASL(learning_rate=1e30, resources=Resources(2))
    with (
        progress.listening(lambda _: workers.update(train_workers())),
        pytest.raises(RunError, match="stopped being finite in epoch 1"),
    ):
        model.fit(separable_vectors())
    assert "lost" not in caplog.text
    assert workers
    assert psutil.wait_procs(workers, timeout=30)[1] == []


def test_a_cluster_without_gpus_is_waited_for_and_then_given_up():
    model = CoASL(resources=Resources(2, gpus_per_worker=1, wait_seconds=1))
    with pytest.raises(RunError, match="1 s for 2 workers with 1 CPU and 1 GPU each"):
        model.fit(separable_vectors())


def test_ctrl_c_while_waiting_for_room_withdraws_the_request(monkeypatch):
    def interrupt_once_queued(waiter, is_queued):
        if is_queued:
            raise KeyboardInterrupt

    monkeypatch.setattr(CapacityWaiter, "has_room", interrupt_once_queued)
    with pytest.raises(KeyboardInterrupt):
        train_on_ray(inputs_for(), Resources(3), print, None)


def test_an_open_worker_count_takes_every_gpu(monkeypatch):
    assert for_backbone(Resources(None), 128) == Resources(2)
    node = {"Alive": True, "Resources": {"CPU": 24, "GPU": 4}}
    monkeypatch.setattr("ray.nodes", lambda: [node, node])
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 48, "GPU": 8})
    assert for_backbone(Resources(None), 128) == Resources(8, 6, 1)
    assert for_backbone(Resources(3), 128) == Resources(3)


def test_the_loss_that_ends_the_training_does_not_say_that_it_goes_on(monkeypatch, caplog):
    caplog.set_level("INFO", "raymiml")
    step = TrainingProgress(1, [], None)
    batches = iter([[step, None] * (MAX_RESTARTS + 1)])
    monkeypatch.setattr("raymiml.cluster.train._take_reports", lambda _: next(batches, []))

    @ray.remote
    def give_up(*_):
        raise RunError("Training gave up.")

    monkeypatch.setattr("raymiml.cluster.train._fit_trainer", give_up)
    with pytest.raises(RunError, match="gave up"):
        train_on_ray(inputs_for(), Resources(1), lambda _: None, None)
    assert caplog.text.count("goes on") == MAX_RESTARTS
