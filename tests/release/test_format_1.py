"""format-1/ holds models of generated data, their outputs, and runs. Never write it again."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from raymiml import evaluate, load_model, read_dataset, run
from tests.helpers import cli, read_json, refused

STORED = Path(__file__).with_name("format-1")
MODELS = {
    "imimlc-auto": "bags.csv",
    "imimlc-auto-low-rank": "bags.csv",
    "imimlc-paper": "bags.csv",
    "coasl-bags": "bags.csv",
    "coasl-vectors": "vectors.csv",
    "coasl-pictures": "pictures/list.csv",
    "coasl-frozen": "pictures/list.csv",
}


@pytest.mark.parametrize(("name", "file"), MODELS.items())
def test_a_stored_model_predicts_as_it_did(name, file):
    model = load_model(STORED / f"{name}.safetensors")
    data = read_dataset(STORED / file, labels=model.label_names_)[:8]
    expected = read_json(STORED / "expected.json")[name]
    assert model.label_names_ == data.label_names
    assert model.predict(data).tolist() == expected["predict"]
    for method in ("decision_function", "predict_proba"):
        np.testing.assert_allclose(getattr(model, method)(data), expected[method], 1e-3, 1e-3)
    if data.kind == "bags":
        np.testing.assert_allclose(model.explain(data)[0], expected["explain"], atol=1e-3)


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_a_stored_run_opens_and_counts_as_finished(task, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy") / task
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert run(folder / "job.yaml", folder, resume=True) == read_json(folder / "metrics.json")
    cli(task, "--job", folder / "job.yaml", "-o", folder, "--resume")
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    if task in ("train", "tune"):
        assert load_model(folder).label_names_ == ["owl", "wren", "jay"]
    else:
        assert "`compare` and `audit` do not" in refused("evaluate", folder, STORED / "bags.csv")


def test_a_stored_run_on_pictures_counts_as_finished_and_scores_as_it_did(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy") / "train-pictures"
    before = {file: file.read_bytes() for file in folder.iterdir()}
    stored = read_json(folder / "metrics.json")
    assert run(folder / "job.yaml", folder, resume=True) == stored
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    data = read_dataset(STORED / "pictures/list.csv")
    split = pq.read_table(folder / "split.parquet").to_pylist()
    test = data[np.isin(data.ids, [row["id"] for row in split if row["split"] == "test"])]
    with warnings.catch_warnings(action="ignore"):
        assert evaluate(load_model(folder), test) == pytest.approx(stored["test"])


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_a_stored_job_gives_about_its_scores_again(task, tmp_path):
    """A release may fit differently, and one of these few test samples moves a score by 0.07."""
    scores = run(STORED / task / "job.yaml", tmp_path / "run")
    for part, stored in read_json(STORED / task / "metrics.json").items():
        assert scores[part] == pytest.approx(stored, abs=0.1)
