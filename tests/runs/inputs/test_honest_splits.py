"""People, sites, copies and a file's own parts never stand on both sides of a split."""

import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io

from raymiml import IMIMLC, CoASL, LabeledData, read_dataset
from raymiml.coasl import inputs as coasl_inputs
from raymiml.config.job import load_job
from raymiml.core.errors import DataWarning, InputError
from raymiml.core.executor import SerialExecutor
from raymiml.data.copies import with_copy_keys
from raymiml.data.kinds.texts import Texts
from raymiml.evaluation import splits as splits_module
from raymiml.evaluation.splits import split_groups
from tests.helpers import (
    cli,
    cut_into_shards,
    read_json,
    refused,
    separable_bags,
    write_native,
    write_pictures,
    write_shards,
)
from tests.runs.helpers import load_splits

QUICK = ("--ray", "off", "--set", "model.n_epochs=2", "--set", "model.blend=false")


def noise(n_rows=120, seed=0, **columns):
    rng = np.random.default_rng(seed)
    features = {f"f{n}": rng.normal(size=n_rows) for n in range(4)}
    labels = {name: rng.integers(2, size=n_rows) for name in ("owl", "wren")}
    ids = [f"s{seed}-{n}" for n in range(n_rows)]
    return pd.DataFrame({"id": ids, **columns, **features, **labels})


def saved(frame, path):
    frame.to_csv(path, index=False)
    return path


def split(train, task="train", shares=None, **data):
    data = {key: str(value) for key, value in {"train": train, **data}.items()}
    return load_splits(load_job({"task": task, "data": data, "split": shares or {}}))


def parts_per_value(splits, value_of):
    """The largest number of parts that the samples of one value are in."""
    pairs = {(value_of[i], name) for name, part in splits.by_name().items() for i in part.ids}
    return pd.Series([value for value, _ in pairs]).value_counts().max()


@pytest.mark.parametrize(
    "name",
    [
        "patient",
        "Patient ID",
        "PATIENT_NO",
        "subject",
        "caseId",
        "participant-code",
        "site",
        "Hospital",
    ],
)
@pytest.mark.parametrize("prefix", ["", "p"])
def test_a_repeating_column_of_people_or_sites_is_the_group(name, prefix, tmp_path, caplog):
    frame = noise(**{name: [f"{prefix}{10 + n % 24}" for n in range(120)]})
    with caplog.at_level("INFO", "raymiml"):
        splits = split(saved(frame, tmp_path / "data.csv"))
    assert f'"{name}" is the group' in caplog.text
    assert splits.train.feature_names == ["f0", "f1", "f2", "f3"]
    assert parts_per_value(splits, dict(zip(frame.id, frame[name], strict=True))) == 1


def _as_parquet(frame, folder):
    frame.to_parquet(folder / "data.parquet")
    return {"train": folder / "data.parquet"}


def _native(frame):
    labels = [[name for name in ("owl", "wren") if row[name]] for _, row in frame.iterrows()]
    columns = {name: frame[name] for name in ("id", "patient", "split")}
    return pa.table(
        columns | {"features": frame.filter(like="f").values.tolist(), "labels": labels}
    )


def _as_native(frame, folder):
    pq.write_table(_native(frame), folder / "data.parquet")
    return {"train": folder / "data.parquet"}


def _as_shards(frame, folder):
    return {"train": cut_into_shards(folder / "shards", pa.Table.from_pandas(frame))}


def _as_native_shards(frame, folder):
    return {"train": cut_into_shards(folder / "shards", _native(frame))}


def _as_two_files(frame, folder):
    saved(frame.drop(columns=["owl", "wren", "patient", "split"]), folder / "data.csv")
    saved(frame[["id", "patient", "split", "owl", "wren"]][::-1], folder / "labels.csv")
    return {"train": folder / "data.csv", "labels": folder / "labels.csv"}


def _as_bags(frame, folder):
    second = frame.assign(f0=frame.f1, patient="")
    return {"train": saved(pd.concat([frame, second]), folder / "data.csv")}


def _as_arff(frame, folder):
    kinds = {"id": "string", "split": "{train,Test}", "owl": "{0,1}", "wren": "{0,1}"}
    header = "".join(f"@attribute {name} {kinds.get(name, 'numeric')}\n" for name in frame)
    rows = frame.to_csv(index=False, header=False)
    (folder / "data.arff").write_text(f"@relation 'x: -C -2'\n{header}@data\n{rows}")
    return {"train": folder / "data.arff"}


