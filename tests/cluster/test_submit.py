"""The real `ray start` and `ray job submit`, with token authentication on."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest

from raymiml import load_model
from tests.cluster.nodes import MANUALS_COMMAND, Nodes
from tests.helpers import ROOT, history, read_json, separable_bags, separable_vectors, write_native

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def nodes():
    started = Nodes()
    yield started
    started.stop()


@pytest.fixture(scope="module")
def trained(nodes):
    """The manual's job, submitted while the head has no workers."""
    log = nodes.folder / "train.log"
    job = nodes.shell(MANUALS_COMMAND, log)
    nodes.wait_for("Waiting for 1 worker", log)
    nodes.join()
    assert job.wait(600) == 0, log.read_text()
    return nodes.folder / "runs/digits"


def test_the_manuals_job_waits_for_workers_and_leaves_its_run(trained):
    assert read_json(trained / "run.json")["status"] == "done"
    assert read_json(trained / "metrics.json")["test"]["f1_micro"] > 0.85
    assert any("tasks_by_node" in line for line in history(trained))
    assert load_model(trained).label_names_[0] == "zero"


def test_a_submitted_sweep_runs_its_trials_on_the_cluster(nodes, trained, tmp_path):
    """The working directory is new to both nodes, which unpack it to the same path."""
    for name in ("raymiml", "jobs"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name)
    write_native(tmp_path / "clone/bags.parquet", separable_bags(n_labels=5))
    arguments = f"tune bags.parquet --job jobs/imimlc-tune.yaml -o {tmp_path}/run"
    job = nodes.submit(arguments, tmp_path / "log", tmp_path / "clone")
    assert job.wait(600) == 0, (tmp_path / "log").read_text()
    statuses = pq.read_table(tmp_path / "run/trials.parquet")["status"].to_pylist()
    assert (len(statuses), set(statuses)) == (1 + 20, {"done", "same"})
    sweep = next(line for line in history(tmp_path / "run") if line["stage"] == "Sweep")
    assert sum(sweep["trials_by_node"].values()) == statuses.count("done")
    assert read_json(tmp_path / "run/metrics.json")["test"]["f1_micro"] > 0.85
    actors = json.loads(nodes.ask_dashboard("/logical/actors"))["data"]["actors"].values()
    assert "raymiml_trial" in {actor["reprName"] for actor in actors}


def test_the_dashboard_shows_a_training_run_and_its_epochs(nodes, trained, tmp_path):
    data = write_native(tmp_path / "vectors.parquet", separable_vectors())
    settings = "--set model.n_epochs=3 --set model.blend=false"
    job = nodes.submit(f"train {data} {settings} -o {tmp_path}/run", tmp_path / "log")
    assert job.wait(600) == 0, (tmp_path / "log").read_text()
    (run,) = json.loads(nodes.ask_dashboard("/api/train/v2/runs/v1"))["train_runs"]
    assert run["name"].startswith("raymiml-coasl")
    assert run["status"] == "FINISHED"
    worker = run["attempts"][0]["workers"][0]
    query = f"node_id={worker['node_id']}&filename={worker['log_file_path']}&lines=1000"
    log = nodes.ask_dashboard(f"/api/v0/logs/file?{query}")
    assert set(re.findall(r"'epoch': (\d+)", log)) == {"1", "2", "3"}


def test_an_output_that_ray_would_delete_is_refused(nodes, tmp_path):
    assert nodes.submit("train demo:bags -o runs/digits", tmp_path / "log").wait(600) != 0
    assert "inside Ray's temporary copy" in (tmp_path / "log").read_text()
