"""A page shows the part of a long sample that matters, and says which part it is."""

import io

import numpy as np
import pytest
import soundfile

from raymiml import run
from raymiml.data.kinds import KINDS
from tests import media


@pytest.fixture
def minute(tmp_path):
    """A stereo file whose only call is on the second channel, at 45 s."""
    channels = [media.sound(calls, 60) for calls in ([], [("owl", 45)])]
    soundfile.write(tmp_path / "a.wav", np.column_stack(channels), 8000)
    return str(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("part", "span", "expected"),
    [
        ("", (45, 46), "42.5 to 48.5 s of 60.0 s"),
        ("", (0, 1), "0.0 to 6.0 s of 60.0 s"),
        ("", (59, 60), "54.0 to 60.0 s of 60.0 s"),
        ("", (40, 50), "40.0 to 50.0 s of 60.0 s"),
        ("#t=44,47", (45, 46), "44.0 to 47.0 s of 60.0 s"),
        ("#t=30,90", (59, 60), "54.0 to 60.0 s of 60.0 s"),
    ],
)
def test_a_clip_holds_its_span_and_stays_in_its_sample(minute, part, span, expected):
    sound = KINDS["recordings"].preview(minute + part, span, 200)
    assert sound.description == expected
    start, end = map(float, expected.split()[:3:2])
    seconds = soundfile.info(io.BytesIO(sound.content)).duration
    assert seconds == pytest.approx(end - start, abs=0.1)


def test_a_call_on_any_channel_is_heard(minute):
    samples, rate = soundfile.read(
        io.BytesIO(KINDS["recordings"].preview(minute, (45, 46), 200).content)
    )
    assert samples[int(2.5 * rate) : int(2.8 * rate)].std() > 5 * samples[: 2 * rate].std()


def test_a_long_text_starts_near_its_span():
    text = "The rain falls. " * 500 + "An owl hoots." + " A car passes." * 500
    shown = KINDS["texts"].preview(text, (8000, 8013), 200)
    assert shown.startswith("[Characters 7,801 to 10,300 of 15,013]\n…")
    assert "An owl hoots." in shown[:300]


@pytest.mark.filterwarnings("ignore:With 2 labels")
def test_a_trained_models_report_plays_the_call_of_a_long_recording(minute, tmp_path):
    (test := tmp_path / "test.csv").write_text("file,species\na.wav,owl")
    data = {"train": media.write_recordings(tmp_path / "clips"), "test": test}
    run({"ray": "off", "data": data, "model": media.SOUND}, tmp_path / "run")
    caption = (tmp_path / "run/report.html").read_text().partition('class="times">')[2]
    start, end = map(float, caption.split()[:3:2])
    assert start < 45 < end == pytest.approx(start + 20)
