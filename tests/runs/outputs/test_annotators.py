import csv
import json
from pathlib import Path

import numpy as np
import pytest

from raymiml.data.readers import dispatch
from tests.helpers import cli, refused

QUICK = ("--ray=off", "--method=imimlc")
VOTES = ("--annotator", "worker")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    """Two careful annotators and a spammer, in the table and beside it, and plain labels."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth = rng.random((90, 2)) < 0.4
    X = (4 * truth + rng.normal(size=truth.shape)).round(3)

    def save(name, header, rows):
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        Path(name).write_text("\n".join(lines))

    def names(marks):
        return ";".join(np.array(["cat", "dog"])[marks]) or "[]"

    ballots = [
        (n, worker, names(truth[n] ^ (rng.random(2) < error)))
        for n in range(90)
        for worker, error in (("ann", 0.02), ("bo", 0.02), ("=spam", 0.5))
    ]
    for name, part in (("train", range(60)), ("test", range(60, 90))):
        save(f"{name}.csv", "id,f1,f2", ((f"s{n}", *X[n]) for n in part))
        save(
            f"{name}-gold.csv", "id,f1,f2,labels", ((f"s{n}", *X[n], names(truth[n])) for n in part)
        )
        rows = ((f"s{n}", *X[n], *rest) for n, *rest in ballots if n in part)
        save(f"{name}-votes.csv", "id,f1,f2,worker,labels", rows)
    save("votes.csv", "id,worker,labels", ((f"s{n}", *rest) for n, *rest in ballots))


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "files",
    [
        "train-votes.csv --test test-gold.csv",
        "train-votes.csv --test test-votes.csv",
        "train-gold.csv --test test-votes.csv",
        "train.csv --labels votes.csv --test test.csv",
        "train.csv --labels votes.csv --test test-gold.csv",
    ],
)
def test_any_of_a_runs_files_may_hold_the_votes(files):
    result = cli("train", *files.split(), *VOTES, *QUICK, "-o", "run")
    assert "votes by 3 annotators" in result.stderr
    assert json.loads(Path("run/metrics.json").read_text())["test"]["f1_micro"] > 0.8
    ann, _, spam = rows_of("run/annotators.csv")
    assert list(ann) == ["annotator", "n_votes", "sensitivity", "specificity"]
    assert spam["annotator"] == "'=spam"
    assert float(spam["specificity"]) < 0.75 < float(ann["specificity"])


def test_a_held_out_files_own_labels_outrank_the_votes():
    Path("test-gold.csv").write_text(Path("test-gold.csv").read_text().replace("dog", "cat"))
    files = ["train.csv", "--labels", "votes.csv", "--test", "test-gold.csv"]
    cli("train", *files, *VOTES, *QUICK, "-o", "run")
    assert json.loads(Path("run/labels.json").read_text())["test"]["dog"]["support"] == 0


def test_an_audit_rates_the_annotators_too():
    cli("audit", "train-votes.csv", *VOTES, *QUICK, "--set=model.recipe=paper", "-o", "run")
    assert [row["n_votes"] for row in rows_of("run/annotators.csv")] == ["120"] * 3


def test_a_model_reads_later_files_with_votes_or_without(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_BYTES", 0)
    cli("train", "train-votes.csv", *VOTES, *QUICK, "-o", "run")
    for name in ("test", "test-votes"):
        cli("predict", "run", f"{name}.csv", "-o", f"p-{name}.csv", "--ray=off")
    assert rows_of("p-test-votes.csv") == rows_of("p-test.csv")
    for files in ("test-gold.csv", "test-votes.csv", "test.csv --labels votes.csv"):
        assert "f1_micro" in cli("evaluate", "run", *files.split()).stdout


def test_resuming_restores_the_table_and_notices_a_changed_vote():
    command = ("train", "train-votes.csv", *VOTES, *QUICK, "-o", "run", "--resume")
    cli(*command)
    assert "already finished" in cli(*command).stderr
    table = Path("run/annotators.csv").read_text()
    Path("run/annotators.csv").unlink()
    assert "missing or damaged: annotators.csv" in cli(*command).stderr
    assert Path("run/annotators.csv").read_text() == table
    Path("train-votes.csv").write_text(
        Path("train-votes.csv").read_text().replace(",bo,", ",cy,", 9)
    )
    assert "the data has changed" in refused(*command)


def test_a_run_without_votes_has_no_table_and_a_mistyped_column_is_refused():
    files = ("train-gold.csv", "--test", "test-gold.csv")
    assert 'no column "worker"' in refused("train", *files, *VOTES, *QUICK, "-o", "run")
    cli("train", *files, *QUICK, "-o", "run")
    assert not Path("run/annotators.csv").exists()


def test_inspect_counts_the_annotators_and_their_votes():
    summary = json.loads(cli("inspect", "train-votes.csv", *VOTES, "--json").stdout)
    assert (summary["n_samples"], summary["n_annotators"], summary["n_votes"]) == (60, 3, 360)
    assert summary["columns"]["annotator"] == "worker"
