import psutil
import pytest

from raymiml import CoASL, Resources, progress
from raymiml.cluster.train import for_pictures, train_on_ray
from raymiml.errors import RunError
from tests.coasl.lessons import assert_close, lesson_for, train
from tests.helpers import separable_vectors

pytestmark = pytest.mark.usefixtures("on_two_nodes")


def train_workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.name().startswith("ray::RayTrainW")]


def test_a_lost_worker_is_restarted_and_the_run_ends_as_if_it_had_not_been(caplog):
    caplog.set_level("INFO", "raymiml")
    data = separable_vectors(n_bags=200)
    lesson = lesson_for(data, data[:50], n_epochs=40, dropout=0.3, ramp_epochs=10)
    killed, steps = [], []

    def kill_a_worker(report):
        steps.append(report.step)
        if report.checkpoint and not killed:
            killed.append(train_workers()[-1])
            killed[0].kill()

    disturbed = train_on_ray(lesson, Resources(2), kill_a_worker, None)
    assert "A worker was lost" in caplog.text
    assert steps.count(0) == 1
    undisturbed = train_on_ray(lesson, Resources(2), lambda _: None, None)
    assert_close(disturbed.last, undisturbed.last)
    assert_close(disturbed.best, undisturbed.best)


def test_two_workers_go_on_from_the_checkpoint_of_one_process_to_its_weights():
    lesson, reports = lesson_for(), []
    alone = train(lesson, report=reports.append)
    saved = next(report.checkpoint for report in reports if report.checkpoint)
    assert_close(train_on_ray(lesson, Resources(2), reports.append, saved).last, alone.last, 1e-5)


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


def test_an_open_worker_count_takes_every_gpu(monkeypatch):
    assert for_pictures(Resources(None), 128) == Resources(2)
    node = {"Alive": True, "Resources": {"CPU": 24, "GPU": 4}}
    monkeypatch.setattr("ray.nodes", lambda: [node, node])
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 48, "GPU": 8})
    assert for_pictures(Resources(None), 128) == Resources(8, 6, 1)
    assert for_pictures(Resources(3), 128) == Resources(3)
