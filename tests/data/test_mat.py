import numpy as np
import pytest
import scipy.io
from scipy import sparse

from raymiml import read_dataset

BAGS = [[[1, 2]], [[3, 4], [5, 6]], []]
Y = np.array([[1, 0], [1, 1], [0, 0]])


def cells(items):
    array = np.empty((len(items), 1), dtype=object)
    for row, item in enumerate(items):
        array[row, 0] = np.array(item)
    return array


def read(tmp_path, variables, **options):
    scipy.io.savemat(tmp_path / "d.mat", {"bags": cells(BAGS)} | variables)
    return read_dataset(tmp_path / "d.mat", **options)


@pytest.mark.parametrize(
    "variables",
    [
        {"targets": 2 * Y.T - 1},
        {"Y": Y, "y": cells([[row, row] for row in Y])},
        {"species": sparse.csc_matrix(Y.astype(float))},
    ],
)
def test_labels_are_found_either_way_round(tmp_path, variables):
    data = read(tmp_path, variables)
    assert [bag.tolist() for bag in data.X] == BAGS
    np.testing.assert_array_equal(data.Y, Y)


def test_names_ids_and_groups(tmp_path):
    extra = {"class_name": cells(["owl", "wren"]), "file": ["a", "bb", "c"], "site": [1.0, 1, 2]}
    data = read(tmp_path, {"target": Y} | extra, id="file", group="site")
    assert (data.label_names, data.ids, data.groups) == (
        ["owl", "wren"],
        ["a", "bb", "c"],
        list("112"),
    )


def test_two_candidates_are_listed_with_the_option_that_decides(tmp_path):
    variables = {"target": Y, "tags": 1 - Y}
    with pytest.raises(ValueError, match=r'"target", "tags" could each be the labels.*--labels'):
        read(tmp_path, variables)
    np.testing.assert_array_equal(read(tmp_path, variables, labels="tags").Y, 1 - Y)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"target": np.ones((2, 4))}, '3 bags, but "target" is 2 by 4'),
        ({"target": np.triu(np.ones((3, 3)))}, "its rows or its columns"),
        ({"bags": np.ones((3, 2))}, "no cell array"),
        ({"bags": cells([[[1, 2]], [[1, 2]], [[1, 2, 3]]])}, 'bag "3" has 3 features'),
    ],
)
def test_bad_content_is_refused(tmp_path, variables, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, variables)


def test_a_file_that_crashes_the_parser_is_refused(tmp_path):
    read(tmp_path, {"target": Y})
    content = bytearray((tmp_path / "d.mat").read_bytes())
    # The type tag of the first bag's numbers.
    content[content.index(np.array([1, 2]).tobytes()) - 8] = 200
    (tmp_path / "d.mat").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        read_dataset(tmp_path / "d.mat")
