"""JSON and YAML that are nested too deeply are refused, wherever they are read."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from raymiml import load_model, read_dataset, run
from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.runs.outputs.directory import FIT_VERSION
from raymiml.storage.documents import parse_json
from tests.helpers import read_json, refused

# Python's parser gives up on the first. It takes the second, on which later steps would give up.
_DEEP = ["[" * 10**5, "[" * 600 + "]" * 600]


@pytest.mark.parametrize(
    "change",
    [
        {"data_fingerprint": []},
        {"settings": 5},
        {"settings": {"search.n_parallel": "4"}},
        {"checksums": None},
        {"fit_version": "2"},
        [["layout_version", 1]],
        "[" * 10**5,
    ],
    ids=lambda change: str(change)[:30],
)
def test_a_deep_or_misshapen_record_is_refused(change, stored):
    folder = stored / "tune"
    content = read_json(folder / "run.json") | change if isinstance(change, dict) else change
    (folder / "run.json").write_text(content if isinstance(content, str) else json.dumps(content))
    assert "run.json" in refused("tune", "--job", folder / "job.yaml", "-o", folder, "--resume")
    assert "run.json" in refused("evaluate", folder, stored / "bags.csv")


def test_deep_json_in_parquet_is_refused(bag_file, stored):
    deep = "[" * 10**5
    table = pq.read_table(bag_file)
    pq.write_table(table.replace_schema_metadata({"label_names": deep}), bag_file)
    with pytest.raises(InputError, match="label_names"):
        read_dataset(bag_file)

    table = pq.read_table(file := stored / "tune/trials.parquet").drop_columns("settings")
    pq.write_table(table.append_column("settings", [[deep] * len(table)]), file)
    record = read_json(stored / "tune/run.json")
    record |= {"status": "interrupted", "fit_version": FIT_VERSION}
    (stored / "tune/run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"trials\.parquet"):
        run(stored / "tune/job.yaml", stored / "tune", resume=True)


def test_json_may_be_nested_up_to_the_limit():
    text = '{"a": [' * (limits.MAX_NESTING // 2) + "]}" * (limits.MAX_NESTING // 2)
    assert parse_json(text, "file") == json.loads(text)
    with pytest.raises(InputError, match="50 levels of nesting"):
        parse_json(f"[{text}]", "file")


@pytest.mark.parametrize("deep", _DEEP, ids=len)
def test_a_deep_model_header_or_coco_file_is_refused(deep, tmp_path):
    header = {"raymiml": f'{{"format_version": 1, "parameters": {deep}}}'}
    safetensors.numpy.save_file({"a": np.zeros(1)}, tmp_path / "model.safetensors", header)
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path / "model.safetensors")
    (tmp_path / "coco.json").write_text(f'{{"images": {deep}}}')
    assert "50 levels of nesting" in refused("inspect", tmp_path / "coco.json")


def test_a_job_is_refused_if_aliases_keys_or_python_nest_it_deeply(bag_file, tmp_path):
    lines = [f"- &a{n + 1} {'[' * 40}*a{n}{']' * 40}" for n in range(60)]
    (job := tmp_path / "job.yaml").write_text(
        "\n".join(["model:", " k:", " - &a0 1", *(f" {line}" for line in lines)])
    )
    train = ["train", bag_file, "-o", tmp_path / "run"]
    assert "50 levels of nesting" in refused(*train, "--job", job)
    assert "50 levels of nesting" in refused(*train, "--set", "model.k" + ".k" * 5000 + "=1")
    model = {}
    model["k"] = [model]
    with pytest.raises(InputError, match="50 levels of nesting"):
        run({"model": model}, tmp_path / "run")
