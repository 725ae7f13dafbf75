"""`evaluate` recognises what a model was trained on, and leaves it out."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from raymiml import IMIMLC, CoASL, evaluate, load_model, read_dataset
from raymiml.core.errors import DataWarning, InputError
from tests.helpers import (
    ROOT,
    TINY,
    cli,
    read_json,
    refused,
    separable_bags,
    write_pictures,
    write_shards,
)
from tests.runs.inputs.test_honest_splits import noise, saved


def scores(*arguments):
    result = cli("evaluate", *arguments, "--json")
    return json.loads(result.stdout)["auc_macro"], result.stderr


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model file alone, its data with a gap, and its run's test score and training ids."""
    folder, frame = tmp_path_factory.mktemp("evaluate"), noise(patient=np.arange(120) // 2)
    frame.loc[::7, "f2"] = np.nan
    arguments = "--method", "imimlc", "--gaps", "median", "--ray", "off"
    cli("train", saved(frame, folder / "data.csv"), "-o", folder / "run", *arguments)
    split = pq.read_table(folder / "run" / "split.parquet").to_pandas()
    model = shutil.copy(folder / "run" / "model.safetensors", folder / "shared.safetensors")
    auc = read_json(folder / "run" / "metrics.json")["test"]["auc_macro"]
    return model, frame, auc, frame.id.isin(split.id[split.split != "test"])


def test_training_rows_are_left_out_under_any_id_and_in_any_order(trained, tmp_path):
    model, frame, auc, is_trained = trained
    columns = ["id", "f3", "f2", "f1", "f0", "owl", "wren"]
    other = frame.assign(id=range(1000, 1120))[columns][::-1]
    found, said = scores(model, saved(other, tmp_path / "other.csv"))
    assert f"trained on {is_trained.sum()} of its 120 vectors" in said
    assert found == pytest.approx(auc, abs=0.03)


def test_new_samples_of_a_trained_person_are_left_out_with_the_old(trained, tmp_path):
    model, frame, _, is_trained = trained
    more = noise(5, 1, patient=frame.patient[is_trained][:5].tolist())
    _, said = scores(model, saved(pd.concat([frame, more]), tmp_path / "more.csv"))
    assert "and on the people of 5 more" in said


def test_training_rows_alone_are_scored_only_on_request(trained, tmp_path):
    model, frame, _, is_trained = trained
    file = saved(frame[is_trained], tmp_path / "train.csv")
    assert "--include-training" in refused("evaluate", model, file)
    assert "left out" not in scores(model, file, "--include-training")[1]


def test_python_leaves_them_out_too_also_of_shards(tmp_path):
    data = separable_bags(80)
    IMIMLC(random_state=0).fit(data[:50]).save(tmp_path / "model.safetensors")
    model = load_model(tmp_path / "model.safetensors")
    for same in (data, read_dataset(write_shards(tmp_path / "shards", data))):
        with pytest.warns(DataWarning, match="trained on 50 of its 80 bags"):
            assert evaluate(model, same) == pytest.approx(evaluate(model, data[50:]))
    with pytest.raises(InputError, match="include_training=True"):
        evaluate(model, data[:50])
    assert evaluate(model, data[:50], include_training=True)["auc_macro"] > 0.9


def test_a_picture_is_recognised_by_its_content(tmp_path):
    data = read_dataset(write_pictures(tmp_path / "first", 12))
    model = CoASL(**TINY | {"n_epochs": 1}, random_state=0).fit(data)
    with pytest.raises(InputError, match="trained on 12 of its 12 pictures"):
        evaluate(model, read_dataset(write_pictures(tmp_path / "second", 12)))


def test_a_released_run_knows_its_training_rows_by_its_split():
    stored = ROOT / "tests" / "release" / "format-1"
    found, said = scores(stored / "train", stored / "bags.csv")
    assert "Those are left out" in said
    assert found == pytest.approx(read_json(stored / "train/metrics.json")["test"]["auc_macro"])
