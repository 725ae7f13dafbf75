import pytest

from raymiml import IMIMLC, CoASL, Resources, read_dataset
from raymiml.core import progress
from tests import media
from tests.encoders import networks
from tests.helpers import cli

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_two_nodes")]


def test_workers_encode_recordings_to_the_same_model_and_events(tmp_path, monkeypatch):
    data, stages = read_dataset(media.write_recordings(tmp_path / "clips")), {}
    for name, resources in {"here": None, "ray": Resources(2)}.items():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{name}"))
        model = IMIMLC("paper", **media.SOUND, random_state=0, resources=resources)
        with progress.listening(lambda stage: stages.update({stage.name: stage})):
            probabilities = model.fit(data).predict_proba(data[:4])
        stages[name] = probabilities
    assert stages["Encoding"].details["tasks_by_node"]
    assert stages["ray"] == pytest.approx(stages["here"], abs=1e-3)
    model.save(tmp_path / "model")
    for where in ("off", "auto"):
        outputs = ["-o", tmp_path / "found.csv", "--events", tmp_path / f"{where}.txt"]
        cli("predict", tmp_path / "model", tmp_path / "clips", *outputs, "--ray", where)
    times = [
        [line.rpartition("\t")[0] for line in (tmp_path / name).read_text().splitlines()]
        for name in ("off.txt", "auto.txt")
    ]
    assert times[0] == times[1]
    assert len(times[0]) > 20


def test_workers_encode_pictures_and_train_on_their_cells(tmp_path):
    networks.write_picture_model(folder := tmp_path / "dinov2")
    data = read_dataset(networks.write_squares(tmp_path / "squares")[0])
    settings = {"encoder": folder, "n_epochs": 40, "dropout": 0, "blend": False, "random_state": 0}
    on_ray = CoASL(**settings, resources=Resources(2)).fit(data)
    here = CoASL(**settings).fit(data)
    assert on_ray.predict_proba(data) == pytest.approx(here.predict_proba(data), abs=0.02)
