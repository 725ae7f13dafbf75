"""The Ray that the command line starts, watched from outside."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.helpers import cli, history, read_json, refused

LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def plain_environment(home):
    """The environment without the variables that keep the tests' own clusters private."""
    unset = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")
    return {k: v for k, v in os.environ.items() if k not in unset} | {"HOME": str(home)}


class Watched:
    """A command, with every process and listening address that it has been seen to have."""

    def __init__(self, *arguments, cwd):
        self.log = cwd / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "raymiml", *arguments],
                cwd=cwd,
                env=plain_environment(cwd),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.children, self.listening, self.usage_statistics = set(), set(), set()

    def watch(self, until=lambda: False):
        while self.process.poll() is None and not until():
            with suppress(psutil.Error):
                root = psutil.Process(self.process.pid)
                self.children |= set(root.children(recursive=True))
                pids = {process.pid for process in [root, *self.children]}
                sockets = [s for s in psutil.net_connections("tcp") if s.pid in pids]
                self.listening |= {s.laddr.ip for s in sockets if s.status == "LISTEN"}
                for process in root.children():
                    # A process that is ending has no environment.
                    if process.name() == "raylet" and (variables := process.environ()):
                        self.usage_statistics.add(variables.get("RAY_USAGE_STATS_ENABLED"))
            time.sleep(0.5)

    def survivors(self):
        alive = psutil.wait_procs(self.children, timeout=10)[1]
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = Watched("demo", cwd=folder)
    command.watch()
    assert command.process.returncode == 0, command.log.read_text()
    return command, folder


@pytest.mark.ray
def test_the_demo_learns_on_ray_and_its_next_command_works(demo):
    command, folder = demo
    printed = command.process.stdout.read()
    assert "commonest labels" in printed
    assert read_json(folder / "raymiml-demo/metrics.json")["test"]["f1_micro"] > 0.85
    assert any("tasks_by_node" in line for line in history(folder / "raymiml-demo"))
    assert read_json(folder / "raymiml-demo/coasl/metrics.json")["test"]["map"] > 0.85
    subprocess.run(printed.splitlines()[-1], shell=True, cwd=folder, check=True)
    assert (folder / "predictions.csv").exists()


@pytest.mark.ray
def test_it_is_private_quiet_and_gone_afterwards(demo):
    command, _ = demo
    assert command.listening
    assert command.listening <= LOOPBACK
    assert command.usage_statistics == {"0"}
    noise = ("INFO", "WARNING", "Warning", ".cc:", "pid=", "(raylet)")
    assert [
        line for line in command.log.read_text().splitlines() if any(n in line for n in noise)
    ] == []
    assert command.survivors() == []


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
@pytest.mark.ray
def test_it_is_gone_after_ctrl_c_or_a_kill(tmp_path, send, number):
    command = Watched("train", "demo:bags", "-o", "run", "--ray", "local", cwd=tmp_path)
    command.watch(until=lambda: "Fisher vectors" in command.log.read_text())
    send(command.process.pid, number)
    assert command.process.wait(60) == 128 + number
    assert command.children
    assert command.survivors() == []
    assert not any(mark in command.log.read_text() for mark in ("Traceback", "SIGTERM"))
    assert read_json(tmp_path / "run/run.json")["status"] == "interrupted"


@pytest.mark.parametrize(("key", "noun"), [("n_workers", "workers"), ("gpus_per_worker", "GPUs")])
@pytest.mark.ray
def test_more_than_it_has_is_refused_before_a_run_is_made(key, noun, bag_file, tmp_path):
    message = refused("train", bag_file, "-o", tmp_path / "run", "--set", f"resources.{key}=999")
    assert f"999 {noun}" in message
    assert not (tmp_path / "run").exists()


PROGRAM = """
import os, psutil, ray
from raymiml.cluster import capacity
from raymiml.cluster.connection import connect

# Stands for the outward address, which a machine without a network lacks.
ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.2"
before = dict(os.environ)
with connect("local", start_local=True):
    assert capacity.is_local()
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [s for process in family for s in process.net_connections("tcp")]
    print(*{s.laddr.ip for s in sockets if s.status == "LISTEN"})
assert dict(os.environ) == before
assert ray.util.get_node_ip_address() == "127.0.0.2"
"""


@pytest.mark.ray
def test_a_program_that_imported_ray_first_gets_loopback_and_keeps_its_environment(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    printed = subprocess.check_output(command, env=plain_environment(tmp_path), text=True)
    assert printed.split()
    assert set(printed.split()) <= LOOPBACK


def test_an_address_where_nothing_listens_is_named(bag_file, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = cli("train", bag_file, "-o", tmp_path / "run", "--ray", address, status=1)
    assert f"No Ray answers at {address}" in result.stderr
    assert "HOST:PORT" in refused("train", bag_file, "-o", tmp_path / "run", "--ray", "locl")
