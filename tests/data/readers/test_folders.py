"""Folders of samples, the label files that lie in them, and the tables that raymiml wrote."""

import csv
import logging
import shutil
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile

from raymiml import read_dataset
from raymiml.core.errors import DataWarning, InputError
from raymiml.data.readers.dispatch import read_samples
from raymiml.data.readers.options import ReadOptions
from raymiml.runs.prediction.events import Heard, raven_writer
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table

pytestmark = [
    pytest.mark.usefixtures("write"),
    pytest.mark.filterwarnings("error::raymiml.core.errors.DataWarning"),
]

TIMES = ["Selection", "View", "Begin Time (s)", "End Time (s)"]
BIRDNET = ["Common Name", "Species Code", "Confidence", "Begin Path", "File Offset (s)"]


def record(*names, seconds=4):
    """Write noise that differs from file to file."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, 200 * seconds)
        soundfile.write(name, noise, 200)


def selections(name, columns, *rows, times=TIMES):
    """Write a selection table. A row has its start, its end and a cell for each of `columns`."""
    lines = [[*times, *columns], *([n, "Spectrogram 1", *row] for n, row in enumerate(rows, 1))]
    Path(name).write_text("".join("\t".join(map(str, x)) + "\n" for x in lines), encoding="utf-8")


def heard(path="data", **keywords):
    """Give each sample's labels, with a question mark after those that are not checked."""
    data = read_dataset(path, **keywords)
    return {
        name: " ".join(
            n + "?" * bool(y != 1) for n, y in zip(data.label_names, row, strict=True) if y
        )
        for name, row in zip(data.ids, data.Y, strict=True)
    }


def test_clutter_is_no_sample_and_leaves_the_subfolders_their_meaning(write):
    record("data/owl/a.wav", "data/wren/b.w64", "data/__MACOSX/owl/a.wav", "data/#recycle/c.wav")
    write("data/owl/@eaDir/a.wav/SYNOPHOTO_THUMB_M.jpg", "data/owl/@eaDir/a.wav/SYNOAUDIO.wav")
    write("data/Thumbs.db", "data/owl/CONFIG.TXT", "data/wren/S4A01_Summary.txt", "data/README.md")
    assert heard() == {"owl/a.wav": "owl", "wren/b.w64": "wren"}


@pytest.mark.parametrize("name", ["{}", "audio/{}.wav"])
def test_a_list_does_not_find_its_files_among_clutter(name, write):
    record("x/audio/a.wav", "x/audio/b.wav", "#recycle/audio/a.wav", "x/@eaDir/audio/b.wav")
    write(files={"list.csv": f"file,species\n{name.format('a')},owl\n{name.format('b')},wren"})
    files = read_dataset("list.csv").X
    assert files == [str(Path(f"x/audio/{stem}.wav").absolute()) for stem in "ab"]


@pytest.mark.parametrize("read", [read_dataset, lambda path: read_samples(path, ReadOptions())])
def test_every_other_file_is_named(read, write, caplog):
    record("data/a.wav", "data/b.wav")
    write("data/site.jpg", "data/c.wav.bak", "data/weather.csv", "data/b.wma")
    with caplog.at_level(logging.INFO), pytest.warns(DataWarning, match="b.wma.*c.wav.bak.*site"):
        assert read("data").ids == ["a.wav", "b.wav"]
    assert "weather.csv" in caplog.text
    write("data/d.wma")
    with pytest.raises(InputError, match=r'cannot decode 1 file .*"d.wma"'):
        read_dataset("data")
    with pytest.warns(DataWarning):
        assert "d.wma" in read_samples("data", ReadOptions()).ids


def test_a_stray_file_does_not_change_what_the_samples_are(write):
    record("data/a.wav", "photos/note.wav")
    selections("data/a.Table.1.selections.txt", ["Low Freq (Hz)", "Species"], (1, 2, 9.5, "owl"))
    write("data/site.jpg", "data/mast.jpg", "photos/a.jpg", "photos/b.jpg")
    with pytest.warns(DataWarning, match="mast.jpg.*site.jpg"):
        assert heard() == {"a.wav": "owl"}
    with pytest.warns(DataWarning, match="note.wav"):
        assert read_dataset("photos").ids == ["a.jpg", "b.jpg"]
    Path("data/a.wav").rename("data/a.wac")
    with pytest.raises(InputError, match=r"a\.wac"):
        read_dataset("data")


@pytest.mark.parametrize("copy", ["a.wav", "renamed.wav"])
def test_a_clip_in_two_subfolders_is_one_sample(copy):
    record("data/owl/a.wav", "data/wren/b.wav", seconds=200)
    shutil.copy("data/owl/a.wav", f"data/wren/{copy}")
    Path("data/wren/c.wav").write_bytes(Path("data/owl/a.wav").read_bytes()[:-2] + b"\0\0")
    assert heard() == {"owl/a.wav": "owl wren", "wren/b.wav": "wren", "wren/c.wav": "wren"}


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("wav", {"owl": "owl", "owl,wren": "owl wren", "-owl": "", "jay,-owl": "jay", "Noise": ""}),
        ("wav", {"Owl, Tawny": "Owl, Tawny", "-12dB": "-12dB", "noise": "noise"}),
        ("jpg", {"cat": "cat", "dog": "dog", "cat, dog": "cat dog", "1,5": "1,5", "-x": "-x"}),
    ],
)
def test_a_subfolder_names_several_labels_or_none(ending, expected, write):
    write(files={f"data/{name}/a.{ending}": name for name in expected})
    assert heard() == {f"{name}/a.{ending}": labels for name, labels in expected.items()}


