"""An output replaces only an empty file, or one that the same verb wrote and nobody changed."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from raymiml import load_model
from raymiml.core import progress
from tests.helpers import ROOT, cli, refused

FOREIGN, CHANGED = "did not write this file", "has changed since"
PREDICT = ("predict", "train", "bags.csv")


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
        assert_kept("model.csv", FOREIGN, "predict", model, "bags.csv", "-o", "model.csv")


def test_predictions_do_not_replace_a_picture():
    Path("pictures/3.png").rename("out.csv")
    Path("pictures/3.png").symlink_to("../out.csv")
    arguments = ["predict", "train-pictures", "pictures/list.csv", "-o", "out.csv"]
    assert_kept("out.csv", FOREIGN, *arguments)


def test_predictions_do_not_replace_a_file_that_a_reader_found():
    Path("pictures/part.csv").write_text("0.png\n1.png\n")
    Path("pictures/data.yaml").write_text("names: [owl]\ntrain: part.csv\n")
    arguments = ["predict", "train-pictures", "pictures/data.yaml", "-o", "pictures/part.csv"]
    assert_kept("pictures/part.csv", FOREIGN, *arguments)


@pytest.mark.parametrize(
    "file", ["train/split.parquet", "tune/trials.parquet", "audit/suspects.csv", "link.csv"]
)
def test_predictions_do_not_replace_a_file_of_any_run(file):
    Path("link.csv").symlink_to("compare/comparison.csv")
    assert_kept(file, FOREIGN, "predict", "train", "bags.csv", "-o", file)


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("two.csv", ["-o", "two.csv"]),
        ("two.parquet", ["-o", "two.parquet"]),
        ("two.explained.csv", ["-o", "two.csv", "--explain"]),
        ("two.csv", ["-o", "out.csv", "--instances", "two.csv"]),
        ("two.csv", ["-o", "out.csv", "--events", "two.csv"]),
        ("two.txt", ["-o", "out.csv", "--events", "two.txt"]),
    ],
)
def test_no_output_of_predict_replaces_a_user_s_table(file, flags):
    shutil.copy("bags.csv", file)
    before = set(Path().iterdir())
    assert_kept(file, FOREIGN, *PREDICT, *flags)
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_predict_replaces_its_own_files_and_empty_ones(ending):
    out = Path(f"train/out.{ending}")
    flags = ["-o", out, "--explain", "--instances", f"instances.{ending}"]
    out.touch()
    cli(*PREDICT, *flags)
    first = out.read_bytes()
    cli(*PREDICT, *flags, "--threshold", "0.001")
    assert b"" != first != out.read_bytes()


def test_a_table_that_only_looks_like_predictions_is_kept():
    cli(*PREDICT, "-o", "out.csv")
    shutil.copy("out.csv", "checked.csv")
    assert_kept("checked.csv", FOREIGN, *PREDICT, "-o", "checked.csv")


@pytest.mark.parametrize("column", ["notes", "labels"])
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_predictions_that_were_edited_are_kept(ending, column):
    cli(*PREDICT, "-o", out := f"out.{ending}")
    table = getattr(pd, f"read_{ending}")(out).assign(**{column: "owl"})
    getattr(table, f"to_{ending}")(out, index=False)
    assert_kept(out, CHANGED, *PREDICT, "-o", out)
    Path(out).unlink()
    cli(*PREDICT, "-o", out)


def test_a_file_that_is_saved_while_predict_works_is_kept():
    def save(stage):
        if stage.name == "Predictions":
            Path("out.csv").write_text("mine")

    with progress.listening(save):
        assert FOREIGN in refused(*PREDICT, "-o", "out.csv")
    assert Path("out.csv").read_text() == "mine"


@pytest.mark.parametrize("hides_missing", [False, True])
def test_the_same_holds_on_an_object_store(hides_missing, strict_s3):
    strict_s3.hides_missing = hides_missing
    for _ in range(2):
        cli(*PREDICT, "-o", strict_s3.uri("out.csv"))
    for name, message in ("out.csv", CHANGED), ("two.csv", FOREIGN):
        strict_s3.put(name, "mine")
        assert message in refused(*PREDICT, "-o", strict_s3.uri(name))
        assert strict_s3.objects()[name] == b"mine"


def test_export_replaces_only_an_export(monkeypatch):
    for module in ("runs.prediction.predict", "estimators.base"):
        monkeypatch.setattr(f"raymiml.{module}.export_onnx", lambda _, file: file.write(b"graph"))
    for _ in range(2):
        cli("export", "train", "-o", "model.onnx")
        load_model("train").save("model.onnx")
    Path("model.onnx").write_text("quantised")
    assert_kept("model.onnx", CHANGED, "export", "train", "-o", "model.onnx")
    Path("other.onnx").write_text("mine")
    assert_kept("other.onnx", FOREIGN, "export", "train", "-o", "other.onnx")
    with pytest.raises(ValueError, match=FOREIGN):
        load_model("train").save("other.onnx")


def test_save_replaces_only_a_model():
    model = load_model("train")
    Path("empty").touch()
    for file in ("empty", "empty", "tune/model.safetensors"):
        model.save(file)
        assert load_model(file).get_params() == model.get_params()
    safetensors.numpy.save_file({"w": np.ones(9)}, "weights.safetensors", {"format": "pt"})
    for file in map(Path, ("bags.csv", "weights.safetensors")):
        before = file.read_bytes()
        with pytest.raises(ValueError, match="not a raymiml model"):
            model.save(file)
        assert file.read_bytes() == before


@pytest.mark.parametrize("folder", ["pictures", "train", "bags.csv"])
def test_the_demo_and_embed_write_into_nothing_that_is_in_use(folder):
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert folder in refused("demo", "-o", folder, "--ray", "off")
    assert folder in refused("embed", "pictures/list.csv", "-o", folder)
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before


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
