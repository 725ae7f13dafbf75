"""Lists and folders with a file of features per bag."""

import io
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from raymiml import read_dataset
from raymiml.core import memory
from raymiml.core.errors import DataWarning, InputError
from raymiml.data.readers.bag_list import decode_bag
from tests.data.readers.helpers import follow, quietly, tags
from tests.storage.test_prefetch import requests_for

BAGS = {
    name: np.random.default_rng(size).integers(-99, 99, (size, 3)).astype("f4") / 8 + 1 / 16
    for name, size in (("a", 2), ("b", 1), ("c", 4))
}
ENDINGS = ("npy", "h5", "pt", "csv", "parquet")


def places(bag):
    return 256 * np.arange(2 * len(bag)).reshape(-1, 2)


def save(path, bag):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, bag)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["features"], file["coords"] = bag, places(bag)
    elif path.suffix == ".pt":
        torch.save({"features": torch.tensor(bag), "coords": torch.tensor(places(bag))}, path)
    else:
        frame = pd.DataFrame(places(bag), columns=["x", "y"])
        frame = frame.join(pd.DataFrame(bag).add_prefix("f"))
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path)


@pytest.fixture
def slides(write):
    def slides(*patterns, name="{}"):
        for pattern in patterns:
            for key, bag in BAGS.items():
                save(pattern.format(key), bag)
        a, b, c = map(name.format, BAGS)
        write(files={"d.csv": f"case_id,slide_id,cat,dog\nk,{a},1,0\nk,{b},0,1\nm,{c},1,1\n"})

    return slides


def assert_holds_the_bags(data):
    assert [bag.tolist() for bag in data.X] == [bag.tolist() for bag in BAGS.values()]
    assert tags(data) == ["cat", "dog", "cat dog"]


def coordinates(data, number):
    return data.origin.carried.take(data.origin.rows[number] - 1).to_pydict()


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("is_written", [False, True])
def test_each_form_gives_the_bags_and_their_coordinates(slides, ending, is_written):
    slides(f"feats/{{}}.{ending}", name=f"feats/{{}}.{ending}" if is_written else "{}")
    assert_holds_the_bags(data := quietly("d.csv"))
    assert data.origin.columns["path"] == "slide_id"
    if ending != "npy":
        assert coordinates(data[::-1], 2) == {"x": [0, 512], "y": [256, 768]}


def test_root_finds_ids_and_slide_names(slides, tmp_path_factory):
    root = tmp_path_factory.mktemp("elsewhere")
    slides(f"{root}/{{}}.h5", name="{}.svs")
    assert_holds_the_bags(quietly("d.csv", root=root))


def test_of_clams_folders_the_one_with_coordinates_is_read(slides, write):
    slides("out/h5_files/{}.h5")
    write(*(f"out/{f}" for n in BAGS for f in (f"pt_files/{n}.pt", f"masks/{n}.jpg")))
    write(*(f"out/patches/{name}.h5" for name in BAGS))
    assert_holds_the_bags(quietly("d.csv"))
    assert quietly("out").ids == list(BAGS)


def test_two_matches_are_refused_with_commands_that_work(slides, write):
    slides("resnet/{}.npy", "uni/{}.h5")
    write(*(f"thumbs/{name}.png" for name in BAGS))
    with pytest.raises(InputError, match="could be") as caught:
        read_dataset("d.csv")
    first, pictures, second = follow(caught.value)
    assert_holds_the_bags(first)
    assert_holds_the_bags(second)
    assert pictures.kind == "pictures"


def test_a_list_with_numbers_of_its_own(slides, write):
    slides("{}.npy")
    write(files={"d.csv": "file,age,cat,dog\na.npy,61,1,0\nb.npy,40,0,1\nc.npy,55,1,1"})
    assert_holds_the_bags(quietly("d.csv"))
    write(files={"d.csv": "file,age,cat,dog\na,61,1,0\nb,40,0,1\nc,55,1,1"})
    with pytest.raises(InputError, match="the samples could be") as caught:
        read_dataset("d.csv")
    files, numbers = follow(caught.value)
    assert_holds_the_bags(files)
    assert numbers.X.tolist() == [[61], [40], [55]]
    assert_holds_the_bags(quietly("d.csv", root="."))


def test_names_of_files_that_are_not_there_are_only_ids(write):
    write(files={"d.csv": "file,w1,w2,w3,labels\na.npy,1,0,1,cat\nb.npy,0,1,1,dog"})
    assert read_dataset("d.csv").feature_names == ["w1", "w2", "w3"]
    write(files={"d.csv": "file,cat,dog\na.npy,1,0\nb.npy,0,1"})
    with pytest.raises(InputError, match="Name theirs with --root"):
        read_dataset("d.csv")


def test_other_forms_of_list(slides, write):
    slides("f/{}.npy")
    write(files={"bare.csv": "a.npy,cat\nb.npy,dog\nc.npy,cat;dog", "ids.csv": "slide\na\nb\nc"})
    write(files={"tags.csv": "slide,tags\nc,cat;dog\nb,dog\na,cat"})
    lists = [["cat"], ["dog"], ["cat", "dog"]]
    pd.DataFrame({"path": [f"{n}.npy" for n in BAGS], "labels": lists}).to_parquet("n.parquet")
    assert_holds_the_bags(quietly("bare.csv"))
    assert_holds_the_bags(quietly("n.parquet"))
    assert_holds_the_bags(quietly("ids.csv", labels="tags.csv"))
    assert_holds_the_bags(quietly("f", labels="tags.csv"))