def _as_mat(frame, folder):
    variables = {name: frame[name].to_numpy()[:, None] for name in ("id", "patient", "split")}
    variables |= {"X": frame.filter(like="f").values, "Y": frame[["owl", "wren"]].values}
    scipy.io.savemat(folder / "data.mat", variables)
    return {"train": folder / "data.mat", "id": "id"}


def _as_coco(frame, folder):
    write_pictures(folder, len(frame))
    rows = frame.to_dict("records")
    images = [
        {"id": row["id"], "file_name": f"{n}.png", "patient": row["patient"], "split": row["split"]}
        for n, row in enumerate(rows)
    ]
    marks = [{"image_id": row["id"], "category_id": 1 + row["owl"]} for row in rows]
    categories = [{"id": 1, "name": "owl"}, {"id": 2, "name": "wren"}]
    content = {"images": images, "annotations": marks, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(content))
    return {"train": folder / "coco.json"}


@pytest.mark.parametrize(
    "write",
    [
        *(_as_parquet, _as_native, _as_shards, _as_native_shards, _as_two_files, _as_bags),
        *(_as_arff, _as_mat, _as_coco),
    ],
)
def test_every_format_gives_its_people_and_its_parts(write, tmp_path):
    patients = 10 + np.arange(120) % 24
    frame = noise(patient=patients, split=np.where(patients < 15, "Test", "train"))
    splits = split(**write(frame, tmp_path))
    assert parts_per_value(splits, dict(zip(frame.id, frame.patient, strict=True))) == 1
    assert set(splits.test.ids) == set(frame.id[patients < 15])
    assert splits.train.n_features in (0, 4)


def test_the_group_may_be_a_column_of_the_label_file(tmp_path):
    frame = noise(patient=np.arange(120) % 24, night="first")
    saved(frame[["id", "f0", "f1"]], tmp_path / "data.csv")
    saved(frame[["id", "patient", "night", "owl", "wren"]][::-1], tmp_path / "labels.csv")
    files = tmp_path / "data.csv", tmp_path / "labels.csv"
    assert read_dataset(*files, group="Patient").groups == frame.patient.astype(str).tolist()
    saved(frame[["id", "owl", "wren"]].assign(group=frame.patient), tmp_path / "groups.csv")
    assert len(set(read_dataset(files[0], tmp_path / "groups.csv").groups)) == 24
    with pytest.raises(InputError, match=r'no column "nigt"\. Did you mean "night"'):
        read_dataset(*files, group="nigt")


