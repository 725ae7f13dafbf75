import pytest
import soundfile

from tests import media
from tests.helpers import cli

CALLS = {
    "north/20240501_235950.wav": [("owl", 3.1), ("wren", 14.4)],
    "north/20240502_050000.wav": [],
    "south/SM4_20240502_050000.wav": [("owl", 6.1), ("owl", 16.6)],
}


@pytest.fixture(scope="session")
def sound_run(tmp_path_factory):
    listed = media.write_recordings(folder := tmp_path_factory.mktemp("clips"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        cli("train", listed, "-o", folder / "run", *media.SET_SOUND)
    return folder / "run"


@pytest.fixture
def season(tmp_path):
    for seed, (name, calls) in enumerate(CALLS.items(), start=100):
        (file := tmp_path / "season" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(file, media.sound(calls, 20, seed=seed), 8000)
    return tmp_path / "season"
