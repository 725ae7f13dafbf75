"""A history that cannot be written ends no training."""

import pytest

from raymiml import load_model, run
from raymiml.core.errors import InputError
from raymiml.storage.location import Location
from tests.helpers import history, separable_vectors, write_native


@pytest.mark.parametrize("error", [OSError, InputError])
def test_training_goes_on_and_a_later_write_holds_every_epoch(error, tmp_path, monkeypatch, caplog):
    def write(file, content, original=Location.write):
        if file.name == "history.jsonl" and content.count('"Epoch"') in (1, 2):
            raise error("Slow down")
        original(file, content)

    monkeypatch.setattr(Location, "write", write)
    data = {"train": write_native(tmp_path / "data.parquet", separable_vectors())}
    run({"data": data, "model": {"n_epochs": 3}, "ray": "off"}, folder := tmp_path / "run")
    assert caplog.text.count("history.jsonl could not be written") == 1
    assert [line["epoch"] for line in history(folder) if line["stage"] == "Epoch"] == [1, 2, 3]
    assert len(load_model(folder).label_names_) == 4
