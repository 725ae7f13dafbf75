"""The forms of a trusted file, and what of it reaches a run's parts."""

import csv
import logging
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.io
import yaml
from openpyxl import Workbook

from raymiml import load_model, run
from raymiml.config.job import load_job
from raymiml.core.errors import DataWarning, InputError
from raymiml.estimators.baselines import FrequencyBaseline
from raymiml.estimators.spec import MethodSpec
from tests.helpers import cli, read_json, refused, separable_bags, write_native, write_pictures
from tests.runs.helpers import load_splits

IDS = ["007", "=1+1", "b c", *(f"r{n}" for n in range(3, 20))]
TWO = {("007", "owl"): 1, ("=1+1", "wren"): 0}
NONE = {("r5", "owl"): 0, ("r5", "wren"): 0}
WHOLE = {("007", "owl"): 1, ("007", "wren"): 1, ("r5", "owl"): 0, ("r5", "wren"): 1}


def entries(splits):
    return {
        (data.ids[row], data.label_names[label]): data.trusted[row, label]
        for data in splits.by_name().values()
        for row, label in np.argwhere(~np.isnan(data.trusted))
    }


def write(path, text):
    path.write_text(text, newline="")
    return path


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def features(number):
    return f"{number}.5,{number * number}.25,0.{number}1"


@pytest.fixture
def read(tmp_path):
    """Reads a table of 20 vectors with trusted files, each given as its text or its path."""
    lines = [f"{name},{features(n)},{n % 2},{n // 2 % 2}" for n, name in enumerate(IDS)]
    table = write(tmp_path / "data.csv", "\n".join(["clip,f1,f2,f3,owl,wren", *lines]))

    def splits(*files, **keys):
        paths = [
            write(tmp_path / f"t{n}.csv", file) if isinstance(file, str) else file
            for n, file in enumerate(files)
        ]
        return load_splits(load_job({"data": {"train": table, "trusted": paths} | keys}))

    return splits


@pytest.fixture
def fits(monkeypatch):
    """The training and validation data of every fit."""
    seen, fit = [], MethodSpec.fit

    def watched(self, train, validation, context):
        seen.append((train, validation))
        return fit(self, train, validation, context)

    monkeypatch.setattr(MethodSpec, "fit", watched)
    return seen


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,label,checked\n007,owl,1\n'=1+1,wren,0\n", TWO),
        ("\ufeffChecked;ID;Label\r\nno;=1+1;Wren\r\n;r4;owl\r\nTRUE;007;owl\r\n;;\r\n", TWO),
        (
            "id,label,given,suggested,score,checked\nr3,owl,1,0,0.9,\n007,owl,0,1,0.8,1.0\n"
            "'=1+1,wren,0,1,0.7,0\nr4,owl,0,1,0.6,?",
            TWO,
        ),
        ("clip,species,present\ntrain:007,owl,yes\ntest:=1+1,wren,no", TWO),
        ("id,owl,wren\n007,1,\n=1+1,,0\nr3,,", TWO),
        ("clip,wren,note\n007,1,faint\nr3,,unsure", {("007", "wren"): 1}),
        ("id,labels\n007,owl;wren\nr5,wren\nr6,?", WHOLE),
        ("id,labels\n007,owl,wren\nr5,wren", WHOLE),
        ("id,label\n007,owl\n007,wren\nr5,wren", WHOLE),
        ("r5,0,1\nr6,1,", {("r5", "owl"): 0, ("r5", "wren"): 1, ("r6", "owl"): 1}),
        (
            "id,labels\nr5,owl\nr6,[]",
            {(n, k): (n, k) == ("r5", "owl") for n in ("r5", "r6") for k in ("owl", "wren")},
        ),
        ("id,labels\nr5,[]\nr6,?", NONE),
        (f"clip,f1,f2,f3,labels\nr5,{features(5)},[]", NONE),
        ("id,labels\nr5,", NONE),
        # The data has been corrected since the audit.
        ("id,label,given,checked\nr3,owl,0,1", {("r3", "owl"): 1}),
        (f"clip,f1,f2,f3,wren,owl\n007,{features(0)},1,1\nr5,{features(5)},1,0", WHOLE),
        (f"clip,f1,f2,f3,owl\nnew,{features(30)},1\nr5,{features(5)},", {("new", "owl"): 1}),
    ],
)
def test_each_form_gives_its_entries(read, text, expected):
    assert entries(read(text, blank="absent")) == expected


