"""Matching a trusted set to the data."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from raymiml import LabeledData, read_dataset
from raymiml.core.errors import DataWarning, InputError
from raymiml.data.trusted import add_trusted
from tests.helpers import separable_bags, separable_vectors, write_pictures

nan = np.nan


def entries(data):
    found = np.argwhere(~np.isnan(data.trusted))
    return {(data.ids[r], data.label_names[c]): data.trusted[r, c] for r, c in found}


@pytest.fixture
def named():
    X = np.random.default_rng(0).normal(size=(4, 3))
    return LabeledData(X, np.eye(4)[:, :2], ["owl", "wren"], ids=list("abcd"))


@pytest.mark.parametrize("make", [separable_bags, separable_vectors])
def test_rows_of_the_data_are_a_trusted_set(make):
    data = make()
    marked = add_trusted(data, replace(data, Y=1 - data.Y)[[90, 3]])
    assert np.array_equal(marked.Y, data.Y)
    assert np.array_equal(marked.trusted[[90, 3]], 1 - data.Y[[90, 3]])
    assert len(entries(marked)) == 8


@pytest.mark.parametrize("make", [separable_bags, separable_vectors])
def test_row_numbers_are_matched_by_content_even_if_it_was_rounded(make):
    data, other = make(), make(seed=1)
    X = [data.X[50].round(4), other.X[1], data.X[0].astype(np.float32)]
    marked = add_trusted(data, LabeledData(X, np.eye(4)[:3]))
    assert marked.ids[120:] == ["trusted:2"]
    assert np.array_equal(marked.trusted[[50, 120, 0]], np.eye(4)[:3])
    assert len(entries(marked)) == 12
    assert np.isnan(marked.Y[120]).all()


def test_an_id_of_another_sample_is_refused(named):
    with pytest.raises(InputError, match='"b" is another sample'):
        add_trusted(named, LabeledData(named.X[:1], [[1, 1]], ids=["b"]))


def test_samples_that_cannot_be_compared_are_matched_by_id_alone(named):
    def marks(ids):
        return LabeledData([[0.0]], [[1, 0]], ids=ids)

    assert entries(add_trusted(named, marks(["c"]))) == {("c", "owl"): 1, ("c", "wren"): 0}
    with pytest.raises(InputError, match='no sample "e"'):
        add_trusted(named, marks(["e"]))
    with pytest.raises(InputError, match="only row numbers"):
        add_trusted(replace(named, ids=None), marks(None))
    with pytest.raises(InputError, match='2 samples of the data have the id "c"'):
        add_trusted(replace(named, ids=list("abcc")), marks(["c"]))


def test_a_repeated_id_is_told_apart_by_content(named):
    data = replace(named, ids=list("abcc"))
    assert np.isnan(add_trusted(data, data[[3]]).trusted[:, 0]).tolist() == [1, 1, 1, 0]


def test_a_missing_column_is_unchecked_and_a_missing_name_is_absent(named):
    def marked(Y, names=None):
        return entries(add_trusted(named, LabeledData(named.X[:1], Y, names, ids=["a"])))

    assert marked([[1]], ["Wren"]) == {("a", "wren"): 1}
    assert marked([["wren"]]) == {("a", "owl"): 0, ("a", "wren"): 1}
    assert marked([[]]) == {("a", "owl"): 0, ("a", "wren"): 0}
    with pytest.warns(DataWarning, match='left out: "jay"'):
        assert marked([[0, 1]], ["owl", "jay"]) == {("a", "owl"): 0}
    with pytest.raises(InputError, match=r'no label "wern". Did you mean "wren"'):
        marked([["owl", "wern"]])
    with pytest.raises(InputError, match="no names to be matched by"):
        marked([[1]])
    with pytest.raises(InputError, match="nothing is checked"):
        marked([[nan, nan]])


def test_marks_that_disagree_are_refused(named):
    once = add_trusted(named, named[[0]])
    assert len(entries(add_trusted(once, named[[0, 1]]))) == 4
    with pytest.raises(InputError, match='"owl" of "a" disagree'):
        add_trusted(once, replace(named[[0]], Y=[[0, nan]]))
    with pytest.raises(InputError, match='"wren" of "a" disagree'):
        add_trusted(named, replace(named[[0, 0]], Y=[[1, 0], [1, 1]]))


def test_pictures_of_one_name_are_told_apart_by_their_files(tmp_path):
    data = read_dataset(write_pictures(tmp_path / "a", 6))
    listed = write_pictures(tmp_path / "b", 3, seed=1)
    shutil.copy(tmp_path / "a/4.png", tmp_path / "b/2.png")
    trusted = read_dataset(listed)
    marked = add_trusted(data, trusted)
    assert marked.ids[6:] == ["trusted:0.png", "trusted:1.png"]
    assert np.array_equal(marked.trusted[[6, 7, 4]], trusted.Y)
