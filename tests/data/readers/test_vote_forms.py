import json

import numpy as np
import pyarrow as pa
import pytest

from raymiml import read_dataset
from raymiml.core.errors import DataWarning, InputError
from tests.data.readers.helpers import follow, quietly, tags

BALLOTS = {
    "a": {"w1": ["cat"], "w2": ["cat", "dog"], "w3": ["cat"]},
    "b": {"w1": ["dog"], "w2": ["dog"], "w3": []},
    "c": {"w1": [], "w2": ["cat"], "w3": []},
    "d": {"w1": ["cat", "dog"], "w2": ["cat", "dog"]},
}
CONSENSUS = ["cat", "dog", "", "cat dog"]
LABELS = ["cat", "dog"]
# Each form's header, and the cells of one ballot's rows.
FORMS = {
    "lists": ("labels", lambda ticked: [";".join(ticked)]),
    "marks": ("cat,dog", lambda ticked: [",".join(str(int(x in ticked)) for x in LABELS)]),
    "ticks": ("label", lambda ticked: ticked or [""]),
    "votes": ("label,vote", lambda ticked: [f"{x},{int(x in ticked)}" for x in LABELS]),
    "words": ("topic,ok", lambda ticked: [f"{x},{'yes' if x in ticked else 'no'}" for x in LABELS]),
}
NUMBER = {name: number for number, name in enumerate(BALLOTS)}
# Each kind's header, and the cells of one sample's rows.
KINDS = {
    "vectors": ("id,f1,f2", lambda name: [f"{name},{NUMBER[name]}.5,0.25"]),
    "bags": ("id,f1,f2", lambda name: [f"{name},{NUMBER[name]}.5,{x}.25" for x in (0, 1, 1)]),
    "pictures": ("path", lambda name: [f"{name}.jpg"]),
}


def votes_csv(form, header="id", cells=lambda name: [name]):
    rows = [
        f"{sample},{worker},{answer}"
        for worker in ("w1", "w2", "w3")
        for name, ballots in BALLOTS.items()
        if worker in ballots
        for answer in FORMS[form][1](ballots[worker])
        for sample in cells(name)
    ]
    return "\n".join([f"{header},worker,{FORMS[form][0]}", *rows])


def samples_csv(kind):
    header, cells = KINDS[kind]
    return "\n".join([header, *(row for name in BALLOTS for row in cells(name))])


def pictures(kind):
    return [f"{name}.jpg" for name in BALLOTS if kind == "pictures"]


def read(text, write, **keywords):
    write(files={"d.csv": samples_csv("vectors"), "v.csv": text})
    return read_dataset("d.csv", labels="v.csv", annotator="worker", **keywords)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_form_gives_one_consensus_in_the_table_or_beside_it(write, kind, form):
    files = {"d.csv": samples_csv(kind), "v.csv": votes_csv(form), "lists.csv": votes_csv("lists")}
    write(*pictures(kind), files=files | {"all.csv": votes_csv(form, *KINDS[kind])})
    plain = quietly("d.csv")
    expected = quietly("d.csv", labels="lists.csv", annotator="worker")
    for path, labels in (("all.csv", None), ("d.csv", "v.csv")):
        data = quietly(path, labels=labels, annotator="worker")
        assert (data.kind, tags(data), data.ids) == (kind, CONSENSUS, plain.ids)
        np.testing.assert_array_equal(data.X, plain.X)
        np.testing.assert_array_equal(data.weights, expected.weights)
        assert data.origin.annotators.n_votes.tolist() == [8, 8, 6]
    assert data.weights[0, 0] > data.weights[0, 1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [*KINDS, "second file"])
def test_votes_without_the_keyword_print_a_command_that_reads_them(write, kind, form):
    text = votes_csv(form, *KINDS.get(kind, ()))
    write(*pictures(kind), files={"d.csv": samples_csv("vectors"), "v.csv": text})
    with pytest.raises(InputError) as caught:
        quietly(*(("v.csv",) if kind in KINDS else ("d.csv", "v.csv")))
    assert tags(follow(caught.value)[0]) == CONSENSUS


