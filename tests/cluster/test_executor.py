import os
import time

import numpy as np
import pandas as pd
import pytest
import ray
import ray.data
from threadpoolctl import threadpool_info

from raymiml import IMIMLC, CoASL, Resources, read_dataset, run
from raymiml.cluster.executor import RayExecutor
from raymiml.core import progress
from raymiml.core.errors import InputError, RunError
from tests.helpers import (
    TINY,
    cli,
    history,
    replace_second_node,
    separable_bags,
    write_native,
    write_pictures,
)

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]


@pytest.mark.parametrize(("recipe", "n_workers"), [("paper", 1), ("paper", None), ("auto", 2)])
def test_any_number_of_workers_gives_the_model_of_one_process(recipe, n_workers, tmp_path):
    data = separable_bags(n_labels=9)
    IMIMLC(recipe, random_state=3).fit(data).save(tmp_path / "here")
    IMIMLC(recipe, random_state=3, resources=Resources(n_workers)).fit(data).save(tmp_path / "ray")
    assert (tmp_path / "here").read_bytes() == (tmp_path / "ray").read_bytes()


def test_both_svm_stages_run_on_both_nodes(tmp_path):
    data = write_native(tmp_path / "bags.parquet", separable_bags(300, n_labels=12))
    run({"data": {"train": data}, "model": {"n_components": 2}}, tmp_path / "run")
    stages = {line["stage"]: line for line in history(tmp_path / "run")}
    nodes = {node["NodeID"][:8] for node in ray.nodes() if node["Alive"]}
    assert len(nodes) == 2
    assert set(stages["Base SVMs"]["tasks_by_node"]) == nodes
    assert set(stages["Threshold SVMs"]["tasks_by_node"]) == nodes
    assert set(stages["Instance models"]["tasks_by_node"]) == nodes
    assert sum(stages["Base SVMs"]["tasks_by_node"].values()) < stages["Base SVMs"]["n_fitted"] / 2


def test_results_keep_their_order_and_shared_arrays_are_stored_once(monkeypatch):
    stored, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))

    def look(shared, item):
        return shared[item], shared.flags.writeable

    results = list(RayExecutor(Resources(2)).map(look, np.arange(100_000) * 2, range(100)))
    assert results == [(2 * item, False) for item in range(100)]
    assert len(stored) == 1


def test_blas_gets_the_cpus_granted_whatever_it_had():
    def raise_the_limit():
        import threadpoolctl

        threadpoolctl.threadpool_limits(4)

    def n_threads(shared, item):
        return {pool["num_threads"] for pool in threadpool_info()}

    class Meddler:
        """Unpickled in the worker before the task begins."""

        def __reduce__(self):
            return raise_the_limit, ()

    assert list(RayExecutor(Resources(1)).map(n_threads, Meddler(), [0])) == [{1}]


def test_a_cluster_without_room_is_waited_for_and_then_given_up(caplog):
    caplog.set_level("INFO", "raymiml")
    model = IMIMLC(resources=Resources(1, cpus_per_worker=8, wait_seconds=1))
    with pytest.raises(RunError, match="Gave up after waiting 1 s for 1 worker with 8 CPUs"):
        model.fit(separable_bags())
    assert "for 0 s of at most 1." in caplog.text


def test_losing_a_node_during_a_fit_changes_nothing(on_two_nodes, tmp_path):
    data, joined = separable_bags(400, n_labels=20), []

    def disturb(stage):
        if stage.name == "Base SVMs" and stage.done and not joined:
            assert stage.done < stage.total / 2
            joined.append(replace_second_node(on_two_nodes))

    IMIMLC("paper", random_state=3).fit(data).save(tmp_path / "here")
    with progress.listening(disturb):
        IMIMLC("paper", random_state=3, resources=Resources(2)).fit(data).save(tmp_path / "ray")
    assert joined
    assert (tmp_path / "here").read_bytes() == (tmp_path / "ray").read_bytes()


def test_a_task_whose_process_dies_is_run_again(tmp_path):
    def die_once(marker, item):
        if item == 5 and not marker.exists():
            marker.touch()
            os._exit(1)
        return item

    assert list(RayExecutor(Resources(2)).map(die_once, tmp_path / "died", range(9))) == list(
        range(9)
    )
    assert (tmp_path / "died").exists()


