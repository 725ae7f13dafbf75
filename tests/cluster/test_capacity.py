"""Decisions on a cluster's resources, against stand-ins for Ray's tables and the clock."""

from types import SimpleNamespace

import pytest

from raymiml import Resources, read_dataset
from raymiml.cluster import capacity
from raymiml.core.errors import InputError, RunError
from raymiml.estimators.coasl import CoASLSpec
from tests.helpers import TINY, write_pictures


@pytest.fixture
def cluster(monkeypatch, caplog):
    """A head without CPUs. `total` and `free` are those of its one worker node."""
    caplog.set_level("INFO", "raymiml")
    state = SimpleNamespace(total={}, free={}, now=0)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": state.total}])
    monkeypatch.setattr("ray.cluster_resources", lambda: state.total)
    monkeypatch.setattr("ray.available_resources", lambda: state.free)
    monkeypatch.setattr(capacity, "is_local", lambda: False)
    monkeypatch.setattr(capacity, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


def test_a_slow_start_is_not_blamed_on_other_work(cluster, caplog):
    waiter = capacity.CapacityWaiter(Resources(2), 2)
    waiter.has_room(is_queued=True)
    # A node joins late, and Ray lists its CPUs before it counts them as free.
    cluster.total, cluster.now = {"CPU": 2}, 1199
    waiter.has_room(is_queued=True)
    # The workers hold them, and take an hour to start.
    for cluster.now in (1201, 4800):
        assert waiter.has_room(is_queued=False)
    assert "other work" not in caplog.text


def test_other_work_is_named_when_it_holds_the_resources(cluster, caplog):
    waiter = capacity.CapacityWaiter(Resources(2), 2)
    cluster.total, cluster.free = {"CPU": 2}, {"CPU": 1}
    for cluster.now in (0, 61):
        assert not waiter.has_room(is_queued=True)
    assert "other work holds them" in caplog.text
    cluster.now = 1200
    with pytest.raises(RunError, match="other work holds them"):
        waiter.has_room(is_queued=True)


def test_an_empty_cluster_starts_no_cpu_node_for_a_backbones_pictures(
    cluster, tmp_path, monkeypatch
):
    checked = []

    def start_gpu_node(resources, n_workers):
        assert resources.gpus_per_worker
        cluster.total = {"CPU": 16, "GPU": 1}

    monkeypatch.setattr(capacity, "wait_for_room", start_gpu_node)
    monkeypatch.setattr(
        "raymiml.cluster.shared_files.require_shared", lambda _, asked: checked.append(asked)
    )
    spec, parts = CoASLSpec.create(**TINY), [read_dataset(write_pictures(tmp_path))]
    with pytest.raises(InputError, match="gpus_per_worker"):
        spec.check_resources(parts, Resources(None))
    assert checked == []
    spec.check_resources(parts, Resources(None, gpus_per_worker=1))
    assert checked == [Resources(1, gpus_per_worker=1)]