@pytest.mark.parametrize("header", ["worker", "wer"])
@pytest.mark.parametrize("prefix", ["w", "10"])
@pytest.mark.parametrize("kind", ["pictures", "second file"])
def test_ticks_are_weighed_or_joined_only_as_the_user_says(write, kind, prefix, header):
    text = votes_csv("ticks", *KINDS.get(kind, ())).replace("worker", header)
    files = {"d.csv": samples_csv("vectors"), "v.csv": text.replace(",w1", f",{prefix}1")}
    files["v.csv"] = files["v.csv"].replace(",w2", f",{prefix}2").replace(",w3", f",{prefix}3")
    write(*pictures(kind), files=files)
    with pytest.raises(InputError, match="as the votes of several") as caught:
        read_dataset(*(("v.csv",) if kind in KINDS else ("d.csv", "v.csv")))
    assert list(map(tags, follow(caught.value))) == [
        CONSENSUS,
        ["cat dog", "dog", "cat", "cat dog"],
    ]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("label", ["cat", "cat", "dog"]),
        ("source,label", ["human,cat", "model,dog"]),
        ("start,type,label", ["1,song,cat", "4,call,cat", "7,song,dog"]),
        ("call,label", ["1,cat", "2,cat", "3,dog"]),
        ("seconds,labels", ["5,cat", "10,cat;dog", "15,cat"]),
        ("x,y,w,label", ["1,2,3,cat", "4,5,6,cat", "7,8,9,dog"]),
    ],
)
def test_rows_of_labels_calls_or_boxes_are_no_votes(write, header, rows):
    text = "\n".join([f"id,{header}", *(f"{name},{row}" for name in BALLOTS for row in rows)])
    write(files={"d.csv": samples_csv("vectors"), "v.csv": text})
    assert tags(quietly("d.csv", labels="v.csv")) == ["cat dog"] * 4


@pytest.mark.parametrize("kind", ["vectors", "bags"])
def test_an_annotators_spellings_are_one(write, kind):
    text = votes_csv("lists", *KINDS[kind]).replace("w1", "Zo\u00eb", 1).replace("w1", "ZOE\u0308")
    write(files={"d.csv": text})
    data = quietly("d.csv", annotator="worker")
    assert (data.origin.annotators.names, tags(data)) == (["Zo\u00eb", "w2", "w3"], CONSENSUS)


def test_annotators_who_agree_are_joined_without_a_warning(write):
    rows = (f"a.jpg,{worker},{label}" for worker in "12" for label in LABELS)
    write("a.jpg", files={"d.csv": "\n".join(["path,worker,label", *rows])})
    assert tags(quietly("d.csv")) == ["cat dog"]


@pytest.mark.parametrize("column", ["features", "instances"])
def test_the_native_layout_takes_votes(write, column):
    def table(names, **columns):
        vectors = [[NUMBER[name] + 0.5, 1.0] for name in names]
        samples = vectors if column == "features" else [[vector] * 2 for vector in vectors]
        return pa.table({"id": names, column: samples, **columns})

    rows = [(name, *ballot) for name, ballots in BALLOTS.items() for ballot in ballots.items()]
    names, workers, lists = map(list, zip(*rows, strict=True))
    write(files={"v.csv": votes_csv("votes")})
    marks = {label: [int(label in ticked) for ticked in lists] for label in LABELS}
    for data in (
        quietly(table(names, worker=workers, labels=lists), annotator="worker"),
        quietly(table(names, worker=workers, **marks), annotator="worker"),
        quietly(table(list(BALLOTS)), labels="v.csv", annotator="worker"),
    ):
        assert (tags(data), data.ids) == (CONSENSUS, list(BALLOTS))
        assert np.shape(data.X) == ((4, 2) if column == "features" else (4, 2, 2))


def test_rows_without_ids_are_one_sample_if_their_features_are_equal(write):
    write(files={"d.csv": votes_csv("votes", "f1,f2", lambda name: [f"{NUMBER[name]}.5,0.25"])})
    assert tags(quietly("d.csv", annotator="worker")) == CONSENSUS


def test_a_feature_of_the_ballot_is_refused_and_not_read_as_a_bag(write):
    header, *rows = votes_csv("lists", *KINDS["vectors"]).splitlines()
    rows = [f"{n * 7 % 11}.5,{row}" for n, row in enumerate(rows)]
    write(files={"d.csv": "\n".join([f"seconds,{header}", *rows])})
    with pytest.raises(InputError, match='different features, in "seconds"') as caught:
        read_dataset("d.csv", annotator="worker")
    assert follow(caught.value)[0].X.shape == (4, 2)