def test_a_subfolder_that_may_name_one_label_or_two_is_asked_about():
    record("data/owl/a.wav", "data/owl, barn/b.wav")
    with pytest.raises(InputError, match="--separator ,"):
        read_dataset("data")
    assert read_dataset("data", separator=",").label_names == ["barn", "owl"]
    assert read_dataset("data", separator=";").label_names == ["owl", "owl, barn"]


@pytest.mark.parametrize("keywords", [{}, {"features": "Low Freq (Hz)"}])
def test_a_question_mark_is_not_checked(keywords):
    record("data/a.wav", "data/b.wav")
    columns = ["Low Freq (Hz)", "Species"]
    selections("data/a.selections.txt", columns, (1, 2, 9.5, "owl"), (2, 3, 8.5, "?"))
    selections("data/b.selections.txt", columns, (1, 2, 7.5, "wren"))
    assert list(heard(**keywords).values()) == ["owl wren?", "wren"]


@pytest.mark.parametrize("n_columns", [1, 2, 3])
@pytest.mark.parametrize("order", ["abcd", "dbca"])
def test_a_selection_marks_each_file_of_a_sequence_that_it_lies_in(n_columns, order):
    first, _, third, last = names = [f"{stem}.wav" for stem in order]
    record(*(f"data/{name}" for name in names))
    rows = [(1, 2, "jay", first, 1, first), (5, 10, "owl", "b.wav", 1, third)]
    rows += [(13, 14, "wren", last, 1, last)]
    columns = ["Species", "Begin File", "File Offset (s)", "End File"][: 1 + n_columns]
    if order != "abcd" and n_columns == 1:
        rows += [(9, 10, "owl", third, 1, third)]
    selections("data/all.selections.txt", columns, *(row[: 3 + n_columns] for row in rows))
    assert heard() == dict(zip(names, ["jay", "owl", "owl", "wren"], strict=True))


def test_a_selection_may_cover_a_whole_file():
    record("data/a.wav", "data/b.wav", "data/c.wav", "data/d.wav")
    columns = ["Species", "Begin File", "End File"]
    selections("data/all.selections.txt", columns, (3, 9, "owl", "a.wav", "c.wav"))
    assert list(heard(blank="absent").values()) == ["owl", "owl", "owl", ""]


def test_times_without_an_offset_count_through_a_sequence_only_if_they_fit_one():
    record("data/a.wav", "data/b.wav"), record("data/c.wav", seconds=15)
    for start in 9, 1:
        rows = (1, 2, "a.wav", "owl"), (start, start + 1, "c.wav", "wren")
        selections("data/all.selections.txt", ["Begin File", "Species"], *rows)
        assert list(heard(blank="absent").values()) == ["owl", "", "wren", "", ""]
    selections("data/all.selections.txt", ["Begin File", "Species"], (90, 91, "c.wav", "owl"))
    with pytest.raises(InputError, match="File Offset"):
        heard(blank="absent")


@pytest.mark.parametrize("path", ["E:\\2030\\{}\\a.wav", "/mnt/{}/Data/A.WAV"])
def test_the_path_tells_equal_names_apart(path):
    record("data/north/a.wav", "data/south/a.wav")
    calls = {"north": "owl", "south": "wren"}
    rows = [(1, 2, 9.5, "a.wav", path.format(site), name) for site, name in calls.items()]
    columns = ["Low Freq (Hz)", "Begin File", "Begin Path", "Species"]
    selections("data/all.selections.txt", columns, *rows)
    assert heard() == {"north/a.wav": "owl", "south/a.wav": "wren"}
    assert list(heard("data/all.selections.txt").values()) == ["owl", "wren"]
    selections("data/all.selections.txt", ["Begin File", "Species"], (1, 2, "a.wav", "owl"))
    with pytest.raises(InputError, match=r"north/a.wav.*south/a.wav"):
        read_dataset("data")


def test_a_table_belongs_to_the_recording_beside_it_if_its_paths_are_a_cards():
    calls = {"north/a": "owl", "south/a": "wren", "a": "jay"}
    for stem, name in calls.items():
        record(f"data/{stem}.wav")
        row = (1, 2, "D:\\card\\a.wav", name)
        selections(f"data/{stem}.selections.txt", ["Begin Path", "Species"], row)
    assert heard() == {f"{stem}.wav": name for stem, name in calls.items()}


def full_width(text):
    return "".join(chr(ord(c) + 0xFEE0) if c != " " else "\u3000" for c in text)


