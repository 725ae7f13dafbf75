"""`predict` on a season of recordings: bad files, resuming, clock times and daily counts."""

import os
import shutil
import signal
import subprocess
import sys
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
import soundfile

from raymiml import IMIMLC, LabeledData, load_model
from raymiml.data.kinds.recordings import Recordings, start_of
from raymiml.encoders.recording_encoder import RecordingEncoder
from raymiml.estimators.base import fitted_model
from tests import media
from tests.helpers import cli, refused, separable_bags

pytestmark = pytest.mark.filterwarnings("ignore:With 2 labels")


def add_bad_files(season):
    (season / "north/0empty.wav").touch()
    (season / "north/cut.wav").write_bytes(next(season.glob("south/*")).read_bytes()[:50_000])
    (season / "south/notes.wav").write_text("These are no sounds.")
    (season / "south/old.wma").write_bytes(bytes(100))


def test_files_that_cannot_be_read_get_a_problem_and_change_no_other_row(sound_run, season):
    out = season.parent / "found.parquet"
    cli("predict", sound_run, season, "-o", out)
    clean = pd.read_parquet(out)
    assert clean.seconds.tolist() == [20] * 3
    assert clean.problem.isna().all()
    add_bad_files(season)
    result = cli(
        "predict", sound_run, season, "-o", out, "--events", out.with_suffix(".txt"), status=3
    )
    assert "4 samples could not be read" in result.stderr
    found = pd.read_parquet(out)
    bad = found[found.problem.notna()]
    assert [os.path.basename(n) for n in bad.id] == [
        "0empty.wav",
        "cut.wav",
        "notes.wav",
        "old.wma",
    ]
    assert "cut short" in bad.problem.iloc[1]
    assert bad[["labels", "p_owl", "p_wren", "seconds"]].isna().all(axis=None)
    pd.testing.assert_frame_equal(found.drop(bad.index).reset_index(drop=True), clean)


def test_a_whole_file_that_does_not_suit_the_model_is_a_problem(sound_run, season, monkeypatch):
    monkeypatch.setattr("raymiml.core.limits.MAX_WINDOW_NUMBERS", 20_000)
    soundfile.write(season / "wide.wav", np.ones((9000, 4)) / 9, 8000)
    cli("predict", sound_run, season, "-o", out := season.parent / "found.csv", status=3)
    assert pd.read_csv(out).problem.str.contains("numbers in a window").tolist()[-1]
    assert pd.read_csv(out).p_owl.count() == 3


def test_nothing_is_written_if_no_file_can_be_read(sound_run, tmp_path):
    (listed := tmp_path / "list.csv").write_text("file\na.wav\nb.wav")
    assert "None of the 2" in refused("predict", sound_run, listed, "-o", tmp_path / "found.csv")
    assert not (tmp_path / "found.csv").exists()


@pytest.mark.parametrize("ending", ["npy", "txt"])
def test_bags_and_texts_in_files_go_past_a_bad_one_too(ending, tmp_path):
    (new := tmp_path / "new").mkdir()
    if ending == "npy":
        model = IMIMLC("paper").fit(data := separable_bags())
        np.save(new / "b.npy", data.X[0])
    else:
        model = IMIMLC("paper", encoder=media.write_text_encoder(tmp_path / "bert"))
        model.fit(media.texts(12))
        (new / "b.txt").write_text("An owl hoots.")
    model.save(tmp_path / "model")
    (listed := new / "list.csv").write_text(f"file\nb.{ending}\ngone.{ending}")
    outputs = "-o", tmp_path / "found.csv", "--instances", tmp_path / "instances.csv"
    cli("predict", tmp_path / "model", listed, *outputs, status=3)
    found = pd.read_csv(tmp_path / "found.csv")
    assert found.problem.isna().tolist() == found.iloc[:, 2].notna().tolist() == [True, False]


KILLED = """
import os, signal, sys
from raymiml.cli import main
from raymiml.data.kinds.recordings import Recordings
from raymiml.runs.prediction.predict import SavedChunks

def write_and_die(self, key, tables, write=SavedChunks.write):
    write(self, key, tables)
    if "20240502" in tables["predictions"]["id"][0].as_py():
        os.kill(os.getpid(), signal.SIGKILL)

Recordings.batch_size, SavedChunks.write = 1, write_and_die
main(sys.argv[1:])
"""


