import csv
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from raymiml import evaluate, load_model
from tests.helpers import cli, python, refused, separable_bags, write_native

NAMES = ["=1+1", "[bold]x[/]", "<b>x</b>", "red\x1b[31m"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_native(folder / "train.parquet", replace(separable_bags(), label_names=NAMES))
    write_native(folder / "new.parquet", replace(separable_bags(seed=1), label_names=NAMES))
    result = cli("train", folder / "train.parquet", "-o", folder / "run", "--set", "model.k=2")
    return folder, result


def test_train_says_where_it_ran_and_prints_results_apart_from_progress(trained):
    folder, result = trained
    assert "Running in this process" in result.stderr
    assert "Base SVMs" in result.stderr
    assert "Base SVMs" not in result.stdout
    assert "f1_micro" in result.stdout
    assert load_model(folder / "run").subset_size == 2


def test_evaluate_equals_the_python_function(trained):
    folder, _ = trained
    result = cli("evaluate", folder / "run", folder / "new.parquet", "--json")
    printed, data = json.loads(result.stdout), separable_bags(seed=1)
    assert list(printed.pop("labels")) == NAMES
    assert printed.pop("intervals")["f1_micro"][0] < printed["f1_micro"]
    assert printed == evaluate(load_model(folder / "run"), data.X, data.Y)
    assert result.stderr.startswith("On 120 bags: Micro F1")
    assert "Warning" not in result.stderr


def test_evaluate_warns_of_the_training_file_and_shows_names_as_text(trained):
    folder, _ = trained
    result = cli("evaluate", folder / "run", folder / "train.parquet")
    assert "was trained on" in result.stderr
    assert "[bold]x[/]" in result.stdout
    assert "\x1b" not in result.stdout


def test_predict_needs_no_labels_and_writes_either_format(trained, tmp_path):
    model, data = trained[0] / "run/model.safetensors", separable_bags(seed=1)
    unlabelled = write_native(tmp_path / "new.parquet", replace(data, Y=None))
    for name in ("out.parquet", "out.csv"):
        cli("predict", model, unlabelled, "-o", tmp_path / name)
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["id"] == data.ids
    decided = [[name in labels for name in NAMES] for labels in table["labels"]]
    assert decided == load_model(model).predict(data).tolist()
    expected = load_model(model).predict_proba(data)
    for name, column in zip(NAMES, expected.T, strict=True):
        assert table[f"p_{name}"] == pytest.approx(column, abs=1e-6)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [float(row["p_=1+1"]) for row in rows] == table["p_=1+1"]
    assert not any(row["labels"].startswith("=") for row in rows)


def test_inspect_counts(bag_file):
    summary, data = json.loads(cli("inspect", bag_file, "--json").stdout), separable_bags()
    counts = [summary[f"n_{name}"] for name in ("samples", "instances", "features", "labels")]
    assert counts == [120, sum(map(len, data.X)), 6, 4]
    assert "species3" in cli("inspect", bag_file).stdout


@pytest.mark.parametrize("name", ["d.parquet", "d.mat", "d.arff", "d.docx"])
@pytest.mark.parametrize("content", [None, b"", b"PAR1 \xff not data" * 20])
def test_an_unreadable_file_is_named_and_no_run_is_made(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert name in refused("train", tmp_path / name, "-o", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_bad_input_leaves_earlier_predictions(trained, tmp_path):
    model, data = trained[0] / "run/model.safetensors", trained[0] / "new.parquet"
    output = tmp_path / "out.csv"
    cli("predict", model, data, "-o", output)
    earlier = output.read_bytes()
    (tmp_path / "cut").write_bytes(model.read_bytes()[:-9])
    narrow = write_native(tmp_path / "narrow.parquet", separable_bags(width=5))
    assert "damaged" in refused("predict", tmp_path / "cut", data, "-o", output)
    assert '"f5"' in refused("predict", model, narrow, "-o", output)
    assert "the data itself" in refused("predict", model, data, "-o", data)
    (tmp_path / "link.parquet").symlink_to(data)
    assert "the data itself" in refused("predict", model, tmp_path / "link.parquet", "-o", data)
    assert output.read_bytes() == earlier


def test_later_files_are_read_as_the_training_file_was(tmp_path):
    data, run = separable_bags(), tmp_path / "run"
    columns = {"clean": [bag.tolist() for bag in data.X], "site": [n % 9 for n in range(120)]}
    both = write_native(tmp_path / "both.parquet", replace(data, X=data.X[::-1]), **columns)
    cli("train", both, "-o", run, "--features", "clean", "--group", "site")
    for file in (both, write_native(tmp_path / "plain.parquet", data)):
        result = cli("evaluate", run, file, "--json")
        assert json.loads(result.stdout)["f1_micro"] > 0.9
        assert "was trained on" in result.stderr


def test_an_unchecked_validation_file_makes_no_run(bag_file, tmp_path):
    held_out = write_native(tmp_path / "v.parquet", separable_bags(seed=1), labels=[None] * 120)
    assert "v.parquet" in refused(
        "train", bag_file, "--validation", held_out, "-o", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_help_imports_no_heavy_library():
    imported = python("-X", "importtime", "-m", "raymiml", "--help").stderr
    assert "click" in imported
    assert not any(f" {name}\n" in imported for name in ("numpy", "sklearn", "ray", "torch"))


def test_a_terminal_gets_bars_and_a_log_does_not(trained, bag_file, tmp_path):
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "raymiml", "train", bag_file, "-o", tmp_path / "run"]
    environment = {"TERM": "xterm", "LANG": "C.UTF-8"}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=follower, env=environment)
    os.close(follower)
    drawn = b""
    with suppress(OSError):
        while chunk := os.read(leader, 4096):
            drawn += chunk
    assert process.wait() == 0
    assert "━" in drawn.decode()
    assert not {"━", "\x1b"} & set(trained[1].stderr)
