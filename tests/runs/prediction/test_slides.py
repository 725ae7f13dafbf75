"""From slides' patches to heat maps, GeoJSON, and scores by patient."""

import json

import h5py
import numpy as np
import pytest

from tests.helpers import cli, refused

SIDE, N_COLUMNS = 224, 12


def write_slides(folder, n_slides, seed):
    """Every other slide has a tumour, in its upper half."""
    folder.mkdir()
    rng, lines = np.random.default_rng(seed), ["slide,donor,tumour"]
    coords = SIDE * np.column_stack(np.divmod(np.arange(N_COLUMNS**2), N_COLUMNS))[:, ::-1] + 1000
    for number in range(n_slides):
        patches = rng.normal(size=(len(coords), 8))
        patches[: len(coords) // 2, :4] += 3 * (number % 2)
        with h5py.File(folder / f"s{number}.h5", "w") as file:
            file["features"], file["coords"] = patches, coords
        lines.append(f"s{number}.h5,d{number // 4},{number % 2}")
    (folder / "slides.csv").write_text("\n".join(lines))
    return folder / "slides.csv"


@pytest.fixture(scope="module")
def slide_run(tmp_path_factory):
    listed = write_slides(folder := tmp_path_factory.mktemp("slides") / "old", 40, 0)
    cli("train", listed, "--group", "donor", "-o", folder / "run")
    return folder / "run"


def test_the_report_draws_heat_maps(slide_run):
    section = (slide_run / "report.html").read_text().partition('<section id="slides">')[2]
    assert section.partition("</section>")[0].count("data:image/png") == 4


def test_each_slide_gets_a_geojson_in_which_the_tumour_is_likely(slide_run, tmp_path):
    listed, target = write_slides(tmp_path / "new", 2, 1), tmp_path / "patches.geojson"
    command = "predict", slide_run, listed, "-o", tmp_path / "found.csv", "--instances", target
    cli(*command)
    healthy, ill = (
        json.loads(file.read_text())["features"] for file in sorted(tmp_path.glob("patches.*"))
    )
    assert ill[1]["geometry"]["coordinates"] == [
        [[1224, 1000], [1448, 1000], [1448, 1224], [1224, 1224], [1224, 1000]]
    ]
    scores = np.array([own["properties"]["measurements"]["p_tumour"] for own in ill + healthy])
    assert scores[:72].mean() > 0.7
    assert scores[72:].mean() < 0.05
    assert sum("classification" in own["properties"] for own in ill[:72]) > 50

    (edited := max(tmp_path.glob("patches.*"))).write_text("{}")
    assert "has changed" in refused(*command)
    assert edited.read_text() == "{}"
    edited.unlink()
    listed.write_text("slide\ns1.h5")
    cli(*command)
    assert json.loads(target.read_text())["features"] == ill


def test_evaluate_gives_intervals_by_the_groups_of_training(slide_run, tmp_path):
    listed = write_slides(tmp_path / "new", 24, 1)
    assert "95% interval by group" in cli("evaluate", slide_run, listed).stdout
    by_group, by_slide = (
        json.loads(cli("evaluate", slide_run, listed, "--json", *flags).stdout)["intervals"][
            "f1_micro"
        ]
        for flags in ((), ("--group", "none"))
    )
    assert by_group[0] < by_slide[0] < 1