def test_a_killed_prediction_resumes_to_the_same_bytes(sound_run, season, tmp_path, monkeypatch):
    def command(folder):
        flags = {"-o": "found.csv", "--events": "calls.txt", "--summary": "days.csv"}
        outputs = [word for flag, name in flags.items() for word in (flag, folder / name)]
        return ["predict", sound_run, season, *outputs]

    add_bad_files(season)
    monkeypatch.setenv("RAYMIML_CACHE_GB", "0")
    monkeypatch.setattr(Recordings, "batch_size", 1)
    cli(*command(whole := tmp_path / "whole"), status=3)
    stopped = tmp_path / "stopped"
    ended = subprocess.run([sys.executable, "-c", KILLED, *map(str, command(stopped))], check=False)
    assert ended.returncode == -signal.SIGKILL
    assert not list(stopped.glob("[!.]*"))

    assert "other thresholds" in refused(*command(stopped), "--resume", "--threshold", "0.9")
    assert "other labels" in refused(*command(stopped), "--resume", "--label", "owl")
    other = IMIMLC("paper", **media.SOUND).fit(
        sorted(season.glob("*/*2024*")), [["owl"], [], ["wren"]]
    )
    other.save(tmp_path / "other")
    assert "other model" in refused(
        "predict", tmp_path / "other", *command(stopped)[2:], "--resume"
    )

    encoded, encode = [], RecordingEncoder.encode
    monkeypatch.setattr(RecordingEncoder, "encode", lambda e, s: encoded.extend(s) or encode(e, s))
    cli(*command(stopped), "--resume", status=3)
    assert [os.path.basename(file) for file in encoded] == ["SM4_20240502_050000.wav"]
    contents = [{f.name: f.read_bytes() for f in folder.iterdir()} for folder in (whole, stopped)]
    assert contents[0] == contents[1]


