"""One run per folder: on a local disk, and on the S3 mock."""

import errno
import fcntl
import subprocess
import sys
from contextlib import contextmanager

import pytest

from raymiml import run
from raymiml.core import progress
from raymiml.core.errors import InputError, RunError
from raymiml.estimators.imimlc import IMIMLCSpec
from raymiml.runs import demo
from raymiml.runs import run as run_module
from raymiml.runs.outputs import lock
from raymiml.storage.location import Location
from tests.helpers import ROOT, refused


def before_first_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def patched(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, patched)


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_POLL_SECONDS", 0.05)


@pytest.fixture
def uri(strict_s3):
    """A run's folder, to which the credentials are limited."""
    strict_s3.prefix = "team/run/"
    return strict_s3.uri()


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_a_second_run_is_refused_at_any_time(task, quick_job, tmp_path, monkeypatch):
    output, n_refused = tmp_path / "run", []

    def intrude():
        for resume in (False, True):
            with pytest.raises(InputError, match=r"another run is using|holds a run"):
                run(quick_job(task), output, resume)
            n_refused.append(1)

    before_first_call(monkeypatch, run_module, "read_files", intrude)
    before_first_call(monkeypatch, run_module, "connect", intrude)
    before_first_call(monkeypatch, IMIMLCSpec, "fit_predictor", intrude)
    scores = run(quick_job(task), output)
    assert len(n_refused) == 6
    assert run(quick_job(task), output, resume=True) == scores


def test_the_demo_holds_its_folder_while_ray_starts(bag_file, tmp_path, monkeypatch):
    @contextmanager
    def connect(*_, **__):
        assert "another run is using" in refused("train", bag_file, "-o", tmp_path / "run")
        raise KeyboardInterrupt
        yield

    monkeypatch.setattr(demo, "connect", connect)
    with pytest.raises(KeyboardInterrupt):
        demo.run_demo(tmp_path / "run", "local")
    assert not (tmp_path / "run").exists()


_FORKS_WHILE_READING = """
import os, sys
from raymiml.runs import dispatch, run

def read_files(*arguments):
    if os.fork() == 0:
        print("reading", flush=True)
    sys.stdin.read()
    os._exit(0)

run.read_files = read_files
dispatch.run({}, sys.argv[1])
"""


def test_a_killed_run_frees_its_folder_although_its_child_lives(quick_job, tmp_path):
    command = [sys.executable, "-c", _FORKS_WHILE_READING, tmp_path / "run"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT
    ) as first:
        assert first.stdout.readline() == b"reading\n"
        with pytest.raises(InputError, match="another run is using"):
            run(quick_job("train"), tmp_path / "run")
        first.kill()
        first.wait()
        assert run(quick_job("train"), tmp_path / "run")


def test_a_refused_run_removes_only_the_folders_that_it_made(tmp_path):
    (tmp_path / "mine").mkdir()
    for output in ("mine", "mine/runs/first"):
        refused("train", tmp_path / "absent.csv", "-o", tmp_path / output)
        assert list((tmp_path / "mine").iterdir()) == []


def test_on_s3_a_refused_run_blocks_none_and_a_living_one_does(uri, quick_job, monkeypatch):
    def intrude():
        with pytest.raises(InputError, match="another run is using"):
            run(quick_job("train"), uri, resume=True)

    refused("train", "absent.csv", "-o", uri)
    before_first_call(monkeypatch, run_module, "read_files", intrude)
    assert run(quick_job("train"), uri)


def test_on_s3_a_killed_run_is_resumed_once_its_lease_expires(uri, quick_job, monkeypatch):
    def interrupt(stage):
        raise KeyboardInterrupt

    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        run(quick_job("train"), uri)
    (Location.of(uri) / ".lock").write("the token of a killed run")
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0.3)
    assert run(quick_job("train"), uri, resume=True)
    assert (Location.of(uri) / ".lock").read_bytes() == b""


@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_on_s3_a_run_that_lost_its_folder_writes_no_result(task, uri, quick_job, monkeypatch):
    folder = Location.of(uri)
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 600)
    before_first_call(monkeypatch, IMIMLCSpec, "fit", lambda: (folder / ".lock").write("other"))
    with pytest.raises(RunError, match="taken this folder over"):
        run(quick_job(task), uri)
    assert not {"model.safetensors", "metrics.json", "suspects.csv"} & set(folder.names())
    assert b'"running"' in (folder / "run.json").read_bytes()
    assert (folder / ".lock").read_bytes() == b"other"


def test_on_s3_a_lock_that_cannot_be_read_ends_no_run(uri, strict_s3, quick_job, monkeypatch):
    def fail():
        strict_s3.fails = lambda action, key: key.endswith(".lock")

    before_first_call(monkeypatch, IMIMLCSpec, "fit", fail)
    run(quick_job("train"), uri)
    assert b'"done"' in strict_s3.objects()["run.json"]


def test_a_finished_run_prints_its_scores_from_read_only_storage(uri, strict_s3, quick_job):
    scores = run(quick_job("train"), uri)
    strict_s3.fails = lambda action, key: action in ("PUT", "POST")
    assert run(quick_job("train"), uri, resume=True) == scores


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_mount_without_locks_is_held_too(code, quick_job, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, "No locks")

    def intrude():
        with pytest.raises(InputError, match="another run is using"):
            run(quick_job("train"), tmp_path / "run")

    monkeypatch.setattr(fcntl, "flock", flock)
    before_first_call(monkeypatch, run_module, "connect", intrude)
    scores = run(quick_job("train"), tmp_path / "run")
    assert run(quick_job("train"), tmp_path / "run", resume=True) == scores
