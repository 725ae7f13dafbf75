"""Resuming a run that the first release left unfinished, which has no `fit_version`."""

import json
from dataclasses import replace

import numpy as np
import pytest

from raymiml import run
from raymiml.runs import cross_validation
from tests.helpers import cli, read_json, separable_bags, separable_vectors, trials, write_native

_DATA = {
    "plain": lambda data: data,
    "repeated ids": lambda data: replace(data, ids=[str(n // 2) for n in range(len(data))]),
    "empty bags": lambda data: replace(data, X=[np.empty((0, 6))] * 20 + data.X[20:]),
    "a marker": lambda data: replace(data, X=[np.full((1, 6), -9999.0), *data.X[1:]]),
}


def leave_unfinished(folder, as_released=True):
    record = read_json(folder / "run.json") | {"status": "running", "checksums": {}}
    for key in ("fit_version", "checksums") if as_released else ():
        record.pop(key, None)
    (folder / "run.json").write_text(json.dumps(record))


def resume(task, folder):
    return cli(task, "--job", folder / "job.yaml", "-o", folder, "--resume").stderr


@pytest.mark.parametrize(
    ("task", "recipe", "data", "n_again"),
    [
        ("compare", "auto", "plain", 2),
        ("compare", "paper", "repeated ids", 0),
        ("compare", "paper", "empty bags", 2),
        ("audit", "auto", "plain", 2),
        ("audit", "paper", "a marker", 2),
        ("audit", "paper", "plain", 0),
    ],
)
@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_only_the_fits_that_would_differ_are_made_again(
    task, recipe, data, n_again, quick_job, bag_file, tmp_path, monkeypatch
):
    write_native(bag_file, _DATA[data](separable_bags(60)))
    run(
        quick_job(task) | {"model": {"recipe": recipe, "n_components": 2}}, folder := tmp_path / "r"
    )
    fitted, fit = [], cross_validation._fit_and_predict
    monkeypatch.setattr(
        cross_validation, "_fit_and_predict", lambda *a: fitted.append(a[1][0]) or fit(*a)
    )
    leave_unfinished(folder, as_released=False)
    resume(task, folder)
    assert fitted == []
    leave_unfinished(folder)
    assert ("would differ now" in resume(task, folder)) == bool(n_again)
    assert fitted == [0] * n_again


@pytest.mark.parametrize(
    ("data", "validation", "selection", "is_kept"),
    [
        ("plain", 0.2, "sample", True),
        ("a marker", 0.2, "entry", False),
        ("repeated ids", 0.2, "entry", True),
        ("repeated ids", 0, "entry", False),
        ("unchecked", 0.2, "entry", True),
        ("unchecked", 0.2, "sample", False),
    ],
)
@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_only_a_checkpoint_that_would_differ_is_discarded(
    data, validation, selection, is_kept, tmp_path
):
    rows = ["id,x,owl,wren"]
    for n, (X, Y) in enumerate(zip((made := separable_vectors()).X, made.Y, strict=True)):
        wren = "" if data == "unchecked" and n % 5 == 0 else int(Y[1])
        x = -9999 if data == "a marker" and n % 10 == 7 else X[0]
        rows.append(f"{n},{x},{int(Y[0])},{wren}")
    (file := tmp_path / "data.csv").write_text("\n".join(rows))
    section = {"train": file, "labels": ["owl", "wren"]}
    if data == "repeated ids":
        section = {"train": write_native(tmp_path / "data.parquet", _DATA[data](made))}
    model = {"method": "coasl", "n_epochs": 2, "selection": selection}
    run({"data": section, "model": model, "split": {"validation": validation}}, tmp_path / "run")
    leave_unfinished(tmp_path / "run")
    said = resume("train", tmp_path / "run")
    assert ("Going on after epoch 2" in said, "starts again" in said) == (is_kept, not is_kept)


@pytest.mark.parametrize(("metric", "is_kept"), [("f1_micro", True), ("ranking_loss", False)])
def test_a_sweep_does_not_mix_two_kinds_of_ranking_metric(metric, is_kept, quick_job, tmp_path):
    job = quick_job("tune")
    job["search"]["metric"] = metric
    run(job, folder := tmp_path / "run")
    before = trials(folder)
    leave_unfinished(folder)
    assert ("Going on after 2 finished trials" in resume("tune", folder)) == is_kept
    blank = dict.fromkeys(("auc_micro", "one_error", "ranking_loss") if is_kept else ())
    assert trials(folder) == [trial | blank for trial in before]
