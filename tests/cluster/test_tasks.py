import numpy as np
import pytest
import ray
from threadpoolctl import threadpool_info

from raymiml import IMIMLC, Resources, run
from raymiml.cluster.tasks import RayMap
from raymiml.errors import RunError
from tests.helpers import history, separable_bags, write_native

pytestmark = pytest.mark.usefixtures("on_two_nodes")


@pytest.mark.parametrize("n_workers", [1, 2, None])
def test_any_number_of_workers_gives_the_model_of_one_process(n_workers, tmp_path):
    data = separable_bags(n_labels=9)
    IMIMLC(random_state=3).fit(data).save(tmp_path / "here")
    IMIMLC(random_state=3, resources=Resources(n_workers)).fit(data).save(tmp_path / "ray")
    assert (tmp_path / "here").read_bytes() == (tmp_path / "ray").read_bytes()


def test_both_svm_stages_run_on_both_nodes(tmp_path):
    data = write_native(tmp_path / "bags.parquet", separable_bags(300, n_labels=12))
    run({"data": {"train": data}, "model": {"n_components": 2}}, tmp_path / "run")
    stages = {line["stage"]: line for line in history(tmp_path / "run")}
    nodes = {node["NodeID"][:8] for node in ray.nodes() if node["Alive"]}
    assert len(nodes) == 2
    assert set(stages["Base SVMs"]["tasks_by_node"]) == nodes
    assert set(stages["Threshold SVMs"]["tasks_by_node"]) == nodes
    assert sum(stages["Base SVMs"]["tasks_by_node"].values()) < stages["Base SVMs"]["n_fitted"] / 3


def test_results_keep_their_order_and_shared_arrays_are_stored_once(monkeypatch):
    stored, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))

    def look(shared, item):
        return shared[item], shared.flags.writeable

    results = list(RayMap(Resources(2))(look, np.arange(100_000) * 2, range(100)))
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

    assert list(RayMap(Resources(1))(n_threads, Meddler(), [0])) == [{1}]


def test_a_cluster_without_room_is_waited_for_and_then_given_up(caplog):
    caplog.set_level("INFO", "raymiml")
    model = IMIMLC(resources=Resources(1, cpus_per_worker=8, wait_seconds=1))
    with pytest.raises(RunError, match="Gave up after waiting 1 s for 1 worker with 8 CPUs"):
        model.fit(separable_bags())
    assert "Waiting up to 1 s" in caplog.text
