"""Submitted Co-ASL jobs on two nodes that share no folder, with everything on the strict S3."""

import io
import json
import threading

import numpy as np
import pandas as pd
import pytest

from raymiml import load_model, read_dataset
from tests.cluster.nodes import Nodes, kill
from tests.helpers import TINY, write_pictures

pytestmark = pytest.mark.ray

# Enough for the first checkpoint to reach the store while the training still runs.
N_EPOCHS = 15


@pytest.fixture
def nodes(strict_s3):
    started = Nodes(n_head_cpus=1)
    yield started
    started.stop()


def lose_once(s3, find, lose):
    """Call `lose` at the first request for a picture at which `find` finds something to lose.

    The request waits meanwhile, so the work cannot have ended.
    """
    lock, is_lost = threading.Lock(), threading.Event()

    def before_request(action, key):
        with lock:
            if key.endswith(".png") and not is_lost.is_set() and find():
                lose()
                is_lost.set()
        return False

    s3.fails = before_request
    return is_lost


def test_train_and_predict_survive_the_loss_of_a_worker(nodes, strict_s3, tmp_path):
    s3, log = strict_s3, tmp_path / "log"
    local = read_dataset(write_pictures(tmp_path / "pictures"))
    s3.put_folder("pictures", tmp_path / "pictures")
    job_file = {"model": TINY | {"n_epochs": N_EPOCHS}, "resources": {"n_workers": 2}}
    s3.put("job.yaml", json.dumps(job_file))
    pictures, job_uri, run, output = (
        f"'{s3.uri(name)}'" for name in ("pictures/list.csv", "job.yaml", "run", "predicted.csv")
    )

    nodes.join(f"--num-cpus=1 --temp-dir={nodes.folder}/b")
    is_lost = lose_once(
        s3, lambda: any(n.endswith("checkpoint.pt") for n in s3.objects()), nodes.kill_last_node
    )
    job = nodes.submit(f"train {pictures} --job {job_uri} -o {run}", log)
    while not is_lost.wait(0.2):
        assert job.poll() is None, log.read_text()
    nodes.join(f"--num-cpus=1 --temp-dir={nodes.folder}/c")
    assert job.wait(600) == 0, log.read_text()
    assert "A worker was lost" in log.read_text()
    assert json.loads(s3.objects()["run/run.json"])["status"] == "done"
    lines = map(json.loads, s3.objects()["run/history.jsonl"].splitlines())
    epochs = [line["epoch"] for line in lines if line["stage"] == "Epoch"]
    assert epochs == list(range(1, N_EPOCHS + 1))
    for folder in ("ray", "b", "c"):
        assert list(nodes.folder.glob(f"{folder}/*/runtime_resources/working_dir_files/*/raymiml"))

    def predicting():
        return nodes.workers("ray::_run_chunk")

    is_lost = lose_once(s3, predicting, lambda: kill(predicting()))
    assert nodes.submit(f"predict {run} {pictures} -o {output}", log).wait(600) == 0, (
        log.read_text()
    )
    assert is_lost.is_set()
    model, table = load_model(s3.uri("run")), pd.read_csv(io.BytesIO(s3.objects()["predicted.csv"]))
    scores = table[[f"p_{name}" for name in model.label_names_]]
    np.testing.assert_allclose(scores, model.predict_proba(local), atol=1e-4)
    assert not [request for request in s3.log if request.status == 403 or request.action == "COPY"]
