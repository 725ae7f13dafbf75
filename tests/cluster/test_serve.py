"""`raymiml serve`, and Ray Serve's own `serve run`."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from raymiml import IMIMLC
from raymiml.cluster import serve
from raymiml.core.errors import RunError
from raymiml.serving.server import wait_until_down
from tests.helpers import ROOT, cli, free_port, refused, separable_bags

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
def running(port, *command, cwd=ROOT):
    """Start a server, and afterwards end it as Ctrl-C does. None of its processes may stay."""
    process = psutil.Popen(
        [str(word) for word in command],
        cwd=cwd,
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


def begin_upload(port, is_whole):
    body = json.dumps({"samples": [BAGS.X[0].tolist()]})
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    text = f"{head}Content-Type: application/json\r\n\r\n{body if is_whole else body[:9]}"
    connection.sendall(text.encode())
    return connection


def test_clients_get_their_answers_beside_bad_stalled_and_vanishing_ones(model, tmp_path):
    port = free_port()
    command = sys.executable, "-m", "raymiml", "serve", tmp_path / "model", "--port", port
    with running(port, *command) as server, ThreadPoolExecutor(16) as pool, ExitStack() as stack:
        stalled = [stack.enter_context(begin_upload(port, False)) for _ in range(100)]
        assert request(port, "/health")[0] == 200

        def after_a_hang_up(bag):
            begin_upload(port, True).close()
            return probabilities(port, bag)

        bags = [own for bag in BAGS.X for own in (bag, bag[:, :2])]
        answers = list(pool.map(after_a_hang_up, bags))
        assert {connection.recv(12) for connection in stalled} == {b"HTTP/1.1 408"}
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


def test_a_ray_without_the_patched_function_is_refused(monkeypatch):
    monkeypatch.delattr("ray.serve._private.replica.add_port_to_grpc_server")
    with pytest.raises(RunError, match="further port on every interface"):
        serve._keep_internal_port_on_loopback()
    with pytest.raises(RunError, match="further port on every interface"):
        serve.serve_locally(None, "127.0.0.1", free_port())


def test_a_ray_that_times_out_as_it_starts_gives_one_message(model, tmp_path, monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    result = cli("serve", tmp_path / "model", "--port", free_port(), status=1)
    assert "Error: Ray did not start: The current node timed out" in result.stderr


def test_a_server_is_given_up_only_after_failing_for_longer_than_a_restart(monkeypatch):
    closed, silent, clock = ConnectionRefusedError(), TimeoutError(), [0]
    probes = iter([closed] * 10 + [None] + [silent] * 50 + [None] + [closed] * 20)
    fake_time = SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append)
    monkeypatch.setattr("raymiml.serving.server.time", fake_time)
    monkeypatch.setattr("raymiml.serving.server._probe", lambda host, port: next(probes))
    assert wait_until_down("127.0.0.1", 0) is closed
    assert len(list(probes)) == 3


def test_a_closed_port_ends_the_command_with_its_cause(model, tmp_path):
    program = (
        "import ray.serve; from raymiml.cli import main; from raymiml.serving import server;"
        "server._MAX_CLOSED_SECONDS = 0; run = server.wait_until_down;"
        "server.wait_until_down = lambda *own: ray.serve.shutdown() or run(*own); main()"
    )
    arguments = "serve", tmp_path / "model", "--port", str(free_port())
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 1
    assert "Error: The server has stopped answering" in done.stderr
    assert "Traceback" not in done.stderr
