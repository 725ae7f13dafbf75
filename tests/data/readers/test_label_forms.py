"""Second files, folders of them, marks, spellings, gaps and recordings without calls."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.io

from raymiml import IMIMLC, LabeledData, evaluate, load_model, read_dataset
from raymiml.core.errors import DataWarning
from raymiml.data.readers.options import Reading, ReadOptions, ambiguity, with_tried_readings
from tests.data.readers.helpers import follow, quietly, tags
from tests.helpers import cli, separable_bags

CALLS = {"d.csv": "take,a,b\nr1.wav,.5,2\nr1.wav,.6,3\nr2.wav,.7,4\nr3.wav,.1,5\n"}
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tSpecies\n"


@pytest.mark.parametrize(
    "files",
    [
        {"y.csv": "r1.wav,owl\nr1.wav,jay\nr2.wav,owl\nr3.wav,\n"},
        {"y.csv": "r3\nr2,owl\nr1,owl,jay\n"},
        {"y.csv": "r1,jay,owl\nr2,owl,\nr3,,\n"},
        {
            "y.csv": "# list\n# n=3, m=2\n# ID, from, to, codes\n"
            'r1, 0.0, 9.0, "owl,jay"\nr2, 0.0, 9.0, "owl"\nr3, 0.0, 9.0,'
        },
        {"y.csv": 'r1, 0.0, 9.0, "owl,jay"\nr2, 0.0, 9.0, "owl"\nr3, 0.0, 9.0, ""'},
        {
            "y.csv": "primary_label,secondary_labels,type,file\n"
            "jay,['owl'],['song'],x/r1.ogg\nowl,[],['call'],x/r2.ogg\n,[],[],x/r3.ogg"
        },
        {"y.csv": "take,seconds,birds\nr1,5,owl\nr1,10,owl;jay\nr2,5,owl\nr3,5,"},
        {"y.csv": "take,label_1,label_2\nr1,jay,owl\nr2,owl,\nr3,,"},
        {"y.json": '{"r1": ["owl", "jay"], "r2": ["owl"], "r3": []}'},
        {
            "y/r1.txt": "0.5\t1\towl\n\\\t900\t4000\n2\t3\tjay\n",
            "y/r2.txt": "0\t1\towl",
            "y/r3.txt": "",
        },
        {
            "y/r1.csv": "from,kind\n1,owl\n2,jay",
            "y/r2.csv": "from,kind\n1,owl",
            "y/r3.csv": "from,kind",
        },
        {"y/r1.txt": "owl\njay\n", "y/r2.txt": "owl", "y/r3.txt": "\n"},
        {"y/r1.txt": "owl, jay", "y/r2.txt": "owl", "y/r3.txt": ""},
        {
            "y/r1.Table.1.selections.txt": f"{RAVEN}1\tS\t1\t0\t1\t9\towl\n2\tS\t1\t2\t3\t80\tjay",
            "y/r2.Table.1.selections.txt": f"{RAVEN}1\tS\t1\t0\t1\t90\towl",
            "y/r3.Table.1.selections.txt": RAVEN,
        },
    ],
)
def test_second_files_and_folders(write, files):
    write(files=CALLS | files)
    data = quietly("d.csv", labels=next(iter(files)).partition("/")[0])
    assert (list(map(len, data.X)), tags(data)) == ([2, 1, 1], ["jay owl", "owl", ""])


def test_a_second_files_columns_are_asked_for(write):
    write(files=CALLS | {"y.csv": "take,bird,also,by\nr1,owl,jay,Kim\nr2,owl,,Kim\nr3,tit,,Kim"})
    with pytest.raises(ValueError, match="not evident") as caught:
        read_dataset("d.csv", labels="y.csv")
    assert tags(follow(caught.value)[0]) == ["owl", "owl", "tit"]
    data = quietly("d.csv", labels="y.csv", label_columns=["bird", "also"])
    assert tags(data) == ["jay owl", "owl", "tit"]


def test_a_clip_without_a_label_file_is_asked_about(write):
    write(files=CALLS | {"y/r1.txt": "0\t1\towl", "y/r2.txt": "0\t1\tjay"})
    with pytest.raises(ValueError, match=r'no file for "r3\.wav"') as caught:
        read_dataset("d.csv", labels="y/", id="take")
    assert [tags(data)[2] for data in follow(caught.value)] == ["", "jay? owl?"]


def test_a_bare_word_is_a_column_before_it_is_a_folder(write):
    write(files={"d.csv": "id,a,y\nr1,.5,owl", "y/r1.txt": "jay"})
    assert tags(quietly("d.csv", labels="y")) == ["owl"]


@pytest.mark.parametrize("keywords", [{}, {"labels": "LabelName"}])
def test_rows_with_a_confidence(write, keywords):
    rows = "ImageID,Source,LabelName,Confidence\na,human,cat,1\na,human,dog,0\nb,crowd,dog,1\n"
    write("a.jpg", "b.jpg", files={"y.csv": rows, "d.csv": "ImageID,f0,f1,f2\na,.5,2,3\nb,.7,4,5"})
    assert tags(quietly("y.csv", **keywords)) == ["cat", "cat? dog"]
    assert tags(quietly("d.csv", labels="y.csv")) == ["cat", "cat? dog"]
    assert tags(quietly("y.csv", blank="absent", **keywords)) == ["cat", "dog"]
    for row, message in ("a,crowd,cat,0", 'disagree on "cat"'), ("b,machine,cat,0.7", "fractions"):
        write(files={"y.csv": rows + row})
        with pytest.raises(ValueError, match=message):
            read_dataset("y.csv", **keywords)


def test_what_minus_one_and_a_blank_mean(write):
    write(files={"d.csv": "path,cat,dog\na.jpg,1.0,-1.0\nb.jpg,,0.0"})
    with pytest.raises(ValueError, match="both 0 and -1") as caught:
        read_dataset("d.csv")
    assert list(map(tags, follow(caught.value))) == [
        [first, second] for first in ("cat dog?", "cat", "cat dog") for second in ("", "cat?")
    ]
    write(files={"d.csv": "path,cat,dog\na.jpg,1,-1\nb.jpg,,1"})
    with pytest.raises(ValueError, match="both empty cells and -1") as caught:
        read_dataset("d.csv")
    assert tags(follow(caught.value)[0]) == ["cat dog?", "dog"]
    assert tags(quietly("d.csv", blank="unchecked")) == ["cat", "cat? dog"]
    with pytest.raises(ValueError, match="minus_one is 'maybe'"):
        read_dataset("d.csv", minus_one="maybe")


def test_the_separator_and_a_word_for_no_label(write):
    write(files={"d.csv": "path,tags\na.jpg,cat dog\nb.jpg,No Finding\nc.jpg,cat/fox"})
    assert tags(quietly("d.csv", separator=" ", no_label="no finding")) == [
        "cat dog",
        "",
        "cat/fox",
    ]
    with pytest.raises(ValueError, match="may mean none") as caught:
        read_dataset("d.csv", separator="/")
    assert follow(caught.value)[0].label_names == ["cat", "cat dog", "fox"]
    with (
        pytest.warns(DataWarning, match='Did you mean "No Finding"'),
        pytest.raises(ValueError, match="may mean none"),
    ):
        read_dataset("d.csv", separator="/", no_label="No Findings")


def test_spellings_are_one_label_unless_the_model_has_both(write, caplog):
    cells = ["Barn Owl", "barn  owl", "Barn Owl", "barn\xa0owl;jay"] * 8
    frame = pd.DataFrame({"a": [n % 4 + n / 99 for n in range(32)], "labels": cells})
    with caplog.at_level("INFO"):
        data = quietly(frame)
    assert (data.label_names, data.Y.sum(axis=0).tolist()) == (["Barn Owl", "jay"], [32, 8])
    assert "differ only in case or spacing" in caplog.text
    names = ["Barn Owl", "barn  owl", "barn\xa0owl", "jay"]
    Y = [[name in cell.split(";") for name in names] for cell in cells]
    model = IMIMLC("paper").fit(LabeledData(data.X, Y, names))
    score = partial(evaluate, model, include_training=True)
    assert score(data[4:]) == score(data.X[4:], Y[4:])


def test_fit_takes_a_list_of_names_per_sample():
    data = separable_bags(40)
    lists = [[n for n, y in zip(data.label_names, row, strict=True) if y] for row in data.Y]
    model = IMIMLC("paper", random_state=0).fit(data.X, lists)
    order = [data.label_names.index(name) for name in model.label_names_]
    same = IMIMLC("paper", random_state=0).fit(data.X, data.Y[:, order])
    np.testing.assert_array_equal(model.predict_proba(data.X), same.predict_proba(data.X))
    assert model.score(data.X, pd.Series(map(set, lists))) == same.score(data.X, data.Y[:, order])
    assert tags(LabeledData(np.eye(3), [("owl",), None, []])) == ["owl", "owl?", ""]
    assert LabeledData(np.eye(2), [["1", "0"], ["0", "0"]]).Y.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("name", ["d.csv", "d.arff", "d.parquet", "d.mat"])
def test_gaps_are_refused_filled_or_dropped(write, name):
    X, rows = [[1.5, 2], [np.nan, 3], [2.5, 4], [9.5, 5]], "1.5,2,1\n?,3,0\n2.5,4,0\n9.5,5,1"
    header = "@relation r\n@attribute a real\n@attribute b real\n@attribute owl {0,1}\n@data\n"
    write(files={"d.csv": "a,b,owl\n" + rows.replace("?", ""), "d.arff": header + rows})
    pd.DataFrame({"features": X, "labels": [["owl"], [], [], ["owl"]]}).to_parquet("d.parquet")
    scipy.io.savemat("d.mat", {"X": X, "Y": [[1, 0], [0, 1], [0, 1], [1, 0]]})
    with pytest.raises(ValueError, match="--gaps") as caught:
        read_dataset(name)
    filled, dropped = follow(caught.value)
    assert filled.X[:, 0].tolist() == [1.5, 2.5, 2.5, 9.5]
    assert (dropped.X[:, 1].tolist(), dropped.Y[:, 0].tolist()) == ([2, 4, 5], [1, 0, 1])


def test_dropping_a_bags_rows_keeps_the_others_numbers(write):
    write(files={"d.csv": "bag,a,b,owl\nx,NA,2,1\ny,.5,3,0\nx,.6,4,1"})
    with pytest.warns(DataWarning, match='1 row left out, for 1 gap in "a"'):
        data = read_dataset("d.csv", gaps="drop")
    assert [ids.tolist() for ids in data.instance_ids] == [[3], [2]]


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning", "ignore:With 1 label")
def test_a_model_fills_later_gaps_with_its_own_medians(write):
    rows = (f"{n}.5,{n % 7}.5,{int(n > 15)}" for n in range(41))
    write(files={"d.csv": "\n".join(["a,b,owl", *rows]), "new.csv": "b,a\n1.5,"})
    no_split = "--set", "split={validation: 0, test: 0}", "--method", "imimlc"
    cli("train", "d.csv", "-o", "run", "--gaps", "median", "--ray=off", *no_split)
    cli("predict", "run", "new.csv", "-o", "p.csv", "--ray=off")
    expected = load_model("run").predict_proba([[20.5, 1.5]])[0, 0]
    assert pd.read_csv("p.csv")["p_owl"][0] == pytest.approx(expected, abs=1e-3)


def test_recordings_without_calls_are_empty_bags(write):
    labels = "take,owl\nr0,0\nr1.wav,1\nr2.wav,0\nr3.wav,0\n"
    write(files=CALLS | {"y.csv": labels, "e.csv": "clip,a,b,owl\nx,.5,2,1\ny,,,0\nx,.6,3,1"})
    data = quietly("d.csv", labels="y.csv")
    assert (data.ids[-1], [bag.shape for bag in data.X][2:]) == ("r0", [(1, 2), (0, 2)])
    assert [bag.tolist() for bag in quietly("e.csv").X] == [[[0.5, 2], [0.6, 3]], []]
    write(files={"y.csv": labels.replace("r0,0", "r0,1")})
    with pytest.raises(ValueError, match='no row for "r0"'):
        read_dataset("d.csv", labels="y.csv")
    for row, message in ("y,,,1", '"y" has labels but no features'), ("x,,,1", "holds nothing"):
        write(files={"e.csv": f"clip,a,b,owl\nx,.5,2,1\n{row}\nx,.6,3,1"})
        with pytest.raises(ValueError, match=f"line 3: .*{message}"):
            read_dataset("e.csv")


def test_ravens_tables_are_bags_of_calls(write):
    calls = "1\tWaveform 1\t1\t0\t1\t90.5\towl\n1\tSpectrogram 1\t1\t0\t1\t90.5\towl\n"
    calls += "2\tSpectrogram 1\t1\t2\t3\t80\tjay\n"
    write(files={"t/a.Table.1.selections.txt": RAVEN + calls, "t/b.Table.1.selections.txt": RAVEN})
    data = quietly("t")
    assert (data.ids, tags(data), data.feature_names) == (
        ["a", "b"],
        ["jay owl", ""],
        ["Low Freq (Hz)"],
    )
    assert [bag.tolist() for bag in data.X] == [[[90.5], [80]], []]
    assert quietly("t/a.Table.1.selections.txt").ids == ["a"]
    named = (RAVEN + calls).replace("\tSpecies", "\tBegin File\tSpecies")
    write(
        files={"all.txt": named.replace("\towl", "\ta.wav\towl").replace("\tjay", "\tb.wav\tjay")}
    )
    assert tags(quietly("all.txt")) == tags(quietly("all.txt", labels="all.txt")) == ["owl", "jay"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"y/1.txt": "2 3 4", "y/2.txt": "3"}, ["2 3 4", "3"]),
        ({"y/1.txt": "night\ncat", "y/2.txt": "dog\nnight"}, ["cat night", "dog night"]),
        ({"y.csv": "clip,label,confidence\n1,cat,1\n1,dog,0\n2,dog,1"}, ["cat", "cat? dog"]),
        ({"y.jsonl": '{"id": 1, "labels": ["cat"]}\n{"id": 2, "labels": null}'}, ["cat", "cat?"]),
        (
            {
                "y/1.selections.txt": RAVEN.replace("\n", "\tSure\n1\tS\t1\t0\t1\t0\towl\tn"),
                "y/2.selections.txt": RAVEN.replace("Species\n", "Tag\n1\tS\t1\t0\t1\t0\tjay"),
            },
            ["owl", "jay"],
        ),
    ],
)
def test_labels_that_look_like_something_else(write, files, expected):
    write(files={"d.csv": "clip,a\n1,.5\n2,.7"} | files)
    assert tags(quietly("d.csv", labels=next(iter(files)).partition("/")[0])) == expected


def test_a_word_for_no_label_marks_a_recording_without_calls(write):
    write(files={"d.csv": "clip,a,b,species\nx,.5,2,owl\nx,.6,3,owl\ny,,,nocall"})
    assert list(map(len, quietly("d.csv", no_label="nocall").X)) == [2, 0]


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning", "ignore:With . label")
def test_a_model_remembers_that_spaces_separated_its_labels(write):
    rows = (f"{n % 3}.{n},{['cat', 'dog', 'cat dog'][n % 3]}" for n in range(45))
    write(
        files={
            "d.csv": "\n".join(["a,tags", *rows]),
            "new.csv": "a,tags\n.125,cat fox\n1.125,dog fox",
        }
    )
    cli("train", "d.csv", "-o", "run", "--ray=off", "--method=imimlc", "--set=model.recipe=paper")
    scores = json.loads(cli("evaluate", "run", "new.csv", "--json").stdout)
    assert [label["support"] for label in scores["labels"].values()] == [1, 1]


def test_an_accent_stored_apart_from_its_letter_is_the_same_spelling():
    cells = ["m\u00e9sange", "me\u0301sange;jay", "m\u00e9sange"] * 8
    data = quietly(pd.DataFrame({"a": [n % 3 + n / 99 for n in range(24)], "labels": cells}))
    assert (data.label_names, data.Y.sum(axis=0).tolist()) == (["jay", "m\u00e9sange"], [8, 24])


def test_a_label_files_row_of_totals_is_no_empty_bag(write):
    species = "id,labels,seconds\nr1,owl,5\nr2,jay,6\nTotal,,11\n"
    write(files={"calls.csv": "id,pitch\nr1,0.5\nr1,0.7\nr2,1.5\n", "species.csv": species})
    with pytest.raises(ValueError, match=r'species\.csv: "Total" looks like a row of totals'):
        read_dataset("calls.csv", labels="species.csv")


def test_a_tidy_file_is_not_read_again_row_by_row(write, monkeypatch):
    write(files={"d.csv": "id,pitch,labels\nr1,0.5,owl\nr1,0.7,owl\nr2,1.5,jay\n"})
    monkeypatch.delattr("raymiml.data.readers.tables.delimited._data_rows")
    assert read_dataset("d.csv").ids == ["r1", "r2"]


def test_readings_that_end_in_one_command_are_listed_once():
    def read(options):
        if options.labels == ["a"]:
            raise ambiguity("Which?", [Reading("b after all", {"labels": "b"})], options)

    readings = [Reading("b", {"labels": "b"}), Reading("a", {"labels": "a"})]
    error = with_tried_readings(ambiguity("Which?", readings, ReadOptions()), read, ReadOptions())
    assert error.readings == readings[:1]