def test_a_workbook_and_a_folder_are_read(read, tmp_path):
    book = Workbook()
    for row in [("id", "label", "checked"), ("007", "owl", True), ("'=1+1", "wren", 0.0)]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert entries(read(tmp_path / "t.xlsx")) == TWO
    (folder := tmp_path / "labels").mkdir()
    write(folder / "r5.txt", "")
    assert entries(read(folder)) == NONE
    write(folder / "007.txt", "owl\nwren\n")
    write(folder / "r5.txt", "wren\n")
    assert entries(read(folder)) == WHOLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label,checked\nr3,owl,1\nr99,wren,1", '"wren" of "r99", but the data has no such'),
        ("id,label,checked\n7,owl,1", 'It has "007", and a spreadsheet .* leading zeros'),
        ("id,label,checked\nr3,owl,1\nr4,olw,1", 'line 3: .* no label "olw"'),
        ("id,label,checked\nr3,owl,1\nr4,owl,wrong", 'line 3: "checked" is "wrong"'),
        ("id,label,checked\nr3,owl,x", '"checked" is "x"'),
        ("id,label,checked\nr3,owl,1\n,owl,1", 'line 3: column "id" is empty'),
        ("id,label,checked\nr3,owl,1\nr3,owl,0", '"r3" disagree on "owl"'),
        ("id,label,given,suggested,score,checked\nr3,owl,1,0,0.9,", "nothing is checked"),
        ("id,label,given,suggested,score\nr3,owl,1,0,0.9", 'no column "checked"'),
        ("id,owl,wren\nr3,,\nr4,,", "nothing is checked"),
        ("id,owl,wren,checked\nr3,1,0,1\nr4,0,0,0", 'no column "label"'),
        ("owl,wren\n1,0\n0,1", "no column holds the ids"),
        ("id,labels\nr3,owl\nr4,", "none or not checked"),
        (f"clip,f1,f2,f3,labels\nr3,{features(3)},owl\nr4,{features(4)},", "none or not checked"),
        ("id,label,given,checked\nr3,owl,0,1\nr4,owl,0,1", 'label in 1 row, such as "owl" of "r3"'),
        (f"clip,f1,f2,f3,owl,wren\nr5,{features(6)},1,0", '"r5" is another sample'),
    ],
)
def test_a_fault_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_the_runs_keywords_say_what_a_trusted_files_cells_mean(read):
    assert ("r6", "wren") not in entries(read("id,labels\nr5,wren\nr6,", blank="unchecked"))
    with pytest.warns(DataWarning, match='data.csv: no sample says "nocall"'):
        assert entries(read("id,labels\nr5,nocall", no_label="nocall")) == NONE


def test_a_panels_votes_are_refused_until_they_are_weighed(read):
    panel = "id,by,labels\n" + "".join(f"007,{w},owl;wren\nr5,{w},wren\n" for w in "abc")
    with pytest.raises(InputError, match="annotator='by'"):
        read(panel + "r5,d,owl;wren")
    assert entries(read(panel + "r5,d,owl;wren", annotator="by")) == WHOLE


def test_files_add_up_and_must_agree(read):
    first = "id,label,checked\n007,owl,1"
    assert entries(read(first, "id,owl,wren\n007,1,\n=1+1,,0")) == TWO
    with pytest.raises(InputError, match=r'"owl" of "007" disagree.* in .*t0.csv.* in .*t1.csv'):
        read(first, "id,owl\n007,0")