def test_a_node_that_joins_takes_tasks_that_were_already_waiting(on_two_nodes, tmp_path):
    def where(marker, item):
        """The old nodes are kept busy until a new one has worked."""
        node = ray.get_runtime_context().get_node_id()
        if node not in old:
            marker.touch()
        deadline = time.monotonic() + 60
        while item and not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return node

    old = {node["NodeID"] for node in ray.nodes()}
    nodes = RayExecutor(Resources(None)).map(where, tmp_path / "joined", range(32))
    next(nodes)
    new = on_two_nodes.add_node(num_cpus=1)
    try:
        assert new.node_id in set(nodes)
    finally:
        on_two_nodes.remove_node(new)


def test_pictures_that_a_node_cannot_see_are_refused_before_a_run_is_made(tmp_path, monkeypatch):
    """Each process has a working directory of its own, as each node has a disk."""
    monkeypatch.chdir(write_pictures(tmp_path).parent)
    with pytest.raises(ValueError, match=r"1 node of the cluster .* cannot read .*0\.png.*s3://"):
        run({"data": {"train": "/proc/self/cwd/list.csv"}, "model": TINY}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_mistake_found_in_a_task_is_the_same_one_message():
    def refuse(shared, item):
        raise InputError("3.png is cut short.")

    with pytest.raises(InputError) as caught:
        list(RayExecutor(Resources(1)).map(refuse, None, [0]))
    assert str(caught.value) == "3.png is cut short."


def test_a_map_that_fails_leaves_few_tasks_behind_and_cancels_none(monkeypatch):
    def refuse(shared, item):
        raise InputError("No.")

    queues, wait = [], ray.wait
    monkeypatch.setattr(ray, "wait", lambda refs, **k: queues.append(refs) or wait(refs, **k))
    monkeypatch.delattr(ray, "cancel")
    with pytest.raises(InputError):
        list(RayExecutor(Resources(None)).map(refuse, None, range(32)))
    n_cpus = ray.cluster_resources()["CPU"]
    assert n_cpus < len(set().union(*queues)) <= 2 * n_cpus + 2


@pytest.mark.parametrize(
    ("task", "result"), [("audit", "suspects.csv"), ("compare", "comparison.csv")]
)
def test_many_fits_on_ray_equal_those_in_this_process(task, result, bag_file, tmp_path):
    job = {"task": task, "data": {"train": bag_file}, "model": {"recipe": "paper"}}
    job["split"] = {"n_folds": 4}
    for where in ("auto", "off"):
        run(job | {"ray": where}, tmp_path / where)
    assert len(history(tmp_path / "auto")[-2]["tasks_by_node"]) == 2
    assert len({(tmp_path / n / result).read_text() for n in ("auto", "off")}) == 1


def test_the_large_data_path_gives_the_model_of_one_process(tmp_path):
    for name, resources in (("here", None), ("ray", Resources(2))):
        IMIMLC(rank=40, random_state=3, resources=resources).fit(separable_bags()).save(
            tmp_path / name
        )
    assert (tmp_path / "here").read_bytes() == (tmp_path / "ray").read_bytes()


@pytest.mark.parametrize("kind", ["bags", "pictures"])
def test_predictions_on_ray_keep_their_order(kind, bag_file, tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.data.kinds.arrays.Bags.batch_size", 7)
    monkeypatch.setattr("raymiml.data.kinds.pictures.Pictures.batch_size", 20)
    path = bag_file if kind == "bags" else write_pictures(tmp_path)
    model = IMIMLC("paper") if kind == "bags" else CoASL(**TINY | {"n_epochs": 1})
    model.fit(read_dataset(path)).save(tmp_path / "model")
    stages = {}
    for where in ("auto", "off"):
        with progress.listening(lambda stage: stages.setdefault(stage.name, stage)):
            cli(
                "predict", tmp_path / "model", path, "-o", tmp_path / f"{where}.csv", "--ray", where
            )
    n_tasks = sum(stages["Predictions"].details["tasks_by_node"].values())
    assert n_tasks == (18 if kind == "bags" else 3)
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / f"{n}.csv") for n in ("auto", "off")), atol=1e-5
    )
