"""`raymiml serve`, and Ray Serve's own `serve run`."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from raymiml import IMIMLC
from tests.helpers import ROOT, free_port, refused, separable_bags

pytestmark = pytest.mark.ray
BAGS = separable_bags(48, seed=1)


@pytest.fixture
def model(tmp_path):
    (fitted := IMIMLC("paper").fit(separable_bags())).save(tmp_path / "model")
    return fitted


def request(port, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        headers = {"Content-Type": "application/json", **headers}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def running(port, *command):
    """Start a server, and afterwards end it as Ctrl-C does. None of its processes may stay."""
    process = psutil.Popen(
        [str(word) for word in command],
        cwd=ROOT,
        stderr=subprocess.STDOUT,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        for _ in range(1200):
            assert process.poll() is None
            with suppress(OSError):
                if request(port, "/health")[0] == 200:
                    break
            time.sleep(0.2)
        yield process
    finally:
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGINT)
        alive = psutil.wait_procs(family, timeout=60)[1]
        alive = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        for each in alive:
            each.kill()
    assert not alive


def probabilities(port, bag):
    status, content = request(port, "/predict", {"samples": [bag.tolist()]})
    return (
        list(json.loads(content)["predictions"][0]["probabilities"].values())
        if status == 200
        else status
    )


def test_clients_get_their_own_answers_beside_bad_requests_on_loopback_only(model, tmp_path):
    port = free_port()
    command = sys.executable, "-m", "raymiml", "serve", tmp_path / "model", "--port", port
    with running(port, *command) as server, ThreadPoolExecutor(16) as pool:
        bags = [own for bag in BAGS.X for own in (bag, bag[:, :2])]
        answers = list(pool.map(lambda bag: probabilities(port, bag), bags))
        np.testing.assert_allclose(answers[::2], model.predict_proba(BAGS), atol=1e-5)
        assert set(answers[1::2]) == {422}
        assert (
            request(port, "/predict", {"samples": []}, **{"Content-Length": str(10**10)})[0] == 413
        )
        sockets = [s for p in (server, *server.children(True)) for s in p.net_connections()]
        hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
        assert hosts <= {"127.0.0.1", "::1"}


def test_serve_run_deploys_it_on_a_cluster(model, two_nodes, tmp_path):
    command = [Path(sys.executable).with_name("serve"), "run", "--address", two_nodes.address]
    with running(8000, *command, "raymiml.serving:app", f"model={tmp_path / 'model'}"):
        expected = model.predict_proba(BAGS[0])[0]
        np.testing.assert_allclose(probabilities(8000, BAGS.X[0]), expected, atol=1e-5)


def test_a_port_in_use_and_a_missing_model_are_refused_before_ray_starts(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "another --host or --port" in refused("serve", tmp_path / "model", "--port", port)
    assert "no such file" in refused("serve", tmp_path / "missing")
