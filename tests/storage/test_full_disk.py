"""A write that finds no room names its file, and leaves nothing behind."""

import os
import resource
import tempfile
from contextlib import contextmanager

import pyarrow as pa
import pytest

from raymiml.storage.location import Location
from raymiml.storage.tables import table_writer
from tests.helpers import cli
from tests.media import write_recordings

ROOM = 2**20
LARGE = pa.table({"text": [os.urandom(64).hex() for _ in range(ROOM // 32)]})


@contextmanager
def little_room():
    """Let no file grow past `ROOM`. The system then fails a write, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_earlier_file_stays(tmp_path):
    (file := tmp_path / "model").write_text("earlier")
    with little_room(), pytest.raises(OSError, match=f"^{file}: this file cannot be written"):
        Location.of(file).write(bytes(2 * ROOM))
    assert (os.listdir(tmp_path), file.read_text()) == (["model"], "earlier")


@pytest.mark.parametrize("name", ["large.csv", "large.parquet"])
def test_of_several_open_tables_the_one_that_failed_is_named(name, tmp_path):
    large, small = (table_writer(Location.of(tmp_path / own)) for own in (name, "small.csv"))
    with little_room(), pytest.raises(OSError, match=name), large as write, small:
        write(LARGE)
    assert not os.listdir(tmp_path)


def test_an_upload_names_the_local_folder_that_is_full(strict_s3):
    table = table_writer(Location.of(strict_s3.uri("large.csv")))
    message = f"large.csv.*through {tempfile.gettempdir()}"
    with little_room(), pytest.raises(OSError, match=message), table as write:
        write(LARGE)
    assert not strict_s3.objects()


def test_embed_names_the_shard(tmp_path):
    settings = ["encoder=test_resnet", "pretrained=false", "hop=0.125"]
    flags = [word for setting in settings for word in ("--set", f"model.{setting}")]
    listed = write_recordings(tmp_path / "clips", 32)
    with little_room():
        result = cli("embed", listed, "-o", tmp_path / "s", "--ray", "off", *flags, status=1)
    assert f"Error: {tmp_path}/s/part-00000-of-00001.parquet: this file cannot" in result.stderr
    assert not list((tmp_path / "s").glob("*part*"))
