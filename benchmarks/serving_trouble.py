"""`raymiml serve` among bad, stalled and vanishing clients, and with inputs that cost much.

`raymiml predict` gets the same files, with at most 2 GB of data. Linux only.
"""

import base64
import http.client
import json
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from benchmarks import costly_inputs, output
from benchmarks.costly_inputs import bag_request, blank_png, noise, picture
from raymiml import IMIMLC, CoASL

PORT, CAP_BYTES = 8124, 2 * 10**9
JSON, FILE = "application/json", "application/octet-stream"


def ask(body: bytes | None, content_type: str = FILE) -> tuple[int, Any, float]:
    """Send a request, or ask for /health. Give the status, the answer and the seconds."""
    started = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", PORT, timeout=600)) as connection:
        route = ("POST", "/predict") if body else ("GET", "/health")
        connection.request(*route, body, {"Content-Type": content_type})
        response = connection.getresponse()
        return response.status, json.load(response), time.perf_counter() - started


def begin_upload(body: bytes, n_sent: int) -> socket.socket:
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: {FILE}\r\n"
    connection = socket.create_connection(("127.0.0.1", PORT))
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:n_sent])
    return connection


@contextmanager
def serving(model: Path) -> Iterator[psutil.Process]:
    """Run a server, and yield its replica."""
    server = psutil.Popen([sys.executable, "-m", "raymiml", "serve", model, "--port", str(PORT)])
    try:
        while True:
            if server.poll() is not None:
                raise click.ClickException("The server did not start.")
            with suppress(OSError, ValueError):
                ask(None)
                break
            time.sleep(0.5)
        yield next(p for p in server.children(True) if "ServeReplica" in " ".join(p.cmdline()))
    finally:
        with suppress(psutil.NoSuchProcess):
            server.terminate()
        server.wait()


@contextmanager
def repeating(action: Callable[[], Any]) -> Iterator[list[Any]]:
    """Repeat an action on a thread during the block, and list its results."""
    results, has_ended = [], threading.Event()

    def repeat() -> None:
        results.append(action())
        while not has_ended.wait(0.1):
            results.append(action())

    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(repeat)
        try:
            yield results
        finally:
            has_ended.set()
        repeated.result()


def slowest(replies: list[tuple[int, Any, float]]) -> str:
    statuses = Counter(status for status, _, _ in replies)
    counts = ", ".join(f"{n} of {status}" for status, n in sorted(statuses.items()))
    return f"{max(seconds for _, _, seconds in replies):.2f} s ({counts})"


def among_trouble(model: Any, folder: Path) -> None:
    """Send 1 s clips from four clients, beside each kind of trouble and then beside all."""
    clips, files = [noise(1, seed=seed) for seed in range(40)], []
    for number, clip in enumerate(clips):
        files.append(folder / f"good{number}.wav")
        files[-1].write_bytes(clip)
    expected, long = model.predict_proba(files), noise(120)
    # Its header is in order, so it fails only within a batch.
    with_nan = bytearray(noise(1)[:44] + b"\xff" * 44_100)
    with_nan[20], with_nan[32], with_nan[34] = 3, 4, 32

    def vanish() -> None:
        with begin_upload(clips[0], len(clips[0])), begin_upload(clips[0], 1000):
            time.sleep(0.02)

    def start_trouble(name: str, stack: ExitStack) -> None:
        if name == "bad files":
            stack.enter_context(repeating(lambda: [ask(bytes(with_nan)), ask(b"no sound")]))
        elif name == "200 stalled uploads":
            # The first 64 come at once, and the others at 50 a second.
            for number in range(200):
                stack.enter_context(begin_upload(clips[0], 1000))
                time.sleep(0.02 if number >= 64 else 0)
        elif name == "vanishing clients":
            stack.enter_context(repeating(vanish))
        else:
            for _ in range(3):
                stack.enter_context(repeating(lambda: ask(long)))
            time.sleep(1)

    troubles = ["bad files", "200 stalled uploads", "vanishing clients", "3 clients of 120 s clips"]
    ask(clips[0])
    output.print_header(["Beside", "Slowest 1 s clip", "Largest difference", "Slowest /health"])
    for title, names in {"nothing": [], **{n: [n] for n in troubles}, "all": troubles}.items():
        with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
            health = stack.enter_context(repeating(lambda: ask(None)))
            for name in names:
                start_trouble(name, stack)
            replies = list(pool.map(ask, clips))
        found = [list(own["predictions"][0]["probabilities"].values()) for _, own, _ in replies]
        difference = f"{abs(found - expected).max():.0e}"
        output.print_row([title, slowest(replies), difference, slowest(health)])
    print()


