"""`raymiml jobs`, from a clone and from the wheel that jobs/Dockerfile makes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raymiml.runs import cluster_files
from tests.helpers import ROOT, cli, python, refused

FILES = {
    file.relative_to(ROOT).as_posix(): file.read_bytes()
    for file in (ROOT / "cluster.yaml", *ROOT.glob("jobs/[!.]*"))
}


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_a_clones_files_are_copied_beside_what_is_there(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/mine.yaml").write_bytes(b"mine")
    assert "  jobs/rayjob.yaml\n" in cli("jobs", "-o", tmp_path).stdout
    assert contents(tmp_path) == FILES | {"jobs/mine.yaml": b"mine"}


@pytest.mark.parametrize("name", ["cluster.yaml", "jobs/runtime-env.yaml", "jobs"])
def test_nothing_is_written_if_a_file_is_in_the_way(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"mine")
    assert name in refused("jobs", "-o", tmp_path).replace(tmp_path.name, "")
    assert contents(tmp_path) == {name: b"mine"}


def test_a_link_that_leads_nowhere_is_not_replaced(tmp_path):
    (tmp_path / "cluster.yaml").symlink_to("unmounted")
    assert "already has cluster.yaml" in refused("jobs", "-o", tmp_path)


def test_a_uri_is_refused(tmp_path):
    assert "Name a local folder" in refused("jobs", "-o", tmp_path.as_uri())


def test_an_installation_without_the_files_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_files, "__file__", str(tmp_path / "raymiml/runs/cluster_files.py"))
    assert "Install raymiml again" in cli("jobs", "-o", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def run_wheel_step(source):
    """Run the Dockerfile's step that makes or finds the wheel, with no package index."""
    dockerfile = (ROOT / "jobs/Dockerfile").read_text().replace("\\\n", "")
    step = re.search(r"^RUN (mkdir \.\./wheel .*)", dockerfile, re.M)[1]
    script = f'pip() {{ "$0" -m pip "$@" --no-build-isolation --no-index; }}; {step}'
    command = ["bash", "-c", script, sys.executable]
    return subprocess.run(command, cwd=source, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from only what Docker is sent of a clone."""
    (source := tmp_path_factory.mktemp("build") / "source").mkdir()
    sent = re.findall(r"^!([^*\n]+)$", (ROOT / "jobs/Dockerfile.dockerignore").read_text(), re.M)
    for name in sent:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    done = run_wheel_step(source)
    assert done.returncode == 0, done.stdout + done.stderr
    (built,) = source.parent.glob("wheel/*")
    return built


@pytest.mark.parametrize("scheme", ["--prefix", "--target"])
def test_the_command_works_from_an_installed_wheel(scheme, wheel, tmp_path):
    # Without --ignore-installed, pip would first remove the raymiml that is being tested.
    options = ["--no-deps", "--no-index", "--no-compile", "--ignore-installed"]
    python("-m", "pip", "install", *options, scheme, tmp_path / "installed", wheel)
    (start,) = tmp_path.rglob("raymiml/__main__.py")
    (shipped,) = tmp_path.rglob("cluster.yaml")
    assert shipped.read_bytes() == FILES["cluster.yaml"]
    shipped.write_bytes(b"of the wheel")
    environment = os.environ | {"PYTHONPATH": str(start.parents[1])}
    python("-m", "raymiml", "jobs", "-o", "new/out", cwd=tmp_path, env=environment)
    assert contents(tmp_path / "new/out") == FILES | {"cluster.yaml": b"of the wheel"}


@pytest.mark.parametrize("n_wheels", [0, 1, 2])
def test_without_a_clone_the_image_needs_exactly_one_wheel(n_wheels, tmp_path):
    cli("jobs", "-o", tmp_path / "source")
    for number in range(n_wheels):
        (tmp_path / f"source/raymiml-{number}-py3-none-any.whl").touch()
    done = run_wheel_step(tmp_path / "source")
    assert (done.returncode == 0) == (n_wheels == 1) == bool(contents(tmp_path / "wheel"))
    assert ("exactly one wheel" in done.stderr) == (n_wheels != 1)
