import gzip
from functools import reduce

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image
from scipy import sparse

from raymiml import CoASL, load_model, read_dataset, run
from raymiml.core import limits
from raymiml.data.kinds.pictures import Pictures
from raymiml.storage.location import Location
from raymiml.storage.model_file import read_model, write_model
from tests.helpers import ROOT, separable_vectors


def past(what):
    return pytest.raises(ValueError, match=f"past the limit of [0-9,]+ {what}")


def test_small_files_that_decompress_to_much(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10**6)
    (tmp_path / "d.csv.gz").write_bytes(gzip.compress(b"0" * 10**7))
    scipy.io.savemat(tmp_path / "d.mat", {"X": np.zeros((1000, 1000))}, do_compression=True)
    pq.write_table(pa.table({"id": ["0" * 10**7]}), tmp_path / "d.parquet", compression="zstd")
    with h5py.File(tmp_path / "new.mat", "w") as file:
        file.create_dataset("X", (10**6, 10**6), float, chunks=(10, 10))
    for name in ("d.csv.gz", "d.mat", "d.parquet", "new.mat"):
        with past("bytes that it may unpack to"):
            read_dataset(tmp_path / name)


def test_small_files_that_declare_much(tmp_path):
    scipy.io.savemat(tmp_path / "d.mat", {"s": {"X": sparse.csc_array((10**9, 1000))}})
    header = "".join(f"@attribute a{n} numeric\n" for n in range(20_000))
    (tmp_path / "d.arff").write_text(f"@relation r\n{header}@data\n" + "{}\n" * 60_000)
    for name in ("d.mat", "d.arff"):
        with past("numbers"):
            read_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("a: " + "[" * 5000, "levels"),
        ("a: &a [*a]", "values"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "values",
        ),
    ],
    ids=["deep", "endless", "doubling"],
)
def test_yaml(text, what, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with past(what):
        run(tmp_path / "job.yaml", tmp_path / "run")


def test_xml(tmp_path):
    (tmp_path / "d.arff").write_text("@relation r\n@attribute a numeric\n@data\n1\n")
    (tmp_path / "d.xml").write_text("<a>" * 5000)
    with past("levels"):
        read_dataset(tmp_path / "d.arff")
    entities = "".join(f'<!ENTITY e{n + 1} "&e{n};&e{n};">' for n in range(40))
    (tmp_path / "d.xml").write_text(f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><a>&e40;</a>')
    with pytest.raises(ValueError, match="limit on input amplification"):
        read_dataset(tmp_path / "d.arff")


def test_a_pictures_pixels(tmp_path):
    (tmp_path / "big.ppm").write_bytes(b"P6 20000 20000 255 ")
    assert (
        f"limit of {2 * Image.MAX_IMAGE_PIXELS} pixels"
        in Pictures().check_loading([f"{tmp_path}/big.ppm"]).errors[0]
    )


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("coasl-bags", ["architecture", "hidden_size"], 30_000),
        ("coasl-bags", ["architecture", "hidden_size"], 10**12),
        ("coasl-pictures", ["architecture", "backbone", "name"], "vit_gigantic_patch14_224"),
        ("coasl-frozen", ["encoder", "name"], "vit_gigantic_patch14_224"),
    ],
)
def test_a_network_that_its_file_has_no_weights_for(name, path, value, tmp_path):
    header, arrays = read_model(Location.of(ROOT / f"tests/release/format-1/{name}.safetensors"))
    reduce(dict.get, path[:-1], header)[path[-1]] = value
    padding = {"network.padding": np.zeros(500_000, dtype=np.uint8)}
    write_model(Location.of(tmp_path / "model"), header, arrays | padding)
    with pytest.raises(ValueError, match="larger network than it has weights for"):
        load_model(tmp_path / "model")


def test_a_models_header(tmp_path, monkeypatch):
    file = Location.of(tmp_path / "model")
    CoASL(n_epochs=1).fit(separable_vectors()).save(file.path)
    header, arrays = read_model(file)
    header["architecture"]["hidden_size"] = 10**10
    write_model(file, header, arrays)
    with pytest.raises(ValueError, match="larger network than it has weights for"):
        load_model(file.path)
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 100)
    with past("bytes in a model's header"):
        load_model(file.path)