def test_a_sample_that_the_job_leaves_out_is_not_unknown(read):
    text = "id,owl\n" + "".join(f"{name},0\n" for name in IDS)
    marked, plain = (read(*files, min_labels=1, subsample=0.6) for files in ([text], []))
    assert marked.to_table() == plain.to_table()
    assert {name for name, _ in entries(marked)} == set(plain.to_table()["id"].to_pylist())


def test_ids_that_files_share_are_told_apart(tmp_path):
    train, test = (
        write_native(tmp_path / f"{n}.parquet", separable_bags(20, seed=n)) for n in (0, 1)
    )

    def trusted_rows(text):
        data = {"train": train, "test": test, "trusted": write(tmp_path / "t.csv", text)}
        splits = load_splits(load_job({"data": data, "split": {"validation": 0}}))
        return [np.flatnonzero(d.trusted[:, 0] == 1).tolist() for d in (splits.train, splits.test)]

    assert trusted_rows("id,species0\ntrain:3,1\ntest:5,1") == [[2], [4]]
    assert trusted_rows("id,label,suggested,checked\n3,species0,1,1") == [[2], []]
    with pytest.raises(InputError, match='Write "train:3" or "test:3"'):
        trusted_rows("id,species0\n3,1")


def test_a_data_file_without_ids_is_matched_by_content(tmp_path):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(32, 5)), rng.integers(2, size=(32, 3))
    scipy.io.savemat(tmp_path / "data.mat", {"data": X[:30], "target": Y[:30]})
    scipy.io.savemat(tmp_path / "t.mat", {"data": X[24:], "target": 1 - Y[24:]})
    files = {"train": tmp_path / "data.mat", "trusted": tmp_path / "t.mat"}
    splits = load_splits(load_job({"data": files}))
    ids = [*map(str, range(25, 31)), "trusted:7", "trusted:8"]
    assert [entries(splits)[name, "label1"] for name in ids] == (1 - Y[24:, 0]).tolist()
    assert (len(entries(splits)), splits.train.ids[-2:]) == (24, ids[-2:])


def test_a_list_of_pictures_is_ids_unless_its_own_files_are_there(tmp_path):
    listed, other = write_pictures(tmp_path / "a", 20), write_pictures(tmp_path / "b", 4, seed=1)
    (tmp_path / "notes").mkdir()

    def load(trusted):
        return load_splits(load_job({"data": {"train": listed, "trusted": trusted}}))

    for folder in ("a", "notes"):
        marks = write(tmp_path / folder / "t.csv", "path,red,green\n3.png,1,\n5.png,,0")
        assert entries(load(marks)) == {("3.png", "red"): 1, ("5.png", "green"): 0}
    assert {name for name, _ in entries(load(other))} == {f"trusted:{n}.png" for n in range(4)}
    with pytest.raises(InputError, match=r'"33.png", but the data has no such sample'):
        load(write(tmp_path / "a/t.csv", "path,red\n3.png,1\n33.png,1"))


@pytest.fixture
def grouped(tmp_path):
    """Sixty bags in twelve groups, and a trusted file that contradicts 30 of them and adds 13."""
    data = replace(separable_bags(73), ids=[f"b{n}" for n in range(73)])
    groups = [*(f"site{n % 12}" for n in range(72)), "elsewhere"]
    train = write_native(tmp_path / "data.parquet", data[:60], group=groups[:60])
    flipped = replace(data, Y=np.column_stack([1 - data.Y[:, 0], data.Y[:, 1:]]))
    return train, write_native(tmp_path / "trusted.parquet", flipped[30:], group=groups[30:])