def test_what_nobody_voted_on_is_not_checked(write):
    with pytest.warns(DataWarning, match='no row for "c", "d"'):
        data = read("id,worker,label,vote\na,1,cat,1\na,2,cat,1\nb,1,dog,0\nb,2,cat,", write)
    assert tags(data) == ["cat dog?", "cat?", "cat? dog?", "cat? dog?"]
    data = read("id,worker,cat,dog\na,1,1,\na,2,1,0\nb,1,,1\nc,,,\nd,2,0,0", write)
    assert tags(data) == ["cat", "cat? dog", "cat? dog?", ""]
    assert data.origin.annotators.names == ["1", "2"]


def test_the_column_of_votes_is_read_even_if_only_the_labels_are_named(write):
    assert tags(read(votes_csv("votes"), write, label_columns="label")) == CONSENSUS


def test_a_vote_that_is_no_mark_or_by_nobody_is_refused_with_its_line(write):
    with pytest.raises(InputError, match='line 24: label "vote" is "maybe"'):
        read(votes_csv("votes") + "\nd,w3,cat,maybe", write)
    with pytest.raises(InputError, match='line 13: column "worker" is empty'):
        read(votes_csv("lists") + "\nd,,cat", write)


def test_voting_again_adds_no_weight(write):
    once = read(votes_csv("votes"), write)
    again = read(votes_csv("votes") + "\nc,w2,cat,1" * 5, write)
    np.testing.assert_array_equal(again.weights, once.weights)
    with pytest.warns(DataWarning, match='annotator "w2" for "c" differ'):
        changed = read(votes_csv("votes") + "\nc,w2,cat,0", write)
    assert changed.weights[2, 0] > once.weights[2, 0]


def test_a_lone_annotator_is_taken_at_their_word(write):
    with pytest.warns(DataWarning, match="no label of any sample has the votes of two"):
        data = read("id,worker,tags\na,1,cat\nb,1,dog\nc,1,\nd,1,cat;dog", write)
    assert (tags(data), data.weights.min()) == (CONSENSUS, 1)


def test_a_tie_between_equals_is_a_toss_up(write):
    data = read("id,worker,cat\na,1,1\na,2,0\nb,1,0\nb,2,1\nc,1,1\nc,2,1\nd,1,0\nd,2,0", write)
    assert (tags(data), data.weights[:2].max()) == (["", "", "cat", ""], 0)


def test_spellings_and_a_word_for_no_label_are_settled_before_the_count(write):
    text = votes_csv("lists").replace("a,w1,cat", "a,w1,Cat").replace("b,w3,", "b,w3,nothing")
    data, clean = read(text, write, no_label="nothing"), read(votes_csv("lists"), write)
    assert data.label_names == LABELS
    np.testing.assert_array_equal(data.weights, clean.weights)


@pytest.mark.parametrize("annotator", [None, "WorkerId"])
def test_rejected_rows_do_not_count(write, annotator):
    rows = ["1,Approved,a.jpg,cat", "2,Rejected,a.jpg,cat|fox", "3,Rejected,a.jpg,fox"]
    rows += ["1,Approved,b.jpg,cat|dog", "2,Submitted,b.jpg,dog|cat"]
    text = "\n".join(["WorkerId,AssignmentStatus,Input.url,Answer.tags", *rows])
    write("a.jpg", "b.jpg", files={"d.csv": text})
    assert tags(quietly("d.csv", annotator=annotator)) == ["cat", "cat dog"]


@pytest.mark.parametrize("user", [lambda name: name, lambda name: {"id": 1, "email": name}])
def test_label_studios_annotations_are_ballots(write, user):
    tasks = [
        {
            "id": name,
            "data": {"image": f"/data/upload/1/{name}.jpg"},
            "annotations": [
                {"id": 1, "completed_by": user(worker), "result": [{"value": {"choices": ticked}}]}
                for worker, ticked in ballots.items()
            ],
        }
        for name, ballots in (BALLOTS | {"e": {}}).items()
    ]
    write(*(f"{name}.jpg" for name in "abcde"), files={"d.json": json.dumps(tasks)})
    assert tags(quietly("d.json", annotator="annotator")) == [*CONSENSUS, "cat? dog?"]


def test_a_file_without_votes_refuses_the_keyword(write):
    write(files={"d.csv": votes_csv("lists", *KINDS["vectors"]), "d.svm": "1,2 1:0.5\n1 2:0.5"})
    with pytest.raises(InputError, match='Did you mean "worker"'):
        read_dataset("d.csv", annotator="wroker")
    with pytest.raises(InputError, match="holds no votes"):
        read_dataset("d.svm", annotator="worker")
