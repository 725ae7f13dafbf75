"""Reports, as headless Chromium shows them."""

import base64
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from raymiml import LabeledData, load_model, run
from tests.helpers import TINY, read_json, separable_bags, write_native, write_pictures

pytestmark = pytest.mark.browser

NAMES = ["<b>x</b>", '"></td><script>alert(1)</script>', "$\\frac$ 鶯\x1b", "owl", "never seen"]
PAPER = {"recipe": "paper", "n_components": 2}


@pytest.fixture
def report_of(browser, tmp_path):
    """Runs a job and opens its report, which must do nothing but show itself."""
    page, faults = browser.new_page(offline=True), []
    file = (tmp_path / "run/report.html").as_uri()
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith((file, "data:")) or faults.append(r.url))

    def opened(data, **job):
        if isinstance(data, LabeledData):
            data = write_native(tmp_path / "data.parquet", data)
        files = data if isinstance(data, dict) else {"train": data}
        run({"ray": "off", "data": files, **job}, tmp_path / "run")
        page.goto(file)
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
        assert page.locator("b").count() == 0
        return page

    yield opened
    page.close()
    assert faults == []


def odd_bags():
    data = separable_bags()
    return replace(data, Y=np.pad(data.Y, [(0, 0), (0, 1)]), label_names=NAMES)


def column(page, section, title):
    place = page.locator(f"#{section} th").all_text_contents().index(title) + 1
    cells = f"#{section} tr:not([hidden]) td:nth-child({place})"
    return page.eval_on_selector_all(cells, "(all) => all.map((c) => c.innerText.split('\\n')[0])")


def plots(page, section):
    return page.eval_on_selector_all(f"#{section} img", "(all) => all.map((image) => image.alt)")


def test_the_label_table_sorts_and_names_stay_text(report_of, tmp_path):
    data = odd_bags()
    data.Y[:30, 0] = 1 - data.Y[:30, 0]
    page = report_of(data, model=PAPER)
    assert {"<b>x</b>", NAMES[1], "$\\frac$ 鶯\\x1b"} < set(column(page, "labels", "Label"))
    drawing = base64.b64decode(page.get_attribute("#labels img", "src").partition(",")[2])
    assert "<b>x</b>" in ElementTree.fromstring(drawing).itertext()

    scores = read_json(tmp_path / "run/labels.json")["test"].values()
    rising = sorted(f"{row['f1']:.3f}" for row in scores if row["f1"] is not None)
    assert rising != rising[::-1]
    for expected in (rising, rising[::-1]):
        page.click("#labels th >> text=F1")
        assert column(page, "labels", "F1") == [*expected, "undefined"]
    page.click("#labels th >> text=Support")
    assert list(map(int, column(page, "labels", "Support"))) == sorted(r["support"] for r in scores)
    page.fill("#labels input", "OWL")
    assert column(page, "labels", "Label") == ["owl"]


def test_the_scores_thresholds_and_key_instances_are_the_models(report_of, tmp_path):
    data = separable_bags()
    page = report_of(data, model={"threshold": "f1_macro"})
    f1 = read_json(tmp_path / "run/metrics.json")["test"]["f1_micro"]
    low, high = map(float, column(page, "scores", "95% interval")[0].split(" to "))
    assert column(page, "scores", "Model")[0] == f"{f1:.3f}"
    assert float(column(page, "scores", "Commonest labels")[0]) < low <= round(f1, 3) <= high

    model = load_model(tmp_path / "run")
    cuts = dict(zip(*(column(page, "labels", t) for t in ("Label", "Threshold")), strict=True))
    cuts = np.array([float(cuts[name]) for name in data.label_names])
    assert ((model.predict_proba(data) >= cuts) == (model.decision_function(data) >= 0)).all()
    bag, label, key = (
        column(page, "instances", t)[0] for t in ("Bag", "Predicted", "Key instance")
    )
    marks = data.Y[data.ids.index(bag.split()[0])]
    assert int(key) == marks[: data.label_names.index(label) + 1].sum()


