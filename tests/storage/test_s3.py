"""Data, runs and models on an S3-compatible server on loopback."""

import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from raymiml import load_model, run
from raymiml.core import progress
from raymiml.storage.location import Location
from tests.helpers import TINY, cli, free_port, write_pictures


@pytest.fixture
def s3(monkeypatch):
    """Gives the URI of a name in a new bucket."""
    port = free_port()
    keys = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in keys.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    options = {"scheme": "http", "endpoint_override": f"127.0.0.1:{port}", "region": "us-east-1"}
    fs.S3FileSystem(**options, allow_bucket_creation=True).create_dir(f"bucket{port}")
    query = "&".join(f"{name}={value}" for name, value in options.items())
    yield lambda name: f"s3://bucket{port}/{name}?{query}"
    server.stop()


def test_a_run_is_written_resumed_and_loaded_there(s3, tmp_path):
    for file in write_pictures(tmp_path / "my pictures", 24).parent.iterdir():
        Location.of(s3(f"my pictures/{file.name}")).write(file.read_bytes())
    job = {"data": {"train": s3("my pictures/list.csv")}, "model": TINY | {"n_epochs": 3}}
    epochs = []

    def interrupt_once(stage):
        if stage.name == "Epoch":
            epochs.append(stage.seconds)
            if len(epochs) == 1:
                raise KeyboardInterrupt

    with progress.listening(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            run(job, s3("run"))
        with pytest.raises(ValueError, match="not empty"):
            run(job, s3("run"))
        scores = run(job, s3("run"), resume=True)
    assert epochs[0] == epochs[1], "the first epoch should come from the checkpoint"

    local = job | {"data": {"train": tmp_path / "my pictures/list.csv"}}
    assert run(local, tmp_path / "run") == scores
    assert (
        Location.of(s3("run/model.safetensors")).read_bytes()
        == (tmp_path / "run/model.safetensors").read_bytes()
    )
    assert load_model(s3("run")).label_names_ == ["red", "green", "blue"]
    cli("predict", s3("run"), s3("my pictures"), "-o", s3("out.csv"))
    assert len(Location.of(s3("out.csv")).read_bytes().splitlines()) == 25


def test_a_sweep_is_resumed_there(s3, bag_file):
    job = {"data": {"train": bag_file}, "search": {"space": {"k": [2, 3]}}, "ray": "off"}
    seconds = []

    def interrupt_once(stage):
        if stage.name == "Trial":
            seconds.append(stage.seconds)
            if len(seconds) == 1:
                raise KeyboardInterrupt

    with progress.listening(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            run(job, s3("run"))
        assert run(job, s3("run"), resume=True)["test"]["f1_micro"] > 0.8
    assert seconds[0] == seconds[1] != seconds[2]
