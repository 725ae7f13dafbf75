"""The mock refuses what S3 refuses, as seen by Arrow's own client."""

import pytest
from pyarrow import fs


def test_the_policy_and_the_signature_are_checked(strict_s3, monkeypatch):
    store, folder = fs.FileSystem.from_uri(strict_s3.uri("data"))
    with store.open_output_stream(f"{folder}/a b+%20?#é") as stream:
        stream.write(b"owl")
    assert strict_s3.objects() == {"data/a b+%20?#é": b"owl"}
    assert [info.size for info in store.get_file_info(fs.FileSelector(folder))] == [3]
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        store.create_dir(folder)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        store.get_file_info(fs.FileSelector(strict_s3.bucket))
    with pytest.raises(OSError, match="SIGNATURE_DOES_NOT_MATCH"):
        store.open_output_stream(f"{folder}/../b")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    store, _ = fs.FileSystem.from_uri(strict_s3.uri("data"))
    with pytest.raises(OSError, match="SIGNATURE_DOES_NOT_MATCH"):
        store.get_file_info(fs.FileSelector(folder))
