"""A finished run of a release opens, however its data would be read today.

The release read guessed.csv without a question: `smoker` as a label, and `time` and `colour` as
columns not to learn from.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from raymiml import run
from tests.helpers import cli, read_json, refused

HERE = Path(__file__).parent
RUNS = sorted(str(file.parent.relative_to(HERE)) for file in HERE.glob("format-[12]/*/run.json"))

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    for name in ("format-1", "format-2"):
        shutil.copytree(HERE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def resume(folder, *flags):
    task = read_json(f"{folder}/run.json")["settings"]["task"]
    return task, "--job", f"{folder}/job.yaml", "-o", folder, "--resume", *flags


def data_of(folder):
    return Path(folder, yaml.safe_load(Path(folder, "job.yaml").read_text())["data"]["train"])


def drop_last_row(file):
    file.write_text(file.read_text().rstrip().rpartition("\n")[0])


@pytest.mark.parametrize("folder", RUNS)
def test_it_gives_its_scores_without_its_data_but_only_to_its_own_job(folder):
    other = shutil.copy(file := data_of(folder), file.with_name("other.csv"))
    drop_last_row(other)
    file.write_text("a,b\n1")
    before = contents(folder)
    assert run(f"{folder}/job.yaml", folder, resume=True) == read_json(f"{folder}/metrics.json")
    assert "already finished" in cli(*resume(folder)).stderr
    assert "seed was 0 and is 1" in refused(*resume(folder, "--set", "seed=1"))
    refused(*resume(folder, other))
    assert contents(folder) == before


def test_it_resumes_by_the_flags_that_began_it():
    command = "tune", "format-1/bags.csv", "-o", "format-2/tune", "--resume"
    assert "model.recipe was paper and is auto" in refused(*command)
    command += "--set", "model.recipe=paper", "--set"
    assert "search.space was" in refused(*command, "search.space.k=[2, 4]")
    assert "data is not read" in cli(*command, "search.space.k=[2, 3]").stderr


def test_data_that_has_moved_is_compared_by_its_content():
    shutil.move("format-1/bags.csv", "moved.csv")
    assert "already finished" in cli(*resume("format-2/train", "moved.csv")).stderr


@pytest.mark.parametrize("folder", ["format-1/train", "format-2/tune", "format-2/compare"])
def test_a_damaged_result_is_made_again_on_the_stored_split_or_nothing_is_touched(folder):
    Path(folder, "labels.json").unlink()
    before, split = contents(folder), pd.read_parquet(f"{folder}/split.parquet")
    original = (file := data_of(folder)).read_text()
    drop_last_row(file)
    assert "cannot be resumed" in refused(*resume(folder))
    assert contents(folder) == before

    file.write_text(original)
    cli(*resume(folder))
    assert read_json(f"{folder}/labels.json")
    assert pd.read_parquet(f"{folder}/split.parquet").equals(split)
    model = Path(folder, "model.safetensors")
    assert contents(folder).get(model) == before.get(model)


def test_data_that_is_now_refused_needs_its_option_only_to_mend_a_result():
    folder = "format-2/train-trusted"
    scores = read_json(f"{folder}/metrics.json")
    Path(folder, "metrics.json").unlink()
    before = contents(folder)
    assert "--labels owl,wren,jay" in refused(*resume(folder))
    assert contents(folder) == before
    cli(*resume(folder, "--labels", "owl,wren,jay"))
    assert read_json(f"{folder}/metrics.json")["test"] == pytest.approx(scores["test"])


def test_a_model_reads_the_file_that_the_release_guessed_at_as_it_did():
    folder, file = "format-2/train-guessed", "format-2/guessed.csv"
    cli("predict", folder, file, "-o", "now.csv", "--ray", "off")
    then = pd.read_csv("format-2/guessed-predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[then.columns], then, atol=1e-4)
    scores = json.loads(cli("evaluate", folder, file, "--json").stdout)
    assert scores["f1_micro"] == pytest.approx(
        read_json(f"{folder}/metrics.json")["test"]["f1_micro"]
    )
