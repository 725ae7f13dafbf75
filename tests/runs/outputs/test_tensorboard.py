"""TensorBoard's own reader shows a run's curves and a sweep's trials."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from raymiml import run
from tests.helpers import history, read_json, trials


def read(folder):
    return EventAccumulator(str(folder)).Reload()


def points(events, tag):
    return {event.step: event.value for event in events.Scalars(tag)}


def test_a_run_has_its_curves_once_also_after_a_resume(bag_file, tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.runs.outputs.tracking._SECONDS_BETWEEN_FILES", 0)
    job = {"data": {"train": bag_file}, "model": {"method": "coasl", "n_epochs": 4, "blend": False}}
    scores = run(job, folder := tmp_path / "run")
    (folder / "model.safetensors").unlink()
    run(job, folder, resume=True)
    events, epochs = read(folder / "tensorboard"), [e for e in history(folder) if "epoch" in e]
    assert [event.step for event in events.Scalars("epoch/loss")] == [1, 2, 3, 4]
    for key in ("loss", "map"):
        assert points(events, f"epoch/{key}") == pytest.approx({e["epoch"]: e[key] for e in epochs})
    assert points(events, "test/map") == pytest.approx({0: scores["test"]["map"]})


def test_a_sweep_has_each_trials_settings_and_scores(bag_file, tmp_path):
    search = {"space": {"base_cost": [0.01, 10], "threshold": ["hamming"]}}
    job = {
        "data": {"train": bag_file},
        "model": {"recipe": "paper"},
        "search": search,
        "ray": "off",
    }
    run(job, folder := tmp_path / "run")
    expected = {row["trial"]: row["f1_micro"] for row in trials(folder)}
    assert points(read(folder / "tensorboard"), "sweep/f1_micro") == pytest.approx(expected)
    for row in trials(folder):
        events = read(folder / f"tensorboard/trial-{row['trial']:04}")
        assert points(events, "trial/map") == pytest.approx({0: row["map"]})
        content = events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
        settings = HParamsPluginData.FromString(content).session_start_info.hparams
        assert settings["base_cost"].number_value == row["base_cost"]
        assert settings["threshold"].string_value == row["threshold"]


def test_a_run_goes_on_if_its_events_cannot_be_written(bag_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("raymiml.runs.outputs.tracking.FOLDER_NAME", "job.yaml/events")
    run({"data": {"train": bag_file}, "model": {"recipe": "paper"}}, tmp_path / "run")
    assert read_json(tmp_path / "run/run.json")["status"] == "done"
    assert "events could not be written" in caplog.text
