"""The commands, on a list with a file of features per slide."""

import shutil

import numpy as np
import pandas as pd
import pytest

from tests.data.readers.test_bag_files import save
from tests.helpers import cli, python, read_json, refused, separable_bags

DATA = separable_bags(70, n_labels=3)
FLAGS = "--ray", "off", "--set", "model.recipe=paper"


def write_list(path, rows):
    frame = pd.DataFrame(DATA.Y[rows].astype(int), columns=DATA.label_names)
    frame.insert(0, "slide_id", [f"s{row}" for row in rows])
    frame.to_csv(path, index=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for number, bag in enumerate(DATA.X):
        save(folder / f"h5_files/s{number}.h5", bag)
    write_list(folder / "d.csv", range(60))
    cli("train", folder / "d.csv", "-o", folder / "run", *FLAGS)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))


def test_a_folder_is_explained_with_coordinates_and_without_torch():
    script = """
import sys
from raymiml.cli import main
main(["predict", "run", "h5_files", "-o", "p.csv", "--explain"], standalone_mode=False)
assert "torch" not in sys.modules"""
    python("-c", script)
    assert pd.read_csv("p.csv")["id"].tolist() == [f"s{number}" for number in range(70)]
    explained = pd.read_csv("p.explained.csv")
    assert explained["instance"].nunique() > 1
    assert (explained["x"] == 512 * (explained["instance"] - 1)).all()
    assert (explained["y"] == explained["x"] + 256).all()


def test_inspect_evaluate_and_the_report(trained):
    assert '"x", "y"' in cli("inspect", "d.csv").stdout
    write_list("new.csv", range(60, 70))
    assert "f1_micro" in cli("evaluate", "run", "new.csv").stdout
    assert ">y<" in (trained / "run/report.html").read_text()


def test_a_bags_file_is_not_replaced(tmp_path):
    for number in range(3):
        save(f"tables/s{number}.csv", DATA.X[number])
    assert "did not write this file" in refused("predict", "run", "tables", "-o", "tables/s1.csv")


def test_resuming_notices_a_changed_file(trained):
    command = "train", "d.csv", "-o", "again", *FLAGS
    cli(*command)
    cli(*command, "--resume")
    save("h5_files/s3.h5", DATA.X[3] + 1)
    assert "cannot be resumed" in refused(*command, "--resume")


def test_trusted_lists_check_known_slides_and_add_new_ones():
    write_list("new.csv", range(58, 70))
    pd.DataFrame({"slide_id": ["s1", "s2"], "species0": 1 - DATA.Y[1:3, 0]}).to_csv("old.csv")
    trusted = "--trusted", "new.csv", "--trusted", "old.csv"
    result = cli("train", "d.csv", "-o", "checked", *trusted, *FLAGS)
    assert "10 of its 12 samples are new" in result.stderr
    assert len(pd.read_parquet("checked/split.parquet")) == 70
    assert np.isfinite(read_json("checked/metrics.json")["test"]["f1_micro"])
