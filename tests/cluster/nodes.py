"""Nodes on this machine, started by the real `ray start`, with token authentication on."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

from tests.helpers import ROOT, free_port

MANUALS_COMMAND = re.search(r"ray job submit .*?-o \S+", (ROOT / "docs/ray.md").read_text(), re.S)[
    0
]


class Nodes:
    def __init__(self, n_head_cpus=0):
        # Short, because the path of a Unix socket may have only 107 characters.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        self.port, dashboard = free_port(), free_port()
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            # The tests read what `ray job submit` prints while it runs.
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token-for-this-test",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            "RAY_TMPDIR": str(self.folder),
            "RUNS": str(self.folder / "runs"),
        }
        self.processes = []
        ports = f"--port={self.port} --dashboard-port={dashboard}"
        self.start(f"--head {ports} --num-cpus={n_head_cpus}")

    def start(self, options):
        log = self.folder / f"node{len(self.processes)}.log"
        command = f"exec ray start --block --dashboard-agent-listen-port={free_port()} {options}"
        self.processes.append(self.shell(command, log))
        self.wait_for("--block\n", log)

    def join(self, options="--num-cpus=2"):
        # Ray will not add a node while it is told to stay on loopback.
        self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        self.start(f"--address=127.0.0.1:{self.port} --node-ip-address=127.0.0.1 {options}")

    def shell(self, command, log, cwd=ROOT):
        with log.open("w") as file:
            options = {"env": self.environment, "stdout": file, "stderr": file, "cwd": cwd}
            return subprocess.Popen(command, shell=True, **options)

    def wait_for(self, text, log):
        deadline = time.monotonic() + 180
        while text not in re.sub(r"\x1b\[\d+m", "", log.read_text()):
            assert time.monotonic() < deadline, log.read_text()
            assert all(node.poll() is None for node in self.processes), log.read_text()
            time.sleep(0.2)

    def submit(self, arguments, log, cwd=ROOT):
        return self.shell(
            MANUALS_COMMAND.partition("python")[0] + f"python -m raymiml {arguments}", log, cwd
        )

    def ask_dashboard(self, path):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        request = Request(self.environment["RAY_API_SERVER_ADDRESS"] + path, headers=headers)
        with urlopen(request, timeout=120) as response:
            return response.read().decode()

    def workers(self, title):
        """The processes of these nodes whose title starts so."""
        found = []
        for process in family(self.processes):
            with suppress(psutil.NoSuchProcess):
                found += [process] if " ".join(process.cmdline()).startswith(title) else []
        return found

    def kill_last_node(self):
        kill(family([self.processes.pop()]))

    def stop(self):
        kill(family(self.processes))
        shutil.rmtree(self.folder, ignore_errors=True)


def family(processes):
    parents = [psutil.Process(process.pid) for process in processes]
    return parents + [child for parent in parents for child in parent.children(recursive=True)]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
