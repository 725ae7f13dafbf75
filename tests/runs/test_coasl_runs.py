import csv
import subprocess
import sys
import time

import pytest
import yaml

from raymiml import run
from raymiml.config.job import load_job
from tests.helpers import (
    TINY,
    cli,
    history,
    read_json,
    refused,
    separable_vectors,
    write_native,
    write_pictures,
)


def epochs(folder):
    return [line | {"seconds": 0} for line in history(folder) if line["stage"] == "Epoch"]


def test_a_killed_run_resumes_to_the_model_of_an_undisturbed_one(tmp_path):
    data = write_native(tmp_path / "data.parquet", separable_vectors(n_bags=300))
    job = {"data": {"train": str(data)}, "noise": {"rate": 0.5}, "model": {"n_epochs": 60}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    arguments = ["train", "--job", tmp_path / "job.yaml", "-o", tmp_path / "killed"]
    with subprocess.Popen([sys.executable, "-m", "raymiml", *arguments]) as process:
        while not (tmp_path / "killed/ray/checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.1)
        process.kill()
    assert read_json(tmp_path / "killed/run.json")["status"] == "running"
    assert "noise.rate was 0.5" in refused(*arguments, "--resume", "--set", "noise.rate=0.4")
    assert "Going on after epoch" in cli(*arguments, "--resume").stderr

    run(job, tmp_path / "whole")
    models = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("killed", "whole")]
    assert models[0] == models[1]
    assert epochs(tmp_path / "killed") == epochs(tmp_path / "whole")
    expected = {"loss", "forget_rate", "map", "map_peer1", "map_peer2", "purity"}
    assert expected < epochs(tmp_path / "whole")[-1].keys()


def test_from_a_list_of_pictures_to_predictions_for_a_folder(tmp_path):
    settings = [f"--set=model.{key}={value}" for key, value in TINY.items()]
    cli("train", write_pictures(tmp_path / "old", 120), "-o", tmp_path / "run", *settings)
    listed = write_pictures(tmp_path / "new", 10, seed=1)
    cli("predict", tmp_path / "run", tmp_path / "new", "-o", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as predicted, listed.open() as true:
        pairs = list(zip(csv.DictReader(predicted), csv.DictReader(true), strict=True))
    assert all(ours["id"] == row["path"] for ours, row in pairs)
    assert sum(("red" in ours["labels"]) == (row["red"] == "1") for ours, row in pairs) >= 9


@pytest.mark.parametrize(
    ("change", "message"), [("model.backbone=resnett", "Did you mean"), ("seed=0", "5.png")]
)
def test_a_bad_backbone_or_picture_is_refused_before_a_run_is_made(change, message, tmp_path):
    listed = write_pictures(tmp_path)
    (tmp_path / "5.png").unlink()
    settings = ["--set=model.pretrained=no", "--set=model.backbone=test_resnet", f"--set={change}"]
    assert message in refused("train", listed, "-o", tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


def test_a_weights_file_is_found_beside_the_job(tmp_path):
    (tmp_path / "job.yaml").write_text("model: {pretrained: w.pth}")
    assert load_job(tmp_path / "job.yaml").model["pretrained"] == str(tmp_path / "w.pth")