@pytest.mark.filterwarnings("ignore:Training leaves out")
@pytest.mark.parametrize("task", ["train", "tune", "compare", "audit"])
def test_trusted_labels_reach_the_fits_and_redraw_nothing(task, quick_job, grouped, fits, tmp_path):
    job = quick_job(task) | {"noise": {"rate": 0.3}}
    job |= {"split": {"n_folds": 2}} if task == "compare" else {}
    run(job | {"data": {"train": grouped[0]}}, tmp_path / "plain")
    plain = fits.copy()
    fits.clear()
    run(job | {"data": {"train": grouped[0], "trusted": grouped[1]}}, tmp_path / "marked")
    for (before, held_before), (train, held) in zip(plain, fits, strict=True):
        given, added = train[: len(before)], train[len(before) :]
        assert (given.ids, held and held.ids) == (before.ids, held_before and held_before.ids)
        assert np.array_equal(given.Y, before.Y)
        assert set(added.groups) == {*before.groups, "elsewhere"}
        assert np.isnan(added.Y).all()
        for part in filter(None, (train, held)):
            is_trusted = ~np.isnan(part.trusted).any(axis=1)
            assert is_trusted.tolist() == [int(name[1:]) >= 30 for name in part.ids]
    assert plain
    assert "Trusted labels" in (tmp_path / "marked/report.html").read_text()


def test_votes_keep_their_weights_beside_trusted_files(read, tmp_path):
    ballots = (
        f"{name},{worker},{int(n % 2 or (n, worker) == (4, 'c'))},{n // 2 % 2}"
        for n, name in enumerate(IDS)
        for worker in "abc"
    )
    votes = write(tmp_path / "votes.csv", "\n".join(["clip,worker,owl,wren", *ballots]))
    keys = {"labels": votes, "annotator": "worker"}
    panel = "id,worker,labels\n" + "".join(f"007,{w},owl;wren\nr5,{w},wren\n" for w in "abc")
    own = f"clip,f1,f2,f3,owl\nnew,{features(30)},1"
    marked, plain = read(panel + "r5,d,owl;wren", own, **keys), read(**keys)
    assert entries(marked) == WHOLE | {("new", "owl"): 1}
    assert np.array_equal(marked.given_train.weights, plain.train.weights)
    assert marked.train.origin.annotators.names == ["a", "b", "c"]


def test_a_copy_of_a_held_out_sample_does_not_teach(read):
    held_out = IDS.index(read().test.ids[0])
    text = f"clip,f1,f2,f3,owl,wren\ncopy,{features(held_out)},1,1\nnew,{features(40)},1,0"
    with pytest.warns(DataWarning, match='leaves out 1 trusted sample .*: "copy"'):
        assert {name for name, _ in entries(read(text))} == {"new"}


def test_the_test_parts_trusted_entries_teach_nothing(quick_job, tmp_path, caplog):
    job, results = quick_job("train") | {"model": {"n_components": 2}}, []
    test = load_splits(load_job(job)).test
    for name, marks in (("same", test.Y[:, 0]), ("flipped", 1 - test.Y[:, 0])):
        lines = [f"{n},species0,{mark:g}" for n, mark in zip(test.ids, marks, strict=True)]
        trusted = write(tmp_path / f"{name}.csv", "\n".join(["id,label,checked", *lines]))
        with caplog.at_level(logging.INFO, "raymiml"):
            run(job | {"data": job["data"] | {"trusted": trusted}}, tmp_path / name)
        results.append(load_model(tmp_path / name).decision_function(test))
    assert np.array_equal(*results)
    assert "0 in validation (0 changed), 24 in test (24 changed)" in caplog.text


