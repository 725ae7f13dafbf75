"""Runs on exclusive classes, thresholds on the command line, and the held-out predictions."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_iris

from raymiml import load_model, read_dataset
from tests.helpers import cli, read_json, refused

EXCLUSIVE = ["--set", "model.exclusive=true"]
QUICK = ["--method", "imimlc", "--ray", "off", "--set", "model.recipe=paper"]


@pytest.fixture
def flowers(tmp_path):
    iris = load_iris()
    table = pd.DataFrame(iris.data[:, :2], columns=["length", "width"])
    table["species"] = iris.target_names[iris.target]
    table.to_csv(tmp_path / "flowers.csv", index=False)
    return tmp_path / "flowers.csv"


def test_a_run_mentions_labels_that_look_exclusive(flowers, bag_file, tmp_path):
    result = cli("train", flowers, "-o", tmp_path / "a", *QUICK)
    assert "model.exclusive=true" in result.stderr
    assert "accuracy" not in result.stdout
    assert "exclusive" not in cli("train", bag_file, "-o", tmp_path / "b", *QUICK).stderr
    assert "without exactly one" in refused("train", bag_file, "-o", tmp_path / "c", *EXCLUSIVE)


def test_numbered_classes_are_read_by_the_command_that_their_refusal_prints(flowers, tmp_path):
    table = pd.read_csv(flowers).drop(columns="species").assign(grade=load_iris().target)
    table.to_csv(flowers, index=False)
    train = ["train", flowers, "-o", tmp_path / "run", *QUICK, *EXCLUSIVE]
    for given in ([], ["--labels", "grade"]):
        assert "--labels grade --separator ';'" in refused(*train, *given)
    cli(*train, "--labels", "grade", "--separator", ";")
    assert load_model(tmp_path / "run").label_names_ == ["0", "1", "2"]
    table[:100].astype(float).to_csv(flowers, index=False)
    shown = cli("evaluate", tmp_path / "run", flowers, "--include-training").stdout
    assert re.search(r"^0 +(4\d|50) ", shown, re.M)


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_a_run_on_classes_shows_accuracies_and_a_confusion_matrix(recipe, flowers, tmp_path):
    run, options = tmp_path / "run", [*QUICK, *EXCLUSIVE, "--set", f"model.recipe={recipe}"]
    result = cli("train", flowers, "-o", run, *options)
    held_out, truth = pd.read_parquet(run / "predictions.parquet"), pd.read_csv(flowers).species
    assert list(held_out) == ["id", "split", "p_setosa", "p_versicolor", "p_virginica"]
    for part, rows in held_out.groupby("split"):
        true, predicted = truth[rows.id.astype(int) - 1], rows.iloc[:, 2:].idxmax(axis=1).str[2:]
        scores, accuracy = read_json(run / "metrics.json")[part], (true == predicted.values).mean()
        assert scores["class_accuracy"] == pytest.approx(accuracy)
        assert scores["accuracy"] == pytest.approx(1 - 2 * (1 - accuracy) / 3)
        counts = pd.DataFrame(read_json(run / "confusion.json")[part]).T.to_numpy()
        np.testing.assert_array_equal(counts, metrics.confusion_matrix(true, predicted))
    assert re.search(r"^class_accuracy .* 0\.333$", result.stdout, re.M)
    assert not re.search(r"^accuracy", result.stdout, re.M)
    assert "The key `accuracy` in the files is another metric" in result.stdout
    assert re.search(r"balanced_accuracy(.|\n)*true \\ predicted", result.stdout)
    assert "hamming" not in result.stdout
    assert "Confusion matrix" in (run / "report.html").read_text()
    assert cli("train", flowers, "-o", run, *options, "--resume").stdout == result.stdout
    cli("predict", run, flowers, "-o", tmp_path / "found.csv")
    assert set(pd.read_csv(tmp_path / "found.csv").labels) == set(truth)


@pytest.mark.parametrize("task", ["compare", "audit"])
def test_every_model_of_other_tasks_names_one_class(task, flowers, tmp_path):
    repeats = ["--set", "compare.n_repeats=2", "--set", "compare.rivals=[mean_svm]"]
    result = cli(task, flowers, "-o", tmp_path / "run", *QUICK, *EXCLUSIVE, *repeats)
    [scores] = read_json(tmp_path / "run/metrics.json").values()
    assert scores["class_accuracy"] == pytest.approx(scores["f1_micro"])
    assert len(pd.read_parquet(tmp_path / "run/predictions.parquet")) == (60, 150)[task == "audit"]
    if task == "compare":
        assert "f1_micro equals class_accuracy" in result.stdout
        rows = pd.read_parquet(tmp_path / "run/scores.parquet")
        np.testing.assert_allclose(rows.hamming_loss, 2 * (1 - rows.f1_micro) / 3)


def test_a_lone_label_shows_sensitivity_and_specificity(flowers, tmp_path):
    table = pd.read_csv(flowers)
    table.assign(tumour=(table.pop("species") == "virginica") * 1).to_csv(flowers, index=False)
    result = cli("train", flowers, "-o", tmp_path / "run", *QUICK)
    assert re.search(r"sensitivity \(to tumour\).*\n *specificity .* 1\.000", result.stdout)
    assert "Warning: With" not in result.stderr


def test_the_threshold_flag_changes_decisions_and_shows_its_aim(flowers, tmp_path):
    result = cli(
        "train",
        flowers,
        "-o",
        run := tmp_path / "run",
        *QUICK,
        "--set",
        "model.threshold.recall=0.9",
    )
    assert "recall (aimed at 0.9)" in result.stdout
    assert "Precision against recall" in (run / "report.html").read_text()
    data = read_dataset(flowers)
    expected = load_model(run).with_threshold({"precision": 0.95}).predict(data)
    for aim in ("precision=0.95", "{precision: 0.95}", '{"precision": 0.95}'):
        arguments = "--threshold", aim, "--json", "--include-training"
        scores = json.loads(cli("evaluate", run, flowers, *arguments).stdout)
        assert scores["precision"] == metrics.precision_score(data.Y, expected, average="micro")
    assert "precision (aimed at 0.95)" in cli("evaluate", run, flowers, "--threshold", aim).stdout
    cli("predict", run, flowers, "-o", out := tmp_path / "a.parquet", "--threshold", aim)
    assert pd.read_parquet(out).labels.map(len).tolist() == expected.sum(axis=1).tolist()
    assert "threshold is" in refused("evaluate", run, flowers, "--threshold", "recall=90")


def test_predicting_to_the_name_of_the_held_out_predictions_keeps_them(flowers, tmp_path):
    cli("train", flowers, "-o", run := tmp_path / "run", *QUICK)
    held_out = (file := run / "predictions.parquet").read_bytes()
    assert "did not write" in refused("predict", run, flowers, "-o", file)
    assert "already finished" in cli("train", flowers, "-o", run, *QUICK, "--resume").stderr
    assert file.read_bytes() == held_out
