"""Data, runs and models on an S3-compatible server on loopback."""

import os
import pickle

import pytest
from pyarrow import fs

from raymiml import load_model, read_dataset, run
from raymiml.config.job import load_job
from raymiml.core import progress
from raymiml.estimators import coasl_training
from raymiml.storage import location
from raymiml.storage.folderless import without_folders
from raymiml.storage.location import Location
from tests.helpers import TINY, cli, refused, write_pictures

ODD_NAMES = ["a b", "a%20b", "a+b", "a#b", "a?b", "a?x=1", "100%", "%2525", "é", "a\tb"]


@pytest.fixture
def s3(strict_s3):
    """Gives the URI of a name in a new bucket."""
    return strict_s3.uri


def test_a_write_is_one_upload_to_its_own_key(strict_s3):
    Location.of(strict_s3.uri("new/folder/a")).write("owl")
    with Location.of(strict_s3.uri("new/folder/b")).writing() as stream:
        stream.write(b"wren")
    assert strict_s3.objects() == {"new/folder/a": b"owl", "new/folder/b": b"wren"}
    writes = [request[:2] for request in strict_s3.log if request.action in ("PUT", "COPY")]
    assert writes == [("PUT", "team/new/folder/a"), ("PUT", "team/new/folder/b")]


def test_a_block_that_raises_leaves_the_earlier_object(strict_s3):
    strict_s3.put("a", "first")

    def interrupted():
        with Location.of(strict_s3.uri("a")).writing() as stream:
            stream.write(bytes(2**24))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert strict_s3.objects() == {"a": b"first"}


def test_an_upload_that_fails_half_way_is_aborted(strict_s3):
    file, content = Location.of(strict_s3.uri("a")), os.urandom(9 * 2**20)
    with file.writing() as stream:
        stream.write(content)
    answers = iter([False, True])
    strict_s3.fails = lambda action, key: action == "PUT" and next(answers)
    with pytest.raises(ValueError, match="cannot be written"):
        file.write(content[::-1])
    assert strict_s3.log[-1].action == "DELETE"
    assert file.read_bytes() == content


def test_a_write_that_is_not_allowed_is_refused_before_the_work(strict_s3):
    outside = Location.of(strict_s3.uri("../other/a"))
    with pytest.raises(ValueError, match=r"cannot be written.*AccessDenied"), outside.writing():
        pytest.fail("the block should not start")


def test_other_object_stores_get_one_upload_through_arrow(tmp_path, monkeypatch):
    monkeypatch.setattr(location, "_OBJECT_STORES", ("subtree",))
    file = Location(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "a.gz", "a.gz")
    with file.writing() as stream:
        stream.write(b"owl")
        assert not os.listdir(tmp_path)
    assert (tmp_path / "a.gz").read_bytes() == b"owl"


def test_other_libraries_get_a_store_without_folders(strict_s3):
    folder = Location.of(strict_s3.uri("run"))
    store = pickle.loads(pickle.dumps(without_folders(folder)))
    assert store == without_folders(folder)
    store.create_dir(folder.path)
    assert not strict_s3.log
    with store.open_output_stream(file := f"{folder.path}/a.gz", compression=None) as stream:
        stream.write(b"owl")
    assert strict_s3.objects() == {"run/a.gz": b"owl"}
    assert store.open_input_stream(file, compression=None).read() == b"owl"
    assert store.open_input_file(file).size() == store.get_file_info(file).size == 3
    assert [info.path for info in store.get_file_info(fs.FileSelector(folder.path))] == [file]
    store.delete_dir_contents(folder.path)
    assert "run/a.gz" not in strict_s3.objects()


def test_every_key_survives_listing_joining_and_its_uri(strict_s3):
    for name in ODD_NAMES:
        strict_s3.put(f"{name}/{name}.png", name)
    top = Location.of(strict_s3.uri())
    assert top.names() == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        file = Location.of((top / name / f"{name}.png").absolute)
        assert file.is_file()
        assert file.read_bytes().decode() == name
        assert Location.of(file.parent.absolute).names() == [f"{name}.png"]
    data = read_dataset(strict_s3.uri())
    assert [
        f"{n}/{n}.png" for n in (Location.of(x).read_bytes().decode() for x in data.X)
    ] == data.ids


