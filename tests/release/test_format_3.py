"""format-3/ holds what `store.py` wrote for version 0.2.0. Never write it again.

Its runs are as they were written, but for their paths, which were made relative.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from raymiml import load_model, read_dataset, run
from tests.helpers import read_json
from tests.release.store import outputs

STORED = Path(__file__).with_name("format-3")
EXPECTED = read_json(STORED / "expected.json")
RUNS = sorted(file.parent.name for file in STORED.glob("*/run.json"))

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_predicts_as_it_did(name):
    expected = EXPECTED[name]
    data = read_dataset(STORED / expected["file"], **expected["reading"])[:8]
    found = outputs(load_model(STORED / f"{name}.safetensors"), data)
    assert found.keys() == expected["outputs"].keys()
    for method, values in expected["outputs"].items():
        np.testing.assert_allclose(found[method], values, atol=2e-3, err_msg=method)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for stored in STORED.parent.glob("format-*"):
        shutil.copytree(stored, folder / stored.name)
    return folder / STORED.name


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_and_counts_as_finished(name, copy):
    folder = copy / name

    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before = contents()
    assert run(folder / "job.yaml", folder, resume=True) == read_json(folder / "metrics.json")
    assert contents() == before
    if name not in ("audit", "compare"):
        assert load_model(folder).label_names_ == list(read_json(folder / "labels.json")["test"])
