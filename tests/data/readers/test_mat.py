import h5py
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
        ({"target": np.ones((2, 4))}, '3 samples, but "target" is 2 by 4'),
        ({"target": np.triu(np.ones((3, 3)))}, "its rows or its columns"),
        ({"bags": "text"}, "no cell array"),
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


def test_a_flat_matrix_in_a_struct_is_bags_once_its_index_is_named(tmp_path):
    inner = {"X": [[3, 4], [7, 8], [1, 2], [5, 6]], "owner": [[2], [10], [1], [2]], "YB": Y}
    scipy.io.savemat(tmp_path / "d.mat", {"outer": inner})
    with pytest.raises(ValueError, match="--id owner --labels YB"):
        read_dataset(tmp_path / "d.mat")
    data = read_dataset(tmp_path / "d.mat", id="outer.owner")
    assert [bag.tolist() for bag in data.X] == [*BAGS[:2], [[7, 8]]]
    assert (data.Y.tolist(), data.instance_ids[1].tolist()) == (Y.tolist(), [1, 4])


def test_the_instances_of_a_bag_must_agree_on_its_labels(tmp_path):
    variables = {"X": np.arange(8).reshape(4, 2), "owner": [2, 10, 1, 2], "y": Y[[0, 1, 2, 1]]}
    scipy.io.savemat(tmp_path / "d.mat", variables)
    with pytest.raises(ValueError, match='row 4: the rows of "2" disagree'):
        read_dataset(tmp_path / "d.mat", id="owner")


def test_a_train_and_a_test_pair_are_joined(tmp_path):
    variables = {"more": cells(BAGS), "a": Y, "b": 1 - Y}
    data = read(tmp_path, variables, features=["bags", "more"], labels=["a", "b"])
    assert (data.Y.tolist(), data.ids[-1]) == ([*Y.tolist(), *(1 - Y).tolist()], "6")


def test_version_7_3(tmp_path):
    with h5py.File(tmp_path / "d.mat", "w", userblock_size=512) as file:

        def stored(number, values, **attributes):
            item = file.create_dataset(f"#refs#/{number}", data=np.transpose(values))
            item.attrs.update(attributes)
            return item.ref

        bags = [stored(0, BAGS[0]), stored(1, BAGS[1]), stored(2, [0, 0], MATLAB_empty=1)]
        names = [
            stored(n, [list(map(ord, n))], MATLAB_class=np.bytes_("char")) for n in ("öwl", "wren")
        ]
        file.create_dataset("set/bags", data=[bags], dtype=h5py.ref_dtype)
        file.create_dataset("class_name", data=[names], dtype=h5py.ref_dtype)
        labels = sparse.csc_array(Y)
        file["set/Y/data"], file["set/Y/ir"], file["set/Y/jc"] = (
            labels.data,
            labels.indices,
            labels.indptr,
        )
        file["set/Y"].attrs["MATLAB_sparse"] = 3
    data = read_dataset(tmp_path / "d.mat")
    assert [bag.tolist() for bag in data.X] == BAGS
    assert (data.label_names, data.Y.tolist()) == (["öwl", "wren"], Y.tolist())
