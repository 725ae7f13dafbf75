"""Decide where a job runs, and start or join a Ray for as long as it takes."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import joblib

from raymiml.core.errors import InputError, RunError
from raymiml.core.messages import counted
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# Starting a local Ray, and loading the libraries in its workers.
START_UP_SECONDS = 10

_LOCAL_ENVIRONMENT = {
    # Despite its name, this also keeps a Ray on Linux on the loopback interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def refuse_temporary(output: Location) -> None:
    """`ray job submit --working-dir` runs a job in a copy of that folder, which Ray deletes."""
    if output.is_local and "/runtime_resources/working_dir_files/" in os.path.realpath(output.path):
        raise InputError(
            f"{output} is inside Ray's temporary copy of the working directory, which is deleted "
            "after the job. Give -o a URI such as s3://bucket/runs/first, or the absolute path of "
            "a folder that lasts."
        )


def require_connection() -> None:
    if not is_connected():
        raise InputError(
            "resources were given, but Ray is not initialised. Call ray.init() first, or leave "
            "resources as None to run in this process."
        )


def worth_starting(shareable_seconds: float) -> bool:
    """Whether spreading that much one-core work over this machine saves more than Ray costs."""
    return bool(shareable_seconds * (1 - 1 / joblib.cpu_count()) > START_UP_SECONDS)


@contextmanager
def connect(where: str, start_local: bool, quiet: bool = False) -> Iterator[bool]:
    """Act on `--ray auto|off|local|ADDRESS`, say what was chosen, and yield whether Ray is used.

    `start_local` is what `auto` does when there is no cluster to join. With `quiet`, staying in
    this process goes without saying.
    """
    if where == "auto" and not is_connected():
        joined = os.environ.get("RAY_ADDRESS") or ("auto" if in_ray_job() else None)
        if not joined and not start_local:
            if not quiet:
                log.info("Running in this process, since Ray would cost more time than it saves.")
            yield False
            return
        where = joined or "local"
    if where == "off":
        log.info("Running in this process.")
        yield False
    elif is_connected():
        log.info("Running on the Ray that is already connected.")
        yield True
    else:
        with _local_ray() if where == "local" else _joined_ray(where):
            yield True


@contextmanager
def _local_ray() -> Iterator[None]:
    log.info("Starting a local Ray.")
    from ray._private import ray_constants

    # Ray reads the loopback switch once, on import, so this process needs it set directly.
    with (
        patch.dict(os.environ, _LOCAL_ENVIRONMENT),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        _session(address="local", include_dashboard=False),
    ):
        yield


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    if address != "auto":
        host, _, port = address.rpartition(":")
        if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
            raise InputError(
                f'"{address}" is not a place to run. Give --ray auto, off, local, or the HOST:PORT '
                "of the cluster that this machine is a node of. From outside a cluster, use "
                "`ray job submit`."
            )
        try:
            # Ray itself would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise RunError(f"No Ray answers at {address} ({error}).") from error
    log.info("Joining the Ray cluster at %s.", address)
    with _session(address=address):
        yield


@contextmanager
def _session(**options: Any) -> Iterator[None]:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    may_handle = threading.current_thread() is threading.main_thread() and on_terminate is not None
    try:
        try:
            with _stderr_discarded():
                ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise RunError(f"Ray could not be reached: {error}") from error
        if may_handle:
            # Ray's own handler prints a C++ stack, and stays after a shutdown.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cpus = int(ray.cluster_resources().get("CPU", 0))
        n_nodes = sum(node["Alive"] for node in ray.nodes())
        log.info("Ray has %s on %s.", counted(cpus, "CPU"), counted(n_nodes, "node"))
        yield
    finally:
        ray.shutdown()
        if may_handle:
            signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Until Ray has a log folder, its C++ side writes to descriptor 2 at any logging level."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
