from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from raymiml import IMIMLC, LabeledData
from raymiml.core.errors import DataWarning
from raymiml.data import dataset
from raymiml.data.align import Schema, align
from raymiml.data.dataset import Origin, fingerprint

BAGS = [[[1, 2]], [[3, 4], [5, 6]], [[7, 8]]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"X": []}, "no samples"),
        ({"X": "bags.parquet"}, "read_dataset"),
        ({"X": [*BAGS, [[1, 2, 3]]]}, 'bag "4" has 3 features, but bag "1" has 2'),
        ({"X": [*BAGS, [1, 2]]}, r'bag "4" has the shape \(2,\)'),
        ({"X": [*BAGS, [[1, 2], [1, np.nan]]]}, 'bag "4", instance 2: feature 2 is NaN'),
        ({"X": np.array([[np.inf]]), "feature_names": ["f"]}, 'feature "f" is infinite'),
        ({"X": np.array([[0, -3e38]])}, "feature 2 is -3e.38, beyond the limit"),
        ({"X": BAGS, "groups": pd.array(["a", None, "b"])}, "gap at sample 2"),
        ({"X": [[["high", 2]]]}, "not a table of real numbers"),
        ({"X": BAGS, "Y": [[1], [2], [0]]}, 'sample "2": label 1 is 2'),
        ({"X": BAGS, "Y": [[1], [-1], [0]]}, "both 0 and -1"),
        ({"X": BAGS, "Y": np.eye(3), "label_names": ["a", "b"]}, "label names is 2, for 3"),
        ({"X": BAGS, "Y": np.eye(3), "label_names": ["a", "b", "a"]}, 'repeat "a"'),
        ({"X": BAGS, "groups": ["a", None, "b"]}, "gap at sample 2"),
    ],
)
def test_a_mistake_is_named_with_its_place(fields, message):
    with pytest.raises(ValueError, match=message):
        LabeledData(**fields)


def test_indexing_keeps_each_sample_with_its_own_facts():
    data = LabeledData(BAGS, np.eye(3), ids=list("abc"), groups=list("xyz"))[[2, 1]]
    assert (data.ids, data.groups, data.Y.argmax(axis=1).tolist()) == (
        ["c", "b"],
        ["z", "y"],
        [2, 1],
    )
    assert [bag.tolist() for bag in data.X] == [BAGS[2], BAGS[1]]


def test_samples_are_checked_again_only_if_they_are_replaced_or_handed_to_a_model(monkeypatch):
    data = LabeledData(BAGS, np.eye(3))
    with monkeypatch.context() as patched:
        patched.delattr(dataset, "check_samples")
        assert replace(data[1:], groups=["x", "y"]).kind == "bags"
    assert replace(data, X=np.eye(3)).kind == "vectors"
    data.X[1][0, 0] = np.nan
    with pytest.raises(ValueError, match='bag "2", instance 1: feature 1 is NaN'):
        IMIMLC().fit(data)


def test_the_fingerprint_sees_where_one_bag_ends():
    regrouped = [[[1, 2], [3, 4]], [[5, 6]], [[7, 8]]]
    assert fingerprint(LabeledData(BAGS)) == fingerprint(LabeledData(BAGS))
    assert fingerprint(LabeledData(BAGS)) != fingerprint(LabeledData(regrouped))


def test_a_missing_label_is_absent_only_in_a_file_that_names_what_occurs():
    schema = Schema("bags", 2, None, ["owl", "wren"])
    data = LabeledData(BAGS, [[1, 1], [0, 1], [1, 0]], ["wren", "jay"])
    with pytest.raises(ValueError, match='lacks "owl"'):
        align(data, schema)
    with pytest.warns(DataWarning, match='left out: "jay"'):
        aligned = align(replace(data, origin=Origin(has_open_labels=True)), schema)
    assert aligned.Y.tolist() == [[0, 1], [0, 0], [0, 1]]


def test_other_names_are_never_matched_by_position():
    data = LabeledData(BAGS, [[1], [0], [1]], ["jay"], ["x", "y"])
    with pytest.raises(ValueError, match="none is among"):
        align(data, Schema("bags", 2, None, ["owl"]))
    with pytest.raises(ValueError, match='lacks features that training used: "z"'):
        align(data, Schema("bags", 2, ["x", "z"], ["jay"]))


def test_an_unchecked_sample_stays_unchecked_for_labels_that_its_file_never_names():
    data = LabeledData(BAGS, [[1], [np.nan], [0]], ["owl"], origin=Origin(has_open_labels=True))
    aligned = align(data, Schema("bags", 2, None, ["owl", "wren"]))
    np.testing.assert_array_equal(aligned.Y[:, 1], [0, np.nan, 0])


@pytest.mark.parametrize(
    "Y", [np.ma.array([1, 0, 0], mask=[0, 1, 0]), pd.DataFrame({"a": [1, None, 0]}, dtype="Int8")]
)
def test_masked_and_missing_entries_are_not_checked(Y):
    np.testing.assert_array_equal(LabeledData(BAGS, Y).Y.ravel(), [1, np.nan, 0])
