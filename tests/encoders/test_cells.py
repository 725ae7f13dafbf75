"""A picture is a bag of cells, which say where its labels are."""

import csv
import gc
import json
import pickle
import tracemalloc

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from raymiml import IMIMLC, CoASL, load_model, read_dataset, run
from raymiml.core.errors import InputError
from raymiml.encoders import cells
from raymiml.encoders.base import Encoded
from raymiml.encoders.picture_encoder import _shares_of_cells
from raymiml.estimators import onnx_export
from raymiml.estimators.base import fitted_model
from tests.helpers import cli, refused

SIDES = ("left", "top", "right", "bottom")


@pytest.fixture(scope="module")
def trained(dinov2, squares, tmp_path_factory):
    job = {
        "ray": "off",
        "data": {"train": squares[0]},
        "model": {"encoder": dinov2, "n_epochs": 60},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        run(job, folder := tmp_path_factory.mktemp("run") / "run")
    return folder


def rows(file):
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def share_found(instances, boxes):
    """How often a label's best cell lies in its block."""
    hits = []
    for (name, label), (left, top, right, bottom) in boxes.items():
        best = max((r for r in instances if r["id"] == name), key=lambda r: float(r[f"p_{label}"]))
        own = [int(best[side]) for side in SIDES]
        hits.append(left <= own[0] < own[2] <= right and top <= own[1] < own[3] <= bottom)
    return np.mean(hits)


def test_the_best_cell_lies_on_the_label(trained, squares, tmp_path):
    cli(
        "predict",
        trained,
        squares[0],
        "-o",
        tmp_path / "p.csv",
        "--explain",
        "--instances",
        tmp_path / "i.csv",
    )
    instances = rows(tmp_path / "i.csv")
    assert len(instances) == 64 * 64
    assert [instances[63][key] for key in ("instance", *SIDES)] == ["64", "84", "56", "96", "64"]
    assert share_found(instances, squares[1]) > 0.9
    for key in rows(tmp_path / "p.explained.csv")[:5]:
        left, _, right, _ = squares[1][key["id"], key["label"]]
        assert key["rank"] != "1" or left <= int(key["left"]) < right
    model, data = load_model(trained), read_dataset(squares[0])[:4]
    assert {own.shape for own in [*model.explain(data), *model.predict_instances(data)]} == {
        (64, 2)
    }
    best = np.array(model.predict_instances(data)).max(axis=1)
    np.testing.assert_allclose(best, model.predict_proba(data), atol=0.1)
    assert "no events" in refused(
        "predict", trained, squares[0], "-o", tmp_path / "p.csv", "--events", tmp_path / "e.csv"
    )


def test_imimlc_takes_pictures(dinov2, squares, tmp_path):
    options = ["--method", "imimlc", "--ray", "off", "--set", f"model.encoder={dinov2}"]
    cli("train", squares[0], "-o", tmp_path / "run", *options)
    cli(
        "predict",
        tmp_path / "run",
        squares[0],
        "-o",
        tmp_path / "p.csv",
        "--instances",
        tmp_path / "i.csv",
    )
    assert share_found(rows(tmp_path / "i.csv"), squares[1]) > 0.9
    assert load_model(tmp_path / "run").score(read_dataset(squares[0])) > 0.9


def test_a_convolutional_encoder_has_no_cells(squares):
    data = read_dataset(squares[0])
    model = IMIMLC("paper", encoder="test_resnet", pretrained=False, image_size=32).fit(data)
    assert model.predict(data).shape == (64, 2)
    with pytest.raises(InputError, match="sees each picture as a whole"):
        model.explain(data)


def test_shards_keep_the_cells_and_their_boxes(dinov2, squares, tmp_path):
    cli("embed", squares[0], "-o", tmp_path / "shards", "--set", f"model.encoder={dinov2}")
    model = CoASL(n_epochs=60, blend=False, random_state=0).fit(read_dataset(tmp_path / "shards"))
    model.save(tmp_path / "model")
    cli(
        "predict",
        tmp_path / "model",
        tmp_path / "shards",
        "-o",
        tmp_path / "p.csv",
        "--instances",
        tmp_path / "i.csv",
    )
    with pytest.raises(InputError, match='bag "1" has 64 instances'):
        model.predict([np.ones((64, 16)), np.ones((66, 16))])
    assert len(instances := rows(tmp_path / "i.csv")) == 64 * 64
    assert share_found(instances, squares[1]) > 0.9


def test_boxes_are_in_pixels_of_the_upright_picture(trained, tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (1600, 800)).save(tmp_path / "turned.jpg", exif=exif)
    [(_, boxes)] = fitted_model(load_model(trained)).encoder.encode([str(tmp_path / "turned.jpg")])
    assert boxes[[1, -1]].tolist() == [[100, 0, 200, 200], [0, 0, 800, 1600]]


def test_a_cell_takes_its_share_of_each_patch():
    shares = _shares_of_cells(2, 3).reshape(4, 3, 3)
    np.testing.assert_allclose(9 * shares[1], [[0, 2, 4], [0, 1, 2], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("is_large", [False, True])
def test_the_export_gives_the_same_probabilities(is_large, trained, squares, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(onnx_export, "_MAX_BYTES_IN_ONE_FILE", 1000)
        cli("export", trained, "-o", tmp_path / "m.onnx")
    cli("export", trained, "-o", tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").exists() == is_large
    files = read_dataset(squares[0]).X[:5]
    pixels = np.stack([Image.open(f).resize((32, 32), Image.Resampling.BILINEAR) for f in files])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    [probabilities] = session.run(["probabilities"], {"pictures": pixels})
    np.testing.assert_allclose(probabilities, load_model(trained).predict_proba(files), atol=1e-3)


def test_the_server_predicts_alike_and_caches_no_upload(trained, squares, tmp_path, monkeypatch):
    from raymiml.serving.samples import CheckedRequest
    from raymiml.serving.service import PredictionService

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = squares[0].parent / "1.png"
    [answer] = PredictionService(str(trained), None).predict(
        [CheckedRequest([file.read_bytes()], 0)]
    )
    assert not [own for own in tmp_path.rglob("*") if own.is_file()]
    [prediction] = json.loads(answer.body)["predictions"]
    expected = load_model(trained).predict_proba([file])[0]
    assert [*prediction["probabilities"].values()] == pytest.approx(expected, abs=1e-5)


def test_reports_draw_heat_maps(trained, dinov2, squares, tmp_path):
    assert (trained / "report.html").read_text().count("Where red scores highest") > 1
    model = {"encoder": dinov2, "n_epochs": 5}
    run({"task": "audit", "ray": "off", "data": {"train": squares[0]}, "model": model}, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count('<img class="heat"') == page.count('<div class="picture">') > 20


def test_trusted_labels_an_aim_a_sweep_and_a_comparison_work_on_cells(dinov2, squares, tmp_path):
    data, model = read_dataset(squares[0]), {"encoder": dinov2, "n_epochs": 3}
    trusted = np.where(np.arange(64)[:, None] < 24, data.Y, np.nan)
    aimed = CoASL(**model, threshold={"recall": 0.9}, random_state=0).fit(data, trusted=trusted)
    assert fitted_model(aimed).rule.held_out.entries.n_entries.sum() > 100
    job = {"ray": "off", "data": {"train": squares[0]}, "model": model}
    run(job | {"task": "tune", "search": {"n_trials": 2}}, tmp_path / "tune")
    assert fitted_model(load_model(tmp_path / "tune")).n_cells == 64
    run(job | {"task": "compare", "split": {"n_folds": 2}}, tmp_path / "compare")
    assert "coasl_paper" in (tmp_path / "compare/report.html").read_text()


def test_the_cells_leave_memory_and_travel_by_value():
    rng = np.random.default_rng(0)
    bag, boxes = rng.random((65, 384)).astype(np.float16), np.zeros((65, 4), np.int32)
    gc.collect()
    tracemalloc.start()
    kept = dict(cells.spooled((n, Encoded(bag + n % 2, boxes)) for n in range(2000)))
    n_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert n_bytes < 2000 * bag.nbytes / 20
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kept[1999])).features, bag + 1)
