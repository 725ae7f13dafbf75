"""`raymiml serve` under 16 clients on loopback, beside `predict` on the same model and bags."""

import http.client
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from benchmarks import output
from raymiml import IMIMLC, read_dataset

N_CLIENTS = 16


def ask(port: int, bodies: list[str]) -> list[list[float]]:
    """Send the bodies over one connection, and give the probabilities of all their samples."""
    found = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
            answers = json.load(connection.getresponse())["predictions"]
            found += [list(answer["probabilities"].values()) for answer in answers]
    return found


def memory_of(server: psutil.Process) -> int:
    return sum(p.memory_full_info().pss for p in (server, *server.children(recursive=True)))


@contextmanager
def started_server(arguments: list[Any], port: int) -> Iterator[psutil.Process]:
    server = psutil.Popen([sys.executable, *arguments])
    try:
        while server.poll() is None:
            with suppress(OSError, ValueError):
                ask(port, [json.dumps({"samples": [[]]})])
                break
            time.sleep(0.5)
        yield server
    finally:
        server.terminate()
        server.wait()


def requests_of(size: int, bags: list[np.ndarray], port: int) -> tuple[float, np.ndarray]:
    """Send all bags, so many in a request. Give the bags a second, and their probabilities."""
    bodies = [
        [json.dumps({"samples": [bags[n].tolist() for n in rows]}) for rows in own]
        for own in np.arange(len(bags)).reshape(N_CLIENTS, -1, size)
    ]
    started = time.perf_counter()
    with ThreadPoolExecutor(N_CLIENTS) as pool:
        found = np.concatenate(list(pool.map(partial(ask, port), bodies)))
    return len(bags) / (time.perf_counter() - started), found


@click.command(help=__doc__)
@click.option("--port", default=8123, show_default=True)
def main(port: int) -> None:
    data = read_dataset("demo:bags")
    model = IMIMLC(random_state=0).fit(data[:500])
    output.print_machine("ray")
    output.print_header(["Way", "Bags a second", "Largest difference", "Server's memory"])
    started = time.perf_counter()
    expected = model.predict_proba(data)
    output.print_row(
        ["Python, all at once", f"{len(data) / (time.perf_counter() - started):,.0f}", "", ""]
    )
    started = time.perf_counter()
    for bag in data.X:
        model.predict_proba([bag])
    output.print_row(
        ["Python, a bag a call", f"{len(data) / (time.perf_counter() - started):,.0f}", "", ""]
    )

    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder) / "model")
        with started_server(["-m", "raymiml", "serve", file, "--port", str(port)], port) as server:
            for size in (1, 1, 1, 25):
                rate, found = requests_of(size, data.X, port)
                cells = f"{abs(found - expected).max():.0e}", f"{memory_of(server) / 1e6:,.0f} MB"
                output.print_row(
                    [f"{len(data) // size:,} requests of {size}", f"{rate:,.0f}", *cells]
                )
    with started_server(["-m", "benchmarks.empty_route", str(port + 1)], port + 1):
        for _ in range(3):
            output.print_row(
                ["An empty route", f"{requests_of(1, data.X, port + 1)[0]:,.0f}", "", ""]
            )


if __name__ == "__main__":
    main()
