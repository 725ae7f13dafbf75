"""raymiml has not been run on Windows. These take away what Python lacks there."""

import ntpath
import os
from types import SimpleNamespace

from raymiml.storage import location
from raymiml.storage.location import Location
from tests.helpers import ROOT, python, read_json

_WITHOUT_POSIX = """
import os, signal, sys

# These tell Windows by its name, and so would not do without what is deleted below.
import boto3, filelock, psutil, sklearn.svm, torch

for name in (
    "chown fchmod fchown fork getegid geteuid getgid getloadavg getpgid getuid kill killpg mkfifo "
    "pread register_at_fork sched_getaffinity setsid statvfs sysconf"
).split():
    delattr(os, name)
for name in "alarm setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1".split():
    delattr(signal, name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))

import raymiml.storage.s3
from raymiml.cli import main

data, run, output = sys.argv[1:]
main(["train", data, "-o", run, "--ray", "off"], standalone_mode=False)
for _ in range(2):
    main(["predict", run, data, "-o", output, "--ray", "off"], standalone_mode=False)
"""


def test_train_and_predict_need_nothing_that_only_posix_has(bag_file, tmp_path):
    python("-c", _WITHOUT_POSIX, bag_file, tmp_path / "run", tmp_path / "found.csv", cwd=ROOT)
    assert read_json(tmp_path / "run/metrics.json")["test"]["auc_macro"] > 0.9
    assert len((tmp_path / "found.csv").read_text().splitlines()) == 121


def test_a_path_with_backslashes_has_a_name_and_a_parent(monkeypatch):
    monkeypatch.setattr(location, "os", SimpleNamespace(path=ntpath, sep="\\", fspath=os.fspath))
    file = Location.of(r"C:\data\birds\list.csv")
    assert (file.name, file.parent.path) == ("list.csv", "C:/data/birds")
    assert str(file.parent) == r"C:\data\birds"
    assert (file.parent / r"clips\a.wav").path == "C:/data/birds/clips/a.wav"
    assert (file.parent / r"D:\a.wav").path == "D:/a.wav"
    assert file.parent.parent.parent.path == "C:/"
