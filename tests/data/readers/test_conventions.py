"""Texts, label cells and slides as other tools write them."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from raymiml import read_dataset
from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.readers import bag_list
from tests.data.readers.helpers import follow, paths, quietly, tags
from tests.helpers import cli

BAGS = {
    name: np.random.default_rng(size).normal(size=(size, 4)).astype("f4")
    for name, size in (("a", 2), ("b", 5), ("c", 3))
}


def save_texts(name, texts, **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        rows = ((f"d{n}", text, "law") for n, text in enumerate(texts))
        csv.writer(file, **dialect).writerows([("id", "text", "labels"), *rows])


@pytest.mark.parametrize("name", ["d.csv", "d.tsv"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_quoted_document_is_read_whole(write, name, quoting):
    texts = ["It binds, as agreed. " * 9000 + "End.", '"No" she said,\nand, at last, left.', '"Go"']
    save_texts(name, texts, delimiter="," if name == "d.csv" else "\t", quoting=quoting)
    assert list(quietly(name).X) == texts


def test_a_cell_past_the_limit_of_a_text_is_refused(write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_CHARACTERS", 1000)
    save_texts("d.csv", ["word " * 300])
    before = csv.field_size_limit(1000)
    try:
        with pytest.raises(InputError, match=r"line 2.*Cut a text"):
            read_dataset("d.csv")
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize("odd", ['"No" she said.', '"No, she said.', 'She said "no".'])
@pytest.mark.parametrize("n_before", [0, 100])
def test_quotes_between_tabs_stay_in_the_text(write, odd, n_before):
    texts = [*["Plain."] * n_before, odd, '"Whole."', "Last."]
    save_texts("d.tsv", texts, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None)
    assert list(quietly("d.tsv").X) == texts


def test_a_stray_quote_between_commas_is_named(write):
    texts = ['The nail is 5" long.', '"No" she said to him.']
    save_texts("d.csv", texts, quoting=csv.QUOTE_NONE, quotechar=None)
    with pytest.raises(InputError, match="line 3: a quote opens a cell"):
        read_dataset("d.csv")


def with_cells(*cells):
    frame = pd.DataFrame({"path": [f"{n}.jpg" for n in range(len(cells))], "labels": cells})
    frame.to_csv("d.csv", index=False)
    return "d.csv"


@pytest.mark.parametrize("joint", ["#", "\n", "\r\n"])
def test_names_joined_by_a_hash_or_on_lines(write, joint):
    cells = "tax law", "sport", f"tax law{joint}sport", f"art{joint}sport"
    assert tags(quietly(with_cells(*cells))) == ["tax law", "sport", "sport tax law", "art sport"]
    with pytest.raises(InputError, match="one label or several") as caught:
        read_dataset(with_cells("F", f"F{joint}m"))
    assert [data.Y.sum() for data in follow(caught.value)] == [3, 2]


def test_a_hash_at_the_edge_of_a_name_is_part_of_it(write):
    assert set(quietly(with_cells("C#", "C", "#tag")).label_names) == {"#tag", "C", "C#"}


@pytest.mark.parametrize("ending", ["jpg", "wav"])
def test_label_studios_uploads_are_found_by_their_own_names(write, ending):
    tasks = [
        {"id": n, "annotation_id": n, "annotator": 1, "choice": "cat"}
        | {"file": f"/data/upload/3/0a1b2c3{n}-{name}.{ending}"}
        for n, name in enumerate("ab")
    ]
    files = [f"mine/{name}.{ending}" for name in "ab"]
    write(*files, files={"d.json": json.dumps(tasks)})
    assert paths(quietly("d.json")) == paths(quietly("d.json", root="mine")) == files
    write(files={"d.json": json.dumps(tasks).replace("-b.", "-a.")})
    assert len(set(quietly("d.json").X)) == 2


def save_slides(folder, *names, ending="h5"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for key, bag in BAGS.items():
        arrays = {name: bag + n for n, name in enumerate(names)}
        arrays |= {"coords": bag[:, :2] * 0 + ord(key), "scores": bag[:, :1], "mean": bag.mean(0)}
        if ending == "pt":
            torch.save({n: torch.tensor(a) for n, a in arrays.items()}, f"{folder}/{key}.pt")
        else:
            with h5py.File(f"{folder}/{key}.h5", "w") as file:
                file.update(arrays)


def holds_the_bags(data, shift=0):
    return [bag.tolist() for bag in data.X] == [(bag + shift).tolist() for bag in BAGS.values()]


@pytest.mark.parametrize("ending", ["h5", "pt"])
def test_the_features_are_the_only_matrix_that_fits_or_the_one_named(write, ending):
    write(files={"d.csv": "slide,tumour\na,1\nb,0\nc,1"})
    save_slides("f", "feats", ending=ending)
    assert holds_the_bags(quietly("d.csv"))
    save_slides("f", "uni", "virchow", ending=ending)
    for path, keywords in ("d.csv", {}), ("d.csv", {"features": "slide"}), ("f", {}):
        with pytest.raises(InputError, match='"uni", "virchow"') as caught:
            read_dataset(path, **keywords)
        first, second = follow(caught.value)
        assert holds_the_bags(first)
        assert holds_the_bags(second, 1)
    with pytest.raises(InputError, match='no array "virchov"'):
        read_dataset("d.csv", features="virchov")


@pytest.mark.parametrize("ending", ["tif", "ome.tiff", "svs"])
@pytest.mark.parametrize("root", ["job", "job/features", None])
def test_a_list_names_slides_and_their_features_are_read(write, ending, root):
    rows = (f"{name}.{ending},1" for name in BAGS)
    write(*(f"job/thumbnails/{n}.jpg" for n in BAGS), files={"d.csv": "\n".join(["wsi,y", *rows])})
    save_slides("job/features", "features")
    assert holds_the_bags(quietly("d.csv", root=root))


@pytest.mark.parametrize("n_bytes", [0, 2**30])
@pytest.mark.parametrize("labels", [None, "y.csv"])
def test_slides_that_share_an_id_are_one_bag(write, monkeypatch, n_bytes, labels):
    monkeypatch.setattr(bag_list, "MAX_BYTES_IN_MEMORY", n_bytes)
    save_slides("f", "features")
    write(files={"d.csv": "patient,slide,y\np,a,1\nq,b,0\np,c,1", "y.csv": "patient,y\nq,0\np,1"})
    data = quietly("d.csv", id="patient", labels=labels)
    assert (data.ids, tags(data)) == (["p", "q"], ["y", ""])
    np.testing.assert_array_equal(data.X[0], np.concatenate([BAGS["a"], BAGS["c"]]))
    np.testing.assert_array_equal(data.X[1], BAGS["b"])
    write(files={"d.csv": "patient,slide,y\np,a,1\nq,b,0\np,c,0"})
    with pytest.raises(InputError, match='"p" disagree on "y"'):
        read_dataset("d.csv", id="patient")


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
def test_a_model_remembers_the_bags_and_the_array_and_names_a_patchs_slide(write):
    rows, rng = ["patient,slide,y"], np.random.default_rng(0)
    for n in range(40):
        with h5py.File(f"s{n}.h5", "w") as file:
            file.update({name: rng.normal(size=(3, 4)) + n // 2 % 2 for name in ("uni", "other")})
        rows.append(f"p{n // 2},s{n},{n // 2 % 2}")
    write(files={"d.csv": "\n".join(rows)})
    flags = "--id", "patient", "--features", "uni", "--set", "model.recipe=paper"
    cli("train", "d.csv", *flags, "--ray=off", "-o", "run")
    cli("predict", "run", "d.csv", "-o", "p.csv", "--explain")
    assert len(pd.read_csv("p.csv")) == 20
    found = pd.read_csv("p.explained.csv")
    assert all(int(file[1:-3]) // 2 == int(id[1:]) for id, file in found[["id", "file"]].values)
    assert len(found)