def peak_of(process: psutil.Process) -> str:
    """Give a process's peak of memory since the last call."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return f"{int(found[1]) * 1024 / 1e6:,.0f} MB" if found else ""


def predict_capped(model: Path, name: str, content: bytes) -> str:
    """Run `raymiml predict` on one file, and give its status and seconds, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "new").mkdir()
        (Path(folder) / "new" / name).write_bytes(content)
        command = [sys.executable, "-m", "raymiml", "predict", str(model), f"{folder}/new"]
        started = time.perf_counter()
        done = subprocess.run(
            [*command, "-o", f"{folder}/found.csv", "--ray", "off"],
            capture_output=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
        )
    return f"status {done.returncode} in {time.perf_counter() - started:.1f} s"


def print_costs(model: Path, replica: psutil.Process, inputs: costly_inputs.Inputs) -> None:
    """An input whose name has no file's ending is a JSON request."""
    output.print_header(["Input", "Bytes", "Reply", "Slowest /health", "Replica's peak", "predict"])
    for name, build in inputs.items():
        content, is_file = build(), bool(Path(name).suffix)
        peak_of(replica)
        with repeating(lambda: ask(None)) as health:
            status, _, seconds = ask(content, FILE if is_file else JSON)
        cells = f"{status} in {seconds:.2f} s", slowest(health).partition(" (")[0], peak_of(replica)
        predicted = predict_capped(model, name, content) if is_file else ""
        output.print_row([name, f"{len(content):,}", *cells, predicted])
    print()


def fit(kind: str, folder: Path) -> Any:
    """Fit a model with the default networks' sizes. What it learns does not matter."""
    rng = np.random.default_rng(0)
    Y = rng.random((40, 3)) < 0.5
    if kind == "bags":
        return IMIMLC(random_state=0).fit(list(rng.normal(size=(40, 5, 4))), Y)
    if kind == "pictures":
        pixels = rng.integers(255, size=(40, 32, 32, 3), dtype=np.uint8)
        settings: Any = {"pretrained": False, "n_epochs": 1, "blend": False}
        return CoASL(backbone="resnet18", image_size=64, **settings).fit(list(pixels), Y)
    files = [folder / f"{number}.wav" for number in range(40)]
    for seed, file in enumerate(files):
        file.write_bytes(noise(1.5, seed=100 + seed))
    return IMIMLC("paper", pretrained=False, random_state=0).fit(files, Y)


def files_request(content: bytes, n_files: int) -> bytes:
    return json.dumps({"samples": [base64.b64encode(content).decode()] * n_files}).encode()


INPUTS: dict[str, costly_inputs.Inputs] = {
    "recordings": {"an ordinary second.wav": lambda: noise(1), **costly_inputs.RECORDINGS},
    "pictures": {
        "an ordinary photo.jpg": lambda: picture(2000, "JPEG"),
        **costly_inputs.PICTURES,
        "1,000 PNGs of 13,000 x 13,000": lambda: files_request(blank_png(13_000), 1000),
        "1,000 PNGs of 5,000 x 5,000": lambda: files_request(blank_png(5000), 1000),
    },
    "bags": {
        "a bag of 3 million instances": lambda: bag_request(3_000_000),
        "a bag of 250,000 instances": lambda: bag_request(250_000),
        "10 million empty bags": lambda: b'{"samples":[' + b"[]," * 10**7 + b"[]]}",
        "a bag of 5 million bare numbers": lambda: bag_request(4_999_000, b"1.5"),
    },
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["clients", *INPUTS]))
def main(parts: tuple[str, ...]) -> None:
    output.print_machine("ray")
    for part in parts or ["clients", *INPUTS]:
        kind = "recordings" if part == "clients" else part
        with tempfile.TemporaryDirectory() as name:
            (model := fit(kind, folder := Path(name))).save(folder / "model")
            with serving(folder / "model") as replica:
                if part == "clients":
                    among_trouble(model, folder)
                else:
                    print_costs(folder / "model", replica, INPUTS[part])


if __name__ == "__main__":
    main()
