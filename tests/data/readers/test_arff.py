import bz2
import gzip
import re

import numpy as np
import pytest

from raymiml import read_dataset
from tests.data.readers.helpers import follow

CLEAN = r"""@relation birds
@attribute id {007,b}
@attribute bag relational
@attribute low numeric
@attribute high numeric
@end bag
@attribute owl {0,1}
@attribute wren {0,1}
@data
007,"1,2\n3,4.5",1,0
b,"5,0",?,1
"""


def read(tmp_path, text, xml=None, **options):
    (tmp_path / "d.arff").write_bytes(text if isinstance(text, bytes) else text.encode())
    if xml:
        labels = "".join(f'<label name="{name}"/>' for name in xml)
        (tmp_path / "d.xml").write_text(f'<labels xmlns="urn:labels">{labels}</labels>')
    return read_dataset(tmp_path / "d.arff", **options)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"@attribute": "@ATTRIBUTE", "@data": "@DATA", "relational": "RELATIONAL"},
        {'"': "'", " owl ": " 'owl' ", "bag": "'the calls'"},
        {" {": "{", ",": " , "},
        {"@relation": "\ufeff% notes\n\n@relation", "?,1\n": "?,1 % last\n"},
        {"numeric\n": "numeric\r\n", "}\n": "}\r"},
        {'",1,0': '"\t1\t0'},
        {'007,"1,2\\n3,4.5",1,0': '{1 "1,2\\n3,4.5", 2 1}', '"5,0"': '"{0 5}"'},
        {"{0,1}": "{FALSE,TRUE}", ",1,0": ",TRUE,FALSE", "?,1": "?,TRUE"},
        {"4.5": "4.5" + "0" * 200_000},
    ],
)
def test_spellings_give_the_same_data(tmp_path, changes):
    text = CLEAN
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    data = read(tmp_path, text)
    assert [bag.tolist() for bag in data.X] == [[[1, 2], [3, 4.5]], [[5, 0]]]
    assert (data.ids, data.feature_names) == (["007", "b"], ["low", "high"])
    assert data.label_names == ["owl", "wren"]
    np.testing.assert_array_equal(data.Y, [[1, 0], [np.nan, 1]])


def test_the_xml_picks_labels_by_name(tmp_path):
    assert read(tmp_path, CLEAN, xml=["wren", "owl"]).Y[0].tolist() == [1, 0]
    assert read(tmp_path, CLEAN, xml=["wren"]).Y.tolist() == [[0], [1]]
    with pytest.raises(ValueError, match=r'd\.xml: there is no attribute "wrens"'):
        read(tmp_path, CLEAN, xml=["wrens"])


def test_options_pick_features_and_groups(tmp_path):
    data = read(tmp_path, CLEAN, features=["high"], group="wren")
    assert (data.X[0].tolist(), data.groups, data.label_names) == (
        [[2], [4.5]],
        ["0", "1"],
        ["owl"],
    )