def test_a_comparison_scores_and_trains_its_baselines_on_trusted_marks(
    quick_job, tmp_path, monkeypatch
):
    seen, fit = [], FrequencyBaseline.fit
    monkeypatch.setattr(FrequencyBaseline, "fit", lambda s, d, v: (seen.append(d), fit(s, d, v))[1])
    text = "id,species0\n" + "".join(f"{n},1\n" for n in range(1, 121))
    job = quick_job("compare")
    job["data"]["trusted"] = write(tmp_path / "t.csv", text)
    run(job, tmp_path / "run")
    assert [bool(data.Y[:, 0].all()) for data in seen] == [True, True]
    assert read_json(tmp_path / "run/labels.json")["test"]["species0"]["support"] == 48
    scores = pq.read_table(tmp_path / "run/scores.parquet").to_pylist()
    assert [row["one_error"] for row in scores if row["model"] == "frequency"] == [0, 0]


def test_the_job_keeps_its_trusted_files_and_resume_refuses_a_change(quick_job, tmp_path):
    marks = write(tmp_path / "t.csv", "id,label,checked\n3,species0,1")
    job = quick_job("train")
    job["data"]["trusted"] = ["t.csv"]
    file, output = write(tmp_path / "job.yaml", yaml.safe_dump(job)), tmp_path / "run"
    cli("train", "--job", file, "-o", output)
    assert load_job(output / "job.yaml").data.trusted == [str(marks)]
    again = "train", "--job", output / "job.yaml", "-o", output, "--resume"
    assert "already finished" in cli(*again).stderr
    assert "trusted labels are not those" in refused(*again, "--set", "data.trusted=null")
    write(marks, "id,label,checked\n3,species0,0")
    assert "trusted labels are not those" in refused(*again)


def test_a_trusted_file_may_be_a_uri(read, tmp_path):
    marks = write(tmp_path / "marks.csv", "id,label,checked\n007,owl,1\n=1+1,wren,0")
    assert entries(read(trusted=marks.as_uri())) == TWO


@pytest.mark.filterwarnings("ignore:.*repeats the ids")
def test_suspects_filled_in_are_kept_and_left_out_of_the_next_audit(quick_job, tmp_path):
    data = separable_bags(40)
    data = replace(data, ids=["twin", "twin", "=a", "'=a", " b", *data.ids[5:]])
    train = write_native(tmp_path / "train.parquet", data)
    test = write_native(tmp_path / "test.parquet", separable_bags(10, seed=1))
    job = quick_job("audit") | {"data": {"train": train, "test": test}}
    run(job, tmp_path / "run")
    suspects = rows(file := tmp_path / "run/suspects.csv")
    assert len({(row["id"], row["label"]) for row in suspects}) == 200
    with open(file, "w", newline="", encoding="utf-8-sig") as stream:
        writer = csv.DictWriter(stream, list(suspects[0]), delimiter=";")
        writer.writeheader()
        for row in sorted(suspects, key=lambda row: row["id"]):
            writer.writerow(row | {"checked": row["given"] * (row["label"] != "species3")})
    filled = file.read_bytes()

    run(job, tmp_path / "run", resume=True)
    (tmp_path / "run/noise.json").unlink()
    run(job, tmp_path / "run", resume=True)
    job["data"]["trusted"] = tmp_path / "run"
    for resume in (False, True):
        with pytest.raises(InputError, match="Name a new"):
            run(job, tmp_path / "run", resume=resume)
    assert file.read_bytes() == filled

    for part in load_splits(load_job(job)).by_name().values():
        assert np.array_equal(part.trusted[:, :3], part.Y[:, :3])
    run(job, tmp_path / "next")
    assert [row["label"] for row in rows(tmp_path / "next/suspects.csv")] == ["species3"] * 50
    assert read_json(tmp_path / "next/noise.json")["species0"]["n_false"] == 0


def test_an_audit_with_nothing_left_to_check_says_so(quick_job, bag_file, tmp_path):
    run(quick_job("audit") | {"data": {"train": bag_file, "trusted": bag_file}}, tmp_path / "run")
    assert rows(tmp_path / "run/suspects.csv") == []
    assert "Every label has been checked" in (tmp_path / "run/report.html").read_text()