@pytest.mark.parametrize("keywords", [{}, {"labels": "data/all.selections.txt"}])
@pytest.mark.parametrize(
    "spell",
    [str.upper, str.lower, full_width, lambda name: name.replace(" (s)", full_width("(s)"))],
)
def test_a_header_keeps_its_times_in_any_case_and_width(spell, keywords):
    record("data/a.wav", seconds=10)
    columns = [spell("Begin File"), spell("File Offset (s)"), "Species"]
    row = (66, 67, "a.wav", 6, "owl")
    selections("data/all.selections.txt", columns, row, times=map(spell, TIMES))
    assert heard(**keywords) == {"a.wav#t=0,5": "", "a.wav#t=5,10": "owl"}


@pytest.mark.parametrize("forms", ["tables", "table", "csvs", "csv", "tables table csvs csv"])
def test_birdnets_results_are_labels(forms, write):
    record("data/a.wav", "data/b.wav", "data/c.wav", "data/d.wav")
    calls = {"a": (3, 6, "Wren"), "b": (0, 3, "Wren Babbler")}
    rows = {n: (a, b, name, "code", 0.8, f"/in/{n}.wav", a) for n, (a, b, name) in calls.items()}
    rows["c"] = (0, 3, "nocall", "nocall", 1.0, "/in/c.wav", 0)
    header = "Start (s),End (s),Scientific name,Common name,Confidence,File\n"
    lines = {n: f"{a},{b},Avis {n},{name},0.8,/in/{n}.wav\n" for n, (a, b, name) in calls.items()}
    expected = {"a.wav": "Wren", "b.wav": "Wren Babbler", "c.wav": "", "d.wav": ""}
    if "tables" in forms.split():
        write("data/d.BirdNET.selection.table.txt")
        for stem, row in rows.items():
            selections(f"data/{stem}.BirdNET.selection.table.txt", BIRDNET, row)
    if "table" in forms.split():
        joined = [(a + 4 * n, b + 4 * n, *rest) for n, (a, b, *rest) in enumerate(rows.values())]
        selections("data/BirdNET_SelectionTable.txt", BIRDNET, *joined)
    if "csvs" in forms.split():
        write(files={f"data/{n}.BirdNET.results.csv": header + lines.get(n, "") for n in "abcd"})
    if "csv" in forms.split():
        write(files={"data/BirdNET_CombinedTable.csv": header + "".join(lines.values())})
        assert heard(labels="data/BirdNET_CombinedTable.csv", blank="absent") == expected
    assert heard(blank="absent" if forms in ("table", "csv") else None) == expected


@pytest.mark.parametrize("folder", ["data", "tracks"])
def test_crowsettas_tracks_are_labels_and_come_before_birdnets_results(folder, write):
    record("data/a.wav", "data/b.wav")
    write(f"{folder}/b.wav.audacity.txt", files={f"{folder}/a.audacity.txt": "1.0\t2.0\towl\n"})
    row = (0, 3, "Wren", "wren1", 0.8, "a.wav", 0)
    selections(f"{folder}/a.BirdNET.selection.table.txt", BIRDNET, row)
    assert heard(labels=None if folder == "data" else "tracks/") == {"a.wav": "owl", "b.wav": ""}


ODD = {
    **{"-12dB.wav": "-owl", "=x.wav": "=jay", "'=x.wav": "@tit", "a\tb.wav": "wren"},
    **{'"q".wav': "wren", " +1.wav": "wren"},
}


def runs_in_a_spreadsheet(path, delimiter):
    with open(path, newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
    return any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_our_raven_table_reads_back_and_names_the_files():
    record(*(f"data/{name}" for name in ODD))
    rows = [{"id": n, "file": str(Path("data", n).absolute()), "end": 4.0} for n in ODD]
    calls = ODD | {"a\tb.wav": "Owl, Tawny"}
    rows += [{"id": n, "label": x, "start": 1, "end": 2.0, "score": 0.9} for n, x in calls.items()]
    keys = ("id", "file", "label", "start", "end", "score")
    with raven_writer(Location.of("calls.txt"), Heard((0, 100), {})) as write:
        write(pa.table({key: [row.get(key) for row in rows] for key in keys}))
    assert not runs_in_a_spreadsheet("calls.txt", "\t")
    for name, line in zip(ODD, Path("calls.txt").read_text().splitlines()[1:], strict=True):
        file, path = line.split("\t")[7:9]
        assert "\t" in name or Path("data", file).samefile(path)
    assert heard(labels="calls.txt") == calls
    Path("calls.txt").rename("data/calls.selections.txt")
    assert heard() == calls


def test_our_csv_reads_back():
    record(*(f"data/{name}" for name in ODD))
    labels = [[name, "=all"] for name in ODD.values()]
    write_table(Location.of("found.csv"), pa.table({"id": list(ODD), "labels": labels}))
    assert not runs_in_a_spreadsheet("found.csv", ",")
    found = heard(labels="found.csv")
    assert {n: set(x.split()) for n, x in found.items()} == {n: {x, "=all"} for n, x in ODD.items()}
    write_table(Location.of("data/l.csv"), pa.table({"id": list(ODD)[:5], "labels": labels[:5]}))
    assert all(Path(file).is_file() for file in read_dataset("data/l.csv").X)
