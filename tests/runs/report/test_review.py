"""The review loop, from an audit's report in headless Chromium to the next run."""

import base64
import csv
import io
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import soundfile
from PIL import Image

from raymiml import IMIMLC, LabeledData, load_model, run
from raymiml.config.job import load_job
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.report.page import render
from raymiml.runs.report.review import review_section
from tests import media
from tests.encoders import networks
from tests.helpers import cli, separable_bags, write_native
from tests.runs.helpers import load_splits

pytestmark = pytest.mark.browser

IDS = ['=HYPERLINK("x")', "</script><b>x</b>", 'a,"b";c', "@home\nline", "007", "-1+1", "鶯 \x1b"]
LABELS = ["=cmd|' /C calc'!A0", "<img src=x onerror=alert(1)>", "a;b", "owl"]


@pytest.fixture
def page(browser):
    context, faults = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.accept()))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    yield page
    context.close()
    assert faults == []


@pytest.fixture
def audited(quick_job, tmp_path):
    run(quick_job("audit"), tmp_path / "run")
    return tmp_path / "run/report.html"


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def download(page, folder):
    with page.expect_download() as started:
        page.click("#review-download")
    started.value.save_as(file := folder / started.value.suggested_filename)
    return file


def answers(page):
    script = "(all) => all.map((cell) => cell.querySelector('[aria-pressed=true]')?.value ?? '-')"
    return "".join(page.eval_on_selector_all(".answer", script)).rstrip("-")


def test_one_round_from_the_report_to_the_retrained_model(page, quick_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = separable_bags()
    truth = replace(truth, ids=[*IDS, *(f"bag{n}" for n in range(7, 120))], label_names=LABELS)
    wrong, Y = (np.arange(7), np.arange(7) % 4), truth.Y.copy()
    Y[wrong] = 1 - Y[wrong]
    job = quick_job("audit")
    job["data"]["train"] = write_native(tmp_path / "it's data.parquet", replace(truth, Y=Y))
    run(job, "run")
    page.goto((tmp_path / "run/report.html").as_uri())
    n_suspects = page.locator("#review tbody tr").count()
    assert n_suspects == sum(float(row["score"]) >= 0.05 for row in rows("run/suspects.csv")) < 40
    assert page.locator("#review b, #review img").count() == 0

    def places_in(name):
        cells = ((row["id"].lstrip("'"), row["label"].lstrip("'")) for row in rows(f"run/{name}"))
        return [(truth.ids.index(name), LABELS.index(label)) for name, label in cells]

    places = places_in("suspects.csv")[:n_suspects]
    assert set(places) >= set(zip(*wrong, strict=True))
    for number, place in enumerate(places[:3]):
        text = "Yes, present" if truth.Y[place] else "No, absent"
        page.locator("#review tbody tr").nth(number).get_by_text(text).click()
    for place in places[3:]:
        page.keyboard.press("y" if truth.Y[place] else "n")
    count = page.text_content("#review-count")
    assert count == f"{n_suspects} of {n_suspects} checked, 7 found wrong"
    page.get_by_label("Teach the model").check()
    assert page.locator("#review tbody tr").count() == 121
    drawn = places_in("to_check.csv")[:12]
    page.locator("#review tbody tr").first.focus()
    for place in drawn:
        page.keyboard.press("y" if truth.Y[place] else "n")
    places = set(places + drawn)
    checked = rows(download(page, tmp_path))
    assert not any(cell[0] in "=+-@" for row in checked for cell in row.values())

    for verb in ("train", "audit"):
        assert page.is_visible(f"#review-{verb}")
        cli(*shlex.split(page.text_content(f"#review-{verb}"))[1:])
    (trained,), (audit,) = tmp_path.glob("train-*"), tmp_path.glob("audit-*")
    splits = load_splits(load_job(trained / "job.yaml"))
    assert {
        (truth.ids.index(part.ids[row]), label): part.trusted[row, label]
        for part in splits.by_name().values()
        for row, label in np.argwhere(~np.isnan(part.trusted))
    } == {place: truth.Y[place] for place in places}
    model = load_model(trained)
    assert (model.recipe, len(splits.test)) == ("paper", 24)
    assert (model.predict(truth) == truth.Y).mean() > 0.9
    assert (model.predict(truth)[wrong] == truth.Y[wrong]).all()
    listed = {(row["id"], row["label"]) for row in rows(audit / "suspects.csv")}
    assert len(listed) == 480 - len(places)
    assert listed.isdisjoint((row["id"], row["label"]) for row in checked)


def test_answers_can_be_undone_and_stay_with_their_audit(page, audited, quick_job, tmp_path):
    page.goto(audited.as_uri())
    page.get_by_label("Teach the model").check()
    assert page.is_disabled("#review-download")
    for key in "ynjy1ukk0":
        page.keyboard.press(key)
    assert answers(page) == "1001"
    page.click("#review-undo")
    page.locator("[aria-pressed=true]").first.click()
    page.fill("#labels input", "")
    page.keyboard.type("ny")
    page.reload()
    assert answers(page) == "-0-1"

    page.goto(shutil.copy(audited, tmp_path / "copy.html").as_uri())
    assert answers(page) == ""
    shutil.rmtree(audited.parent)
    run(quick_job("audit") | {"seed": 1}, audited.parent)
    page.goto(audited.as_uri())
    assert answers(page) == ""


def test_a_browser_without_storage_still_downloads(page, audited, tmp_path):
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw 1; }})")
    page.goto(audited.as_uri())
    page.keyboard.press("y")
    assert page.is_visible("#review-unsaved")
    assert [row["checked"] for row in rows(download(page, tmp_path))] == ["1"]


