"""Hugging Face's Datasets, and its Parquet with class numbers and embedded files."""

import csv
import json
import os
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from raymiml import read_dataset
from raymiml.core.errors import InputError
from raymiml.data.readers import dispatch
from raymiml.data.readers.options import ReadOptions
from tests import media
from tests.helpers import cli, refused, write_pictures

pytestmark = pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")

FROZEN = {"backbone": "test_resnet", "pretrained": False, "image_size": 16, "n_epochs": 1}
FROZEN |= {"freeze_backbone": True, "blend": False}
QUICK = ["--ray", "off", *(w for k, v in FROZEN.items() for w in ("--set", f"model.{k}={v}"))]


def embedded(data, column="image", named=True):
    """The files of a data set, as the hub has them."""
    files = [
        {"bytes": Path(x).read_bytes(), "path": Path(x).name if named else None} for x in data.X
    ]
    labels = [np.flatnonzero(row == 1).tolist() for row in data.Y]
    features = Features({"labels": List(ClassLabel(names=data.label_names))})
    return pa.table({column: files, "labels": labels}, metadata=features.arrow_schema.metadata)


def written(table, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)
    return file


def names_of(data):
    return [{data.label_names[n] for n in np.flatnonzero(row == 1)} for row in data.Y]


def contents(data):
    return [Path(x).read_bytes() for x in data.X]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return read_dataset(write_pictures(tmp_path_factory.mktemp("pictures"), 40))


def test_a_dataset_is_read_as_it_is_after_a_shuffle_a_filter_and_a_select(pictures):
    whole = Dataset(embedded(pictures).replace_schema_metadata()).cast(
        Features(image=datasets.Image(), labels=List(ClassLabel(names=pictures.label_names)))
    )
    some = whole.shuffle(seed=0).filter(bool, input_columns="labels").select(range(9))
    data = read_dataset(some.with_format("numpy", columns=["labels"]))
    expected = pictures[[pictures.ids.index(name) for name in data.ids]]
    assert [cell["path"] for cell in some.with_format("arrow")["image"][:].to_pylist()] == data.ids
    assert (data.kind, data.X, names_of(data)) == (
        "pictures",
        contents(expected),
        names_of(expected),
    )
    with pytest.raises(InputError, match='has the splits "train"'):
        read_dataset(datasets.DatasetDict(train=whole))
    with pytest.raises(InputError, match="streaming=False"):
        read_dataset(whole.to_iterable_dataset())


def test_a_dataset_of_paths_leaves_the_pictures_on_storage(pictures):
    columns = {"image": pictures.X, "red": pictures.Y[:, 0]}
    data = read_dataset(Dataset.from_dict(columns).cast_column("image", datasets.Image()))
    assert (data.X, data.label_names) == (pictures.X, ["red"])


def test_class_numbers_become_whole_names_and_minus_one_is_not_checked():
    classes = ClassLabel(names=["tench, Tinca tinca", "barn owl"])
    features = Features(text=Value("string"), label=classes, site=ClassLabel(names=["n", "south"]))
    columns = {"text": ["A fish.", "A bird.", "Who?"], "label": [0, 1, -1], "site": [0, 1, 1]}
    data = read_dataset(Dataset.from_dict(columns, features), group="site")
    assert (data.kind, data.label_names) == ("texts", ["barn owl", "tench, Tinca tinca"])
    np.testing.assert_array_equal(data.Y, [[0, 1], [1, 0], [np.nan, np.nan]])
    assert data.groups == ["n", "south", "south"]
    wrong = pa.table(columns | {"label": [0, 2, 1]}, metadata=features.arrow_schema.metadata)
    with pytest.raises(InputError, match='row 2: column "label" holds 2'):
        read_dataset(wrong)
    with pytest.raises(InputError, match='"huggingface" is damaged'):
        read_dataset(pa.table(columns, metadata={"huggingface": "[1]"}))


