"""No output replaces an input of the command or a file of a run."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import ROOT, cli, refused


@pytest.fixture(autouse=True)
def in_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/format-1", tmp_path / "copy"))


def assert_kept(file, message, *arguments):
    before = Path(file).read_bytes()
    assert message in refused(*arguments)
    assert Path(file).read_bytes() == before


@pytest.mark.parametrize(("labels", "more"), [("y.csv", []), ("y.explained.csv", ["--explain"])])
def test_predictions_do_not_replace_the_label_file(labels, more):
    Path(labels).write_text("id,owl\n1,1\n")
    arguments = ["predict", "train", "bags.csv", "--labels", labels, "-o", "y.csv", *more]
    assert_kept(labels, "the label file", *arguments)


@pytest.mark.parametrize(
    "spelling",
    ["./y.csv", "train/../y.csv", "~/y.csv", "file://{}/y.csv", "here/y.csv", "hard.csv"],
)
def test_an_input_is_known_by_any_name(spelling, monkeypatch):
    Path("y.csv").write_text("id,owl\n1,1\n")
    Path("here").symlink_to(".")
    Path("hard.csv").hardlink_to("y.csv")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    other = spelling.format(Path.cwd())
    for labels, output in ("y.csv", other), (other, "y.csv"):
        arguments = ["predict", "train", "bags.csv", "--labels", labels, "-o", output]
        assert_kept("y.csv", "the label file", *arguments)


def test_an_object_is_known_whatever_its_uri_s_options(strict_s3):
    strict_s3.put("bags.csv", content := Path("bags.csv").read_bytes())
    uri = strict_s3.uri("bags.csv")
    assert "the data itself" in refused(
        "predict", "train", uri, "-o", f"{uri}&allow_bucket_creation=false"
    )
    assert strict_s3.objects() == {"bags.csv": content}


def test_predictions_do_not_replace_the_model():
    Path("train/model.safetensors").rename("model.csv")
    Path("train/model.safetensors").symlink_to("../model.csv")
    for model in ("train", "model.csv"):
        assert_kept("model.csv", "the model", "predict", model, "bags.csv", "-o", "model.csv")


def test_predictions_do_not_replace_a_picture():
    Path("pictures/3.png").rename("out.csv")
    Path("pictures/3.png").symlink_to("../out.csv")
    arguments = ["predict", "train-pictures", "pictures/list.csv", "-o", "out.csv"]
    assert_kept("out.csv", "a file of the data", *arguments)


def test_predictions_do_not_replace_a_file_that_a_reader_found():
    Path("pictures/part.csv").write_text("0.png\n1.png\n")
    Path("pictures/data.yaml").write_text("names: [owl]\ntrain: part.csv\n")
    arguments = ["predict", "train-pictures", "pictures/data.yaml", "-o", "pictures/part.csv"]
    assert_kept("pictures/part.csv", "a file of the data", *arguments)


@pytest.mark.parametrize(
    "file", ["train/split.parquet", "tune/trials.parquet", "audit/suspects.csv", "link.csv"]
)
def test_predictions_do_not_replace_a_file_of_any_run(file):
    Path("link.csv").symlink_to("compare/comparison.csv")
    assert_kept(file, "of the run in", "predict", "train", "bags.csv", "-o", file)


@pytest.mark.parametrize("file", ["train/predictions.csv", "train/scores.parquet"])
def test_earlier_predictions_in_the_run_are_replaced(file):
    Path(file).write_text("earlier")
    cli("predict", "train", "bags.csv", "-o", file)
    assert Path(file).read_bytes() != b"earlier"


def test_a_resumed_run_does_not_replace_its_data_or_its_job_file():
    Path("tune/model.safetensors").unlink()
    resume = ["tune", "-o", "tune", "--resume", "--job"]
    shutil.copy("tune/job.yaml", "tune/best.yaml")
    assert_kept("tune/best.yaml", "the job file", *resume, "tune/best.yaml")

    shutil.copy("bags.csv", "tune/report.html")
    Path("link.csv").symlink_to("tune/report.html")
    assert_kept("link.csv", "an input of the run", *resume, "tune/job.yaml", "link.csv")

    shutil.copy("bags.csv", "tune/data.csv")
    cli(*resume, "tune/job.yaml", "tune/data.csv")
    assert Path("tune/model.safetensors").exists()
