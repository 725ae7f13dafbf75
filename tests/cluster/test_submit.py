"""The real `ray start` and `ray job submit`, with token authentication on."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import pyarrow.parquet as pq
import pytest

from raymiml import load_model
from tests.helpers import (
    ROOT,
    free_port,
    history,
    read_json,
    separable_bags,
    separable_vectors,
    write_native,
)

pytestmark = pytest.mark.ray

README_COMMAND = re.search(r"ray job submit .*?-o \S+", (ROOT / "README.md").read_text(), re.S)[0]


class Nodes:
    def __init__(self):
        # Short, because the path of a Unix socket may have only 107 characters.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        self.port, dashboard = free_port(), free_port()
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token-for-this-test",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            "RAY_TMPDIR": str(self.folder),
            "RUNS": str(self.folder / "runs"),
        }
        self.processes = []
        self.start(f"--head --port={self.port} --dashboard-port={dashboard} --num-cpus=0")

    def start(self, options):
        log = self.folder / f"node{len(self.processes)}.log"
        command = f"exec ray start --block --dashboard-agent-listen-port={free_port()} {options}"
        self.processes.append(self.shell(command, log))
        self.wait_for("--block\n", log)

    def join(self):
        # Ray will not add a node while it is told to stay on loopback.
        self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        self.start(f"--address=127.0.0.1:{self.port} --node-ip-address=127.0.0.1 --num-cpus=2")

    def shell(self, command, log):
        with log.open("w") as file:
            options = {"env": self.environment, "stdout": file, "stderr": file, "cwd": ROOT}
            return subprocess.Popen(command, shell=True, **options)

    def wait_for(self, text, log):
        deadline = time.monotonic() + 180
        while text not in re.sub(r"\x1b\[\d+m", "", log.read_text()):
            assert time.monotonic() < deadline, log.read_text()
            assert all(node.poll() is None for node in self.processes), log.read_text()
            time.sleep(0.2)

    def submit(self, arguments, log):
        return self.shell(
            README_COMMAND.partition("python")[0] + f"python -m raymiml {arguments}", log
        )

    def ask_dashboard(self, path):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        request = Request(self.environment["RAY_API_SERVER_ADDRESS"] + path, headers=headers)
        with urlopen(request, timeout=120) as response:
            return response.read().decode()

    def stop(self):
        family = [psutil.Process(process.pid) for process in self.processes]
        family += [child for parent in family for child in parent.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture(scope="module")
def nodes():
    started = Nodes()
    yield started
    started.stop()


@pytest.fixture(scope="module")
def trained(nodes):
    """The README's job, submitted while the head has no workers."""
    log = nodes.folder / "train.log"
    job = nodes.shell(README_COMMAND, log)
    nodes.wait_for("Waiting up to 1200 s for 1 worker with 1 CPU", log)
    nodes.join()
    assert job.wait(600) == 0, log.read_text()
    return nodes.folder / "runs/digits"


def test_the_readmes_job_waits_for_workers_and_leaves_its_run(trained):
    assert read_json(trained / "run.json")["status"] == "done"
    assert read_json(trained / "metrics.json")["test"]["f1_micro"] > 0.85
    assert any("tasks_by_node" in line for line in history(trained))
    assert load_model(trained).label_names_[0] == "zero"


def test_a_submitted_sweep_runs_its_trials_on_the_cluster(nodes, trained, tmp_path):
    data = write_native(tmp_path / "bags.parquet", separable_bags(n_labels=5))
    job = nodes.submit(
        f"tune {data} --job jobs/imimlc-tune.yaml -o {tmp_path}/run", tmp_path / "log"
    )
    assert job.wait(600) == 0, (tmp_path / "log").read_text()
    statuses = pq.read_table(tmp_path / "run/trials.parquet")["status"].to_pylist()
    assert (len(statuses), set(statuses)) == (20, {"done", "same"})
    sweep = next(line for line in history(tmp_path / "run") if line["stage"] == "Sweep")
    assert sum(sweep["trials_by_node"].values()) == statuses.count("done")
    assert read_json(tmp_path / "run/metrics.json")["test"]["f1_micro"] > 0.85
    actors = json.loads(nodes.ask_dashboard("/logical/actors"))["data"]["actors"].values()
    assert "raymiml_trial" in {actor["reprName"] for actor in actors}


def test_the_dashboard_shows_a_training_run_and_its_epochs(nodes, trained, tmp_path):
    data = write_native(tmp_path / "vectors.parquet", separable_vectors())
    job = nodes.submit(f"train {data} --set model.n_epochs=3 -o {tmp_path}/run", tmp_path / "log")
    assert job.wait(600) == 0, (tmp_path / "log").read_text()
    (run,) = json.loads(nodes.ask_dashboard("/api/train/v2/runs/v1"))["train_runs"]
    assert run["name"].startswith("raymiml-coasl-")
    assert run["status"] == "FINISHED"
    worker = run["attempts"][0]["workers"][0]
    query = f"node_id={worker['node_id']}&filename={worker['log_file_path']}&lines=1000"
    log = nodes.ask_dashboard(f"/api/v0/logs/file?{query}")
    assert set(re.findall(r"'epoch': (\d+)", log)) == {"1", "2", "3"}


def test_an_output_that_ray_would_delete_is_refused(nodes, tmp_path):
    assert nodes.submit("train demo:bags -o runs/digits", tmp_path / "log").wait(600) != 0
    assert "inside Ray's temporary copy" in (tmp_path / "log").read_text()