def test_a_bag_is_described_by_its_columns(page, quick_job, tmp_path):
    data, lines = separable_bags(40, n_labels=2, width=2), ["bag,group,start,f1,f2,owl,wren"]
    for n, (bag, marks) in enumerate(zip(data.X, data.Y.astype(int), strict=True)):
        cells = ([f"r{n}", f"site{n % 8}", 10 * n + i, *x, *marks] for i, x in enumerate(bag))
        lines += [",".join(map(str, row)) for row in cells]
    (table := tmp_path / "calls.csv").write_text("\n".join(lines))
    run(quick_job("audit") | {"data": {"train": table}}, tmp_path / "run")
    page.goto((tmp_path / "run/report.html").as_uri())
    row = page.locator("#review tbody tr").first
    number = int(row.locator(".name").text_content()[1:])
    assert f"Group: site{number % 8}" in row.text_content()
    assert f"start: {10 * number}" in row.text_content()


def test_four_hundred_noisy_pictures_fit_in_ten_megabytes(page, tmp_path):
    noise = 255 * np.random.default_rng(0).integers(2, size=(480, 480, 3), dtype=np.uint8)
    files = [tmp_path / f"{number}.bmp" for number in range(400)]
    for number, file in enumerate(files):
        Image.fromarray(np.roll(noise, number, axis=0)).save(file)
    data, p_wrong = LabeledData(files, np.ones((400, 2))), np.zeros((400, 2))
    p_wrong[:200, 0], drawn = 0.5, [(row, 1) for row in range(200, 400)]
    splits = DataSplits(data, None, None, {}, [], entry_ids=data.ids)
    html = render("Audit", "", [review_section(splits, {}, p_wrong, drawn, "", [])])
    (file := tmp_path / "report.html").write_text(html)
    assert file.stat().st_size < 9_000_000
    page.goto(file.as_uri())
    widths = page.eval_on_selector_all("#review img", "(all) => all.map((i) => i.naturalWidth)")
    assert len(widths) == 200
    assert min(widths) >= 100


def test_a_heat_map_covers_its_picture_and_can_be_hidden(page, tmp_path):
    networks.write_picture_model(tmp_path / "dinov2")
    listed, _ = networks.write_squares(tmp_path / "squares", 24)
    job = {"task": "audit", "ray": "off", "data": {"train": listed}, "split": {"n_folds": 2}}
    run(job | {"model": {"encoder": tmp_path / "dinov2", "n_epochs": 2}}, tmp_path / "run")
    page.goto((tmp_path / "run/report.html").as_uri())
    picture, heat_map = page.locator(".picture").first.locator("img").all()
    picture.click()
    assert picture.bounding_box() == heat_map.bounding_box()
    page.click(".heat-switch")
    assert not heat_map.is_visible()
    page.keyboard.press("y")
    assert answers(page) == "1"


@pytest.fixture(scope="module")
def long_calls(tmp_path_factory):
    """An audit of short clips, and of a minute whose unmarked owl and wren call at 45 and 20 s."""
    listed = media.write_recordings(folder := tmp_path_factory.mktemp("clips"))
    samples = media.sound([("owl", 45), ("wren", 20)], 60)
    samples[: 10 * 8000] = 0
    soundfile.write(folder / "long.wav", samples, 8000)
    listed.write_text(listed.read_text() + "\nlong.wav,")
    job = {"task": "audit", "ray": "off", "data": {"train": listed}, "model": media.SOUND}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        run(job | {"split": {"n_folds": 2}}, folder / "run")
    return (folder / "run/report.html").as_uri()


