"""Each page answers its reader's question, on a desktop and on a phone."""

import base64
import csv
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from raymiml import LabeledData
from raymiml.runs.comparison.candidates import BASELINES
from tests.helpers import ROOT, cli, read_json, separable_bags, trials, write_native

pytestmark = pytest.mark.browser

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 640}
NAMES = ["Troglodytes troglodytes", "Phylloscopus", "black_throated_gray_warbler", "owl"]
PAPER = ["model.method=imimlc", "model.recipe=paper", "model.n_components=2"]

# The words whose letters stand on more than one line.
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const range = document.createRange(), broken = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    for (const word of node.parentNode.matches("script") ? [] : node.data.matchAll(/\\p{L}+/gu)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const boxes = [...range.getClientRects()].filter((box) => box.width);
      if (boxes.some((box) => box.top > boxes[0].bottom - 3)) broken.push(word[0]);
    }
  }
  return broken;
}"""


def hard_bags():
    data, rng = separable_bags(), np.random.default_rng(0)
    ids = [f"northern_woodland_transect/dawnchorus_recording_{n}.wav" for n in range(120)]
    X = [bag + rng.normal(size=bag.shape) * 2.5 for bag in data.X]
    return replace(data, X=X, ids=ids, label_names=NAMES)


def thirty_classes():
    rng, classes = np.random.default_rng(0), np.arange(750) % 30
    centres = rng.normal(size=(30, 8)) * 4
    centres[7] = centres[20]
    names = [f"{NAMES[n % 4]} {n}" for n in range(30)]
    return LabeledData(centres[classes] + rng.normal(size=(750, 8)), np.eye(30)[classes], names)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run's folder and what its command printed."""
    folder = tmp_path_factory.mktemp("runs")
    bags = write_native(folder / "woodland_recordings_with_annotations.parquet", hard_bags())
    classes = write_native(folder / "classes.parquet", thirty_classes())
    costs = "search.space.threshold_cost=[0.43, 0.143, 12, 0.195, 2.5]"
    rivals = "compare={n_repeats: 4, rivals: [frequency, mean_svm], models: {narrow: {k: 2}}}"
    poor = "model.kernel_gamma=300", "search.space.kernel_gamma=[0.5, 1]"
    network = "model={exclusive: true, selection: none, n_epochs: 10, learning_rate: 0.01}"
    commands = {
        "sweep": ("tune", bags, [*PAPER, costs]),
        "gain": ("tune", bags, [*PAPER, *poor, "split.validation=0.4"]),
        "comparison": ("compare", bags, [*PAPER, rivals]),
        "audit": ("audit", bags, [*PAPER, "split.n_folds=2"]),
        "classes": ("train", classes, [network]),
    }
    made = {}
    for name, (verb, file, changes) in commands.items():
        flags = (f"--set={change}" for change in changes)
        made[name] = folder / name, cli(verb, file, "-o", folder / name, "--ray=off", *flags)
    return made


@pytest.fixture
def opened(browser, runs):
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))

    def open_run(name, size=DESKTOP):
        page.set_viewport_size(size)
        page.goto((runs[name][0] / "report.html").as_uri())
        return page, *runs[name]

    yield open_run
    page.close()
    assert faults == []


def cells(page, rows):
    script = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.innerText))"
    return page.eval_on_selector_all(rows, script)


def is_in_view(locator, size):
    box = locator.bounding_box()
    return 0 <= box["x"] <= size["width"] - box["width"] and 0 <= box["y"] < size["height"] - 10


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
@pytest.mark.parametrize(("name", "verb"), [("sweep", "did not beat"), ("gain", "beat")])
def test_a_sweep_first_says_whether_tuning_beat_the_defaults(opened, name, verb, size):
    page, folder, printed = opened(name, size)
    verdict = page.locator(".verdict")
    assert verdict.inner_text() == f"Tuning {verb} the defaults by more than noise."
    assert is_in_view(verdict, size)
    evidence = page.inner_text(".verdict + p")
    assert f"the defaults have {trials(folder)[0]['f1_micro']:.3f}" in evidence
    assert f"{verdict.inner_text()} {evidence}" in printed.stderr


