"""A folder of shards reads as the one file that they make, and its samples stay on storage."""

import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raymiml import read_dataset
from raymiml.config.data_section import DataSection
from raymiml.core.errors import DataWarning, InputError
from raymiml.data.align import Schema, align_features
from raymiml.data.dataset import concatenate, is_on_storage, loaded
from tests.helpers import (
    cut_into_shards,
    instance_table,
    separable_bags,
    separable_vectors,
    write_native,
    write_shards,
)

BAGS = separable_bags(40)


def assert_same(shards, whole):
    assert is_on_storage(shards)
    for name in ("kind", "ids", "groups", "label_names", "feature_names", "n_features"):
        assert getattr(shards, name) == getattr(whole, name), name
    np.testing.assert_array_equal(shards.Y, whole.Y)
    for own, expected in zip(shards.X, whole.X, strict=True):
        np.testing.assert_array_equal(own, expected)


def both(tmp_path, table, n_shards=3, **options):
    pq.write_table(table, tmp_path / "whole.parquet")
    folder = cut_into_shards(tmp_path / "shards", table, n_shards)
    return read_dataset(folder, **options), read_dataset(tmp_path / "whole.parquet", **options)


def rewrite(file, change):
    pq.write_table(change(pq.read_table(file)), file)


@pytest.mark.parametrize("data", [BAGS, separable_vectors(n_bags=40)], ids=["bags", "vectors"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_native_shards(data, is_declared, tmp_path):
    groups = [f"site{number % 7}" for number in range(40)]
    table = pq.read_table(write_native(tmp_path / "native.parquet", data, group=groups))
    assert_same(*both(tmp_path, table if is_declared else table.replace_schema_metadata(), 20))


def test_empty_bags_unchecked_samples_and_no_ids(tmp_path):
    instances = [[], [], [[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]]
    table = pa.table({"instances": instances, "labels": [[], None, ["owl"], ["wren"]]})
    assert_same(*both(tmp_path, table, 2))


@pytest.mark.parametrize("n_shards", [1, 7, 60])
def test_a_bag_whose_rows_a_shard_cuts_is_whole(n_shards, tmp_path):
    n_rows = sum(map(len, BAGS.X))
    table = instance_table(
        BAGS, start=np.arange(n_rows) / 2, segment=[f"s{n}" for n in range(n_rows)]
    )
    shards, whole = both(tmp_path, table, n_shards)
    assert_same(shards, whole)
    rows = np.random.default_rng(0).permutation(40)[:25]
    own, expected = loaded(shards[rows], with_instance_columns=True), whole[rows]
    assert (
        np.concatenate(own.instance_ids).tolist() == np.concatenate(expected.instance_ids).tolist()
    )
    starts = [d.origin.carried.take(np.concatenate(d.origin.rows) - 1) for d in (own, expected)]
    assert starts[0].equals(starts[1])


def test_what_one_shard_alone_would_suggest_decides_nothing(tmp_path):
    """The first shard has only the classes 0 and 1, and one value of the nominal feature."""
    size, kind = np.random.default_rng(0).normal(size=90), ["a"] * 30 + ["b", "c"] * 30
    table = pa.table({"size": size, "kind": kind, "class": np.arange(90) // 15})
    shards, whole = both(tmp_path, table, features=["size", "kind"], labels="class")
    assert len(shards.label_names) == 6
    assert_same(shards, whole)


def test_labels_from_a_second_file_and_a_bag_that_only_it_has(tmp_path):
    lines = [f"b{n},{'owl' if n % 2 else 'wren'}" for n in range(40)]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["bag,species", *lines, "silent,"]))
    shards, whole = both(
        tmp_path, instance_table(BAGS).drop_columns(BAGS.label_names), labels=labels
    )
    assert_same(shards, whole)
    assert shards.X[40].shape == (0, 6)


def test_an_id_in_shards_that_lie_apart_is_refused(tmp_path):
    table = instance_table(BAGS)
    folder = cut_into_shards(tmp_path / "shards", pa.concat_tables([table, table[:1]]))
    with pytest.raises(
        InputError, match=r'part-002.parquet, row \d+: "b0" also has rows in .*part-000'
    ):
        read_dataset(folder)


def test_a_bad_mark_is_named_by_its_shard_and_row(tmp_path):
    folder = cut_into_shards(tmp_path / "shards", instance_table(BAGS), 1)
    marks = lambda t: [*t["species1"].to_pylist()[:4], 7, *t["species1"].to_pylist()[5:]]  # noqa: E731
    rewrite(folder / "part-000.parquet", lambda t: t.set_column(8, "species1", [marks(t)]))
    with pytest.raises(InputError, match=r"part-000.parquet, row 5"):
        read_dataset(folder, labels="species*")


def test_all_faulty_shards_are_named_at_once(tmp_path):
    folder = write_shards(tmp_path / "shards", BAGS, 10)
    (folder / "part-000.parquet").write_bytes(b"")
    (folder / "part-001.parquet").write_text("no Parquet")
    narrow = replace(BAGS[:4], X=[bag[:, :5] for bag in BAGS.X[:4]], feature_names=None)
    write_native(folder / "part-002.parquet", narrow)
    rewrite(folder / "part-003.parquet", lambda table: table.drop_columns("labels"))
    rewrite(
        folder / "part-004.parquet", lambda t: t.set_column(1, "instances", [[[[np.inf] * 6]] * 4])
    )
    with pytest.raises(InputError) as caught:
        read_dataset(folder)
    first, *lines = str(caught.value).splitlines()
    assert "5 of 10 shards cannot be used" in first
    causes = (
        "is empty",
        "not a readable",
        "has 5 features, and most",
        'lacks the columns "labels"',
        "infinite",
    )
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True)):
        assert f"part-00{number}.parquet" in line
        assert cause in line


def test_a_shard_without_rows_is_named_and_passed_over(tmp_path):
    folder = write_shards(tmp_path / "shards", BAGS)
    pq.write_table(pq.read_table(folder / "part-000.parquet")[:0], folder / "part-003.parquet")
    with pytest.warns(DataWarning, match="1 shard without rows: .*part-003"):
        assert len(read_dataset(folder)) == 40


@pytest.mark.parametrize(
    ("pattern", "gone"), [("part-{}.parquet", 1), ("train-0000{}-of-00003.parquet", 2)]
)
def test_a_missing_shard_is_named_and_a_pattern_reads_the_rest(pattern, gone, tmp_path):
    folder = write_shards(tmp_path / "shards", BAGS)
    for number, file in enumerate(sorted(folder.iterdir())):
        file.unlink() if number == gone else file.rename(folder / pattern.format(number))
    with pytest.raises(InputError, match=pattern.format(gone)) as caught:
        read_dataset(folder)
    assert len(read_dataset(str(caught.value).split('"')[-2])) == 27


@pytest.mark.parametrize(
    ("numbers", "gone"), [((0, 1, 3), 2), ((1, 2, 3), 0), ((0, 1, 40), 2), ((0, 1, 2), 3)]
)
@pytest.mark.parametrize("below", ["", "site=north/"])
def test_a_spark_folder_that_lacks_a_shard_is_refused(numbers, gone, below, tmp_path):
    folder, name = tmp_path / "table.parquet", "part-{:05}-5f1c-c000.snappy.parquet".format
    files = sorted(write_shards(tmp_path / "written", BAGS).iterdir())
    (folder / below).mkdir(parents=True)
    for number, file in zip(numbers, files, strict=True):
        file.rename(folder / below / name(number))
    (folder / "_SUCCESS").touch()
    if gone > max(numbers):
        (folder / below / f".{name(gone)}.crc").touch()
    with pytest.raises(InputError, match=name(gone)) as caught:
        read_dataset(folder)
    assert len(read_dataset(str(caught.value).split('"')[-2])) == 40


def test_the_partitions_of_a_spark_folder_share_its_numbers(tmp_path):
    files = sorted(write_shards(tmp_path / "written", BAGS).iterdir())
    for number, (site, file) in enumerate(zip("aba", files, strict=True)):
        (tmp_path / f"site={site}").mkdir(exist_ok=True)
        file.rename(tmp_path / f"site={site}/part-0000{number}-5f1c.c000.snappy.parquet")
    assert len(read_dataset(tmp_path)) == 40


@pytest.mark.parametrize("form", ["{}-0.parquet", "{}/0.parquet", "split={}/0.parquet"])
def test_a_folder_of_several_splits_is_refused_with_the_name_of_one(form, tmp_path):
    for split, data in (("train", BAGS[:30]), ("test", BAGS[30:])):
        (file := tmp_path / "set" / form.format(split)).parent.mkdir(parents=True, exist_ok=True)
        write_native(file, data)
    with pytest.raises(InputError, match="several splits") as caught:
        read_dataset(tmp_path / "set")
    assert read_dataset(str(caught.value).split('"')[-2]).ids == BAGS.ids[:30]


def test_a_partition_folder_gives_the_column_that_a_keyword_names(tmp_path):
    for site, data in (("north", BAGS[:30]), ("far%20south", BAGS[30:])):
        write_shards(tmp_path / f"site={site}", data)
    assert read_dataset(tmp_path, group="site").groups == ["far south"] * 10 + ["north"] * 30


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize("is_native", [True, False])
def test_gaps_are_refused_dropped_or_filled_alike_in_all_shards(is_native, tmp_path):
    X = np.column_stack([np.arange(30) + 0.5, np.ones(30) / 2])
    X[[0, 29], 0] = np.nan
    columns = {"features": X.tolist(), "labels": [["owl"]] * 30}
    columns = columns if is_native else {"a": X[:, 0], "b": X[:, 1], "labels": ["owl"] * 30}
    table = pa.table({"id": [f"v{n}" for n in range(30)], **columns})
    assert_same(*both(tmp_path, table, gaps="drop"))
    assert_same(*both(tmp_path, table, gaps="median"))
    with pytest.raises(InputError, match=r"(?s)part-000.*part-002.*gaps.*median"):
        read_dataset(tmp_path / "shards")


def test_a_shard_that_changes_or_goes_after_the_check_is_named(tmp_path):
    data = read_dataset(folder := write_shards(tmp_path / "shards", BAGS))
    rewrite(folder / "part-000.parquet", lambda table: table[::-1])
    (folder / "part-002.parquet").unlink()
    for row, message in (
        (0, "000.parquet: this file has changed"),
        (39, "002.parquet: there is no"),
    ):
        with pytest.raises(InputError, match=message):
            data.X[row]


def test_stored_samples_are_references_that_can_be_taken_and_joined(tmp_path):
    wide = replace(BAGS, X=[np.tile(bag, 200) for bag in BAGS.X], feature_names=None)
    data = read_dataset(write_shards(tmp_path / "shards", wide))
    assert len(pickle.dumps(data)) < sum(bag.nbytes for bag in wide.X) / 50
    joined = concatenate([data[[30, 2]], wide[[5]], data[[3, 30]]])
    assert_same(joined, wide[[30, 2, 5, 3, 30]])
    assert len(joined.X.files) == 2


def test_loading_on_several_threads_leaves_the_notes_on(tmp_path):
    X = read_dataset(write_shards(tmp_path / "shards", BAGS, 20)).X
    level = logging.getLogger("raymiml.data").level
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(X.__getitem__, range(40)))) == 40
    assert logging.getLogger("raymiml.data").level == level