def test_shards_and_chunks_of_features_get_the_names_too(tmp_path, monkeypatch):
    # As releases of datasets before 4 wrote a list.
    labels = [{"_type": "ClassLabel", "names": ["owl", "wren"]}]
    features = {"labels": labels, "sky": {"_type": "ClassLabel", "names": ["clear", "dull"]}}
    table = pa.table(
        {"f": np.arange(8) / 3, "sky": [0, 0, 1, 1] * 2, "labels": [[0], [0, 1]] * 4},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    for number in range(2):
        file = written(table[4 * number :][:4], tmp_path / f"train-{number}-of-2.parquet")
    data = read_dataset(tmp_path)
    assert names_of(data) == [{"owl"}, {"owl", "wren"}] * 4
    assert data.feature_names == ["f", "sky=clear", "sky=dull"]
    monkeypatch.setattr(dispatch, "MIN_BYTES", 0)
    chunks = dispatch.read_lazily(str(file), ReadOptions(features=["f", "sky"]))
    assert next(chunks).feature_names == data.feature_names


def test_the_hubs_folder_and_a_binary_column_give_the_same_pictures(pictures, tmp_path):
    table = embedded(pictures, named=False)
    for number in range(2):
        written(table[20 * number :][:20], tmp_path / f"data/train-0000{number}-of-00002.parquet")
    (tmp_path / "README.md").write_text("A card.")
    binary = table.set_column(0, "jpg", [contents(pictures)]).append_column("md5", [[b"x"] * 40])
    for data in read_dataset(tmp_path), read_dataset(binary):
        assert (data.X, names_of(data)) == (contents(pictures), names_of(pictures))
        assert data.ids[-1] == "40"


def test_different_pictures_of_one_name_stay_apart_and_an_empty_cell_is_named(pictures):
    files = [{"bytes": content, "path": "a.png"} for content in contents(pictures[:2])]
    assert contents(pictures[:2]) == read_dataset({"image": files, "label": ["a", "b"]}).X
    with pytest.raises(InputError, match='row 3: column "image" is empty'):
        read_dataset({"image": [*files, None], "label": ["a", "b", "a"]})


def test_other_samples_beside_the_pictures_are_asked_about(pictures):
    table = embedded(pictures).append_column("clip", [np.eye(40).tolist()])
    with pytest.raises(InputError, match='the pictures in "image", or the numbers in "clip"'):
        read_dataset(table)
    assert read_dataset(table, features="image").kind == "pictures"
    assert read_dataset(table, features="clip").n_features == 40


@pytest.mark.parametrize("named", [True, False])
def test_sound_becomes_files_in_the_cache(named, tmp_path):
    clips = read_dataset(media.write_recordings(tmp_path / "clips", 4))
    data = read_dataset(written(embedded(clips, "audio", named), tmp_path / "sound.parquet"))
    assert (data.kind, names_of(data)) == ("recordings", names_of(clips))
    assert contents(data) == contents(clips)
    assert data.ids == (clips.ids if named else ["1", "2", "3", "4"])


def test_the_cache_loses_only_the_sounds_that_were_not_read_for_long(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    table = embedded(read_dataset(media.write_recordings(tmp_path / "clips", 4)), "audio")
    files = list(map(Path, read_dataset(table).X))
    for file in files[:2]:
        os.utime(file.parent, (0, 0))
    read_dataset(table[1:3])
    assert [file.exists() for file in files] == [False, True, True, True]
    assert read_dataset(table).X[0] == str(files[0])
    assert files[0].exists()


def test_a_model_goes_through_the_review_loop_on_embedded_pictures(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_BYTES", 0)
    old = written(embedded(pictures[:30], named=False), tmp_path / "old.parquet")
    new = written(embedded(pictures[30:], named=False), tmp_path / "new.parquet")
    cli("train", old, *QUICK, "-o", run := tmp_path / "run")
    cli("evaluate", run, new)
    cli("predict", run, new, "-o", tmp_path / "p.parquet", "--ray", "off")
    assert pq.read_table(tmp_path / "p.parquet")["problem"].null_count == 10
    cli("suggest", run, new, "-o", asked := tmp_path / "asked", "--ray", "off")
    header, *rows = csv.reader((asked / "to_check.csv").read_text().splitlines())
    rows = [[*row[:-1], "1"] for row in rows[:4]]
    (asked / "to_check.csv").write_text("\n".join(map(",".join, [header, *rows])))

    listed = tmp_path / "list.csv"
    listed.write_text("\n".join(["path,red,green,blue", *lines_of(pictures[:30])]))
    n_asked = len({row[0] for row in rows})
    for data, trusted, n_added in (old, asked, n_asked), (listed, asked, n_asked), (old, new, 10):
        again = tmp_path / f"{data.stem}-{trusted.stem}"
        cli("train", data, *QUICK, "--trusted", trusted, "-o", again)
        assert len(pq.read_table(again / "split.parquet")) == 30 + n_added

    files = embedded(pictures)["image"].to_pylist()
    files[17]["bytes"] = b"no picture"
    broken = written(embedded(pictures).set_column(0, "image", [files]), tmp_path / "bad.parquet")
    assert '"17.png"' in refused("train", broken, *QUICK, "-o", tmp_path / "bad")
    cli("predict", run, broken, "-o", tmp_path / "q.csv", "--ray", "off", status=3)


def lines_of(data):
    return [",".join([x, *map(str, y.astype(int))]) for x, y in zip(data.X, data.Y, strict=True)]
