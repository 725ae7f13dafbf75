import errno

import pytest

from raymiml.runs import summary
from tests.helpers import cli, refused


@pytest.mark.parametrize("names", [(), ("/tmp/ray/session/trial",)])
def test_a_missing_file_is_bad_input_only_if_it_is_the_users(names, tmp_path, monkeypatch):
    def fail(data):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", *names)

    monkeypatch.setattr(summary, "summarise", fail)
    assert "No such file" in cli("inspect", "demo:bags", status=1).stderr
    assert "absent.csv" in refused("inspect", tmp_path / "absent.csv")
