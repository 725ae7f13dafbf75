import tracemalloc

import numpy as np
import pytest
import soundfile

from raymiml import LabeledData, read_dataset
from raymiml.core.errors import InputError
from raymiml.data.dataset import require_loadable
from raymiml.data.kinds import recordings
from raymiml.encoders.spectrograms import band_edges
from tests.media import sound, spectrogram, write_recordings

BAND = (20.0, 16_000.0)
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\t"
RAVEN += "Low Freq (Hz)\tHigh Freq (Hz)\tSpecies\n"


def windows(path, window=1, hop=0.5):
    return list(recordings.iter_windows(str(path), window, hop))


def silence(path, seconds):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.zeros(int(1000 * seconds)), 1000)
    return path


@pytest.mark.parametrize("block", [300, 2**19])
def test_windows_are_the_files_samples_however_it_is_read(block, tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_NUMBERS_PER_BLOCK", block)
    samples = np.random.default_rng(0).uniform(-1, 1, (2750, 2)).astype(np.float32)
    soundfile.write(path := tmp_path / "a.wav", samples, 1000, "FLOAT")
    for reference, starts in ((path, [0, 0.5, 1, 1.5, 1.75]), (f"{path}#t=0.2,1.7", [0.2, 0.7])):
        assert [(w.start, w.end) for w in windows(reference)] == [(s, s + 1) for s in starts]
        for window in windows(reference):
            np.testing.assert_array_equal(
                window.samples, samples[round(1000 * window.start) :][:1000]
            )


@pytest.mark.parametrize("seconds", [0, 0.002, 0.4])
def test_a_short_and_silent_recording_has_one_finite_window(seconds, tmp_path):
    [window] = windows(silence(tmp_path / "a.wav", seconds))
    assert (window.start, window.end, len(window.samples)) == (0, seconds, 1000)
    assert spectrogram(window.samples, window.rate, BAND).isfinite().all()


@pytest.mark.parametrize(
    ("ending", "rate", "signs"),
    [
        ("wav", 8000, [1]),
        ("flac", 96_000, [1, -1]),
        ("ogg", 22_050, [1] * 4),
        ("mp3", 44_100, [1, 1]),
    ],
)
def test_a_tone_has_its_pitch_and_level_in_any_format_rate_and_channels(
    ending, rate, signs, tmp_path
):
    samples = np.outer(sound([("wren", 0.3)], 1, rate), signs)
    soundfile.write(path := tmp_path / f"a.{ending}", samples, rate)
    window = windows(path)[0]
    levels = spectrogram(window.samples, window.rate, BAND)[:, 50:65].mean(dim=1)
    assert band_edges(BAND)[1 + levels.argmax()] == pytest.approx(3000, abs=60)
    # A sine of amplitude a has the power a² / 4 at its positive frequency.
    power = 10 ** (levels.numpy() / 10) @ np.diff(band_edges(BAND))[1:]
    assert power == pytest.approx(0.25**2 / 4, rel=0.15)


def test_a_long_recording_is_read_in_pieces(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", np.zeros(8000 * 1800, np.int16), 8000)
    tracemalloc.start()
    recordings.check_recording(str(path))
    n_windows = sum(1 for _ in recordings.iter_windows(str(path), 1, 0.5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_windows == 3599
    assert peak < 4 * 8000 * 1800 / 4


def test_all_unreadable_recordings_are_named(tmp_path):
    (tmp_path / "text.wav").write_text("no sound")
    soundfile.write(tmp_path / "nan.wav", [0, np.nan], 1000, "FLOAT")
    paths = [
        silence(tmp_path / "good.wav", 1),
        *(tmp_path / f"{n}.wav" for n in ("text", "nan", "gone")),
    ]
    with pytest.raises(
        InputError, match=r"(?s)3 of 4 recordings.*text.wav.*nan.wav.*NaN.*gone.wav"
    ):
        require_loadable([LabeledData(paths)])


def test_a_recording_at_a_uri(strict_s3, tmp_path):
    soundfile.write(path := tmp_path / "a.flac", sound([("owl", 1)]), 8000)
    strict_s3.put("a.flac", path.read_bytes())
    np.testing.assert_array_equal(
        windows(strict_s3.uri("a.flac"))[2].samples, windows(path)[2].samples
    )


@pytest.mark.parametrize("form", ["{}.wav", "{}"])
def test_a_list_finds_its_recordings_with_or_without_their_endings(form, tmp_path):
    write_recordings(tmp_path / "audio", 4)
    (listed := tmp_path / "list.csv").write_text(
        f"id,species\n{form.format('clip1')},owl\n{form.format('clip2')},wren"
    )
    data = read_dataset(listed)
    assert (data.kind, data.X) == (
        "recordings",
        [str(tmp_path / f"audio/clip{n}.wav") for n in (1, 2)],
    )


def test_a_list_with_numbers_of_its_own_is_asked_about(tmp_path):
    write_recordings(tmp_path, 4)
    (listed := tmp_path / "list.csv").write_text(
        "file,lat,lon,species\nclip1.wav,1.5,2.5,owl\nclip2.wav,3.5,0.5,wren"
    )
    with pytest.raises(InputError, match="could be the recordings in"):
        read_dataset(listed)
    assert read_dataset(listed, features="file").kind == "recordings"


def test_a_folder_takes_labels_from_a_table_or_from_its_subfolders(tmp_path):
    listed = write_recordings(tmp_path / "audio", 4)
    np.testing.assert_array_equal(
        read_dataset(listed.parent, labels=listed).Y, read_dataset(listed).Y
    )
    for name in ("owl", "wren"):
        silence(tmp_path / name / "a.wav", 1).parent.rename(listed.parent / name)
    for file in listed.parent.glob("*.*"):
        file.unlink()
    assert read_dataset(listed.parent).label_names == ["owl", "wren"]


@pytest.mark.parametrize("form", ["raven", "audacity", "elsewhere", "one table"])
def test_an_annotated_recording_is_cut_into_bags_of_one_group(form, tmp_path):
    folder, calls = tmp_path / "audio", [(1, 2, "owl"), (9.9, 11, "wren"), (14.5, 15.5, "owl")]
    silence(folder / "long.wav", 20), silence(folder / "short.wav", 3)
    track, options = "".join(f"{a}\t{b}\t{name}\n\\\t100\t900\n" for a, b, name in calls), {}
    rows = [f"1\tSpectrogram 1\t1\t{a}\t{b}\t100\t900\t{name}" for a, b, name in calls]
    if form == "raven":
        (folder / "long.Table.1.selections.txt").write_text(RAVEN + "\n".join(rows))
        (folder / "short.Table.1.selections.txt").write_text(RAVEN)
    elif form == "one table":
        rows = [
            f"1\tSpectrogram 1\t1\t{a + 3}\t{b + 3}\t1\t9\t{n}\tlong.wav\t{a}" for a, b, n in calls
        ]
        header = RAVEN.replace("\n", "\tBegin File\tFile Offset (s)\n")
        (folder / "all.selections.txt").write_text(header + "\n".join(rows))
        with pytest.raises(InputError, match=r'no annotations.*"short.wav"'):
            read_dataset(folder)
        options = {"blank": "absent"}
    else:
        (tracks := folder if form == "audacity" else tmp_path / "tracks").mkdir(exist_ok=True)
        (tracks / "long.txt").write_text(track), (tracks / "short.txt").touch()
        options = {"labels": tracks} if form == "elsewhere" else {}
    data = read_dataset(folder, **options)
    assert data.ids == [*(f"long.wav#t={t},{t + 5}" for t in (0, 5, 10, 15)), "short.wav"]
    assert (data.groups, data.label_names) == (["long.wav"] * 4 + ["short.wav"], ["owl", "wren"])
    np.testing.assert_array_equal(data.Y, [[1, 0], [0, np.nan], [1, 1], [1, 0], [0, 0]])


def test_an_annotation_past_the_end_is_refused(tmp_path):
    silence(tmp_path / "a.wav", 3)
    (tmp_path / "a.txt").write_text("1500\t2000\towl\n")
    with pytest.raises(InputError, match="starts at 1500 s"):
        read_dataset(tmp_path)


SELECTION = "1\tSpectrogram 1\t1\t1.5\t2.5\t100\t900\t"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("1.5\t2.5\twren", "one form"),
        (RAVEN.replace("Species", "Art") + SELECTION + "wren", 'no label in "Species"'),
        (RAVEN + SELECTION, 'no label in "Species"'),
        ("My survey\n" + RAVEN + SELECTION + "wren", "one form"),
    ],
)
def test_no_annotation_is_dropped_for_its_form(second, message, tmp_path):
    for name, content in {"a": RAVEN + SELECTION + "owl", "b": second}.items():
        silence(tmp_path / f"{name}.wav", 3)
        (tmp_path / f"{name}.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)
    if second == RAVEN + SELECTION:
        np.testing.assert_array_equal(read_dataset(tmp_path, blank="unchecked").Y, [[1], [np.nan]])


@pytest.mark.parametrize("content", [RAVEN + SELECTION + "owl", "1.5\t2.5\towl"])
def test_times_below_a_title_are_no_labels(content, tmp_path):
    silence(tmp_path / "a.wav", 3)
    (tmp_path / "a.txt").write_text(f"My survey\n{content}")
    with pytest.raises(InputError):
        read_dataset(tmp_path)


def test_subfolders_beside_label_files_are_groups_if_asked_and_never_labels(tmp_path):
    for site in ("north", "south"):
        silence(tmp_path / site / "a.wav", 3)
        (tmp_path / site / "a_labels.txt").write_text("1\t2\towl")
    assert read_dataset(tmp_path).Y is None
    assert read_dataset(tmp_path, group="folder").groups == ["north", "south"]
    for site in ("north", "south"):
        (tmp_path / site / "a.txt").write_text(f"start,end,label,site\n1,2,owl,{site[0]}")
    assert read_dataset(tmp_path, group="folder").groups == ["north", "south"]
    assert read_dataset(tmp_path, group="site", label_columns="label").groups == ["n", "s"]
    with pytest.raises(InputError, match='"night"'):
        read_dataset(tmp_path, group="night", label_columns="label")


@pytest.mark.parametrize("gains", [[0, 1], [1, -1]])
def test_a_preview_holds_a_call_on_any_channel(gains, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.outer(sound([("wren", 0.3)], 1), gains), 8000)
    (preview := tmp_path / "a.mp3").write_bytes(recordings.as_mp3(str(path), 1))
    assert abs(soundfile.read(preview)[0]).max() > 0.5