def test_resuming_takes_up_a_file_that_has_changed_and_a_damaged_chunk(
    sound_run, season, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = "predict", sound_run, season, "-o", (out := season.parent / "found.csv")
    monkeypatch.setattr(Recordings, "batch_size", 1)
    with monkeypatch.context() as patch:
        patch.setattr("raymiml.runs.prediction.predict._write_outputs", interrupt)
        cli(*command, status=130)
    shutil.copy(next(season.glob("south/*")), season / "north/20240502_050000.wav")
    for chunk in sorted(season.parent.glob(".found*/*.zip"))[:2]:
        chunk.write_bytes(chunk.read_bytes()[:-30])
    cli(*command, "--resume")
    assert pd.read_csv(out).labels.tolist() == ["owl;wren", "owl", "owl"]


def test_events_have_their_clock_times_and_are_counted_by_day(sound_run, season, tmp_path):
    shutil.copy(next(season.glob("south/*")), season / "undated.wav")
    out = [tmp_path / name for name in ("found.csv", "events.csv", "days.csv")]
    cli("predict", sound_run, season, "-o", out[0], "--events", out[1], "--summary", out[2])
    events = pd.read_csv(out[1]).fillna("")
    assert events.date.tolist() == ["2024-05-01", *["2024-05-02"] * 3, "", ""]
    assert [time[:7] for time in events.time[:4]] == ["23:59:5", "00:00:0", "05:00:0", "05:00:1"]
    assert pd.read_csv(out[2]).fillna("").values.tolist() == [
        [".", "", "owl", 2, 1, 20],
        [".", "", "wren", 0, 1, 20],
        ["north", "2024-05-01", "owl", 1, 1, 10],
        ["north", "2024-05-01", "wren", 0, 1, 10],
        ["north", "2024-05-02", "owl", 0, 2, 30],
        ["north", "2024-05-02", "wren", 1, 2, 30],
        ["south", "2024-05-02", "owl", 2, 1, 20],
        ["south", "2024-05-02", "wren", 0, 1, 20],
    ]
    cli(
        "predict",
        sound_run,
        season,
        "-o",
        out[0],
        "--events",
        tmp_path / "c.txt",
        "--label",
        "Wren",
    )
    assert list(pd.read_csv(out[0])) == ["id", "labels", "p_wren", "seconds", "problem"]
    raven = pd.read_csv(tmp_path / "c.txt", sep="\t")
    assert raven[["Label", "Begin Date"]].values.tolist() == [["wren", "2024/05/02"]]
    assert 'mean "owl"' in refused("predict", sound_run, season, "-o", out[0], "--label", "owls")


@pytest.mark.parametrize(
    ("name", "header", "is_known"),
    [
        ("20240501_053007.WAV", b"", True),
        ("NORTH_0+1_20240501$053007.wav", b"", True),
        ("site 2024-05-01T05-30-07Z.flac", b"", True),
        ("6631D2AF.WAV", b"ICMTRecorded at 05:30:07 01/05/2024 (UTC+1) by AudioMoth", True),
        (
            "a.wav",
            bytes(20_000) + b"GUANO|Version: 1.0\nTimestamp: 2024-05-01T05:30:07+02:00",
            True,
        ),
        ("20241301_053007.wav", b"", False),
        ("XC120240501053007.wav", b"", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recordings_start_is_in_its_name_or_header(name, header, is_known, tmp_path):
    (tmp_path / name).write_bytes(header)
    expected = datetime.fromisoformat("2024-05-01 05:30:07") if is_known else None
    assert start_of(str(tmp_path / name)) == expected


@pytest.mark.parametrize("threshold", ["0.3", "0.8"])
def test_labels_events_and_windows_share_one_scale(sound_run, season, tmp_path, threshold):
    shutil.copy(sound_run.parent / "clip3.wav", season)
    out = [tmp_path / name for name in ("found.csv", "events.csv", "windows.csv")]
    flags = "--events", out[1], "--instances", out[2], "--threshold", threshold
    result = cli("predict", sound_run, season, "-o", out[0], *flags)
    assert "on 8 held-out recordings without labels (16 s)" in result.stderr
    found, events, windows = map(pd.read_csv, out)
    assert events.score.min() >= float(threshold)
    for row in found.fillna({"labels": ""}).itertuples():
        assert ";".join(sorted(set(events.label[events.id == row.id]))) == row.labels
        assert windows.p_owl[windows.id == row.id].max() == pytest.approx(row.p_owl, abs=2e-6)


def test_backgrounds_keep_a_model_silent_on_other_noise(all_backgrounds, tmp_path, caplog):
    def write(name, samples):
        soundfile.write(tmp_path / f"{name}.wav", samples / 4, 8000)
        return tmp_path / f"{name}.wav"

    labels, rng = list(media.PITCHES) * 12, np.random.default_rng(0)
    clips = [write(n, media.sound([(label, 1)], seed=n)) for n, label in enumerate(labels)]
    # Brown noise, with some of the high pitches taken off or added.
    noises = [np.diff(rng.normal(size=16_000).cumsum() / 200, n % 3) for n in range(12)]
    noises = [write(f"noise{n}", own) for n, own in enumerate(noises)]
    with caplog.at_level("INFO"):
        model = IMIMLC(random_state=0, **media.SOUND).fit(clips[:20], [[n] for n in labels[:20]])
    assert "Add a dozen recordings without any label" in caplog.text
    assert not model.predict(noises).any()
    assert model.predict(clips[20:]).tolist() == [[1, 0], [0, 1]] * 2
    assert fitted_model(model).describe_false_alarms() is None

    # The noise itself can still be a label.
    data = LabeledData([*clips[:20], *noises[:9]], [[n] for n in [*labels[:20], *["wind"] * 9]])
    assert model.fit(data).predict(noises[9:]).tolist() == [[0, 1, 0]] * 3


def test_a_run_counts_its_false_alarms_and_scores_no_background(sound_run):
    page = (sound_run / "report.html").read_text()
    assert "False alarms: 0 on 2 test recordings without labels (4 s)" in page
    assert len(pd.read_parquet(sound_run / "predictions.parquet")) == 16
    eager = fitted_model(load_model(sound_run).with_threshold(1e-5)).describe_false_alarms()
    assert (
        "16 on 8 held-out recordings without labels (16 s), which is about 3,600 per hour" in eager
    )
