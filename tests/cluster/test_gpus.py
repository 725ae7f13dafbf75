"""Work on a node that declares two GPUs, with stand-ins for torch's CUDA in every process."""

import json
import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import ray
import torch

from raymiml import CoASL, Resources, read_dataset, run
from raymiml.core.errors import InputError, RunError
from raymiml.encoders import devices, torch_network
from raymiml.estimators.context import FitContext
from tests.helpers import TINY, cli, separable_vectors, write_native, write_pictures

pytestmark = pytest.mark.ray

SMALL = {"n_epochs": 2, "hidden_size": 8, "blend": False}


def make_stand_ins(folder):
    """Make the function that patches a process. It is local, so that it is pickled by value.

    Opening a GPU is recorded, and gives the CPU. It fails while the file `old-driver` exists.
    """

    def record(event):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        line = {"event": event, "pid": os.getpid(), "gpus": ray.get_gpu_ids(), "visible": visible}
        with (folder / "events").open("a") as file:
            print(json.dumps(line), file=file)

    def device(kind, index=None):
        if kind == "cuda":
            if (folder / "old-driver").exists():
                record("fail")
                raise RuntimeError("The NVIDIA driver on your system is too old. Please update.")
            record("open")
        return torch.device("cpu")

    def patch(set_attribute=setattr):
        cuda = SimpleNamespace(
            is_available=lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != "",
            current_device=lambda: 0,
            device_count=lambda: 0,
        )
        stand_in = SimpleNamespace(device=device, cuda=cuda, ones=torch.ones, __version__="2")
        stand_in.version = SimpleNamespace(cuda="13.0")
        set_attribute(devices, "torch", stand_in)
        load = torch_network.load_state_arrays
        set_attribute(torch_network, "load_state_arrays", lambda *a: record("load") or load(*a))

    return patch


@pytest.fixture(scope="module")
def folder(two_nodes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    node = two_nodes.add_node(num_cpus=2, num_gpus=2)
    ray.init(two_nodes.address, runtime_env={"worker_process_setup_hook": make_stand_ins(folder)})
    yield folder
    ray.shutdown()
    two_nodes.remove_node(node)


@pytest.fixture(autouse=True)
def events(folder, monkeypatch):
    make_stand_ins(folder)(monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (folder / "events").write_text("")
    (folder / "old-driver").unlink(missing_ok=True)

    def take(event):
        lines = map(json.loads, (folder / "events").read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    yield take
    assert not [own for own in threading.enumerate() if own.name.startswith("StreamingExecutor")]
    deadline = time.monotonic() + 30
    while ray.available_resources().get("GPU") != 2:
        assert time.monotonic() < deadline, "A GPU stays reserved."
        time.sleep(0.1)


def audit_job(tmp_path, **resources):
    data = write_native(tmp_path / "data.parquet", separable_vectors())
    job = {"task": "audit", "data": {"train": data}, "model": SMALL, "split": {"n_folds": 2}}
    return job | {"resources": {"n_workers": 1} | resources}


def test_fits_that_reserve_no_gpu_open_none_and_see_none(events, tmp_path):
    run(audit_job(tmp_path), tmp_path / "run")
    assert events("open") == []
    assert {line["visible"] for line in events("load")} == {""}


def test_many_fits_get_the_gpus_that_the_job_asks_for(events, tmp_path):
    run(audit_job(tmp_path, gpus_per_worker=1), tmp_path / "run")
    assert len(events("load")) == 2
    assert [len(gpus) for gpus in {tuple(line["gpus"]) for line in events("open")}] == [1]
    assert len({line["pid"] for line in events("open") + events("load")}) == 1


def test_a_sweeps_driver_leaves_the_gpu_alone_and_a_plain_fit_takes_it(events, tmp_path):
    job = audit_job(tmp_path) | {"task": "tune", "split": {}, "search": {"space": {"m": [0]}}}
    run(job, tmp_path / "run")
    assert os.getpid() in {line["pid"] for line in events("load")}
    assert events("open") == []
    model = CoASL(**SMALL).fit(separable_vectors())
    n_opened = len(events("open"))
    assert n_opened
    model.set_params(resources=Resources(1)).predict(separable_vectors())
    assert len(events("open")) == n_opened


def test_pictures_load_the_model_once_on_each_gpu(events, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.data.kinds.pictures.Pictures.batch_size", 2)
    monkeypatch.setattr("raymiml.estimators.encoding._SAMPLES_PER_TASK", 2)
    data = read_dataset(path := write_pictures(tmp_path))
    model = CoASL(**TINY | {"n_epochs": 1}).fit(data)
    model.save(tmp_path / "model")
    cli("predict", tmp_path / "model", path, "-o", tmp_path / "off.csv", "--ray", "off")
    expected = model.predict_proba(data)

    def check_loads():
        loads = events("load")
        assert 1 <= len(loads) == len({tuple(line["gpus"]) for line in loads}) <= 2
        assert all(line["gpus"] for line in loads + events("open"))

    (folder / "events").write_text("")
    cli("predict", tmp_path / "model", path, "-o", tmp_path / "auto.csv")
    check_loads()
    tables = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("auto", "off"))
    pd.testing.assert_frame_equal(*tables, atol=1e-5)

    (folder / "events").write_text("")
    on_ray = model.set_params(resources=Resources(None)).predict_proba(data)
    check_loads()
    np.testing.assert_allclose(on_ray, expected, atol=1e-5)


def test_the_pool_replaces_a_lost_actor_and_passes_a_mistake_on(tmp_path):
    def work(marker, item):
        if item == 3 and not marker.exists():
            marker.touch()
            os._exit(1)
        if item == 20:
            raise InputError("20.png is cut short.")
        return item

    # The third actor never gets a GPU.
    executor, seen = FitContext(Resources(3, gpus_per_worker=1)).torch_executor, []
    with pytest.raises(InputError, match=r"^20\.png is cut short\.$"):
        seen.extend(executor.map(work, tmp_path / "died", range(30)))
    assert seen == list(range(20))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("task", "on_loopback"), [("train", True), ("train", False), ("tune", True), ("audit", True)]
)
def test_a_gpu_that_torch_cannot_use_ends_the_work_at_once(
    task, on_loopback, events, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("raymiml.cluster.capacity.is_on_loopback", lambda: on_loopback)
    (folder / "old-driver").touch()
    job = audit_job(tmp_path, gpus_per_worker=1) | {"task": task, "split": {}}
    message = r"^torch cannot use GPU \d of the node .*too old.*CUDA 13\.0.* driver 580 or later"
    with pytest.raises(RunError, match=message):
        run(job, tmp_path / "run")
    # A sweep may have begun a trial on each GPU.
    assert 1 <= len({line["pid"] for line in events("fail")}) <= (2 if task == "tune" else 1)
