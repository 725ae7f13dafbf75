import io

import numpy as np
import pandas as pd
import pytest

from raymiml import IMIMLC, read_dataset
from raymiml.core.errors import DataWarning
from tests.helpers import cli, refused, separable_bags

CLEAN = """recording,start,site,low,high,owl,wren
007,0.0,north,1.5,2,1,0
8,0.5,south,5,0.25,0,1
007,3.5,north,3,4.5,1,0
"""
BARE = "bag,low,high\n007,1.5,2\n8,5,0.25\n007,3,4.5\n"


@pytest.fixture
def read(tmp_path):
    def read(text, second=None, **keywords):
        (tmp_path / "d.csv").write_bytes(text.encode())
        if second:
            (tmp_path / "labels.csv").write_text(second)
            keywords["labels"] = tmp_path / "labels.csv"
        return read_dataset(tmp_path / "d.csv", **keywords)

    return read


def assert_clean(data):
    assert [bag.tolist() for bag in data.X] == [[[1.5, 2], [3, 4.5]], [[5, 0.25]]]
    assert (data.ids, data.feature_names) == (["007", "8"], ["low", "high"])
    assert (data.label_names, data.Y.tolist()) == (["owl", "wren"], [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"recording": "\ufeff Recording ", "\n": "\r\n"},
        {",": ";", ".": ","},
        {",": "\t", ".": ","},
        {",": " , "},
        {"recording": "Night survey,,,,,,\n\nrecording", "\n8": "\n,,,,,,\n8"},
        {"recording": "2\nrecording"},
        {",1,0\n": ",TRUE,FALSE\n", ",0,1\n": ",FALSE,TRUE\n"},
        {"\n": ",\n"},
        {"owl,wren": "labels", ",1,0\n": ",owl\n", ",0,1\n": ",wren\n"},
    ],
)
def test_the_usual_spellings_give_the_same_bags(read, changes):
    text = CLEAN
    for old, new in changes.items():
        text = text.replace(old, new)
    data = read(text, group="Site")
    assert_clean(data)
    assert (data.groups, data.instance_ids[0].tolist()) == (["north", "south"], [1, 3])


def test_parquet_and_a_data_frame_read_as_the_csv_does(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"recording": str, "owl": bool})
    frame["recording"] = frame["recording"].astype("category")
    frame.set_axis([5, 3, 9]).to_parquet(tmp_path / "d.parquet")
    assert_clean(read_dataset(frame))
    assert_clean(read_dataset(tmp_path / "d.parquet"))


@pytest.mark.parametrize(
    "second",
    [
        "bag,owl,wren\n8,0,1\n007,1,0\n",
        "file;species\n007;owl\n8;wren\n007;owl\n",
        "bag_id, [labels]\n007,owl,owl\n8,wren\n",
    ],
)
def test_labels_in_a_second_file(read, second):
    assert_clean(read(BARE, second))


def test_a_short_header_and_ragged_class_numbers(read, tmp_path):
    text, second = "bag_id, [features]\n1,0.5,2,3\n2,4,5,6\n", "bag_id, [labels]\n1,1,3\n2\n"
    data = read(text, second)
    assert (data.n_features, data.feature_names) == (3, None)
    assert data.Y.tolist() == [[1, 0, 1], [0, 0, 0]]
    (tmp_path / "class_names.txt").write_text("1\tOWL - An owl\n2\tJAY - A jay\n3\tTIT - A tit")
    assert read(text, second).label_names == ["OWL", "JAY", "TIT"]


def test_rows_with_ids_of_their_own_or_none_are_vectors(read):
    for text in ("id,a,b,owl\nx,0.5,2,1\ny,3,4,0\n", "owl,a,b\n1,0.5,2\n0,3,4\n"):
        data = read(text)
        assert (data.X.tolist(), data.Y.tolist()) == ([[0.5, 2], [3, 4]], [[1], [0]])


@pytest.mark.parametrize(
    ("text", "second", "message"),
    [
        (CLEAN.replace("4.5,1,0", "4.5,1,1"), None, 'line 4: the rows of "007" disagree on "wren"'),
        (CLEAN + "Total,4,,9.5,6.75,2,1\n", None, '"Total" looks like a row of totals'),
        (CLEAN.replace("0.25", "n/a"), None, 'line 3: column "high" holds "n/a"'),
        (CLEAN.replace("0.25", "inf"), None, 'line 3: column "high" holds "inf"'),
        (CLEAN.replace("0.25,0,1", "0.25,0,2"), None, 'line 3: label "wren" is "2"'),
        (
            CLEAN.replace("recording", "take").replace("007", "a").replace("\n8", "\nb"),
            None,
            "--id take",
        ),
        (CLEAN.partition("\n")[2], None, "--id column1"),
        ("id,a,owl\nx,5 kHz,1\ny,7 kHz,0\n", None, 'holds "5 kHz"'),
        ("id;a;owl\nx;1,234;1\ny;12;0\n", None, "decimal mark or a thousands separator"),
        ("id;a;owl\nx;1,5;1\ny;1.200;0\n", None, "decimal mark or a thousands separator"),
        ("id,a,wet,b,owl\nx,2,1,3,1\ny,4,0,5,0\n", None, '"wet", "owl" could be a label or'),
        ("file,a,owl\nx.jpg,0.5,1\n", None, "(?s)--features file.*--id file"),
        (BARE, "bag,owl\n007,1\n", 'labels.csv: there is no row for "8"'),
        (BARE, "bag,owl\n007,1\n8,0\n9,1\n", 'd.csv: there is no row for "9"'),
        (BARE, "bag,owl\n007,1\n8,0\n007,0\n", '"007" disagree'),
    ],
)
def test_faults_and_ambiguities_are_named(read, text, second, message):
    with pytest.raises(ValueError, match=message):
        read(text, second)


