"""The votes on held-out samples shape nothing that a model learns."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyarrow.parquet import read_table

from raymiml import IMIMLC, CoASL, load_model, read_dataset
from raymiml.data.align import Schema, align
from raymiml.data.dataset import concatenate
from raymiml.data.votes.own_consensus import with_own_consensus
from raymiml.estimators import spec
from raymiml.runs import cross_validation
from tests.helpers import cli

PARTS = {"train": range(70), "validation": range(70, 100), "test": range(100, 200)}
FILES = ("train.csv", "--validation=validation.csv", "--test=test.csv", "--annotator=worker")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    """Write two files of votes. In the second, the best annotator guesses on the test samples."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth = rng.random((200, 2)) < 0.4
    X = (2 * truth + rng.normal(size=truth.shape)).round(3)
    for name, rows in {**PARTS, "all": range(200)}.items():
        lines = ["id,f1,f2", *(f"s{n},{X[n, 0]},{X[n, 1]}" for n in rows)]
        Path(f"{name}.csv").write_text("\n".join(lines))
    marks = truth[:, None] ^ (rng.random((200, 3, 2)) < np.c_[[0.05, 0.2, 0.3]])
    for name in ("votes.csv", "changed.csv"):
        lines = [
            f"s{n},w{worker},{';'.join(np.array(['cat', 'dog'])[marks[n, worker]])}"
            for n, worker in np.ndindex(200, 3)
        ]
        Path(name).write_text("\n".join(["id,worker,labels", *lines]))
        marks[100:, 0] = rng.random((100, 2)) < 0.5


def read(name, votes="votes.csv"):
    return read_dataset(f"{name}.csv", labels=votes, annotator="worker")


def test_a_part_gets_the_consensus_of_a_file_with_its_votes_alone():
    lines = Path("votes.csv").read_text().splitlines()
    for name, n_samples in (("first70.csv", 70), ("first100.csv", 100)):
        Path(name).write_text("\n".join(lines[: 1 + 3 * n_samples]))
    whole = read("all")
    expected = read("train", "first70.csv"), read("validation", "first100.csv")
    assert not np.array_equal(whole.weights[:70], expected[0].weights)
    joined = concatenate([read(name) for name in ("test", "train", "validation")])
    for parts in [(whole[:70], whole[70:100]), (joined[100:170], joined[170:])]:
        for found, alone in zip(with_own_consensus(*parts), expected, strict=True):
            np.testing.assert_array_equal(found.Y, alone.Y)
            np.testing.assert_array_equal(found.weights, alone.weights)


def test_reordered_and_renamed_labels_keep_their_votes():
    data = read("train")
    expected = with_own_consensus(data, None)[0].weights
    reordered = align(data, replace(Schema.of(data), label_names=["Dog", "Cat"]))
    np.testing.assert_array_equal(with_own_consensus(reordered, None)[0].weights, expected[:, ::-1])
    renamed = replace(data, label_names=["a", "b"])
    np.testing.assert_array_equal(with_own_consensus(renamed, None)[0].weights, expected)


def test_marks_and_weights_that_were_changed_after_reading_stay():
    data = read("train")
    data.Y[:10], data.weights[10:20] = 1 - data.Y[:10], 0.125
    found = with_own_consensus(data, None)[0]
    np.testing.assert_array_equal(found.Y[:10], data.Y[:10])
    assert (found.weights[10:20] == 0.125).all()


@pytest.mark.parametrize("model", [IMIMLC(random_state=0), CoASL(n_epochs=2, random_state=0)])
def test_a_fit_on_some_rows_ignores_the_votes_on_the_others(model):
    first, second = read("all"), read("all", "changed.csv")
    assert (first.Y[:70] != second.Y[:70]).any()
    results = [model.fit(data[:70]).predict_proba(first) for data in (first, second)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("verb", ["train", "tune"])
def test_a_run_ignores_the_votes_on_its_test_samples(verb):
    options = ["--ray=off", "--method=imimlc", "--set=search.space={base_cost: [1, 10]}"]
    results = []
    for run in ("votes", "changed"):
        cli(verb, *FILES, f"--labels={run}.csv", *options, "-o", run)
        results.append(load_model(run).decision_function(read("test")))
    np.testing.assert_array_equal(*results)
    if verb == "tune":
        scores = [
            read_table(f"{run}/trials.parquet")["f1_micro"].to_pylist()
            for run in ("votes", "changed")
        ]
        assert scores[0] == scores[1]


@pytest.mark.parametrize("verb", ["audit", "compare"])
def test_each_fold_learns_from_the_consensus_of_its_own_votes(verb, monkeypatch):
    learned, original = [], spec.correct_labels
    monkeypatch.setattr(
        spec, "correct_labels", lambda data, *rest: learned.append(data) or original(data, *rest)
    )
    # The baselines take their samples through this.
    monkeypatch.setattr(
        cross_validation, "with_trusted_marks", lambda data: learned.append(data) or data
    )
    options = ["--method=imimlc", "--set=split={n_folds: 2, validation: 0}", "--ray=off"]
    options += ["--set=compare={n_repeats: 1, rivals: [frequency]}"]
    cli(verb, "all.csv", "--labels=changed.csv", "--annotator=worker", *options, "-o", "run")
    assert len(learned) == 2 if verb == "audit" else len(learned) > 2
    header, *lines = Path("changed.csv").read_text().splitlines()
    for data in learned:
        own = [line for line in lines if line.split(",")[0] in data.ids]
        Path("own.csv").write_text("\n".join([header, *own]))
        alone = read_dataset(
            {"id": data.ids, "x": data.X[:, 0]}, labels="own.csv", annotator="worker"
        )
        np.testing.assert_array_equal(data.Y, alone.Y)
        np.testing.assert_array_equal(data.weights, alone.weights)
