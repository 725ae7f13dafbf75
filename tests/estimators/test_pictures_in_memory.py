"""Picture models take PIL images, arrays and bytes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from raymiml import CoASL, read_dataset
from raymiml.core.errors import InputError
from tests.helpers import TINY, write_pictures

FORMS = {
    "images": lambda paths: map(Image.open, paths),
    "bytes": lambda paths: [Path(path).read_bytes() for path in paths],
    "one array": lambda paths: np.stack([Image.open(path) for path in paths]),
    "floats": lambda paths: [np.array(Image.open(path)) / 255 for path in paths],
    "tensor": lambda paths: torch.tensor(FORMS["one array"](paths)).permute(0, 3, 1, 2),
    "mixed": lambda paths: [paths[0], *map(Image.open, paths[1:])],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return read_dataset(write_pictures(tmp_path_factory.mktemp("pictures")))


@pytest.fixture(scope="module")
def model(data):
    return CoASL(**TINY, random_state=0).fit(data)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_the_files_give(form, model, data):
    expected = model.predict_proba(data.X[:5])
    np.testing.assert_array_equal(model.predict_proba(FORMS[form](data.X[:5])), expected)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_an_image_is_seen_as_its_file_is_in_any_mode_and_orientation(mode, model, data, tmp_path):
    (exif := Image.Exif())[274] = 1 if mode == "CMYK" else 6
    picture = Image.open(data.X[1]).convert("L" if mode == "I;16" else mode).convert(mode)
    picture = picture.point(lambda value: 257 * value) if mode == "I;16" else picture
    picture.save(file := tmp_path / ("a.tif" if mode == "CMYK" else "a.png"), exif=exif)
    expected = model.predict_proba([file])
    np.testing.assert_array_equal(model.predict_proba([Image.open(file)]), expected)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_training_on_arrays_gives_the_model_of_the_files(is_frozen, data):
    model = CoASL(**TINY | {"n_epochs": 2}, freeze_backbone=is_frozen, random_state=0)
    expected = model.fit(data).predict_proba(data)
    model.fit(FORMS["one array"](data.X), data.Y)
    np.testing.assert_array_equal(model.predict_proba(data), expected)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros((20, 24, 3), np.uint8), "single picture"),
        (Image.new("RGB", (4, 4)), "single picture"),
        ([np.full((20, 24, 3), -1.5)], "a picture has values from -1.5"),
        ([np.zeros((20, 24, 3)), np.zeros((20, 24, 7))], "picture 2 is an array"),
        ([b"text"], "not a picture"),
    ],
)
def test_what_is_no_list_of_pictures_is_refused(X, message, model):
    with pytest.raises(InputError, match=message):
        model.predict(X)