def test_coasl_shows_its_curves_its_noise_and_thumbnails(report_of, tmp_path):
    listed, held = (write_pictures(tmp_path / str(seed), 96, seed) for seed in (0, 1))
    rows = held.read_text().splitlines()
    wrong = next(n for n, row in enumerate(rows) if row.endswith(",0,1,1"))
    held.write_text(held.read_text().replace(f"\n{rows[wrong]}", f"\n{rows[wrong][:-1]}0"))
    page = report_of({"train": listed, "test": held}, model=TINY, noise={"rate": 0.3})
    assert {"Validation mAP", "Share of right labels"} < set(plots(page, "training"))
    assert "Estimated noise" in page.text_content("#training")
    assert plots(page, "suspects")[0] == rows[wrong].split(",")[0]
    assert page.locator("#suspects strong").first.text_content() == "Add blue?"


def test_an_audit_leads_with_the_wrong_label(report_of):
    data = separable_bags()
    data.Y[7, 2] = 1 - data.Y[7, 2]
    page = report_of(data, task="audit")
    firsts = [page.locator(f"#review tr:not([hidden]) {own}").first for own in (".name", "strong")]
    assert [own.text_content() for own in firsts] == ["8", "species2"]


def test_a_sweep_draws_k_by_d_and_every_setting(report_of):
    space = {"k": [2, 3, 9], "d": [3, 5], "kernel_gamma": {"low": 0.1, "high": 4, "log": True}}
    page = report_of(odd_bags(), model=PAPER, search={"space": space, "n_trials": 10})
    assert plots(page, "sweep") == [
        "Best Micro F1 by k (subset_size) and d (n_subtasks)",
        *(f"Micro F1 by {name}" for name in ("subset_size", "n_subtasks", "kernel_gamma")),
    ]
    assert len(column(page, "sweep", "Trial")) == 11


def test_a_comparison_says_who_wins(report_of):
    compare = {"rivals": ["frequency"], "models": {"<b>twin</b>": {}}, "n_repeats": 3}
    text = report_of(odd_bags(), model=PAPER, compare=compare).text_content("#comparison")
    assert "imimlc is better than frequency; and cannot be told from <b>twin</b>." in text


def test_repeats_do_not_hide_a_rare_label(report_of):
    data = separable_bags()
    data.Y[:, 0] = np.arange(120) < 4
    page = report_of(data, model=PAPER, compare={"rivals": ["frequency"]})
    assert min(map(int, column(page, "labels", "Support"))) >= 5
    assert "1 of 4 labels had fewer than 5" in page.text_content("#labels")


def test_one_file_for_validation_and_test_is_a_caution(report_of, tmp_path):
    train, held = (write_native(tmp_path / f"{n}.parquet", separable_bags(seed=n)) for n in (0, 1))
    page = report_of({"train": train, "validation": held, "test": held}, model=PAPER)
    assert "120 of the 120 validation bags share" in page.text_content("#scores .caution")


@pytest.mark.parametrize(
    ("split", "caution"),
    [({"test": 0}, "flatter"), ({"test": 0, "validation": 0}, "No sample was held out")],
)
def test_the_lack_of_a_test_part_is_said(report_of, split, caution):
    assert caution in report_of(odd_bags(), model=PAPER, split=split).text_content("section")


def test_fifteen_hundred_labels_fit_in_a_small_page(report_of, tmp_path):
    rng = np.random.default_rng(0)
    data = LabeledData(rng.normal(size=(60, 4)), rng.random((60, 1500)) < 0.03)
    page = report_of(data, model={"n_epochs": 1, "selection": "none", "hidden_size": 4})
    page.click("#labels th >> text=Label")
    assert column(page, "labels", "Label") == data.label_names
    assert "By Macro AUC, the model is not clearly better" in page.text_content("#scores")
    assert page.locator("#labels").bounding_box()["height"] < 1500
    assert (tmp_path / "run/report.html").stat().st_size < 1_500_000
