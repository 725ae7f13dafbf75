"""unfinished-1/ holds a run that was interrupted under the first release. Never write it again."""

import shutil
from pathlib import Path

import pytest

from raymiml import run
from raymiml.runs.outputs.directory import FIT_VERSION
from tests.helpers import cli, read_json, trials

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


def test_the_partial_work_of_another_version_is_set_aside_and_done_again(tmp_path):
    for name in ("format-1", "unfinished-1"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    folder, new = tmp_path / "unfinished-1" / "tune", tmp_path / "new"
    (folder / "ray").mkdir()
    (folder / "ray" / "checkpoint.pt").write_text("of another layout")
    before = {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    scores = run(folder / "job.yaml", new)
    said = cli("tune", "--job", folder / "job.yaml", "-o", folder, "--resume").stderr
    assert "Its work is set aside in old-fit-1, and done again" in said
    assert {name: (folder / "old-fit-1" / name).read_bytes() for name in before} == before
    assert trials(folder) == trials(new)
    assert read_json(folder / "metrics.json") == scores
    assert read_json(folder / "run.json")["fit_version"] == FIT_VERSION
