"""What the cells prove is inferred, what they leave open is asked, and every role is said."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from raymiml import IMIMLC, read_dataset
from tests.data.readers.helpers import commands, follow, paths, quietly, tags
from tests.helpers import cli, refused

PICTURES = ("a.jpg", "b.jpg", "c.jpg")
TYPES = "type=blue type=green type=red"


@pytest.mark.parametrize("name", ["night", "stop", "group", "date", "fold", "photo_id", "segment"])
@pytest.mark.parametrize("start", ["path\na.jpg\nb.jpg", "clip,f1,f2\na,.5,2\nb,.7,3"])
def test_marks_between_labels_are_a_label_whatever_their_name(write, name, start):
    ends = (f",cat,{name},dog", ",1,0,0", ",0,1,1")
    write(files={"d.csv": "\n".join(map(str.__add__, start.split(), ends))})
    data = quietly("d.csv")
    assert (data.label_names, data.Y.tolist()) == (["cat", name, "dog"], [[1, 0, 0], [0, 1, 1]])
    assert data.groups is None


@pytest.mark.parametrize("name", ["fold", "group"])
def test_bookkeeping_of_0_and_1_at_the_labels_edge_is_asked_about(write, name):
    write(files={"d.csv": f"path,cat,night,{name}\na.jpg,1,0,0\nb.jpg,0,1,1\n"})
    with pytest.raises(ValueError, match=name) as caught:
        read_dataset("d.csv")
    labels = [data.label_names for data in follow(caught.value)]
    assert labels == [["cat", "night", name], ["cat", "night"]]


def table(header):
    """Write 24 rows. A letter after a name picks its cells, which are decimals without one."""
    rng = np.random.default_rng(0)
    cells = {
        "": lambda: rng.normal(size=24).round(4),
        "m": lambda: rng.permutation(24) % 2,
        "w": lambda: rng.integers(9, size=24),
        "r": lambda: np.arange(24) + 1001,
        "g": lambda: np.arange(24) ** 2,
        "c": lambda: rng.choice(["red", "green", "blue"], 24),
        "i": lambda: [f"s{n}" for n in range(24)],
        "b": lambda: [f"s{n // 3}" for n in range(24)],
        "k": lambda: np.arange(24) // 3 % 2,
        "n": lambda: np.arange(24) // 3 % 4,
        "t": lambda: [f"We saw {n} of them at dawn." for n in range(24)],
        "y": lambda: np.array(["benign", "malignant"])[np.arange(24) // 3 % 2],
        "o": lambda: np.array(["jay", "owl"])[np.arange(24) // 3 % 2],
        "j": lambda: 1 - np.arange(24) // 3 % 2,
        "d": lambda: rng.choice(["2020-01-31", "2020-02-01"], 24),
        "v": lambda: [json.dumps(row) for row in rng.normal(size=(24, 2)).tolist()],
    }
    columns = (name.partition(":") for name in header.split())
    pd.DataFrame({name: cells[form]() for name, _, form in columns}).to_csv("d.csv", index=False)


def roles_of(data):
    return f"{' '.join(data.feature_names or [data.kind])} > {' '.join(data.label_names)}"


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("id:i age bmi cancer:m", "age bmi > cancer"),
        ("id:i f1 f2 owl:m wren:m", "f1 f2 > owl wren"),
        ("owl:m wren:m f1 f2", "f1 f2 > owl wren"),
        ("id:i age bmi fault_a:m fault_b:m", "age bmi > fault_a fault_b"),
        ("clip:b time low high owl:k wren:k", "low high > owl wren"),
        ("clip:b low wet:m high owl:k", "low wet high > owl"),
        ("id:i index load owl:m", "index load > owl"),
        ("id:i index:g load owl:m", "load > owl"),
        ("id:i index:w load owl:m", "index load > owl"),
        ("id:i fold load owl:m", "fold load > owl"),
        ("id:i start end load owl:m", "load > owl"),
        ("record:r load owl:m", "load > owl"),
        ("record:r name:i load owl:m", "load > owl"),
        ("id:i colour:c load owl:m", "colour=blue colour=green colour=red load > owl"),
        ("load colour:c owl:m", "load colour=blue colour=green colour=red > owl"),
        ("id:i seen:d load owl:m", "load > owl"),
        ("id:i bird:o f1 f2 owl:k jay:j", "f1 f2 > owl jay"),
        ("id:i site:c worker:c notes:c load owl:m", "load > owl"),
        ("p0:m p1:w p2:m p3:w p4:m class:n", "p0 p1 p2 p3 p4 > 0 1 2 3"),
        ("p0:m p1:w p2:m class:m", "p0 p1 p2 > class"),
        ("w1:m w2:m w3:m class:c", "w1 w2 w3 > blue green red"),
        ("id:i text:c labels:c", "texts > blue green red"),
        ("id:i abstract:t owl:m wren:m", "texts > owl wren"),
        ("id:i remark:t f1 f2 f3 owl:m", "f1 f2 f3 > owl"),
    ],
)
def test_what_the_rules_settle(write, header, expected):
    table(header)
    assert roles_of(quietly("d.csv")) == expected


@pytest.mark.parametrize(
    ("header", "readings"),
    [
        ("id:i age bmi smoker:m cancer:m", ["age bmi > smoker cancer", "age bmi smoker > cancer"]),
        ("cancer:m smoker:m age", ["age > cancer smoker", "smoker age > cancer"]),
        ("id:i age is_old:m is_ill:m", ["age > is_old is_ill", "age is_old > is_ill"]),
        (
            "id:i f1 f2 wet:m y1:m y2:m",
            ["f1 f2 > wet y1 y2", "f1 f2 wet > y1 y2", "f1 f2 wet y1 > y2"],
        ),
        ("clip:b low wren:n owl:k jay:k", ["low wren > owl jay", "low wren owl > jay"]),
        ("id:i load time speed owl:m", ["load speed > owl", "load time speed > owl"]),
        ("id:i age smoker:m type:c", ["age smoker > blue green red", f"age {TYPES} > smoker"]),
        ("id:i finding:y a ill:k", ["a > ill", "finding=benign finding=malignant a > ill"]),
        ("id:i time load owl:m", ["load > owl", "time load > owl"]),
        ("id:i load row:r owl:m", ["load > owl", "load row > owl"]),
        ("record:g load owl:m", ["load > owl", "record load > owl"]),
        ("id:i a v:v owl:m", ["a v[0] v[1] > owl", "v[0] v[1] > owl", "a > owl"]),
        ("id:i year:w abstract:t owl:m", ["texts > owl", "year > owl"]),
        ("title:t abstract:t owl:m", ["texts > owl", "texts > owl"]),
        (
            "id:i f1 f2 true_label:c owl:m jay:m",
            ["f1 f2 owl jay > blue green red", "f1 f2 > owl jay"],
        ),
    ],
)
def test_what_the_rules_leave_open_is_refused_with_each_reading(write, header, readings):
    table(header)
    with pytest.raises(ValueError, match=r"d\.csv") as caught:
        read_dataset("d.csv")
    assert list(map(roles_of, follow(caught.value))) == readings


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_a_model_finds_the_columns_that_the_rules_would_give_another_role(write):
    table("record:r time load colour:c smoker:m cancer:m")
    data = read_dataset("d.csv", id="row number", features=["record", "time", "smoker"])
    (model := IMIMLC("paper").fit(data)).save("model")
    cli("predict", "model", "d.csv", "-o", "p.csv")
    found = pd.read_csv("p.csv")["p_cancer"]
    np.testing.assert_allclose(found, model.predict_proba(data)[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("take,a,owl\np,.5,1\np,.6,1\nq,.7,0", [("bags", ["owl"]), ("vectors", ["owl"])]),
        ("take,a,owl\np,.5,1\np,.6,0\nq,.7,0", [("vectors", ["owl"])]),
        ("file,a,owl\nx.jpg,.5,1\ny.jpg,.7,0", [("pictures", ["owl"]), ("vectors", ["owl"])]),
        (
            "id,a,wet,b,owl\nx,2,1,3,1\ny,4,0,5,0",
            [("vectors", ["owl"]), ("vectors", ["wet"]), ("vectors", ["wet", "owl"])],
        ),
        (
            'path,tags,"seen, twice"\na.jpg,cat,1\nb.jpg,dog,0',
            [("pictures", ["cat", "dog"]), ("pictures", ["seen, twice"])],
        ),
        (
            "path,true_label,noisy_label\na.jpg,cat,cat\nb.jpg,dog,fox",
            [("pictures", n.split()) for n in ("cat dog", "cat fox", "cat dog fox")],
        ),
        (
            "path,name,there\na.jpg,cat,1\na.jpg,dog,0\nb.jpg,dog,1",
            [("pictures", ["cat", "dog"]), ("pictures", ["there"])],
        ),
    ],
)
def test_a_refusal_prints_a_working_command_for_each_reading(write, text, readings):
    write(files={"my file.csv": text})
    with pytest.raises(ValueError, match="my file") as caught:
        read_dataset("my file.csv")
    assert [(data.kind, data.label_names) for data in follow(caught.value)] == readings


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_the_command_line_prints_the_users_own_command(write):
    rows = (f"r{n // 2},s{n // 6},{n}.5,{n // 2 % 2}" for n in range(60))
    write(files={"d.csv": "\n".join(["take,site,a,owl", *rows])})
    given = ["train", "d.csv", "-o", "my run", "--set", "model.recipe=paper", "--ray", "off"]
    first, _ = commands(refused(*given, "--group", "site"))
    assert first == ["raymiml", *given, "--group", "site", "--id", "take"]
    said = cli(*first[1:]).stderr.splitlines()[1:5]
    assert said == ['  id: "take"', '  group: "site"', '  features: "a"', '  labels: "owl"']


def test_spellings_of_a_category_are_one_feature():
    colours = ["red", "Red", "red", "dark  blue", "dark blue", "dark blue"]
    data = read_dataset({"id": list("abcdef"), "a": [0.5] * 6, "colour": colours, "y": [0, 1] * 3})
    assert data.feature_names == ["a", "colour=dark blue", "colour=red"]
    assert data.X[:, 2].tolist() == [1, 1, 1, 0, 0, 0]


def test_an_empty_cell_is_none_of_a_categorys_words():
    colours = ["red", "red", "blue", "", "blue", "red"]
    data = read_dataset({"id": list("abcdef"), "a": [0.5] * 6, "colour": colours, "y": [0, 1] * 3})
    assert data.X[2:4, 1:].tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("data", ["d.csv", "shards"])
def test_words_that_restate_a_second_files_labels_are_asked_about(write, data):
    table("id:i finding:y a ill:k")
    frame = pd.read_csv("d.csv")
    frame[["id", "ill"]].to_csv("y.csv", index=False)
    frame.drop(columns="ill").to_csv("d.csv", index=False)
    Path("shards").mkdir()
    frame.drop(columns="ill").to_parquet("shards/a.parquet")
    with pytest.raises(ValueError, match="restate the labels") as caught:
        read_dataset(data, labels="y.csv")
    assert [own.n_features for own in follow(caught.value)] == [1, 3]


def test_a_column_of_classes_that_may_name_bags_is_offered_as_the_labels(write):
    table("length width variety:c")
    with pytest.raises(ValueError, match="--labels variety"):
        read_dataset("d.csv")


def test_a_few_rows_in_capitals_keep_their_running_ids_and_their_words(write):
    table("record:r load colour:c owl:m")
    cli("train", "d.csv", "-o", "run", "--method", "imimlc", "--ray", "off")
    frame = pd.read_csv("d.csv").query("colour == 'red'").iloc[[2, 0]]
    frame.assign(colour="RED").rename(columns=str.upper).to_csv("few.csv", index=False)
    assert "count as none" not in cli("predict", "run", "few.csv", "-o", "few_p.csv").stderr
    cli("predict", "run", "d.csv", "-o", "p.csv")
    few, whole = (pd.read_csv(name, index_col="id")["p_owl"] for name in ("few_p.csv", "p.csv"))
    np.testing.assert_allclose(few, whole[frame["record"]], atol=1e-4)
    assert few.index.tolist() == frame["record"].tolist()


def test_a_table_in_memory_is_advised_keywords():
    with pytest.raises(ValueError, match="id='take'"):
        read_dataset({"take": ["p", "p"], "a": [0.5, 0.6], "owl": [1, 1]})


def test_inspect_gives_every_column_a_role(write):
    notes = {f"note {letter}": "text" for letter in "abcdefghijklmnop"}
    frame = pd.DataFrame({"clip": ["x", "y"], **notes, "low": [0.5, 0.7], "high": [2.5, 1.5]})
    frame.to_csv("d.csv")
    write(files={"y.csv": "clip,recordist,owl\nx,Kim,1\ny,Kim,0"})
    shown = cli("inspect", "d.csv", "--labels", "y.csv").stdout
    assert all(name in " ".join(shown.split()) for name in ["low", "recordist", "row counter"])
    roles = json.loads(cli("inspect", "d.csv", "--labels", "y.csv", "--json").stdout)["columns"]
    assert [roles["id"], *roles["carried"], *roles["features"]] == list(frame.columns)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.jpg,cat;dog\nb.jpg,dog\nc.jpg,\n", ["cat dog", "dog", ""]),
        ("a.jpg,\nb.jpg,dog\nc.jpg,cat\n", ["", "dog", "cat"]),
        ("a.jpg 1 0\nb.jpg 0 1\nc.jpg 1 1\n", ["label1", "label2", "label1 label2"]),
        ("a.jpg\t0,1,1\nb.jpg\t0,0,0\nc.jpg\t1,0,0\n", ["label2 label3", "", "label1"]),
        ("a.jpg 7\nb.jpg 0\nc.jpg 12\n", ["7", "0", "12"]),
        ("a.jpg\t7 3\nb.jpg\t3\nc.jpg\t12 3\n", ["3 7", "3", "12 3"]),
        ("3\nCat Dog \na.jpg  1 -1\nb.jpg -1  1\nc.jpg -1 -1\n", ["Cat", "Dog", ""]),
        ("# made today\n# a, b\n# file, tags\na.jpg, x1\nb.jpg, dog\nc.jpg,\n", ["x1", "dog", ""]),
        ("# a, b\npath,cat\na.jpg,1\nb.jpg,0\nc.jpg,0\n", ["cat", "", ""]),
    ],
)
def test_a_first_row_like_the_others_is_data(write, text, expected):
    write(*PICTURES, files={"d.txt": text})
    data = quietly("d.txt")
    assert (paths(data), tags(data)) == (list(PICTURES), expected)


def test_a_header_of_numbers_is_asked_about(write):
    falling = ",".join(str(4000 - 2 * n) for n in range(8))
    rows = (",".join(f"{n}.{m + 1}" for m in range(8)) + f",{n % 2}" for n in range(4))
    write(files={"d.csv": "\n".join([f"{falling},owl", *rows])})
    with pytest.raises(ValueError, match="numbers stand where a header should") as caught:
        read_dataset("d.csv")
    [data] = follow(caught.value)
    assert (len(data), data.feature_names[0], data.label_names) == (4, "4000", ["owl"])
    write(files={"d.csv": "0.5,2.5,1\n0.7,1.5,0\n"})
    assert quietly("d.csv").X.tolist() == [[0.5, 2.5], [0.7, 1.5]]


@pytest.mark.parametrize(
    "cell", ["{},{},{}", "[{}, {}, {}]", "[ {} {}\n {}]", "{} {} {}", "tensor([{}, {}, {}])"]
)
@pytest.mark.parametrize("keywords", [{}, {"features": "vector"}])
def test_an_embedding_in_one_cell(write, cell, keywords):
    rows = [[0.5, -2.0, 1e-7], [3.0, 4.25, 6.0]]
    frame = pd.DataFrame({"id": ["x", "y"], "vector": [cell.format(*row) for row in rows]})
    frame.assign(owl=[1, 0]).to_csv("d.csv", index=False)
    data = quietly("d.csv", **keywords)
    assert (data.X.tolist(), tags(data)) == (rows, ["owl", ""])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["[0.5 1.5 ... 2.5]"] * 4, "cut short"),
        (["[0.5, 1.5]", "[0.5]"] * 2, "not all of one length"),
        (["w.x", "x.x", "y.x", "z.x"], "another text in each row"),
    ],
)
def test_a_column_that_is_no_feature_is_not_one_hot_encoded(cells, message):
    with pytest.raises(ValueError, match=message):
        read_dataset({"v": cells, "owl": [1, 0, 1, 0]}, features="v")


def test_features_that_are_zero_throughout_are_no_labels():
    a, b, c = [[0.5, 1.5, 2.5, 3.5]] * 3
    columns = {"bag": [1, 1, 2, 2], "label": [0, 0, 1, 1], "f0": a, "f1": [0] * 4, "f2": b}
    data = read_dataset(columns | {"f3": [0] * 4, "f4": c})
    assert (data.label_names, data.n_features) == (["label"], 5)


def test_a_column_without_a_name_is_not_offered_as_the_samples(write):
    records = [{"": f"{name}.jpg", "age": age, "cat": 1} for name, age in [("a", 0.5), ("b", 1.5)]]
    write(files={"d.json": json.dumps(records)})
    with pytest.raises(ValueError, match="the samples could be") as caught:
        read_dataset("d.json")
    assert [data.feature_names for data in follow(caught.value)] == [["age"]]