def test_a_bag_may_be_empty(tmp_path):
    assert read(tmp_path, CLEAN.replace('"5,0"', '""')).X[1].shape == (0, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("?,1", "?,1,0", "line 11: there are 5 values for 4 attributes"),
        ("3,4.5", "3,4,5", "line 10, instance 2: there are 3 values for 2"),
        ("3,4.5", "3,?", 'line 10, instance 2: attribute "high" holds "[?]"'),
        ("3,4.5", "3,NaN", 'line 10, instance 2: attribute "high" holds "NaN"'),
        ('"5,0"', '"5,0', "line 11: value 2 opens a quote"),
        ("3,4.5", "3,4%5", 'holds "4%5"'),
        ("3,4.5", "3,4_5", 'holds "4_5"'),
        ("?,1", "-1,1", "both 0 and -1"),
        ("?,1", "?,2", 'line 11: label "wren" is "2"'),
        ("wren {0,1}", "wren numeric", "not evident which attributes are labels"),
        ("@end bag\n", "", "@end bag must come before @data"),
        ("wren {", "owl {", 'line 8: the attribute "owl" is declared twice'),
        ("@data", "data", "line 9: expected"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


def test_text_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"line 7.*UTF-8"):
        read(tmp_path, CLEAN.replace("owl", "Käuzchen").encode("cp1252"))


def test_the_id_is_the_leading_attribute_that_tells_bags_apart(tmp_path):
    text = CLEAN.replace("@attribute id", "@attribute site {s}\n@attribute file")
    assert read(tmp_path, text.replace("\n007", "\ns,007").replace("\nb,", "\ns,b,")).ids == [
        "007",
        "b",
    ]


FLAT = """@relation 'moods'
@attribute tempo numeric
@attribute key {major,minor,none}
@attribute calm {0,1}
@attribute sad {0,1}
@data
1.5,minor,1,0
{3 1}
"""


@pytest.mark.parametrize(("relation", "xml"), [("m: -C -2", None), ("m: -C 1", ["sad", "calm"])])
def test_flat_and_sparse_rows_with_a_nominal_feature(tmp_path, relation, xml):
    data = read(tmp_path, FLAT.replace("moods", relation), xml)
    assert data.feature_names == ["tempo", "key=major", "key=minor", "key=none"]
    assert data.X.tolist() == [[1.5, 0, 1, 0], [0, 1, 0, 0]]
    assert (data.label_names, data.Y.tolist()) == (["calm", "sad"], [[1, 0], [0, 1]])


def test_several_last_attributes_are_labels_only_if_numbered_names_show_it(tmp_path):
    with pytest.raises(ValueError, match="could be a label or a feature") as caught:
        read(tmp_path, FLAT)
    assert [data.label_names for data in follow(caught.value)] == [["calm", "sad"], ["sad"]]
    numbered = FLAT.replace("tempo", "f1").replace("key", "f2")
    assert read(tmp_path, numbered).label_names == ["calm", "sad"]
    assert read(tmp_path, FLAT.replace("calm", "y1").replace("sad", "y2")).n_features == 4


def test_flat_rows_with_one_id_are_a_bag_and_a_patient_is_no_feature(tmp_path):
    header = "bag numeric,patient {p,q},tempo numeric,case numeric,sad {0,1}"
    lines = [f"@attribute {item}" for item in re.split(r",(?=\w+ )", header)]
    rows = ["7,p,1.5,0.5,1", "8,?,2,0.25,0", "7,p,3,1.5,1"]
    data = read(tmp_path, "\n".join(["@relation r", *lines, "@data", *rows]))
    assert (data.ids, data.feature_names, data.Y.tolist()) == (
        ["7", "8"],
        ["tempo", "case"],
        [[1], [0]],
    )
    assert (data.X[0].tolist(), data.instance_ids[0].tolist()) == ([[1.5, 0.5], [3, 1.5]], [1, 3])
    assert data.origin.split_columns["person"].values.tolist() == ["p", ""]


def test_a_missing_nominal_value_is_a_gap_in_each_of_its_features(tmp_path):
    text = FLAT.replace("moods", "m: -C -2") + "2,?,0,0\n"
    with pytest.raises(ValueError, match=r'line 9: attribute "key" holds "[?]"'):
        read(tmp_path, text)
    assert read(tmp_path, text, gaps="median").X[2].tolist() == [2, 0.5, 0.5, 0]
    with pytest.raises(ValueError, match='line 9: attribute "key" holds "flat", and not one of'):
        read(tmp_path, text.replace("?", "flat"))


def test_mekas_count_takes_the_first_attributes_and_nothing_else_is_guessed(tmp_path):
    text = "@relation 'm: -C 1'\n@attribute a {0,1}\n@attribute b {0,1}\n@data\n1,0\n"
    assert read(tmp_path, text).label_names == ["a"]
    with pytest.raises(ValueError, match="could be a label or a feature"):
        read(tmp_path, text.replace("-C 1", ""))


@pytest.mark.parametrize("compression", [gzip, bz2])
def test_a_compressed_file_finds_its_xml(tmp_path, compression):
    read(tmp_path, CLEAN, xml=["wren"])
    path = tmp_path / ("d.arff.gz" if compression is gzip else "d.arff.bz2")
    path.write_bytes(compression.compress(CLEAN.encode()))
    assert read_dataset(path).label_names == ["wren"]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="cut short"):
        read_dataset(path)
