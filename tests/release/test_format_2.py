"""format-2/ holds models of generated data, their outputs, and runs. Never write it again.

Its runs are as they were written, but for their paths, which were made relative.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from raymiml import evaluate, load_model, read_dataset, run
from tests.helpers import cli, read_json

STORED = Path(__file__).with_name("format-2")
EXPECTED = read_json(STORED / "expected.json")
RUNS = ["train", "train-classes", "train-trusted", "train-guessed", "tune", "compare", "audit"]

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_predicts_as_it_did(name):
    model, expected = load_model(STORED / f"{name}.safetensors"), EXPECTED[name]
    labels = {"labels": model.label_names_} if "vectors" in expected["file"] else {}
    data = read_dataset(STORED / expected["file"], **expected["reading"], **labels)[:8]
    assert model.predict(data).tolist() == expected["predict"]
    assert model.with_threshold("f1_macro").predict(data).tolist() == expected["f1_macro"]
    np.testing.assert_allclose(model.predict_proba(data), expected["predict_proba"], atol=1e-3)
    if data.kind != "vectors":
        # The instances keep their order. The best now has its bag's probability.
        found, stored = model.predict_instances(data)[1], np.array(expected["predict_instances"])
        np.testing.assert_allclose(found.max(axis=0), expected["predict_proba"][1], atol=1e-3)
        in_order = np.take_along_axis(stored, np.argsort(found, axis=0), axis=0)
        assert np.diff(in_order, axis=0).min(initial=0) > -1e-3


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_and_counts_as_finished(name, tmp_path):
    for part in ("format-1", "format-2"):
        shutil.copytree(STORED.with_name(part), tmp_path / part)
    folder = tmp_path / "format-2" / name

    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before = contents()
    assert run(folder / "job.yaml", folder, resume=True) == read_json(folder / "metrics.json")
    cli(name.partition("-")[0], "--job", folder / "job.yaml", "-o", folder, "--resume")
    assert contents() == before


def test_a_stored_run_on_classes_still_names_one():
    model, data = load_model(STORED / "train-classes"), read_dataset(STORED / "classes.csv")
    assert (model.predict(data).sum(axis=1) == 1).all()
    assert evaluate(model, data)["class_accuracy"] > 0.6