def test_a_sweep_marks_its_settings_and_draws_a_small_lead_small(opened):
    page, folder, _ = opened("sweep")
    [(name, _, chosen_by)] = cells(page, "#settings .tuned")
    assert (name, chosen_by) == ("threshold_cost", "tuning")
    drawing = base64.b64decode(page.get_attribute("#sweep img", "src").partition(",")[2])
    ticks = ElementTree.fromstring(drawing).iterfind(".//*[@id='matplotlib.axis_2']//{*}text")
    heights = [float(tick.text) for tick in list(ticks)[:-1]]
    defaults, *others = (row["f1_micro"] for row in trials(folder))
    assert 0 < max(others) - defaults < np.ptp(heights) / 3


def test_a_sweeps_numbers_sort_as_numbers(opened):
    page, *_ = opened("sweep")
    rising = ["0.143", "0.195", "0.43", "1", "2.5", "12"]
    for expected in (rising, rising[::-1]):
        page.click("#sweep th >> text=threshold_cost")
        assert [row[-1] for row in cells(page, "#sweep tbody tr")] == expected


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_a_large_confusion_matrix_keeps_its_names_in_view_and_shows_its_errors(opened, size):
    page, folder, _ = opened("classes", size)
    counts = read_json(folder / "confusion.json")["test"]
    errors = {(a, b): n for a, row in counts.items() for b, n in row.items() if n and a != b}
    true, predicted, n, _ = cells(page, "#confusion .table tbody tr")[0]
    assert errors[true, predicted] == int(n) == max(errors.values())

    assert page.locator(".matrix table").bounding_box()["width"] < 1100
    assert page.locator(".matrix .wrong").count() == len(errors)
    shades = [
        page.eval_on_selector(f".matrix {cell}", "(td) => getComputedStyle(td).backgroundColor")
        for cell in (".right", ".wrong", "td:empty")
    ]
    assert len(set(shades)) == 3
    page.eval_on_selector(".matrix", "(box) => box.scrollIntoView({block: 'center'})")
    page.eval_on_selector(".matrix", "(box) => box.scrollTo(1e4, 1e4)")
    for name in ("th:last-child", "tbody tr:last-child td:first-child"):
        assert is_in_view(page.locator(f".matrix {name}"), size)


def test_a_comparison_gives_differences_with_intervals_and_explains_its_words(opened):
    page, folder, _ = opened("comparison")
    with (folder / "comparison.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "f1_micro"][1:]
    assert {"worse", "unclear"} <= {row["verdict"] for row in rows}
    for row, (_, cell, *_) in zip(rows, cells(page, "#comparison tbody tr")[1:], strict=False):
        difference, low, high = (float(row[f"difference{end}"]) for end in ("", "_low", "_high"))
        expected = [f"{difference:+.3f}, {row['verdict']}", f"{low:+.3f} to {high:+.3f}"]
        assert cell.splitlines()[1:] == expected
    assert page.locator(".legend dt").all_inner_texts() == ["better", "worse", "unclear"]
    names, lines = (page.locator(f".models {tag}").all_inner_texts() for tag in ("dt", "dd"))
    assert names == ["imimlc", "narrow", "frequency", "mean_svm"]
    assert "commonest training labels" in lines[2]
    assert "comparison.csv" in page.inner_text("#comparison")


def test_every_rival_has_its_line():
    template = (ROOT / "raymiml/runs/report/assets/sections.html").read_text()
    assert all(f'\n  "{name}": "' in template for name in BASELINES)


def test_the_two_accuracies_are_told_apart(opened):
    page, folder, printed = opened("classes")
    scores = read_json(folder / "metrics.json")["test"]
    assert scores["class_accuracy"] < scores["accuracy"]
    rows = cells(page, "#scores tbody tr")
    assert rows[0][0] == "Class accuracy\nclass_accuracy"
    for title, value, *_ in rows:
        key = title.splitlines()[1]
        assert value == f"{scores[key]:.3f}"
        assert re.search(rf"^{key} +\S+ +{value} ", printed.stdout, re.M)
    other = f"accuracy, here {scores['accuracy']:.3f}, which is not the class accuracy"
    assert other in page.inner_text("#scores")


@pytest.mark.parametrize("name", ["sweep", "comparison", "audit", "classes"])
def test_no_word_breaks_on_a_phone_and_none_is_our_own(opened, name):
    page, *_ = opened(name, PHONE)
    page.eval_on_selector_all("details", "(all) => all.forEach((part) => (part.open = true))")
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    text = page.inner_text("body")
    assert not re.findall(r"\b(?:mark(?:s|ed)?|entr(?:y|ies)|carried|stretch|reading)\b", text)
