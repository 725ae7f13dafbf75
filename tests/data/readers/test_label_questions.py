"""Cells of names that can be read in two ways are asked about, and ordinary ones are not."""

import json

import pytest

from raymiml import IMIMLC, read_dataset
from raymiml.core.errors import InputError
from tests.data.readers.helpers import follow, quietly, tags
from tests.helpers import cli, refused

QUICK = "--ray=off", "--method=imimlc", "--set=model.recipe=paper"


@pytest.fixture
def table(write):
    def table(cells, name="d.csv", header="tags", start=0):
        rows = (f"s{n},{len(cell)}.{n}1,{cell}" for n, cell in enumerate(cells, start))
        write(files={name: "\n".join([f"id,size,{header}", *rows])})
        return name

    return table


def readings(path, message, **keywords):
    with pytest.raises(InputError, match=message) as caught:
        read_dataset(path, **keywords)
    return follow(caught.value)


@pytest.mark.parametrize(
    "cells",
    [
        ["Brown Creeper", "Pacific Wren", "Winter Wren", "Crow", "Fish Crow"],
        ["barn owl", "snowy owl", "tawny owl"],
        ["Bubo bubo", "Buteo buteo", "Buteo lagopus", "Turdus merula"],
        ["very negative", "negative", "neutral", "positive", "very positive"],
        ["Tomato healthy", "Potato healthy", "Tomato Early blight", "Potato Early blight"],
        ["glioma", "meningioma", "no tumor"],
        ["normal", "none", "crack"],
    ],
)
def test_a_class_per_sample_needs_no_option(table, cells):
    assert tags(quietly(table(cells * 3))) == cells * 3


@pytest.mark.parametrize(
    "cells",
    [
        ["clear forest", "clear forest water", "haze road"],
        ["cat dog", "dog fox"],
        ["red car", "red bus", "blue car", "blue bus", "green car", "green bus"],
    ],
)
def test_words_that_may_be_labels_are_asked_about(table, cells):
    words, whole = readings(table(cells), "one label or several")
    assert words.label_names == sorted(set(" ".join(cells).split()))
    assert tags(whole) == cells


@pytest.mark.parametrize("word", ["No Finding", "nocall", "healthy"])
def test_a_word_that_may_mean_none_is_asked_about(table, word):
    found = readings(table(["cat;dog", word, "cat"]), "may mean none")
    assert [tags(data)[1] for data in found] == ["", word]


@pytest.mark.parametrize("cells", [["cat;dog", "bird"], ["rider;no helmet", "no helmet"]])
def test_other_names_are_labels(table, cells):
    assert tags(quietly(table(cells * 30)))[1] == cells[1]


@pytest.mark.parametrize(
    "cells",
    [
        ["", "cat", "", ""] * 3,
        ["cat;dog", "cat"] * 30 + [""] * 20,
        ["cat;dog", "[]", "cat", ""],
    ],
)
def test_empty_cells_that_may_be_unlabelled_are_asked_about(table, cells):
    absent, unchecked = readings(table(cells), "none or not checked")
    assert (absent.Y[-1].max(), tags(unchecked)[-1][:4]) == (0, "cat?")


def test_a_sheet_of_ticks_is_asked_about_its_empty_rows(table):
    path = table(["x,", ",x", ",", ",", ","] * 3, header="cat,dog")
    absent, _ = readings(path, "9 of 15 samples", labels=["cat", "dog"])
    assert tags(absent)[:3] == ["cat", "dog", ""]


@pytest.mark.parametrize(
    ("cells", "keywords"),
    [
        (["cat", "cat;dog", "dog", ""], {}),
        (["cat", "[]", "[]", "[]"], {}),
        (["cat", "nocall", "nocall", "nocall"], {"no_label": "nocall"}),
    ],
)
def test_few_or_explicit_samples_without_labels_are_read(table, cells, keywords):
    assert tags(quietly(table(cells * 30), **keywords))[-1] == ""


def test_a_column_that_is_empty_throughout_holds_no_labels(table):
    assert quietly(table([""] * 30), labels="tags").Y is None


@pytest.mark.parametrize("blank", [None, "unchecked"])
def test_an_empty_label_file_is_explicit(write, blank):
    rows = "".join(f"s{n},.{n}1\n" for n in range(9))
    write(
        *(f"y/s{n}.txt" for n in range(1, 9)), files={"d.csv": f"id,a\n{rows}", "y/s0.txt": "owl"}
    )
    assert tags(quietly("d.csv", labels="y/", blank=blank)) == ["owl"] + [""] * 8


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning", "ignore:With . label")
def test_a_season_says_once_what_an_empty_cell_means(table):
    season = ["owl", "owl;wren", "", "", "", ""]
    files = table(season * 6), "--test", table(season * 3, "test.csv", start=50)
    assert "--blank absent" in refused("train", *files, "-o", "run", *QUICK)
    cli("train", *files, "-o", "run", *QUICK, "--blank", "absent")
    scores = json.loads(cli("evaluate", "run", table([""] * 9, start=90), "--json").stdout)
    assert [label["support"] for label in scores["labels"].values()] == [0, 0]


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning", "ignore:With . label")
def test_a_model_keeps_a_label_that_may_mean_none(table):
    from_python = read_dataset(table(["crack", "crack;dent", "No Finding"] * 9), no_label="")
    IMIMLC("paper").fit(from_python).save("model.safetensors")
    later = table(["crack;dent", "No Finding"] * 2, start=50)
    scores = json.loads(cli("evaluate", "model.safetensors", later, "--json").stdout)
    assert scores["labels"]["No Finding"]["support"] == 2
