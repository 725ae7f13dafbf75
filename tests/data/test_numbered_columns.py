"""Columns that are named by their numbers are matched by them, where training's had no names."""

import numpy as np
import pandas as pd
import pytest

from raymiml import IMIMLC, LabeledData, read_dataset
from raymiml.core.errors import InputError
from raymiml.data.align import Schema, align, numbered_places, places_among_unnamed
from raymiml.data.readers import dispatch
from raymiml.estimators.inputs import as_data, with_trusted
from tests.helpers import cli

X = np.random.default_rng(0).normal(size=(60, 3)).round(3)
Y, ORDER = (X > [0, 0.5, -0.5]).astype(int), [2, 0, 1]


@pytest.fixture(scope="module")
def model():
    return IMIMLC("paper", random_state=0).fit(X, Y)


def turned(values, first=0, name=int):
    return pd.DataFrame(values[:, ORDER], columns=[name(first + n) for n in ORDER])


@pytest.mark.parametrize(
    ("names", "places"),
    [
        ("2 0 1", [2, 0, 1]),
        ("3 1 2", [2, 0, 1]),
        ("x[01] x[00]", [1, 0]),
        ("4 2 3", None),
        ("3 0 1", None),
        ("1 01", None),
        ("a1 b0", None),
        ("1 0 x", None),
        ("", None),
    ],
)
def test_only_a_count_from_0_or_1_is_a_numbering(names, places):
    assert numbered_places(names.split()) == places


@pytest.mark.parametrize("name", [int, str])
@pytest.mark.parametrize("first", [0, 1])
def test_a_data_frames_features_and_labels_match_by_number(model, first, name):
    frame, labels = turned(X, first, name), turned(Y, first, name)
    np.testing.assert_array_equal(model.decision_function(frame), model.decision_function(X))
    assert model.score(frame, labels) == model.score(X, Y) > 0.8


def test_weights_and_trusted_marks_move_with_their_labels():
    data = LabeledData(X, Y[:, ORDER], list("201"), weights=Y[:, ORDER] / 2, trusted=Y[:, ORDER])
    found = align(data, Schema.of(LabeledData(X, Y)))
    for array in (found.Y, 2 * found.weights, found.trusted):
        np.testing.assert_array_equal(array, Y)


def test_labels_that_were_out_of_order_in_training_match_pandas_own_numbers():
    model = IMIMLC("paper", random_state=0).fit(X, turned(Y))
    assert model.score(X, pd.DataFrame(Y)) == model.score(X, turned(Y)) > 0.8


def test_a_frame_of_trusted_marks_matches_by_number():
    np.testing.assert_array_equal(with_trusted(as_data(X, Y), turned(Y)).trusted, Y)
    found = with_trusted(as_data(X, turned(Y)), pd.DataFrame(Y))
    np.testing.assert_array_equal(found.trusted, found.Y)


@pytest.mark.parametrize("forms", ["ttt", "tpt", "ptt", "att", "tat"])
def test_bags_match_by_number_also_among_arrays(forms):
    bags, make = np.split(X, 3), {"t": turned, "p": pd.DataFrame, "a": np.asarray}
    data = as_data([make[form](bag) for form, bag in zip(forms, bags, strict=True)], Y[:3])
    found = align(data, Schema.of(LabeledData(bags, Y[:3])))
    np.testing.assert_array_equal(np.concatenate(found.X), X)


def test_bags_that_are_numbered_differently_are_refused():
    with pytest.raises(InputError, match="bag 2 has the columns"):
        as_data([pd.DataFrame(X), turned(X, 1)])


def test_numbers_after_a_word_are_refused_out_of_order_since_they_may_be_names(model):
    frame = turned(X, name="f{}".format)
    with pytest.raises(InputError, match=r'"f2", "f0".* out of order'):
        model.predict(frame)
    with pytest.raises(InputError, match="out of order"):
        model.score(X, turned(Y, name="y{}".format))
    np.testing.assert_array_equal(model.predict(frame.sort_index(axis=1)), model.predict(X))


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("form", ["csv", "indexed csv", "streamed csv", "parquet"])
def test_a_files_columns_match_by_number(model, form, first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dispatch, "MIN_BYTES", 0 if form == "streamed csv" else 2**30)
    frame = turned(X, first, str)
    if form == "parquet":
        frame.to_parquet(name := "new.parquet")
    else:
        frame.to_csv(name := "new.csv", index=form == "indexed csv")
    model.save("model.safetensors")
    cli("predict", "model.safetensors", name, "-o", "out.parquet", "--ray=off")
    found = pd.read_parquet("out.parquet")
    np.testing.assert_allclose(found.filter(like="p_"), model.predict_proba(X), atol=1e-4)


def test_two_numbers_that_may_be_a_header_or_a_sample_are_questioned(tmp_path):
    (tmp_path / "new.csv").write_text("1,0\n0.5,2.5\n1.5,3\n")
    with pytest.raises(InputError, match="numbers stand where a header should"):
        read_dataset(tmp_path / "new.csv")


@pytest.mark.parametrize("with_array", [False, True])
def test_the_files_of_bags_match_by_number(with_array, tmp_path):
    bags, names = np.split(X, 3), ["a.csv", "b.csv", "c.npy" if with_array else "c.csv"]
    for bag, name in zip(bags, names, strict=True):
        turned(bag).to_csv(tmp_path / name, index=False)
    np.save(tmp_path / "c.npy", bags[2])
    pd.DataFrame({"path": names, "labels": ["owl", "jay", "owl"]}).to_csv(tmp_path / "list.csv")
    data = read_dataset(tmp_path / "list.csv")
    found = align(data, Schema("bags", 3, None, data.label_names))
    np.testing.assert_allclose(np.concatenate(found.X), X, atol=1e-6)


def test_gaps_get_the_median_of_the_column_with_their_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shifted = X + np.array([0, 10, 20])
    IMIMLC("paper", random_state=0).fit(shifted, Y).save("model.safetensors")
    shifted[0, 2] = np.nan
    for name, frame in (("plain", pd.DataFrame(shifted)), ("turned", turned(shifted))):
        frame.to_csv(f"{name}.csv", index=False)
        options = "--gaps=median", "--ray=off", "-o", f"{name}.parquet"
        cli("predict", "model.safetensors", f"{name}.csv", *options)
    assert pd.read_parquet("turned.parquet").equals(pd.read_parquet("plain.parquet"))


@pytest.mark.parametrize(
    "names", [["2_f", "0_f", "1_f"], ["f(2)", "f(0)", "f(1)"], ["12", "10", "11"]]
)
def test_other_numbers_out_of_order_are_refused(names):
    with pytest.raises(InputError, match="out of order"):
        places_among_unnamed(names, "the data")
    assert places_among_unnamed(sorted(names), "the data") == [0, 1, 2]


def test_whole_numbers_with_a_decimal_match_by_number():
    assert places_among_unnamed(["2.0", "0.0", "1.0"], "the data") == [2, 0, 1]
