import errno
import os
import shutil
import time

import pytest

from raymiml.runs import summary
from tests.helpers import cli, refused


def test_a_command_goes_on_in_the_directory_that_ray_has_unpacked_again(tmp_path, monkeypatch):
    copy = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    summarise = summary.summarise

    def summarise_after_a_node_joins(data):
        shutil.rmtree(copy)
        time.sleep(0.2)
        copy.mkdir()
        for _ in range(100):
            if os.path.samefile(".", copy):
                break
            time.sleep(0.1)
        assert os.getcwd() == str(copy)
        return summarise(data)

    monkeypatch.setattr(summary, "summarise", summarise_after_a_node_joins)
    cli("inspect", "demo:bags")


@pytest.mark.parametrize("names", [(), ("/tmp/ray/session/trial",)])
def test_a_missing_file_is_bad_input_only_if_it_is_the_users(names, tmp_path, monkeypatch):
    def fail(data):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", *names)

    monkeypatch.setattr(summary, "summarise", fail)
    assert "No such file" in cli("inspect", "demo:bags", status=1).stderr
    assert "absent.csv" in refused("inspect", tmp_path / "absent.csv")
