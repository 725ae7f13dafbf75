"""The examples of the README and the walk-throughs, run on generated files with their names.

tests/cluster runs `raymiml demo` and `ray job submit`.
"""

import io
import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import soundfile
import tifffile
import yaml
from PIL import Image

from raymiml import load_model
from raymiml.config.job import load_job
from raymiml.data.kinds.pictures import decode_picture
from raymiml.encoders import timm_networks
from tests import media
from tests.cluster.test_serve import running
from tests.encoders.networks import write_picture_model
from tests.helpers import ROOT, cli, python, separable_bags, write_pictures

SEASON = "docs/walk-recordings.md"


def code_blocks(page, language=r"\w+"):
    return re.findall(rf"^```({language})\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def write_birds(folder, page="README.md"):
    """The page's own rows, and more like them."""
    rows = code_blocks(page, "csv")[0][1].splitlines()
    for number in range(3, 31):
        species = ";".join(name for bit, name in enumerate(media.PITCHES) if number >> bit & 1)
        site = [f"site{number % 5}"] * ("site" in rows[0])
        rows.append(",".join([f"r{number}.wav", *site, species]))
    for seed, row in enumerate(rows[1:]):
        file, *_, species = row.split(",")
        calls = [(name, 0.5) for name in species.split(";") if name]
        soundfile.write(folder / file, media.sound(calls, 1.5, seed=seed), 8000)
    (folder / "species.csv").write_text("\n".join(rows))
    for name in ("new_recordings", "next-season"):
        (folder / name).mkdir()
        soundfile.write(folder / name / "night.flac", media.sound([("owl", 3)], 8, seed=99), 8000)


def write_slides(folder):
    rows, data = code_blocks("docs/walk-slides.md", "csv")[0][1].splitlines(), separable_bags(40, 2)
    rows += [f"case_{n},slide_{n + 1:03},{a:g},{b:g}" for n, (a, b) in enumerate(data.Y) if n > 2]
    (folder / "slides.csv").write_text("\n".join(rows))
    (folder / "cohort.csv").write_text("\n".join(rows))
    for shift, name in enumerate(["features", "new-features", "cohort"]):
        (folder / name).mkdir()
        for number, bag in enumerate(data.X, start=1):
            with h5py.File(folder / name / f"slide_{number:03}.h5", "w") as file:
                file["features"] = bag + shift / 99
                file["coords"] = 256 * np.eye(len(bag), 2, dtype=int)


def write_tags(folder):
    listed = write_pictures(folder / "new-pictures", n_pictures=60).read_text().splitlines()[1:]
    rows, names = [], np.array(["cat", "sofa", "dog"])
    (folder / "img").mkdir()
    for number, line in enumerate(listed, start=1):
        file, *marks = line.split(",")
        (folder / f"img/{number:04}.jpg").write_bytes((folder / "new-pictures" / file).read_bytes())
        rows.append(f"img/{number:04}.jpg,{';'.join(names[np.array(marks) == '1'])}")
    shown = code_blocks("docs/walk-pictures.md", "csv")[0][1].splitlines()
    (folder / "tags.csv").write_text("\n".join(shown + rows[3:45]))
    (folder / "test.csv").write_text("\n".join(shown[:1] + rows[45:]))


@pytest.fixture(autouse=True)
def no_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(timm_networks, "_download", timm_networks.build)
    monkeypatch.setattr("raymiml.encoders.names.FROZEN_BACKBONE", str(tmp_path / "dinov2"))
    monkeypatch.setattr("raymiml.encoders.recording_encoder.DEFAULT_BACKBONE", "test_resnet")
    monkeypatch.chdir(tmp_path)


def commands(page):
    lines = [line for _, code in code_blocks(page, "sh") for line in code.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def follow(words):
    """Run a command, and answer what it asks with a yes."""
    printed = cli(*words[1:]).stdout
    if words[1] in ("suggest", "audit"):
        asked = pd.read_csv(Path(words[words.index("-o") + 1], "to_check.csv"))
        asked[:20].assign(checked=1).to_csv("checked.csv", index=False)
    return printed


@pytest.mark.parametrize(
    ("page", "prepare", "made"),
    [
        ("README.md", write_birds, "calls.txt"),
        (SEASON, partial(write_birds, page=SEASON), "days.csv"),
        ("docs/walk-slides.md", write_slides, "patches.slide_001.geojson"),
    ],
)
def test_the_examples_run(page, prepare, made, tmp_path):
    prepare(tmp_path)
    printed = [follow(words) for words in commands(page) if words[0] == "raymiml"]
    for _, code in code_blocks(page, "python"):
        exec(code, {})
    assert re.search(r"0\.\d\d\d", "".join(printed))
    assert (tmp_path / made).is_file()
    assert all((run / "report.html").is_file() for run in (tmp_path / "runs").iterdir())


@pytest.mark.ray
def test_crowd_tags_reach_a_server_and_an_onnx_file(tmp_path, monkeypatch):
    monkeypatch.setattr("raymiml.coasl.inputs._MIN_STEPS", 1)
    write_picture_model(tmp_path / "dinov2")
    write_tags(tmp_path)
    *steps, serve, curl = commands("docs/walk-pictures.md")
    for words in steps:
        follow([*words, "--ray", "off"] if words[1] == "tune" else words)
    expected = load_model("runs/tuned").predict_proba(["img/0001.jpg"])[0]
    with running(8000, sys.executable, "-m", *serve, cwd=tmp_path):
        (answer,) = json.loads(subprocess.check_output([*curl, "--noproxy", "*"]))["predictions"]
    np.testing.assert_allclose(list(answer["probabilities"].values()), expected, atol=1e-3)
    follow(commands("docs/deployment.md")[0])
    exec(code_blocks("docs/deployment.md", "python")[0][1], own := {})
    np.testing.assert_allclose(own["probabilities"][0], expected, atol=1e-3)


@pytest.mark.ray
def test_a_users_own_ray_program_runs(tmp_path):
    program = "".join(code for _, code in code_blocks("docs/walk-ray.md", "python"))
    (tmp_path / "program.py").write_text(program)
    # A Ray of its own, and not the cluster of other tests.
    own = {"RAY_ADDRESS": "local", "HOME": str(tmp_path)}
    printed = python("program.py", env=os.environ | own).stdout
    assert float(re.search(r"Test mAP: (\S+)", printed)[1]) > 0.9
    found = pd.read_parquet("found")
    assert (len(found), list(found)) == (200, ["id", "labels", "p_cat", "p_dog"])
    assert load_model("tagger.safetensors").label_names_ == ["cat", "dog"]


@pytest.mark.parametrize("n_bands", [1, 3, 5])
def test_deep_pictures_are_scaled_for_onnx_as_the_manual_says(n_bands):
    values = np.random.default_rng(0).integers(7000, 9000, (8, 8, n_bands), np.uint16).squeeze()
    pixel_range = {"integer": [[7100 + 99 * band, 8800] for band in range(n_bands)]}
    own = {"np": np, "json": json, "Image": Image}
    own["metadata"] = {"pixel_range": json.dumps(pixel_range)}
    _, (_, scaling), (_, colours) = code_blocks("docs/deployment.md", "python")
    if n_bands == 5:
        scaling = scaling.replace("255 * shares", "255 * shares @ band_colours(5)")
    exec(scaling + colours, own)
    pages = np.moveaxis(np.atleast_3d(values), 2, 0)
    tifffile.imwrite(content := io.BytesIO(), pages, photometric="minisblack")
    expected = np.int16(decode_picture(content.getvalue(), "a", 8, pixel_range))
    np.testing.assert_allclose(own["as_8_bits"](values).convert("RGB"), expected, atol=1)


@pytest.mark.parametrize("page", ["jobs", "sweeps"])
def test_the_job_files_are_valid(page):
    for _, code in code_blocks(f"docs/{page}.md", "yaml"):
        assert load_job(yaml.safe_load(code)) != load_job({})


def test_the_architecture_names_code_that_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = "|".join(folder.parent.name for folder in ROOT.glob("raymiml/*/__init__.py"))
    names = re.findall(rf"`((?:{packages})(?:\.\w+)+)`", page)
    assert names
    for name in names:
        pkgutil.resolve_name(f"raymiml.{name}")


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"
