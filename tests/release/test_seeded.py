"""The same seed learns what it did, and the model file has the keys of an upgraded stored one."""

import re

import numpy as np
import pytest

from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model
from tests.helpers import read_json
from tests.release.seeded import FITS, RECORD, fitted, outputs

STORED = RECORD.with_name("format-1")
# The fits that have a stored model of the same form.
STORED_AS = {
    "auto": "imimlc-auto",
    "auto, low rank": "imimlc-auto-low-rank",
    "paper": "imimlc-paper",
    "entry": "coasl-vectors",
    "entry, bags": "coasl-bags",
    "entry, pictures": "coasl-pictures",
    "entry, frozen": "coasl-frozen",
}
_SETTINGS = ("blend", "encoder", "window", "hop", "band", "pretrained", "exclusive")
_SETTINGS += ("sample_rate", "image_size", "mixed_precision")
LATER_KEYS = {f"parameters.{name}" for name in _SETTINGS}
LATER_KEYS |= {f"{key}.pixel_range" for key in ("parameters", "encoder", "architecture.backbone")}
LATER_KEYS |= {"architecture.n_cells"}
LATER_ARRAYS = ("rule.held_out.", "rule.unlabelled.", "trained_on")


def header_keys(header):
    nested = {key: header_keys(value) for key, value in header.items() if isinstance(value, dict)}
    return {*header, *(f"{key}.{inner}" for key, keys in nested.items() for inner in keys)}


def file_keys(path):
    """The keys, and the arrays' names and types, as read today. Names in a backbone are timm's."""
    header, stored = read_model(Location.of(path))
    names = [name for name in stored if not name.startswith(LATER_ARRAYS)]
    arrays = {(re.sub(r"(encoder|body)\..*", r"\1", name), stored[name].dtype) for name in names}
    return header_keys(header) - LATER_KEYS, arrays


@pytest.mark.parametrize("name", FITS)
def test_a_seeded_fit_gives_the_recorded_outputs_and_the_released_keys(name, tmp_path):
    model, data = fitted(name)
    for method, values in outputs(model, data).items():
        np.testing.assert_allclose(values, read_json(RECORD)[name][method], 2e-3, 2e-3)
    if name in STORED_AS:
        model.save(tmp_path / "model")
        assert file_keys(tmp_path / "model") == file_keys(STORED / f"{STORED_AS[name]}.safetensors")