def test_a_person_goes_before_a_site_and_an_empty_cell_is_nobody(tmp_path):
    patients = [f"P{n // 4}" if n % 2 else f"p{n // 4} " for n in range(116)] + ["", "NA", "", ""]
    frame = noise(site=np.arange(120) // 12, patient=patients)
    data = read_dataset(saved(frame, tmp_path / "data.csv"))
    assert data.groups[:5] == ["p0"] * 4 + ["p1"]
    assert len(set(data.groups)) == 29 + 4
    assert len(set(read_dataset(frame.assign(patient=range(120))).groups)) == 10


def test_a_measure_or_a_label_with_such_a_name_keeps_its_role():
    frame = noise(center=np.arange(120) % 9, phase=np.arange(120) % 7)
    data = read_dataset(frame.drop(columns=["owl", "wren"]).assign(case=[0, 1] * 60))
    assert data.groups is None
    assert data.feature_names[:2] == ["center", "phase"]
    assert data.label_names == ["case"]


def test_few_sites_are_split_by_sample_and_the_report_says_so(tmp_path):
    file = saved(noise(site=["north", "south", "east", "west"] * 30), tmp_path / "data.csv")
    said = cli("train", file, "-o", tmp_path / "run", *QUICK).stderr
    assert read_dataset(file).groups is None
    for text in (said, (tmp_path / "run" / "report.html").read_text()):
        assert "scores hold for these sites only: east, north, south, west" in text


def test_too_few_people_stop_the_run_with_a_working_command_for_each_choice(tmp_path):
    file = saved(noise(patient=["ann", "bob"] * 60), tmp_path / "data.csv")
    message = refused("train", file, "-o", tmp_path / "run", *QUICK)
    commands = [shlex.split(line)[1:] for line in message.splitlines() if "raymiml train" in line]
    assert '"patient" has 2 groups, and this run needs 3' in message
    scored = []
    for command in commands:
        cli(*command)
        scored.append(list(read_json(tmp_path / "run" / "metrics.json")))
        shutil.rmtree(tmp_path / "run")
    assert scored == [["test"], ["validation", "test"], []]


@pytest.mark.parametrize("name", ["patient", "group"])
def test_none_says_that_there_is_no_group(name, tmp_path):
    frame = noise(**{name: [f"p{n % 24}" for n in range(120)]})
    splits = split(saved(frame, tmp_path / "data.csv"), group="none")
    assert parts_per_value(splits, dict(zip(frame.id, frame[name], strict=True))) > 1


def _copied_vectors(folder):
    frame = noise(60)
    copies = frame.assign(id="copy of " + frame.id, f0=frame.f0.astype("float32"))
    return saved(pd.concat([frame, copies]), folder / "data.csv")


def _twice(n_bags=60):
    """Each bag again, with its instances in reverse."""
    data = separable_bags(n_bags)
    ids = [*data.ids, *(f"copy of {name}" for name in data.ids)]
    X = data.X + [bag[::-1] for bag in data.X]
    return LabeledData(X, np.tile(data.Y, (2, 1)), data.label_names, data.feature_names, ids)


def _copied_pictures(folder):
    listed = write_pictures(folder, 30)
    header, *rows = listed.read_text().splitlines()
    for n in range(30):
        shutil.copy(folder / f"{n}.png", folder / f"copy of {n}.png")
    listed.write_text("\n".join([header, *rows, *(f"copy of {row}" for row in rows)]))
    return listed


def _copied_recordings(folder):
    import soundfile

    for n in range(20):
        soundfile.write(folder / f"{n}.wav", np.random.default_rng(n).normal(size=800) / 9, 8000)
        shutil.copy(folder / f"{n}.wav", folder / f"copy of {n}.wav")
    rows = [f"{copy}{n}.wav,{n % 2},{n % 3 // 2}" for copy in ("", "copy of ") for n in range(20)]
    (folder / "list.csv").write_text("\n".join(["file,owl,wren", *rows]))
    return folder / "list.csv"


@pytest.mark.parametrize(
    "write",
    [
        _copied_vectors,
        lambda folder: write_native(folder / "data.parquet", _twice()),
        lambda folder: write_shards(folder / "shards", _twice()),
        _copied_pictures,
        _copied_recordings,
    ],
)
def test_copies_stay_on_one_side(write, tmp_path):
    splits = split(write(tmp_path))
    ids = [name for part in splits.by_name().values() for name in part.ids]
    assert len(splits.by_name()) == 3
    assert parts_per_value(splits, {name: name.removeprefix("copy of ") for name in ids}) == 1


def test_texts_are_copies_whatever_their_spacing_but_empty_ones_are_not():
    texts = Texts(["An owl.  A wren.", "", "An owl.\nA wren. ", " ", "A jay."])
    [data] = with_copy_keys([LabeledData(texts)], {}, SerialExecutor())
    assert split_groups(data) == ["1", "2", "1", "4", "5"]


@pytest.mark.parametrize("model", [IMIMLC(random_state=0), CoASL(n_epochs=1, random_state=0)])
def test_copies_stay_together_in_a_fit_s_own_folds(model, monkeypatch):
    split_parts, drawn = splits_module.stratified_split, []

    def recording(*args, **keywords):
        drawn.append(split_parts(*args, **keywords))
        return drawn[-1]

    for module in (splits_module, coasl_inputs):
        monkeypatch.setattr(module, "stratified_split", recording)
    data = _twice()
    model.fit(data.X, data.Y)
    whole = [parts for parts in drawn if len(parts) == 120]
    assert whole
    assert all(parts[:60].tolist() == parts[60:].tolist() for parts in whole)


def test_rows_of_a_few_ticks_are_equal_by_chance_and_no_copies(tmp_path):
    def ticks(seed):
        frame = noise(200, seed)
        frame = frame.assign(**(frame.filter(like="f") > 0) * 2)
        return saved(frame.drop(columns="id"), tmp_path / f"{seed}.csv")

    splits = split(ticks(0), test=ticks(1))
    assert (len(splits.train) + len(splits.validation), splits.notes) == (200, [])
    with pytest.raises(InputError, match="Nothing is left to train on"):
        split(ticks(0), test=ticks(0))


def test_copies_of_sparse_ticks_stay_together_although_the_emptiest_rows_repeat():
    ticks = (np.random.default_rng(0).random((300, 30)) < 0.1) * 1.0
    [data] = with_copy_keys([LabeledData(np.tile(ticks, (2, 1)))], {}, SerialExecutor())
    units = np.array(split_groups(data))
    is_joined = units[:300] == units[300:]
    assert is_joined[ticks.sum(axis=1) > 1].all()
    assert not is_joined[ticks.sum(axis=1) == 0].any()


@pytest.mark.parametrize(
    ("columns", "group"),
    [
        ({"group": list("ABCDE") * 24, "patient": np.arange(120) // 3}, "patient"),
        ({"group": np.arange(120) // 12, "patient": np.arange(120) // 3}, "group"),
        ({"site": ["north", "south"] * 60, "recorder": np.arange(120) // 12}, "recorder"),
        ({"bcr_patient_barcode": np.arange(120) // 3}, "bcr_patient_barcode"),
        ({"USUBJID": 1 + np.arange(120) // 3 / 100}, "USUBJID"),
        ({"Study Site": np.arange(120) // 12}, "Study Site"),
        ({"patient": np.arange(120) // 60}, "patient"),
        ({"donors": np.arange(120) % 7, "patient_age": 20 + np.arange(120) % 9}, None),
        ({"case": ["case", "control"] * 60, "tumour_site": list("abcdef") * 20}, None),
        ({"person": [0, 1] * 60, "phase": ["learning", "test", "recall"] * 40}, None),
    ],
)
def test_the_column_that_is_taken_for_the_group(columns, group):
    data = read_dataset(noise(**columns), labels=["owl", "wren"])
    assert data.origin.columns.get("group") == group
    assert "split" not in data.origin.split_columns


def test_a_blank_sample_that_ties_all_people_together_is_named(tmp_path):
    frame = noise(patient=np.arange(120) // 4)
    frame.loc[::4, ["f0", "f1", "f2", "f3"]] = 0.5
    with pytest.raises(InputError, match="same content tie its 30 groups into 1"):
        split(saved(frame, tmp_path / "data.csv"))


@pytest.mark.parametrize("part", ["validation", "test"])
def test_what_a_held_out_file_shares_is_left_out_of_training(part, tmp_path):
    frame = noise(patient=np.arange(120))
    copies = frame[:10].assign(id=list("abcdefghij"), patient=range(200, 210))
    held_out = pd.concat([copies, noise(20, 1, patient=range(110, 130))])
    columns = ["id", "patient", "f3", "f2", "f1", "f0", "owl", "wren"]
    files = {part: saved(held_out[columns], tmp_path / "held.csv")}
    splits = split(saved(frame, tmp_path / "data.csv"), **files)
    rest = [i for name, data in splits.by_name().items() if name != part for i in data.ids]
    assert sorted(rest) == sorted(frame.id[10:110])
    assert len(getattr(splits, part)) == 30
    assert splits.notes[0].startswith('20 of the 120 train vectors share their content or a "pat')


def test_a_test_file_of_the_same_sites_leaves_training_whole(tmp_path):
    train, test = (
        saved(noise(80, n, site=list("abcdefgh") * 10), tmp_path / f"{n}.csv") for n in (0, 1)
    )
    splits = split(train, test=test)
    assert len(splits.train) + len(splits.validation) == 80
    assert "these sites only" in splits.notes[0]
    assert "--group none" in refused(
        "train", train, "--test", test, "--group", "site", "-o", tmp_path / "run"
    )


def test_one_file_for_validation_and_test_is_only_tested_on(tmp_path):
    train, test = (saved(noise(seed=n), tmp_path / f"{n}.csv") for n in (0, 1))
    splits = split(train, validation=test, test=test)
    assert len(splits.test) == 120
    assert all(name.startswith("s0") for name in splits.validation.ids)


def test_a_fit_leaves_out_the_copies_of_its_validation_data():
    data = separable_bags(60)
    with pytest.warns(DataWarning, match="10 of the 50 samples of X are in validation too"):
        both = IMIMLC(random_state=0).fit(data[:50], validation=data[40:])
    apart = IMIMLC(random_state=0).fit(data[:40], validation=data[40:])
    np.testing.assert_array_equal(both.predict_proba(data), apart.predict_proba(data))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("split", ("train", "validation", "test")),
        ("Split", ("TRAIN", "Val", " Test")),
        ("split_name", ("train", "val", "test")),
        ("subset", ("training", "dev", "testing")),
        ("Data set", ("", "valid", "hold-out")),
    ],
)
def test_a_file_s_own_parts_are_honoured(name, words, tmp_path):
    frame = noise(**{name: np.array(words)[[0, 0, 1, 2] * 30]}).drop(columns="id")
    splits = split(saved(frame, tmp_path / "data.csv"))
    assert splits.validation.ids == [str(n) for n in range(3, 121, 4)]
    assert splits.test.ids == [str(n) for n in range(4, 121, 4)]
    assert not splits.has_split_validation


def test_a_part_that_the_column_lacks_is_drawn_and_one_set_to_0_is_learned_from(tmp_path):
    file = saved(noise(split=["train"] * 100 + ["test"] * 20), tmp_path / "data.csv")
    assert [len(part) for part in split(file).by_name().values()] == [80, 20, 20]
    assert len(split(file, shares={"validation": 0, "test": 0}).train) == 120
    assert split(file, "compare").test.ids == split(file, "audit").test.ids == split(file).test.ids
    assert split(file, "compare", {"n_folds": 3}).test is None


def test_an_unknown_part_among_known_ones_is_refused(tmp_path):
    file = saved(noise(split=["train"] * 100 + ["tset"] + ["test"] * 19), tmp_path / "data.csv")
    with pytest.raises(InputError, match='"split" is "tset" for "s0-100"'):
        split(file)


@pytest.mark.parametrize("write", [lambda f, folder: saved(f, folder / "data.csv"), _as_shards])
def test_gaps_are_filled_with_the_medians_of_the_training_part(write, tmp_path):
    frame = noise(split=["train"] * 60 + ["test"] * 60)
    frame.loc[60:, "f1"] += 100
    frame.loc[[0, 60], "f1"] = np.nan
    other = noise(20, 1)[["id", "f1", "f0", "f2", "f3", "owl", "wren"]]
    other.loc[0, "f1"] = np.nan
    found = write(frame, tmp_path)
    train = found["train"] if isinstance(found, dict) else found
    splits = split(train, gaps="median", validation=saved(other, tmp_path / "other.csv"))
    filled = [part.X[0][1] for part in splits.by_name().values()]
    assert filled == pytest.approx([frame.f1[:60].median()] * 3)


def test_each_fold_fills_its_gaps_without_the_rows_that_it_scores(tmp_path):
    frame = noise(split=["train"] * 60 + ["test"] * 60)
    frame.loc[:20, "f1"] = np.nan
    scores = []
    for shift in (0, 100):
        file = saved(frame.assign(f1=frame.f1 + shift * (frame.index >= 60)), tmp_path / "data.csv")
        cli("audit", file, "--gaps", "median", "-o", tmp_path / str(shift), *QUICK)
        scores.append(read_json(tmp_path / str(shift) / "metrics.json")["out_of_fold"])
    assert scores[0] == scores[1]


def test_a_finished_run_follows_its_stored_split(tmp_path, monkeypatch):
    file, folder = saved(noise(), tmp_path / "data.csv"), tmp_path / "run"
    cli("train", file, "-o", folder, *QUICK)
    before = {name: (folder / name).read_bytes() for name in ("split.parquet", "metrics.json")}
    (folder / "metrics.json").unlink()
    monkeypatch.setattr("raymiml.runs.inputs.data_splits.stratified_split", None)
    cli("train", file, "-o", folder, *QUICK, "--resume")
    assert {name: (folder / name).read_bytes() for name in before} == before


def test_a_copy_joins_two_groups():
    data = replace(separable_bags(6), groups=list("aabbcc"))
    [keyed] = with_copy_keys([data], {}, SerialExecutor())
    assert split_groups(keyed) == data.groups
    [keyed] = with_copy_keys([replace(data, X=[*data.X[:5], data.X[2]])], {}, SerialExecutor())
    assert split_groups(keyed) == list("aabbbb")