def test_all_faults_are_named_together(write):
    good = BAGS["c"]
    bags = {"ok1": good, "ok2": good, "wide": np.ones((2, 4)), "nan": good * [1, np.nan, 1]}
    for name, bag in (bags | {"inf": good * np.inf, "cube": np.ones((2, 2, 3))}).items():
        save(f"{name}.npy", bag)
    write(files={"junk.h5": "junk"})
    rows = (f"{name},1" for name in (*bags, "inf", "cube", "junk", "lost"))
    write(files={"d.csv": "slide,cat\n" + "\n".join(rows)})
    with pytest.raises(InputError, match="6 of 8 files") as caught:
        read_dataset("d.csv")
    causes = ["wide.npy: it has 4 features", "nan.npy: feature 2 of instance 1 is nan", "inf.npy"]
    causes += ["cube.npy: the features have the shape", "junk.h5: this is not", "lost: there is no"]
    for cause, line in zip(causes, str(caught.value).splitlines()[1:], strict=True):
        assert cause in line


def test_dropped_instances_take_their_coordinates_along(slides):
    slides("{}.h5")
    save("a.h5", np.array([[np.nan, 1, 1], [2, 2, 2]]))
    with pytest.warns(DataWarning, match="1 row left out"):
        data = read_dataset("d.csv", gaps="drop")
    assert (coordinates(data, 0), list(data.instance_ids[0])) == ({"x": [512], "y": [768]}, [2])


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_without_instances_is_an_empty_bag(slides, write, ending):
    slides(f"{{}}.{ending}")
    save(f"a.{ending}", np.empty((0, 3)))
    with pytest.warns(DataWarning, match="1 file without instances"):
        assert [bag.shape for bag in read_dataset("d.csv").X][::2] == [(0, 3), (4, 3)]
    write(f"b.{ending}")
    if ending in ("csv", "tsv"):
        with pytest.warns(DataWarning, match="2 files without instances"):
            read_dataset("d.csv")
    else:
        with pytest.raises(InputError, match=rf"b\.{ending}: it has no bytes"):
            read_dataset("d.csv")


def test_tables_match_by_name_and_teach_no_label(slides, write):
    slides()
    write(files={"a.csv": "u,v,cat\n1.5,2,1", "b.csv": "v,cat,u,note\n4,0,3.5,ok"})
    write(files={"c.csv": "u;v\n5,5;6"})
    data = quietly("d.csv")
    assert np.concatenate(data.X).tolist() == [[1.5, 2], [3.5, 4], [5.5, 6]]
    assert data.origin.columns["files' unused"] == ["cat", "note"]
    write(files={"c.csv": "u,w\n5,6"})
    with pytest.raises(InputError, match='lacks the columns "v"'):
        read_dataset("d.csv")


@pytest.mark.parametrize(
    "text", ["2,3,4\n5,1,9", "0,1,2\n2,3,4\n5,1,9", ",0,1,2\n0,2,3,4\n1,5,1,9"]
)
def test_a_first_row_of_numbers_is_an_instance_unless_it_counts(text):
    assert decode_bag(text.encode(), "a.csv").instances.tolist() == [[2, 3, 4], [5, 1, 9]]


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def test_narrow_floats_and_batches_of_one():
    bag = decode_bag(saved(torch.ones(1, 2, 3, dtype=torch.bfloat16)), "a.pt").instances
    assert (bag.shape, bag.dtype) == ((2, 3), np.float32)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_objects_are_not_loaded(write):
    np.save(stream := io.BytesIO(), np.array([MakesFolder()]))
    with pytest.raises(InputError, match="the type object"):
        decode_bag(stream.getvalue(), "a.npy")
    with pytest.raises(InputError, match="other objects than tensors"):
        decode_bag(saved(MakesFolder()), "a.pt")
    assert not Path("made").exists()


@pytest.mark.parametrize("form", ["external", "soft", "storage", "virtual"])
def test_hdf5_leads_to_no_other_file(write, form):
    save("other.h5", BAGS["a"])
    with h5py.File("a.h5", "w") as file:
        file["out"] = h5py.ExternalLink("other.h5", "features")
        if form == "storage":
            file.create_dataset("features", (2, 3), "f4", external=[("other.h5", 0, 24)])
        elif form == "virtual":
            layout = h5py.VirtualLayout((2, 3), "f4")
            layout[:] = h5py.VirtualSource("other.h5", "features", (2, 3))
            file.create_virtual_dataset("features", layout)
        else:
            link = file.get("out", getlink=True)
            file["features"] = h5py.SoftLink("/out") if form == "soft" else link
    with pytest.raises(InputError, match="lies in another file"):
        decode_bag(Path("a.h5").read_bytes(), "a.h5")


def test_declared_sizes_are_checked_first(slides, monkeypatch):
    shape, npy, h5 = (10**7, 10**4), io.BytesIO(), io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(npy, header)
    with h5py.File(h5, "w") as file:
        file.create_dataset("features", shape, "f4", chunks=(10, 10))
    view = saved(torch.ones(1).expand(shape))
    for name, content in ("a.npy", npy.getvalue()), ("a.h5", h5.getvalue()), ("a.pt", view):
        with pytest.raises(InputError, match="past the limit"):
            decode_bag(content, name)
    slides("{}.npy")
    monkeypatch.setattr(memory, "machine_bytes", lambda: 300)
    with pytest.raises(InputError, match="its bags take at least"):
        read_dataset("d.csv", gaps="drop")


def test_each_file_of_a_store_is_fetched_once(slides, strict_s3, tmp_path):
    slides("f/{}.h5")
    strict_s3.put_folder("slides", tmp_path)
    assert_holds_the_bags(read_dataset(strict_s3.uri("slides/d.csv")))
    assert requests_for(strict_s3, ".h5") == {"GET": 3}
