import pytest
import ray

from raymiml import IMIMLC, Resources, read_dataset
from raymiml.core import progress
from raymiml.data import passes
from tests.helpers import cli, replace_second_node, separable_bags, write_shards

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]


def test_workers_read_the_shards_and_a_lost_node_changes_nothing(
    on_two_nodes, tmp_path, monkeypatch
):
    monkeypatch.setattr(passes, "_MIN_INSTANCES", 100)
    folder, stages = write_shards(tmp_path / "shards", separable_bags(600), 24), {}
    nodes = {node["NodeID"][:8] for node in ray.nodes() if node["Alive"]}

    def disturb(stage):
        # The lost node holds some of the instance model's features.
        if stage.name == "Instance models" and stage.done == 3:
            replace_second_node(on_two_nodes)
        stages[stage.name] = stage

    monkeypatch.setattr("raymiml.imimlc.features.instance_model._INSTANCES_PER_TASK", 400)
    IMIMLC(rank=40, random_state=3).fit(read_dataset(folder)).save(tmp_path / "here")
    with progress.listening(disturb):
        data = read_dataset(folder, resources=Resources(2))
        IMIMLC(rank=40, random_state=3, resources=Resources(2)).fit(data).save(tmp_path / "ray")
    assert (tmp_path / "here").read_bytes() == (tmp_path / "ray").read_bytes()
    assert set(stages["Checking shards"].details["tasks_by_node"]) <= nodes
    assert sum(stages["Kernel features"].details["tasks_by_node"].values()) == 24
    for where in ("off", "auto"):
        cli("predict", tmp_path / "ray", folder, "-o", tmp_path / f"{where}.csv", "--ray", where)
    assert (tmp_path / "off.csv").read_text() == (tmp_path / "auto.csv").read_text()