def test_a_clip_is_the_part_where_its_label_scores_highest(page, long_calls):
    page.goto(long_calls)
    for label, called in ("owl", 45), ("wren", 20):
        row = page.locator("#review tbody tr", has_text="long.wav")
        row = row.filter(has=page.locator("strong", has_text=label))
        start, _, end, *rest = row.locator(".times").text_content().split()
        assert rest == ["s", "of", "60.0", "s"]
        assert float(start) < called < float(end) < float(start) + 31
        content = base64.b64decode(row.locator("audio").get_attribute("src").partition(",")[2])
        samples, rate = soundfile.read(io.BytesIO(content))
        assert float(start) + abs(samples).argmax() / rate == pytest.approx(called + 0.15, abs=0.3)
        picture, window = (row.locator(own).bounding_box() for own in ("img", ".window"))
        call = (called + 0.15 - float(start)) / (float(end) - float(start))
        assert 0 < picture["x"] + call * picture["width"] - window["x"] < window["width"]
    page.get_by_label("Teach the model").check()
    assert page.locator("tr:has-text('clip') .times").first.text_content() == "All 2.0 s"


@pytest.mark.parametrize("way", ["mouse", "keyboard", "script", "focus", "button"])
def test_a_key_answers_the_row_that_was_last_played_or_focused(page, long_calls, way):
    page.goto(long_calls)
    second = page.locator("#review tbody tr").nth(1)
    sound = second.locator("audio")
    if way == "mouse":
        sound.click(position={"x": 20, "y": 17})
    elif way == "keyboard":
        sound.press("Space")
    elif way == "script":
        sound.evaluate("(sound) => sound.play()")
    else:
        second.locator("audio" if way == "focus" else "button").first.focus()
    if way in ("mouse", "keyboard", "script"):
        sound.evaluate("(s) => s.currentTime || new Promise((go) => (s.ontimeupdate = go))")
    page.keyboard.press("n")
    assert answers(page) == "-0"
    assert sound.evaluate("(sound) => sound.paused")
    page.keyboard.press("y")
    assert answers(page) == "-01"


def test_a_key_plays_the_current_row_and_stops_the_one_before(page, long_calls):
    page.goto(long_calls)
    are_playing = partial(page.eval_on_selector_all, "audio", "(all) => all.map((s) => !s.paused)")
    page.keyboard.press("p")
    assert are_playing()[:2] == [True, False]
    page.locator("audio").nth(1).evaluate("(sound) => sound.play()")
    assert are_playing()[:2] == [False, True]
    page.keyboard.press("p")
    assert not any(are_playing())


def test_the_key_starts_a_second_before_the_marked_window(page, long_calls):
    page.goto(long_calls)
    row = page.locator("#review tbody tr", has_text="long.wav").first
    row.focus()
    page.keyboard.press("p")
    sound = row.locator("audio")
    share = row.locator(".window").evaluate("(w) => Number(w.style.getPropertyValue('--start'))")
    sound.evaluate("(s) => s.readyState > 2 || new Promise((go) => (s.oncanplay = go))")
    now, seconds = sound.evaluate("(s) => [s.currentTime, s.duration]")
    assert 5 < share * seconds - 1.2 < now


def test_a_clip_is_in_the_page_once_however_many_rows_play_it(page, long_calls):
    html = Path(unquote(long_calls.removeprefix("file://"))).read_text()
    sounds = re.findall(r'"data:audio[^"]+"', html)
    assert len(set(sounds)) == len(sounds) < html.count("<audio")
    page.goto(long_calls)
    page.get_by_label("Teach the model").check()
    assert page.eval_on_selector_all("audio", "(all) => all.every((sound) => sound.src)")


def test_a_double_click_sets_an_answer(page, long_calls):
    page.goto(long_calls)
    page.get_by_text("Yes, present").first.dblclick()
    assert answers(page) == "1"


@pytest.mark.parametrize("width", [700, 360])
def test_a_row_fits_a_narrow_window(page, long_calls, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(long_calls)
    row = page.locator("#review tbody tr").first
    boxes = [own.bounding_box() for own in row.locator("img, audio, strong, button").all()]
    assert max(box["x"] + box["width"] for box in boxes) <= width
    assert row.bounding_box()["height"] < 500


def test_a_texts_sentence_is_marked_and_the_rest_can_be_opened(page, tmp_path):
    model = IMIMLC(encoder=media.write_text_encoder(tmp_path / "bert"), random_state=0)
    model.fit(media.texts()).save(tmp_path / "model")
    text = "The rain falls. " * 300 + "An owl hoots." + " A car passes." * 300 + " The <b>end."
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.txt").write_text(text)
    cli("suggest", tmp_path / "model", tmp_path / "new", "-o", tmp_path / "ask", "--label", "owl")
    page.goto((tmp_path / "ask/report.html").as_uri())
    mark = page.locator("#review mark")
    assert mark.text_content() == "An owl hoots."
    assert mark.bounding_box()["y"] < page.viewport_size["height"] - 20
    page.get_by_text("The whole text").click()
    assert page.locator(".excerpt details blockquote").inner_text() == text
    page.keyboard.press("y")
    assert page.text_content("#review-count") == "1 of 1 checked, 1 present"
    assert [(r["id"], r["checked"]) for r in rows(download(page, tmp_path))] == [("a.txt", "1")]
