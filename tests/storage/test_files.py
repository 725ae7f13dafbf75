import csv
import os
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from scipy import sparse

from raymiml.storage import model_file
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table


@pytest.fixture
def target(tmp_path):
    return Location.of(tmp_path / "model")


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(target, tmp_path):
    target.write("first")

    def interrupted():
        with target.writing() as stream:
            stream.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (target.read_bytes().decode(), os.listdir(tmp_path)) == ("first", ["model"])


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
def test_a_replaced_file_keeps_its_permissions(mode, target, tmp_path):
    target.write("first")
    os.chmod(target.path, mode)
    with target.writing() as stream:
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {mode}
        stream.write(b"second")
    assert (target.read_bytes(), os.stat(target.path).st_mode & 0o777) == (b"second", mode)


def test_strided_and_scalar_arrays_survive_and_the_file_has_the_usual_mode(target, tmp_path):
    arrays = {
        "turned": np.arange(6.0).reshape(2, 3).T,
        "one": np.array(2.5),
        "none": np.empty((0, 3)),
    }
    model_file.write_model(target, {"name": "Käuzchen"}, arrays)
    header, loaded = model_file.read_model(target)
    assert header["name"] == "Käuzchen"
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    (tmp_path / "plain").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_no_changed_or_missing_byte_goes_unnoticed(target):
    model_file.write_model(target, {"names": ["owl"]}, {"weights": np.arange(4.0)})
    content = target.read_bytes()
    for position in range(len(content)):
        flipped = content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        for damaged in (flipped, content[:position]):
            target.write(damaged)
            with pytest.raises(ValueError, match="damaged"):
                model_file.read_model(target)


def test_a_newer_format_asks_for_an_upgrade(target):
    model_file.write_model(target, {"format_version": model_file.FORMAT_VERSION + 1}, {})
    with pytest.raises(ValueError, match="Upgrade raymiml"):
        model_file.read_model(target)


def test_another_programs_safetensors_file_is_refused(target):
    target.write(safetensors.numpy.save({"weight": np.ones(2)}))
    with pytest.raises(ValueError, match="not a raymiml model"):
        model_file.read_model(target)


def test_text_stays_text_in_a_csv(tmp_path):
    table = pa.table({"=id": ["@a", "-3"], "labels": [["owl", "=1+1"], ["a;b"]], "p": [-0.5, 1.0]})
    write_table(Location.of(tmp_path / "out.csv"), table)
    assert list(csv.reader((tmp_path / "out.csv").read_bytes().decode().splitlines())) == [
        ["'=id", "labels", "p"],
        ["'@a", "owl;'=1+1", "-0.5"],
        ["-3", '"a;b"', "1.0"],
    ]


class Stored(NamedTuple):
    matrices: list[sparse.csr_array]
    pair: tuple[float, bool]
    note: np.ndarray | None


def test_nested_values_come_back_from_their_arrays_and_indices_are_checked():
    matrices = [sparse.csr_array(np.eye(2, n)) for n in range(1, 12)]
    arrays = model_file.to_arrays(Stored(matrices, (0.5, True), None), "x")
    loaded = model_file.from_arrays(Stored, arrays, "x")
    assert [matrix.toarray().tolist() for matrix in loaded.matrices] == [
        matrix.toarray().tolist() for matrix in matrices
    ]
    assert loaded[1:] == ((0.5, True), None)
    with pytest.raises(ValueError, match="ind"):
        model_file.from_arrays(Stored, arrays | {"x.matrices.0.indices": np.array([7])}, "x")
