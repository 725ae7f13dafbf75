"""One bounded cache serves all commands, and encoding shows its progress."""

import os
import stat
from multiprocessing import get_context

import numpy as np
import pytest
import soundfile

from raymiml import IMIMLC, load_model, read_dataset
from raymiml.core import progress
from raymiml.core.errors import InputError
from raymiml.encoders.base import Encoded
from raymiml.encoders.feature_cache import cache_limit, cached_encodings
from raymiml.encoders.recording_encoder import RecordingEncoder
from raymiml.storage.location import cache_folder
from tests import media
from tests.helpers import cli

SOUND = ["--ray", "off", "--set", "model.encoder=test_resnet", "--set", "model.pretrained=false"]


class Numbers:
    key = "numbers"

    def __init__(self):
        self.computed = []

    def __call__(self, numbers):
        def compute(new):
            self.computed = new
            return (Encoded(np.full((1, 2500), n, np.float32)) for n in new)

        self.computed = []
        found = dict(cached_encodings(self, {str(n): n for n in numbers}, compute, cache_limit()))
        assert [found[str(n)].features[0, -1] for n in numbers] == list(numbers)
        return self.computed


def entries():
    return list(cache_folder().glob("features/*/*"))


def test_the_cache_keeps_to_its_limit_and_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("RAYMIML_CACHE_GB", "0.001")
    encode = Numbers()
    encode(range(40))
    for file in entries():
        os.utime(file, (1, 1))
    assert encode([0]) == []
    encode(range(100, 160))
    assert 500_000 < sum(file.stat().st_size for file in entries()) <= 1_000_000
    assert encode([0, *range(100, 160)]) == []
    assert len(encode(range(40))) > 25
    assert stat.S_IMODE((cache_folder() / "features").stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-30], lambda b: b[:999] + b"x" + b[1000:]]
)
def test_a_damaged_entry_is_computed_again(damage):
    (encode := Numbers())([7])
    [file] = entries()
    file.write_bytes(damage(file.read_bytes()))
    assert (encode([7]), encode([7])) == ([7], [])


def test_processes_that_share_the_cache_keep_to_one_limit(monkeypatch):
    monkeypatch.setenv("RAYMIML_CACHE_GB", "0.001")
    (cache_folder() / "features/old").mkdir(parents=True)
    (cache_folder() / "features/old/earlier.parquet").write_bytes(bytes(900_000))
    with get_context("fork").Pool(4) as pool:
        pool.map(Numbers(), [range(n, n + 5) for n in range(0, 400, 5)], chunksize=1)
    assert 500_000 < sum(file.stat().st_size for file in entries()) <= 1_000_000


def test_work_goes_on_without_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYMIML_CACHE_GB", "0")
    IMIMLC("paper", **media.SOUND).fit(read_dataset(media.write_recordings(tmp_path, 8)))
    assert entries() == []
    monkeypatch.setenv("RAYMIML_CACHE_GB", "lots")
    with pytest.raises(InputError, match="number of gigabytes"):
        Numbers()([1])
    monkeypatch.delenv("RAYMIML_CACHE_GB")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert Numbers()([1, 2]) == [1, 2]


def test_a_second_model_or_threshold_encodes_nothing_again(tmp_path, monkeypatch):
    listed, season = media.write_recordings(tmp_path / "clips", 16), tmp_path / "night.wav"
    soundfile.write(season, media.sound([("owl", 30)], 90), 8000)
    cli("train", listed, "-o", tmp_path / "first", *SOUND)
    seen = []
    with progress.listening(lambda s: s.unit and seen.append((s.name, s.done, s.total, s.unit))):
        cli("predict", tmp_path / "first", season, "-o", tmp_path / "first.csv", "--ray", "off")
    assert {(name, total, unit) for name, _, total, unit in seen} == {
        ("Predictions", 90, "seconds of sound")
    }
    steps = np.diff([done for _, done, _, _ in seen])
    assert (steps.sum(), steps.min()) == (90, 0)
    assert steps.max() < 10

    monkeypatch.setattr(RecordingEncoder, "encode", None)
    cli(
        "train",
        listed,
        "-o",
        tmp_path / "second",
        *SOUND,
        "--method",
        "coasl",
        "--set",
        "model.n_epochs=2",
    )
    cli("audit", listed, "-o", tmp_path / "audit", *SOUND, "--set", "split.n_folds=2")
    cli("evaluate", tmp_path / "second", listed, "--include-training")
    cli(
        "predict",
        tmp_path / "second",
        season,
        "-o",
        tmp_path / "second.csv",
        "--threshold",
        "0.9",
        "--ray",
        "off",
    )
    assert load_model(tmp_path / "first").predict(read_dataset(listed)).shape == (16, 2)
