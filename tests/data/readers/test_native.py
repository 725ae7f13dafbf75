import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raymiml import read_dataset

COLUMNS = {
    "id": ["007", "b", "c"],
    "instances": [[[1, 2]], [], [[3, 4], [5, 6]]],
    "labels": [["wren"], [], ["owl", "wren"]],
}


def read(tmp_path, metadata=None, options=None, **changes):
    columns = {name: values for name, values in (COLUMNS | changes).items() if values is not None}
    pq.write_table(pa.table(columns, metadata=metadata), tmp_path / "d.parquet", row_group_size=2)
    return read_dataset(tmp_path / "d.parquet", **options or {})


def test_reads_bags_with_unchecked_entries_and_groups(tmp_path):
    data = read(tmp_path, unknown=[["owl"], None, []], site=[1, 1, 2], options={"group": "site"})
    assert [bag.tolist() for bag in data.X] == COLUMNS["instances"]
    assert (data.ids, data.label_names, data.groups) == (
        COLUMNS["id"],
        ["owl", "wren"],
        list("112"),
    )
    np.testing.assert_array_equal(data.Y, [[np.nan, 1], [0, 0], [1, 1]])


def test_metadata_fixes_the_labels_and_their_order(tmp_path):
    data = read(tmp_path, {"label_names": '["wren", "jay", "owl"]'})
    assert data.Y.tolist() == [[1, 0, 0], [0, 0, 0], [1, 0, 1]]


def test_a_null_list_of_labels_is_not_checked(tmp_path):
    assert np.isnan(read(tmp_path, labels=[["owl"], None, []]).Y).ravel().tolist() == [0, 1, 0]


def test_reads_vectors_without_labels(tmp_path):
    data = read(tmp_path, instances=None, labels=None, features=[[1, 2], [3, 4], [5, 6]])
    assert (data.X.tolist(), data.Y) == ([[1, 2], [3, 4], [5, 6]], None)


def test_labels_may_come_from_a_second_file(tmp_path):
    (labels := tmp_path / "labels.csv").write_text("id,owl\nc,1\n007,0\nb,0\nsilent,0\n")
    data = read(tmp_path, labels=None, options={"labels": labels})
    assert (data.ids, data.Y.ravel().tolist()) == ([*COLUMNS["id"], "silent"], [0, 0, 1, 0])
    assert list(map(len, data.X)) == [1, 0, 2, 0]


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize("gaps", ["median", "drop"])
def test_accepting_gaps_accepts_no_infinity(tmp_path, gaps):
    with pytest.raises(ValueError, match='bag "c", instance 1: feature 2 is infinite'):
        read(tmp_path, instances=[[[None, 2]], [], [[3, np.inf]]], options={"gaps": gaps})


def test_reads_a_sliced_arrow_table_and_a_data_frame():
    table = pa.table(COLUMNS).slice(1)
    for given in (table, table.to_pandas()):
        assert [bag.tolist() for bag in read_dataset(given).X] == COLUMNS["instances"][1:]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instances": [[[1, 2]], [], [[3, 4], [5]]]}, 'bag "c", instance 2 has 1 feature'),
        ({"instances": [[[1, 2]], [], [[3, None]]]}, 'bag "c", instance 1: feature 2 is NaN'),
        ({"instances": [[[1, 2]], None, []]}, 'sample "b" has no value'),
        ({"instances": ["1 2", "", "3 4"]}, "has the type string"),
        ({"id": pa.array([b"\xe9", b"b", b"c"]).view(pa.string())}, "not a readable"),
        ({"instance_labels": [1, 2, 3]}, "its instance labels are 1"),
        ({"instances": None}, "left for features"),
        ({"labels": [[0, 1], [0, 0], [1, 1]]}, r'row 1: column "labels" holds \[0, 1\]'),
        ({"unknown": [["wren"], [], []]}, 'in both "labels" and "unknown"'),
        ({"metadata": {"label_names": '["owl", "wrens"]'}}, 'Did you mean "wrens"'),
        ({"options": {"group": "ids"}}, 'no column "ids". Did you mean "id"'),
    ],
)
def test_bad_content_is_named_with_the_file(tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"d.parquet.*{message}"):
        read(tmp_path, **changes)
