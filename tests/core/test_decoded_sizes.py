"""Small recordings, pictures and texts that would cost much, and large ones that are real."""

import io
import sys

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from benchmarks.costly_inputs import blank_png, jpeg_of_scans, noise, picture, silent_flac
from raymiml import IMIMLC, LabeledData, Texts
from raymiml.core.limits import LimitError
from raymiml.data.kinds import recordings
from raymiml.data.kinds.pictures import decode_picture, measure_picture
from raymiml.data.kinds.recordings import DEFAULT_BAND
from raymiml.data.kinds.texts import Text
from raymiml.encoders import recording_encoder, spectrograms
from tests import media
from tests.helpers import python, refused


def flac_that_declares(n_frames, rate):
    content = bytearray(silent_flac(60, rate))
    content[22:26] = n_frames.to_bytes(4)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (lambda: noise(2e-6, 50_000_000), "4,000,000 Hz"),
        (lambda: noise(4 / 8000, 8000, 1024), "512 channels"),
        (lambda: noise(1e-5, 500_000, 500), "numbers in a window"),
        (lambda: noise(3600, 1), "seconds in a file of 7,244 bytes"),
        (lambda: flac_that_declares(8000 * 3600, 8000), "seconds in a file of"),
        (lambda: flac_that_declares(192_000 * 1000, 192_000), "numbers of sound in a file of"),
    ],
)
def test_a_recording_is_refused_by_its_header(content, what, tmp_path, monkeypatch):
    (file := tmp_path / "a.wav").write_bytes(content())
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(LimitError, match=f"a.wav: this is past the limit of .*{what}"):
        next(recordings.iter_windows(str(file), 1, 0.5))


@pytest.mark.parametrize(
    "content",
    [
        lambda: noise(0.01, 1_200_000, 4),
        lambda: noise(0.01, 192_000, 128),
        lambda: noise(7200, 20),
        lambda: silent_flac(1800, 8000),
        lambda: silent_flac(420, 384_000),
    ],
    ids=["bats", "array", "infrasound", "silence", "silent bat recorder"],
)
def test_what_recorders_write_is_within_the_limits(content, tmp_path):
    (file := tmp_path / "a.wav").write_bytes(content())
    assert next(recordings.iter_windows(str(file), 1, 0.5)).samples.size


def test_train_and_predict_refuse_such_a_recording(tmp_path):
    listed = media.write_recordings(tmp_path / "sound", 8)
    files = sorted(listed.parent.glob("*.wav"))
    IMIMLC("paper", **media.SOUND).fit(files, np.eye(2)[[0, 1] * 4]).save(tmp_path / "model")
    files[0].write_bytes(noise(2e-6, 50_000_000))
    cause = "clip0.wav: this is past the limit of 4,000,000 Hz"
    assert cause in refused("predict", tmp_path / "model", files[0], "-o", tmp_path / "p.csv")
    settings = [f"--set=model.{name}={value}" for name, value in media.SOUND.items()]
    assert cause in refused("train", listed, "-o", tmp_path / "run", "--ray", "off", *settings)


def test_silent_windows_do_not_reach_the_backbone(tmp_path):
    sound = media.sound([("owl", 0.2)], seconds=1)
    soundfile.write(file := tmp_path / "a.flac", np.pad(sound, (8000 * 30, 0)), 8000)
    soundfile.write(alone := tmp_path / "b.flac", sound, 8000)
    encoder = recording_encoder.RecordingEncoder.open(
        {
            "encoder": "test_resnet",
            "pretrained": False,
            "window": 1,
            "hop": 1,
            "band": DEFAULT_BAND,
            "sample_rate": "auto",
        },
        0,
    )
    sizes = []
    encoder.module.register_forward_hook(lambda module, inputs, outputs: sizes.append(len(outputs)))
    padded, expected = encoder.encode([str(file), str(alone)])
    assert sum(sizes) == 2
    assert len(padded.places) == 31
    np.testing.assert_array_equal(padded.features, np.pad(expected.features, ((30, 0), (0, 0))))


def test_a_spectrogram_is_the_same_in_pieces(monkeypatch):
    samples = np.random.default_rng(0).normal(size=(48_000, 3)).astype(np.float32)
    whole = media.spectrogram(samples, 48_000, DEFAULT_BAND)
    monkeypatch.setattr(spectrograms, "_NUMBERS_PER_TRANSFORM", 10_000)
    torch.testing.assert_close(media.spectrogram(samples, 48_000, DEFAULT_BAND), whole)


_MEASURE = """
import re, sys
from raymiml.data.kinds.recordings import as_mp3, iter_windows
from raymiml.encoders.spectrograms import SpectrogramNetwork, log_spectrograms

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before = peak()
for file in sys.argv[1:]:
    as_mp3(file, 1)
    for window in iter_windows(file, 1, 0.5):
        inputs = SpectrogramNetwork.prepare([window.samples], window.rate)
        log_spectrograms(**inputs, band=(20, 16_000))
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_largest_windows_take_bounded_memory(tmp_path):
    (tmp_path / "fast.wav").write_bytes(noise(1e-5, 3_999_999))
    (tmp_path / "wide.wav").write_bytes(noise(1e-4, 65_000, 512))
    assert int(python("-c", _MEASURE, *tmp_path.glob("*.wav")).stdout) < 8e8


def tiff_with_a_huge_tile():
    """Pillow does not write the tags of tiles, so two private ones are renamed."""
    tags = {0xFE42: 30_000, 0xFE43: 30_000}
    Image.new("L", (16, 16)).save(content := io.BytesIO(), "TIFF", tiffinfo=tags)
    return content.getvalue().replace(b"\x42\xfe", b"\x42\x01").replace(b"\x43\xfe", b"\x43\x01")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "what"),
    [
        (lambda: blank_png(13_000), "bytes of memory"),
        (lambda: picture(4200, "WEBP", lossless=True, method=0), "bytes of memory"),
        (lambda: picture(8, "GIF").replace(b"\x08\0\x08\0", b"\0\x30\0\x30"), "bytes of memory"),
        (tiff_with_a_huge_tile, "bytes of memory"),
        (lambda: jpeg_of_scans(64, 1000), "1,000 scans"),
    ],
)
def test_a_picture_is_refused_by_its_header(content, what):
    for read in (measure_picture, lambda *own: decode_picture(*own, 8)):
        with pytest.raises(LimitError, match=f"^a: this is past the limit of .*{what}"):
            read(content(), "a")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_even_a_blank_photo_of_100_megapixels_is_within_the_limits(file_format):
    assert measure_picture(picture(10_000, file_format, "L"), "a").n_pixels == 10**8


def test_a_text_is_limited_above_the_longest_novels():
    assert (
        len(Text("The night falls on the wood, and an owl hoots twice. " * 80_000).spans) == 80_000
    )
    for text, what in (("A! " * 10**6, "200,000 sentences"), ("a" * 20_000_001, "characters")):
        with pytest.raises(LimitError, match=what):
            len(LabeledData(Texts([text])).X[0].spans)
