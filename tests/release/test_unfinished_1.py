"""unfinished-1/ holds runs that were interrupted under the first release. Never write it again."""

import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from raymiml import run
from tests.helpers import cli, read_json

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")


@pytest.mark.parametrize(
    ("task", "said", "n_fits_kept"),
    [
        ("train", "Going on after epoch 1", 0),
        ("tune", "Going on after 2 finished trials", 0),
        ("compare", "2 stored fits would differ now", 5),
        ("audit", "2 stored fits would differ now", 0),
    ],
)
def test_a_resumed_run_ends_as_a_new_one_does(task, said, n_fits_kept, tmp_path):
    for name in ("format-1", "unfinished-1"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    folder, new = tmp_path / "unfinished-1" / task, tmp_path / "new"
    scores = run(folder / "job.yaml", new)
    written = {file: file.stat().st_mtime for file in folder.glob("ray/model*")}
    assert said in cli(task, "--job", folder / "job.yaml", "-o", folder, "--resume").stderr
    kept = [f for f, time in written.items() if f.stat().st_mtime == time]
    assert len(kept) == n_fits_kept
    for file in new.glob("ray/model*"):
        resumed = safetensors.numpy.load_file(folder / "ray" / file.name)
        for key, array in safetensors.numpy.load_file(file).items():
            assert resumed[key] * 1.0 == pytest.approx(array * 1.0, abs=1e-3), file.name
    for part, resumed in read_json(folder / "metrics.json").items():
        assert resumed == pytest.approx(scores[part], abs=1e-3)
    assert read_json(folder / "run.json")["fit_version"] == 2
