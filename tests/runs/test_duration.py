"""A run on a laptop: its estimate, its progress, and the backbone that it freezes."""

import re
import threading

import pytest
import yaml

from raymiml.cli.reporter import ConsoleReporter
from raymiml.coasl.inference import InferenceNetwork
from raymiml.config.job import load_job
from raymiml.core import progress
from raymiml.core.errors import format_duration
from raymiml.data.dataset import LabeledData
from raymiml.encoders import timm_networks
from raymiml.runs.duration import should_freeze
from tests.helpers import cli, write_pictures

SMALL = [f"--set=model.{s}" for s in ("backbone=test_resnet", "image_size=16", "n_epochs=2")]


@pytest.mark.parametrize(
    ("n_pictures", "job", "has_gpu", "expected"),
    [
        (2000, {}, False, True),
        (100, {}, False, False),
        (2000, {}, True, False),
        (2000, {"model": {"pretrained": False}}, False, False),
        (2000, {"model": {"image_size": 32}}, False, False),
        (2000, {"resources": {"gpus_per_worker": 1}}, False, False),
    ],
)
def test_only_hours_of_fine_tuning_on_cpus_are_frozen(
    n_pictures, job, has_gpu, expected, monkeypatch
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    data = LabeledData(["a.jpg"] * n_pictures, [[1]] * n_pictures)
    job = job | {"model": {"backbone": "resnet50"} | job.get("model", {})}
    assert should_freeze(load_job(job).resolve("pictures"), data, 1) == expected


def test_a_frozen_backbone_is_announced_recorded_resumed_and_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(timm_networks, "_download", timm_networks.build)
    monkeypatch.setattr("raymiml.runs.duration._MAX_LAPTOP_SECONDS", 0)
    monkeypatch.setattr("raymiml.runs.duration._LONG_SECONDS", 0)
    command = ["train", listed := write_pictures(tmp_path / "pictures"), *SMALL, "-o"]
    log = cli(*command, run := tmp_path / "run").stderr
    assert re.search(
        r"(?s)backbone is frozen.*should take about.*Epoch 1 of 2: .*Epoch 2 of 2", log
    )
    assert yaml.safe_load((run / "job.yaml").read_text())["model"]["freeze_backbone"] is True
    assert "is frozen" not in cli(*command, tmp_path / "b", "--set=model.freeze_backbone=no").stderr

    monkeypatch.setattr("raymiml.runs.duration._MAX_LAPTOP_SECONDS", 3600)
    assert "already finished" in cli(*command, run, "--resume").stderr
    shapes, outputs = [], InferenceNetwork.outputs
    spy = lambda network, X: shapes.append(network.config.backbone) or outputs(network, X)  # noqa: E731
    monkeypatch.setattr(InferenceNetwork, "outputs", spy)
    cli("evaluate", run, listed)
    cli("train", "--job", run / "job.yaml", "-o", tmp_path / "again")
    assert set(map(bool, shapes)) == {False}


def test_a_log_hears_of_a_step_that_takes_long(monkeypatch):
    monkeypatch.setattr("raymiml.cli.reporter._LOG_EVERY_SECONDS", 0.01)
    reporter, lines, has_spoken = ConsoleReporter(), [], threading.Event()
    with reporter.attached(), progress.stage("Training", total=200, n_epochs=20) as stage:
        stage.advance(25)
        reporter.print_message = lambda line, *_: lines.append(line) or has_spoken.set()
        assert has_spoken.wait(60)
    assert lines[0] == "Training, epoch 3 of 20: step 25 of 200"


def test_durations_are_rounded():
    shown = [format_duration(seconds) for seconds in (0.2, 43, 100, 4000, 7000, 400_000)]
    assert shown == ["1 second", "45 seconds", "2 minutes", "65 minutes", "2 hours", "5 days"]