def test_a_typed_uri_is_unescaped_once_and_keeps_its_options_at_the_end(strict_s3):
    bucket, _, options = strict_s3.uri().partition("/team/")
    keys = {"a%20b": "a b", "a%2520b": "a%20b", "a%3Fb": "a?b", "a?.png": "a?.png", "x/../a": "a"}
    for typed, key in (keys | {same: same for same in ("a b", "a+b", "a#b", "5%")}).items():
        assert Location.of(f"{bucket}/team/{typed}{options}").path.endswith(f"/team/{key}")
    folder = Location.of(f"{bucket}/run/{options}")
    assert str(folder / "a b+#5%.png") == f"{bucket}/run/a b+#5%.png{options}"
    assert str(folder.parent) == f"{bucket}{options}"


def test_a_list_and_a_job_may_point_to_the_folder_above(strict_s3):
    strict_s3.put("pictures/a%20?.png", "owl")
    strict_s3.put("lists/list.csv", "path,owl\n../pictures/a%20?.png,1\n")
    strict_s3.put("jobs/job.yaml", "data: {train: ../lists/list.csv}")
    data = read_dataset(load_job(strict_s3.uri("jobs/job.yaml")).data.train)
    assert Location.of(data.X[0]).read_bytes() == b"owl"


@pytest.mark.parametrize("hides_missing", [False, True])
def test_a_run_may_be_the_allowed_prefix_itself(hides_missing, strict_s3, bag_file):
    strict_s3.hides_missing = hides_missing
    cli("train", bag_file, "-o", strict_s3.uri(), "--ray", "off", "--set", "model.recipe=paper")
    assert load_model(strict_s3.uri()).label_names_[0] == "species0"
    assert "may not be listed" in refused("train", bag_file, "-o", strict_s3.uri("../other"))


def test_no_layout_is_looked_for_above_the_allowed_prefix(strict_s3):
    strict_s3.put("images/train/a.png", "owl")
    strict_s3.put("labels/train/a.txt", "")
    assert read_dataset(strict_s3.uri("images/train")).ids == ["a.png"]


@pytest.mark.parametrize("n_failures", [2, 1000])
def test_training_outlasts_failed_checkpoints(n_failures, strict_s3, bag_file, monkeypatch, caplog):
    monkeypatch.setattr(coasl_training, "_RETRY_SECONDS", (0, 0))
    left = iter(range(n_failures, -1000, -1))
    strict_s3.fails = lambda action, key: action == "PUT" and key.endswith(".pt") and next(left) > 0
    job = {"data": {"train": bag_file}, "model": {"method": "coasl", "n_epochs": 2}, "ray": "off"}
    run(job, strict_s3.uri("run"))
    assert "run/model.safetensors" in strict_s3.objects()
    statuses = [r.status for r in strict_s3.log if r[:2] == ("PUT", "team/run/ray/checkpoint.pt")]
    assert statuses[:3] == [400, 400, 200 if n_failures == 2 else 400]
    assert ("checkpoint could not be written" in caplog.text) == (n_failures > 2)


def test_a_run_is_written_resumed_and_loaded_there(s3, tmp_path):
    for file in write_pictures(tmp_path / "my pictures", 24).parent.iterdir():
        Location.of(s3(f"my pictures/{file.name}")).write(file.read_bytes())
    job = {"data": {"train": s3("my pictures/list.csv")}, "model": TINY | {"n_epochs": 3}}
    epochs = []

    def interrupt_once(stage):
        if stage.name == "Epoch":
            epochs.append(stage.seconds)
            if len(epochs) == 1:
                raise KeyboardInterrupt

    with progress.listening(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            run(job, s3("run"))
        with pytest.raises(ValueError, match="not empty"):
            run(job, s3("run"))
        scores = run(job, s3("run"), resume=True)
    assert epochs[0] == epochs[1], "the first epoch should come from the checkpoint"

    local = job | {"data": {"train": tmp_path / "my pictures/list.csv"}}
    assert run(local, tmp_path / "run") == scores
    assert (
        Location.of(s3("run/model.safetensors")).read_bytes()
        == (tmp_path / "run/model.safetensors").read_bytes()
    )
    assert load_model(s3("run")).label_names_ == ["red", "green", "blue"]
    cli("predict", s3("run"), s3("my pictures"), "-o", s3("out.csv"))
    assert len(Location.of(s3("out.csv")).read_bytes().splitlines()) == 25


def test_a_sweep_is_resumed_there(s3, bag_file):
    job = {"data": {"train": bag_file}, "search": {"space": {"k": [2, 3]}}, "ray": "off"}
    seconds = []

    def interrupt_once(stage):
        if stage.name == "Trial":
            seconds.append(stage.seconds)
            if len(seconds) == 1:
                raise KeyboardInterrupt

    with progress.listening(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            run(job, s3("run"))
        assert run(job, s3("run"), resume=True)["test"]["f1_micro"] > 0.8
    assert seconds[0] == seconds[1] != seconds[2]
