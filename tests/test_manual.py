"""The examples of the README and the walk-throughs, run on generated files with their names.

tests/cluster runs the README's `raymiml demo` and `ray job submit`.
"""

import io
import json
import re
import shlex
from functools import partial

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
from tests.encoders.networks import write_picture_model
from tests.helpers import ROOT, cli, separable_bags, write_pictures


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
    job = yaml.safe_load(code_blocks("docs/walk-pictures.md", "yaml")[0][1])
    job["model"] = {"n_epochs": 3}
    (folder / "tags.yaml").write_text(yaml.safe_dump(job))


@pytest.mark.parametrize(
    ("page", "prepare", "made"),
    [
        ("README.md", write_birds, "calls.txt"),
        ("docs/walk-bags.md", partial(write_birds, page="docs/walk-bags.md"), "calls.txt"),
        ("docs/walk-slides.md", write_slides, "patches.slide_001.geojson"),
        ("docs/walk-pictures.md", write_tags, "tags.onnx"),
    ],
)
def test_the_examples_run(page, prepare, made, tmp_path, monkeypatch, capsys):
    # The tests download no weights.
    monkeypatch.setattr(timm_networks, "_download", timm_networks.build)
    write_picture_model(tmp_path / "dinov2")
    monkeypatch.setattr("raymiml.encoders.names.FROZEN_BACKBONE", str(tmp_path / "dinov2"))
    monkeypatch.setattr("raymiml.encoders.recording_encoder.DEFAULT_BACKBONE", "test_resnet")
    prepare(tmp_path)
    monkeypatch.chdir(tmp_path)
    for language, code in code_blocks(page):
        if language == "python":
            exec(code, {})
        for line in code.replace("\\\n", "").splitlines():
            if language == "sh" and line.startswith("raymiml "):
                cli(*shlex.split(line, comments=True)[1:])
            for asked in tmp_path.glob("*/to_check.csv") if " suggest " in line else ():
                pd.read_csv(asked).assign(checked=1).to_csv("checked.csv", index=False)
    assert re.search(r"\d\.\d", capsys.readouterr().out)
    assert (tmp_path / made).is_file()
    if made.endswith(".onnx"):
        exec(code_blocks("docs/deployment.md", "python")[0][1], own := {})
        expected = load_model("runs/tuned").predict_proba(["img/0001.jpg"])
        np.testing.assert_allclose(own["probabilities"], expected, atol=1e-3)
    assert all((run / "report.html").is_file() for run in (tmp_path / "runs").iterdir())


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


@pytest.mark.parametrize("page", ["jobs", "compare", "sweeps"])
def test_the_job_files_are_valid(page):
    for _, code in code_blocks(f"docs/{page}.md", "yaml"):
        assert load_job(yaml.safe_load(code)) != load_job({})


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"
