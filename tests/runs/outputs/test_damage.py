"""`--resume` on a finished run whose results are damaged."""

import shutil

import pytest
import yaml

from raymiml import load_model, run
from raymiml.estimators.spec import MethodSpec
from tests.helpers import cli, history, read_json, trials

_NO_RESULTS = ("run.json", "job.yaml", "history.jsonl")


def results(folder):
    return sorted(f for f in folder.iterdir() if f.is_file() and f.name not in _NO_RESULTS)


def truncate(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].rstrip())
    return content


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_each_damaged_result_is_made_again_and_the_old_file_kept(task, quick_job, tmp_path):
    job, folder = quick_job(task), tmp_path / "run"
    scores = run(job, folder)
    for file in results(folder):
        # The trials' timings differ from one sweep to the next.
        before = trials(folder) if file.name == "trials.parquet" else file.read_bytes()
        truncate(file)
        damaged = file.read_bytes()
        said = cli(task, "--job", folder / "job.yaml", "-o", folder, "--resume").stderr
        assert f"missing or damaged: {file.name}." in said
        assert [old.read_bytes() for old in folder.glob(f"old-*-{file.name}")] == [damaged]
        if file.name == "trials.parquet":
            assert trials(folder) == before
        elif file.name == "best.yaml":
            assert yaml.safe_load(file.read_bytes()) == yaml.safe_load(before)
        elif (task, file.name) != ("tune", "report.html"):
            assert file.read_bytes() == before
    assert run(job, folder, resume=True) == scores


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_damage_is_found_in_a_run_without_checksums(task, stored, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(MethodSpec, "check_resources", interrupt)
    for file in results(folder := stored / task):
        content = truncate(file)
        with pytest.raises(KeyboardInterrupt):
            run(folder / "job.yaml", folder, resume=True)
        assert f"missing or damaged: {file.name}." in caplog.text
        file.write_bytes(content)


def test_a_released_run_gets_its_model_back(stored):
    truncate(stored / "train/model.safetensors")
    run(stored / "train/job.yaml", stored / "train", resume=True)
    assert load_model(stored / "train").label_names_ == ["owl", "wren", "jay"]


def test_an_intact_model_is_not_trained_again_for_its_report(stored, monkeypatch):
    data = {"train": stored / "vectors.csv", "labels": ["owl", "wren", "jay"]}
    job = {"data": data, "model": {"n_epochs": 3}}
    run(job, folder := stored / "run")
    shutil.rmtree(folder / "ray")
    report, lines = truncate(folder / "report.html"), history(folder)
    monkeypatch.setattr(MethodSpec, "fit", None)
    run(job, folder, resume=True)
    assert ((folder / "report.html").read_bytes(), history(folder)) == (report, lines)


def test_a_damaged_fit_is_made_again(quick_job, tmp_path):
    scores = run(quick_job("audit"), folder := tmp_path / "run")
    truncate(folder / "ray/model0-split1.safetensors")
    (folder / "noise.json").unlink()
    assert run(quick_job("audit"), folder, resume=True) == scores
    assert read_json(folder / "noise.json")


def test_a_truncated_model_on_s3_is_made_again(quick_job, strict_s3):
    run(quick_job("train"), strict_s3.uri("run"))
    model = strict_s3.objects()["run/model.safetensors"]
    strict_s3.put("run/model.safetensors", model[:100])
    run(quick_job("train"), strict_s3.uri("run"), resume=True)
    assert strict_s3.objects()["run/model.safetensors"] == model
