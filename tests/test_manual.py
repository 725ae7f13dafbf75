"""The examples of the README and the walk-throughs, run on generated files with their names.

tests/cluster runs the README's `raymiml demo` and `ray job submit`.
"""

import re
import shlex

import h5py
import numpy as np
import pytest
import yaml

from raymiml.config.job import load_job
from tests.helpers import ROOT, cli, separable_bags, write_pictures


def code_blocks(page, language=r"\w+"):
    return re.findall(rf"^```({language})\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def write_birds(folder):
    for name, seed in (("80train", 0), ("20test", 1)):
        data = separable_bags(n_bags=60, seed=seed)
        lines = ["@relation birds", "@attribute bag relational"]
        lines += [*(f"@attribute {feature} numeric" for feature in data.feature_names), "@end bag"]
        lines += [*(f"@attribute {label} {{0,1}}" for label in data.label_names), "@data"]
        for bag, marks in zip(data.X, data.Y.astype(int), strict=True):
            instances = "\\n".join(",".join(map(str, instance)) for instance in bag)
            lines.append(",".join([f'"{instances}"', *map(str, marks)]))
        (folder / f"miml_birds_random_{name}.arff").write_text("\n".join(lines))


def write_calls(folder):
    """The page's own rows, and more like them."""
    rows = code_blocks("docs/walk-bags.md", "csv")[0][1].splitlines()
    data, names = separable_bags(60, n_labels=3, width=3), np.array(["owl", "wren", "jay"])
    for number, (bag, marks) in enumerate(zip(data.X, data.Y, strict=True), start=3):
        for start, call in enumerate(1000 * bag):
            cells = f"r{number}", f"site{number % 9}", start, *call, ";".join(names[marks == 1])
            rows.append(",".join(map(str, cells)))
    (folder / "calls.csv").write_text("\n".join(rows))
    (folder / "next-season.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))


def write_slides(folder):
    rows, data = code_blocks("docs/walk-slides.md", "csv")[0][1].splitlines(), separable_bags(40, 2)
    rows += [f"case_{n},slide_{n + 1:03},{a:g},{b:g}" for n, (a, b) in enumerate(data.Y) if n > 2]
    (folder / "slides.csv").write_text("\n".join(rows))
    for name in ("features", "new-features"):
        (folder / name).mkdir()
        for number, bag in enumerate(data.X, start=1):
            with h5py.File(folder / name / f"slide_{number:03}.h5", "w") as file:
                file["features"], file["coords"] = bag, 256 * np.ones((len(bag), 2), dtype=int)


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
    (folder / "checked.csv").write_text("\n".join(shown[:1] + rows[45:]))
    job = yaml.safe_load(code_blocks("docs/walk-pictures.md", "yaml")[0][1])
    # The tests download no weights.
    job["model"] |= {"pretrained": False, "image_size": 32, "n_epochs": 3}
    (folder / "tags.yaml").write_text(yaml.safe_dump(job))


@pytest.mark.parametrize(
    ("page", "prepare", "made"),
    [
        ("README.md", write_birds, "predictions.csv"),
        ("docs/walk-bags.md", write_calls, "found.explained.csv"),
        ("docs/walk-slides.md", write_slides, "found.explained.csv"),
        ("docs/walk-pictures.md", write_tags, "found.csv"),
    ],
)
def test_the_examples_run(page, prepare, made, tmp_path, monkeypatch, capsys):
    prepare(tmp_path)
    monkeypatch.chdir(tmp_path)
    for language, code in code_blocks(page):
        if language == "python":
            exec(code, {})
        for line in code.replace("\\\n", "").splitlines():
            if language == "sh" and line.startswith("raymiml "):
                cli(*shlex.split(line, comments=True)[1:])
    assert re.search(r"\d\.\d", capsys.readouterr().out)
    assert (tmp_path / made).is_file()
    assert all((run / "report.html").is_file() for run in (tmp_path / "runs").iterdir())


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
