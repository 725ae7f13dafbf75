"""The ONNX export gives what the model gives."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from raymiml import IMIMLC, CoASL, load_model, read_dataset
from raymiml.core.errors import InputError
from tests.helpers import (
    ROOT,
    TINY,
    cli,
    refused,
    separable_bags,
    separable_vectors,
    write_pictures,
)


def check(model, file, X, inputs):
    """Run the export on each of `inputs`, which together are `X`, and give its metadata."""
    session = onnxruntime.InferenceSession(file)
    [name] = [each.name for each in session.get_inputs()]
    outputs = [session.run(["probabilities", "decisions"], {name: own}) for own in inputs]
    probabilities, decisions = map(np.concatenate, zip(*outputs, strict=True))
    np.testing.assert_allclose(probabilities, model.predict_proba(X), rtol=0, atol=1e-4)
    np.testing.assert_array_equal(decisions, model.predict(X))
    assert 0 < decisions.mean() < 1
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["label_names"]) == model.label_names_
    return metadata


@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float32), (1.7e9, np.float64)])
def test_vectors_with_outliers_a_constant_and_an_offset(offset, dtype, tmp_path):
    data = separable_vectors()
    data.X[:3, 0], data.X[:, 1], data.X[:, 2] = (-9999, -5000, 7000), 3, data.X[:, 2] + offset
    model = CoASL(n_epochs=10, exclusive=False, random_state=0).fit(data)
    model.save(tmp_path / "m.ONNX")
    X = data.X.astype(dtype)
    X[10:15, 0], X[20, 1], X[21, 3] = (-1e9, 6000, 900, 200, -80), 50, 1e6
    metadata = check(model, tmp_path / "m.ONNX", X, [X[:1], X[1:]])
    assert json.loads(metadata["feature_names"]) == data.feature_names
    assert str(ROOT).encode() not in (tmp_path / "m.ONNX").read_bytes()


def test_bags_of_any_size_with_the_threshold_of_the_command(tmp_path):
    data = separable_bags()
    CoASL(n_epochs=10, blend=False, random_state=0).fit(data).save(file := tmp_path / "model")
    cli("export", file, "-o", tmp_path / "m.onnx", "--threshold", "0.9")
    bags = [*data.X[:20], data.X[0][:1], data.X[0][:0], np.concatenate(data.X)]
    bags = [bag.astype(np.float32) for bag in bags]
    with pytest.warns(UserWarning, match="far larger"):
        check(load_model(file).with_threshold(0.9), tmp_path / "m.onnx", bags, bags)


def test_exclusive_classes(tmp_path):
    data = separable_vectors()
    data = replace(data, Y=np.eye(4)[data.Y.argmax(axis=1)])
    model = CoASL(n_epochs=5, blend=False, exclusive=True, threshold="f1_macro", random_state=0)
    model.fit(data).save(tmp_path / "m.onnx")
    check(model, tmp_path / "m.onnx", data.X, [data.X.astype(np.float32)])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_pictures_prepared_as_the_manual_says(is_frozen, tmp_path):
    data = read_dataset(write_pictures(tmp_path))
    model = CoASL(**TINY, freeze_backbone=is_frozen, pixel_range=[5, 9], random_state=0).fit(data)
    model.save(tmp_path / "m.onnx")
    pictures = [Image.open(path).convert("RGB").resize((16, 16), Image.BILINEAR) for path in data.X]
    pixels = np.stack(pictures)
    metadata = check(model, tmp_path / "m.onnx", data, [pixels[:1], pixels[1:]])
    assert metadata["image_size"] == "16"
    assert json.loads(metadata["pixel_range"]) == {"integer": [[5, 9]], "float": [[5, 9]]}


def test_a_model_of_the_first_release(tmp_path):
    stored = ROOT / "tests/release/format-1"
    (model := load_model(stored / "coasl-vectors.safetensors")).save(tmp_path / "m.onnx")
    X = read_dataset(stored / "vectors.csv", labels=model.label_names_).X.astype(np.float32)
    check(model, tmp_path / "m.onnx", X, [X])


def test_other_models_have_no_export_and_nothing_is_written(tmp_path):
    (model := IMIMLC("paper").fit(separable_bags())).save(tmp_path / "model")
    with pytest.raises(InputError, match="no ONNX export"):
        model.save(tmp_path / "m.onnx")
    assert "no ONNX export" in refused("export", tmp_path / "model", "-o", tmp_path / "m.onnx")
    assert "ends in .onnx" in refused("export", tmp_path / "model", "-o", tmp_path / "model")
    assert [file.name for file in tmp_path.iterdir()] == ["model"]
