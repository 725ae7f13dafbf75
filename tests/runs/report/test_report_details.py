"""A report holds no absolute path and no unrelated column, unless it is asked to."""

import html
import json
import re
import shlex

import pytest

from raymiml import run
from raymiml.config.job import load_job
from raymiml.runs.report.privacy import folder_remover
from tests.helpers import cli, separable_bags
from tests.runs.helpers import load_splits


def write_table(file, seed=0, id_folder=""):
    data = separable_bags(40, n_labels=2, seed=seed, width=2)
    lines = ["bag,start,notes,f1,f2,owl,wren"]
    for n, (bag, marks) in enumerate(zip(data.X, data.Y.astype(int), strict=True)):
        name = f"{id_folder}part{seed}/site{n % 2}/r{n // 2}.wav"
        cells = ([name, 1000 + i, f"Ann Lee, flat {n}", *x, *marks] for i, x in enumerate(bag))
        lines += [",".join(f'"{cell}"' for cell in row) for row in cells]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(lines))
    return file


def page_of(folder):
    return html.unescape((folder / "report.html").read_text())


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_folders_and_notes_are_left_out(task, quick_job, tmp_path):
    files = {
        name: write_table(tmp_path / folder / f"{name}.csv", seed, "/home/ann/")
        for seed, (name, folder) in enumerate([("train", "it's hère"), ("test", "other")])
    }
    run(quick_job(task) | {"data": files}, tmp_path / "run")
    page = page_of(tmp_path / "run")
    assert not any(text in page for text in (str(tmp_path), "hère", "/home/ann", "Ann Lee"))
    assert task == "compare" or (".../part1/site" in page and "1000" in page)
    assert task != "audit" or "audit ./train.csv --test .../test.csv" in page


@pytest.mark.parametrize("task", ["train", "audit"])
def test_they_are_included_on_request(task, tmp_path):
    table = write_table(tmp_path / "calls.csv", id_folder="/home/ann/")
    flags = "--ray=off", "--set=model.recipe=paper", "--set=report_details=true"
    cli(task, table, "-o", tmp_path / "run", *flags)
    page = page_of(tmp_path / "run")
    assert all(text in page for text in ("/home/ann/part0/site", "Ann Lee"))
    assert task == "train" or f"raymiml audit {table}" in page


def test_the_download_and_the_command_work_without_the_folders(quick_job, tmp_path, monkeypatch):
    table = write_table(tmp_path / "it's hère/calls.csv", id_folder="/home/ann/")
    run(quick_job("audit") | {"data": {"train": table}}, tmp_path / "run")
    page = page_of(tmp_path / "run")
    form = json.loads(re.search('id="review-data">(.*)</script>', page)[1])
    monkeypatch.chdir(table.parent)
    (table.parent / form["fileName"]).write_text(form["header"] + form["lines"][0][1])
    cli(*shlex.split(re.search('id="review-train">(.*)</pre>', page)[1])[1:])
    splits = load_splits(load_job(next(table.parent.glob("train-*/job.yaml"))))
    parts = splits.by_name().values()
    checked = [part.ids[row] for part in parts for row in (part.trusted == 1).nonzero()[0]]
    assert checked == [(tmp_path / "run/suspects.csv").read_text().split()[1].split(",")[0]]


def test_weights_lose_their_folder_and_other_slashes_stay():
    content = {"data": {"train": "/a/b/c.csv"}, "model": {"pretrained": "/w é/x.safetensors"}}
    hide = folder_remover(load_job(content).resolve("pictures"), ["7"])
    assert (
        hide('model.pretrained="/w \\u00e9/x.safetensors"')
        == 'model.pretrained=".../x.safetensors"'
    )
    assert hide("/a/b/d/e.csv: not in /w é/x.safetensors") == "./d/e.csv: not in .../x.safetensors"
    for text in ("/a/bc/d", "s3://a/b/c", "/m/09x0r", "Zm+/a/b/9v"):
        assert hide(text) == text
