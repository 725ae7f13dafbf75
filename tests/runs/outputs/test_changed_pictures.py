"""`--resume` tells pictures by their content."""

import json
import os
import shutil

import pytest

from raymiml import run
from raymiml.core import progress
from tests.helpers import ROOT, TINY, read_json, write_pictures

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")

CHANGED = "pictures have changed under the same names"


def job(listed, **data):
    model = TINY | {"n_epochs": 2, "freeze_backbone": True}
    return {"data": {"train": listed, **data}, "model": model, "ray": "off"}


def swap(folder):
    """Exchange two pictures' contents. Doing it again restores them."""
    for source, target in (("0.png", "spare"), ("1.png", "0.png"), ("spare", "1.png")):
        os.rename(folder / source, folder / target)


def interrupt(stage):
    if stage.name == "Epoch":
        raise KeyboardInterrupt


@pytest.mark.parametrize("part", ["train", "test"])
def test_changed_pictures_are_refused_and_moved_ones_are_not(part, tmp_path):
    def job_in(folder):
        return job(folder / "train/list.csv", test=folder / "test/list.csv")

    (here := tmp_path / "here").mkdir()
    for seed, name in enumerate(("train", "test")):
        write_pictures(here / name, 16, seed)
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        run(job_in(here), tmp_path / "run")
    for status in ("interrupted", "done"):
        swap(here / part)
        with pytest.raises(ValueError, match=CHANGED):
            run(job_in(here), tmp_path / "run", resume=True)
        assert read_json(tmp_path / "run/run.json")["status"] == status
        swap(here / part)
        moved = shutil.copytree(here, tmp_path / status, copy_function=shutil.copy)
        assert "test" in run(job_in(moved), tmp_path / "run", resume=True)
    with pytest.raises(ValueError, match="seed was 0 and is 1"):
        run(job_in(here) | {"seed": 1}, tmp_path / "run", resume=True)


def test_an_unfinished_run_of_the_release_goes_on_and_gets_the_new_fingerprint(tmp_path):
    for name in ("pictures", "train-pictures"):
        shutil.copytree(ROOT / "tests/release/format-1" / name, tmp_path / name)
    folder = tmp_path / "train-pictures"
    record = read_json(folder / "run.json")
    (folder / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    run(folder / "job.yaml", folder, resume=True)
    swap(tmp_path / "pictures")
    with pytest.raises(ValueError, match=CHANGED):
        run(folder / "job.yaml", folder, resume=True)


def test_the_check_the_fingerprint_and_the_cache_share_one_request(strict_s3, tmp_path):
    strict_s3.put_folder("pictures", write_pictures(tmp_path / "pictures", 16).parent)
    run(job(strict_s3.uri("pictures/list.csv")), tmp_path / "run")
    actions = [request.action for request in strict_s3.log if request.key.endswith(".png")]
    n_train, n_held_out = 10, 6
    # Reading the list asks for one picture, to see that it is there and that the paths are right.
    assert actions.count("HEAD") == 1
    # The check, the frozen features and the range, and then scoring and at most a thumbnail each.
    assert set(actions[1:]) == {"GET"}
    assert 0 <= actions.count("GET") - 2 * 16 - n_train <= 2 * n_held_out