def test_shards_at_a_uri(strict_s3, tmp_path):
    for file in write_shards(tmp_path / "shards", BAGS).iterdir():
        strict_s3.put(f"shards/{file.name}", file.read_bytes())
    assert_same(read_dataset(strict_s3.uri("shards")), BAGS)


def put(file, table):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)
    return file


def vectors(**columns):
    """Thirty rows of two features and two labels, with further or other columns."""
    (a, b), rows = np.random.default_rng(0).normal(size=(2, 30)), np.arange(30)
    return pa.table({"a": a, "b": b, **columns, "y1": rows % 2, "y2": rows // 2 % 2})


def with_any_names(folder):
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(folder / f"{number}.parquet")
    return folder


@pytest.mark.parametrize("n_first", [2, 5000])
def test_a_model_of_bags_does_not_take_shards_for_a_file_per_bag(n_first, tmp_path):
    table = instance_table(replace(BAGS, X=[np.resize(BAGS.X[0], (n_first, 6)), *BAGS.X[1:]]))
    table = table.rename_columns(["recording", *table.column_names[1:]])
    folder = with_any_names(cut_into_shards(tmp_path, table))
    assert len(DataSection().read(str(folder), {}, Schema.of(BAGS))) == 40


def test_a_model_of_bags_asks_for_the_ids_of_instances(tmp_path):
    data = read_dataset(cut_into_shards(tmp_path, instance_table(BAGS).select(BAGS.feature_names)))
    with pytest.raises(InputError, match="--id"):
        align_features(data, Schema.of(BAGS))


@pytest.mark.filterwarnings("ignore::raymiml.core.errors.DataWarning")
@pytest.mark.parametrize("has_label_file", [False, True])
def test_dropped_vectors_leave_the_others_their_ids(has_label_file, tmp_path):
    table = vectors(a=[np.nan if n == 3 or n >= 20 else n + 0.5 for n in range(30)])
    options = {"gaps": "drop"}
    if has_label_file:
        table = table.add_column(0, "id", [[f"v{n}" for n in range(30)]])
        options["labels"] = put(tmp_path / "labels.parquet", table.drop_columns(["a", "b"]))
        table = table.drop_columns(["y1", "y2"])
    whole = both(tmp_path, table, **options)[1]
    assert_same(read_dataset(with_any_names(tmp_path / "shards"), **options), whole)


def test_a_feature_that_whole_shards_lack_is_filled_from_the_others(tmp_path):
    table = vectors(a=[100.5 + n if n < 10 else np.nan for n in range(30)])
    assert_same(*both(tmp_path, table, gaps="median"))


@pytest.mark.parametrize("name", ["test.parquet", "validation/part-0.parquet", "eval0.parquet"])
def test_a_held_out_file_among_shards_is_not_trained_on(name, tmp_path):
    put(cut_into_shards(tmp_path, vectors()) / name, vectors())
    with pytest.raises(InputError, match="several splits") as caught:
        read_dataset(tmp_path)
    assert len(read_dataset(str(caught.value).split('"')[-2])) == 30


@pytest.mark.parametrize("index", ["__null_dask_index__", "__index_level_0__"])
def test_a_row_counter_that_starts_anew_in_each_shard_is_no_column(index, tmp_path):
    data = read_dataset(cut_into_shards(tmp_path, vectors(**{index: np.arange(30) % 10})))
    assert (len(data), data.feature_names) == (30, ["a", "b"])


def test_partitions_by_bag_or_by_group_need_no_keyword(tmp_path):
    table = instance_table(BAGS)
    table = table.append_column("group", [[name[:2] for name in table["bag"].to_pylist()]])
    pq.write_to_dataset(table, tmp_path, ["group", "bag"], basename_template="part-{i}.parquet")
    data = read_dataset(tmp_path)
    assert (data.kind, len(data), len(set(data.groups))) == ("bags", 40, 10)


def test_the_checks_of_one_file_hold_for_shards(tmp_path):
    table, status = instance_table(BAGS), ["Rejected"] + ["Approved"] * 29
    row = {"bag": "lost", **dict.fromkeys(BAGS.label_names, 1)}
    table = pa.concat_tables([table, pa.Table.from_pylist([row], table.schema)])
    with pytest.raises(InputError, match=r"part-002.* has labels but no features"):
        read_dataset(cut_into_shards(tmp_path / "blank", table))
    table = vectors(id=[f"s{n}" for n in range(30)], AssignmentStatus=status)
    assert len(read_dataset(cut_into_shards(tmp_path / "s", table))) == 29


def test_a_delta_table_is_refused_since_its_files_may_hold_deleted_rows(tmp_path):
    (cut_into_shards(tmp_path, vectors()) / "_delta_log").mkdir()
    with pytest.raises(InputError, match="plain Parquet"):
        read_dataset(tmp_path)


def test_a_shard_of_empty_bags_has_the_features_of_the_others(tmp_path):
    data = replace(BAGS[:12], X=[*BAGS.X[:8], *[np.empty((0, 6))] * 4])
    assert_same(read_dataset(write_shards(tmp_path / "s", data)), data)
