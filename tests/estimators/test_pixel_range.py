"""The range of deep pictures is learned in training, and goes wherever the model goes."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from raymiml import CoASL, load_model, read_dataset, run
from raymiml.core.errors import InputError
from raymiml.runs import cross_validation
from raymiml.serving.service import PredictionService
from tests.helpers import TINY, cli, refused

LOW, HIGH = 7000, 7255
SETTINGS = TINY | {"n_epochs": 2, "blend": False, "random_state": 0}
GREYS = np.random.default_rng(0).integers(0, 256, (20, 16, 16), dtype=np.uint8)
GREYS[:, :4, :4], GREYS[:, -4:, -4:] = 0, 255
Y = np.arange(20)[:, None] % 2


def write(folder, frames):
    folder.mkdir()
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.png")
    rows = (f"{number}.png,{Y[number, 0]}" for number in range(len(frames)))
    (folder / "list.csv").write_text("\n".join(["path,warm", *rows]))
    return read_dataset(folder / "list.csv")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_model_sees_deep_pictures_as_their_8_bit_twins(is_frozen, tmp_path):
    frames = GREYS + np.uint16(LOW)
    deep, twins = write(tmp_path / "deep", frames), write(tmp_path / "twins", GREYS)
    settings = SETTINGS | {"freeze_backbone": is_frozen}
    expected = CoASL(**settings).fit(twins).predict_proba(twins)
    CoASL(**settings).fit(deep).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert model._model.encoder_config["pixel_range"] == {"integer": [[LOW, HIGH]]}
    for X in (deep, frames[..., None], list(map(Image.fromarray, frames)), twins):
        np.testing.assert_array_equal(model.predict_proba(X), expected)

    service = PredictionService(str(tmp_path / "model"), None)

    async def predict(request):
        return service.predict([request])[0]

    answer = TestClient(service.build_app(predict)).post(
        "/predict", content=Path(deep.X[0]).read_bytes(), headers={"content-type": "image/png"}
    )
    served = answer.json()["predictions"][0]["probabilities"]["warm"]
    assert served == pytest.approx(expected[0, 0], abs=1e-5)


def test_only_training_pictures_set_the_range_and_the_cache_knows_it(tmp_path):
    frames = GREYS + np.uint16(LOW)
    train, hot = write(tmp_path / "train", frames), write(tmp_path / "hot", frames[:6] + 5000)
    settings = SETTINGS | {"freeze_backbone": True}
    learned = CoASL(**settings).fit(train, validation=hot)
    assert learned._model.encoder_config["pixel_range"] == {"integer": [[LOW, HIGH]]}
    given = CoASL(**settings, pixel_range=(LOW, 9000)).fit(train, validation=hot)
    assert given._model.encoder.key != learned._model.encoder.key
    with pytest.raises(InputError, match="a low value and then a higher one"):
        CoASL(**settings, pixel_range=(9, 9)).fit(train)


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize(("pixel_range", "n_ranges"), [("auto", 2), ([LOW, HIGH], 1)])
def test_a_fold_s_range_is_not_set_by_the_pictures_that_it_holds_out(
    pixel_range, n_ranges, tmp_path, monkeypatch
):
    frames = GREYS + np.uint16(LOW)
    frames[0] += 5000
    write(tmp_path / "deep", frames)
    encoders, keys, fit = {}, {}, cross_validation._fit_and_predict
    encode = cross_validation.encode_to_fit

    def watched_encoding(encoder, *arguments):
        assert encoder.key not in encoders
        encoders[encoder.key] = encoder
        return encode(encoder, *arguments)

    def watched_fit(inputs, item):
        keys[0 in item[1].train] = inputs[item[0]][1].origin.encoder_key
        return fit(inputs, item)

    monkeypatch.setattr(cross_validation, "encode_to_fit", watched_encoding)
    monkeypatch.setattr(cross_validation, "_fit_and_predict", watched_fit)
    model = TINY | {"n_epochs": 1, "freeze_backbone": True, "pixel_range": pixel_range}
    data = {"train": tmp_path / "deep/list.csv"}
    run({"task": "audit", "ray": "off", "data": data, "model": model}, tmp_path / "run")
    assert encoders[keys[False]].config["pixel_range"]["integer"] == [[LOW, HIGH]]
    assert len(set(keys.values())) == n_ranges


def test_shards_with_another_range_are_refused_with_the_one_to_give(tmp_path):
    write(tmp_path / "old", GREYS + np.uint16(LOW))
    write(tmp_path / "new", GREYS[:4] + np.uint16(LOW + 9))
    flags = ["--ray", "off", *(f"--set=model.{key}={value}" for key, value in TINY.items())]
    for name in ("old", "new"):
        cli("embed", tmp_path / name / "list.csv", "-o", tmp_path / f"{name}-shards", *flags)
    CoASL(n_epochs=1, blend=False).fit(read_dataset(tmp_path / "old-shards")).save(tmp_path / "m")
    message = refused("predict", tmp_path / "m", tmp_path / "new-shards", "-o", tmp_path / "p.csv")
    wanted = re.search(r"and not (\{.*?\})", " ".join(message.split()))[1]
    assert ast.literal_eval(wanted) == {"integer": [[LOW, HIGH]]}
    flags += [f"--set=model.pixel_range={wanted}"]
    cli("embed", tmp_path / "new/list.csv", "-o", tmp_path / "again", *flags)
    assert load_model(tmp_path / "m").predict(read_dataset(tmp_path / "again")).shape == (4, 1)