@pytest.mark.filterwarnings("ignore:With 1 label")
def test_a_nominal_feature_means_the_same_at_prediction(read):
    rows = (f"{n},{colour},{int(colour == 'red')}" for n in range(9) for colour in ("blue", "red"))
    text = "\n".join(["size,colour,ripe", *rows])
    model = IMIMLC("paper", random_state=0).fit(read(text, features=["size", "colour"]))
    assert model.feature_names_ == ["size", "colour=blue", "colour=red"]
    with pytest.warns(DataWarning, match="colour=amber"):
        new = model.predict_proba(
            read("colour,size\nred,3\namber,3\n", features=["colour", "size"])
        )
    np.testing.assert_allclose(new, model.predict_proba([[3, 0, 1], [3, 0, 0]]))


def test_a_model_finds_its_columns_and_explains_with_the_others(tmp_path):
    data = separable_bags(60)
    frame = pd.DataFrame(
        {"bag": name, "start": 2.5 * place, "SEGMENT": f"{name}/{place}"}
        | dict(zip(data.feature_names + data.label_names, [*instance, *labels], strict=True))
        for name, bag, labels in zip(data.ids, data.X, data.Y, strict=True)
        for place, instance in enumerate(bag)
    )
    frame.to_csv(tmp_path / "train.csv")
    cli("train", tmp_path / "train.csv", "-o", tmp_path / "run", "--ray=off")
    turned = frame.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    turned.assign(depth=1.5).rename(columns=str.upper).to_csv(tmp_path / "new.csv", index=False)
    scores = (
        cli("evaluate", tmp_path / "run", tmp_path / n).stdout for n in ("train.csv", "new.csv")
    )
    assert len(set(scores)) == 1
    cli("predict", tmp_path / "run", tmp_path / "new.csv", "-o", tmp_path / "o.csv", "--explain")
    explained = pd.read_csv(tmp_path / "o.explained.csv")
    assert (explained["START"] == [2.5 * int(name[-1]) for name in explained["instance"]]).all()


def test_inspect_names_the_columns_and_what_is_odd(tmp_path):
    (tmp_path / "d.csv").write_text("bag,site,a,b,owl\nx,n,2,7,1\ny,n,2,7,0\nz,s,3,7,0\n")
    shown = cli("inspect", tmp_path / "d.csv").stdout
    for text in ("id read from", "site", 'throughout: "b"', "x = y", "too rare to score"):
        assert text in shown
    (tmp_path / "p.csv").write_text("path\ngone.jpg\n")
    assert "1 picture cannot be read" in cli("inspect", tmp_path / "p.csv").stdout


@pytest.mark.parametrize(
    ("text", "second", "keywords"),
    [
        ("rec_id,a,owl,wren\n7,.5,1,0\n7,.6,1,0\n8,.7,0,1", "rec_id,owl,wren\n7,1,0\n8,0,1", {}),
        ("rec_id,a\n7,.5\n7,.6\n8,.7", "id,file,owl,wren,fold\n1,8,0,1,2\n2,7,1,0,1", {}),
        (
            "rec_id,a,owl,wren,jay\n7,.5,1,0,1\n7,.6,1,0,1\n8,.7,0,1,0",
            None,
            {"labels": ["owl", "wren"]},
        ),
        (
            "Selection,RecordingID,SiteID,a,owl,wren\n1,7,3,.5,1,0\n2,7,3,.6,1,0\n3,8,4,.7,0,1",
            None,
            {},
        ),
        (",a,owl,wren\n7,.5,1,0\n7,.6,1,0\n8,.7,0,1", None, {"id": "row name"}),
        ("path,a,species\nx.wav,5,owl\nx.wav,6,owl\ny.wav,7,wren", None, {}),
    ],
)
def test_ids_and_labels_never_become_features(read, text, second, keywords):
    data = read(text, second, **keywords)
    assert (data.feature_names, list(map(len, data.X))) == (["a"], [2, 1])
    assert (data.label_names, data.Y.tolist()) == (["owl", "wren"], [[1, 0], [0, 1]])


def test_class_numbers_are_not_taken_for_binary_labels(read):
    assert read("id,a,label\nw,.5,0\nx,.6,1\ny,.7,2").label_names == ["0", "1", "2"]


def test_a_species_per_call_is_merged_as_the_message_says(read, tmp_path):
    text = "recording,a,species\nx,.5,wren\nx,.6,owl\ny,.7,wren"
    with pytest.raises(ValueError, match="name this same file with --labels"):
        read(text)
    assert read(text, labels=tmp_path / "d.csv").Y.tolist() == [[1, 1], [0, 1]]


def test_a_column_of_embeddings_is_the_features():
    frame = pd.DataFrame({"clip": list("xxy"), "emb": list(np.eye(3)), "gain": 3, "owl": [1, 1, 0]})
    data = read_dataset(frame)
    assert [bag.tolist() for bag in data.X] == [np.eye(3)[:2].tolist(), [[0, 0, 1]]]
    assert data.Y.tolist() == [[1], [0]]


def test_prediction_needs_the_bags_but_not_their_labels(tmp_path):
    IMIMLC("paper").fit(separable_bags()).save(tmp_path / "model")
    frame = pd.DataFrame(np.eye(6), columns=separable_bags().feature_names)
    command = "predict", tmp_path / "model", tmp_path / "d.csv", "-o", tmp_path / "out.csv"
    frame.assign(take=[4, 4, 4, 5, 5, 5], clipped=[0, 1] * 3, group="").to_csv(command[2])
    assert "Name it with --id" in refused(*command)
    assert "for 2 samples" in cli(*command, "--id", "take").stdout
