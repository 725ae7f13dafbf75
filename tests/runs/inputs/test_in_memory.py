"""`run` takes data that is in memory."""

import pickle
from dataclasses import replace

import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml
from datasets import Dataset

from raymiml import LabeledData, run
from raymiml.core.errors import InputError
from tests.helpers import read_json, refused, separable_bags, write_native

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_each_task_scores_a_labeled_data_as_its_file_and_leaves_it_alone(task, quick_job, tmp_path):
    data, job = separable_bags(), quick_job(task)
    before, given = pickle.dumps(data), job | {"data": {"train": data}}
    assert run(given, tmp_path / "memory") == run(job, tmp_path / "file")
    assert pickle.dumps(data) == before
    assert given["data"]["train"] is data
    assert (tmp_path / "memory/report.html").is_file()


def test_every_form_serves_as_a_part_or_as_trusted_labels(quick_job, tmp_path):
    data = separable_bags()
    parts = {"train": data[:80], "validation": data[80:100], "test": data[100:]}
    files = {name: write_native(tmp_path / f"{name}.parquet", own) for name, own in parts.items()}
    entry = pd.DataFrame({"id": data.ids[:1], "label": data.label_names[:1]})
    entry.assign(checked=1 - data.Y[0, 0]).to_csv(tmp_path / "checked.csv", index=False)
    files["trusted"] = [tmp_path / "checked.csv", write_native(tmp_path / "t.parquet", data[1:9])]
    held = {
        "train": pq.read_table(files["train"]),
        "validation": pd.read_parquet(files["validation"]),
        "test": Dataset(pq.read_table(files["test"])),
        "trusted": [pd.read_csv(tmp_path / "checked.csv"), data[1:9]],
    }
    job = quick_job("train")
    assert run(job | {"data": held}, tmp_path / "a") == run(job | {"data": files}, tmp_path / "b")
    a, b = (read_json(tmp_path / name / "run.json")["data_fingerprint"] for name in "ab")
    assert a["trusted"] == b["trusted"]
    with pytest.raises(InputError, match="in-memory:test: there are no samples"):
        run(job | {"data": held | {"test": held["validation"][:0]}}, tmp_path / "c")


def test_only_the_same_data_resumes_and_the_command_line_says_why_it_cannot(quick_job, tmp_path):
    data, output = separable_bags(), tmp_path / "run"
    scores = run(job := quick_job("train") | {"data": {"train": data}}, output)
    assert yaml.safe_load((output / "job.yaml").read_text())["data"]["train"] == "in-memory:train"
    assert "in-memory:train --" not in (output / "report.html").read_text()
    (output / "metrics.json").unlink()
    assert run(job | {"data": {"train": separable_bags()}}, output, resume=True) == scores
    with pytest.raises(InputError, match="the data has changed"):
        run(job | {"data": {"train": separable_bags(seed=1)}}, output, resume=True)
    message = refused("train", "--job", output / "job.yaml", "-o", output, "--resume")
    assert "that data was in memory" in message


def test_a_labeled_datas_groups_are_kept_apart(quick_job, tmp_path):
    bags, job = separable_bags(), quick_job("train")
    data = LabeledData(bags.X, bags.Y, groups=[str(number // 10) for number in range(120)])
    for name, keys, n_used in ("a", {}, 115), ("b", {"group": "none"}, 120):
        run(job | {"data": {"train": data[:95], "test": data[95:], **keys}}, tmp_path / name)
        assert len(pq.read_table(tmp_path / name / "split.parquet")) == n_used
    with pytest.raises(InputError, match="a LabeledData has no columns"):
        run(job | {"data": {"train": replace(data, groups=None), "group": "site"}}, tmp_path / "c")
