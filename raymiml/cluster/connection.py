"""Decide where a job runs, and start or join a Ray for as long as it takes."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import joblib

from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError, counted
from raymiml.core.process import process_state_restored, stderr_discarded
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# Starting a local Ray, and loading the libraries in its workers.
START_UP_SECONDS = 10

_LOCAL_ENVIRONMENT = {
    # Despite its name, this also keeps a Ray on Linux on the loopback interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On a busy machine, Serve would take a slow proxy for a dead one and close its port.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}
# Held by each `connect` that uses Ray.
_open_connections: list[str] = []

# `ray job submit` sets it to the job's configuration.
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_CHECK_SECONDS = 0.05


def is_connected() -> bool:
    """Tell whether Ray is initialised, without importing it."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def is_worker() -> bool:
    """Tell whether this process runs Ray's tasks or one of its actors."""
    ray = sys.modules.get("ray")
    return bool(ray and is_connected() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def is_job_driver() -> bool:
    """Tell whether `ray job submit` has started this process."""
    return JOB_VARIABLE in os.environ and not is_worker()


def is_running_on_ray() -> bool:
    """Tell whether this process is inside a `connect` that uses Ray."""
    return bool(_open_connections)


def get_result(references: Any) -> Any:
    """Call `ray.get`, and raise raymiml's own errors as they were raised in the task."""
    import ray

    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError | MemoryError):
            raise error.cause from None
        raise


def refuse_temporary(output: Location) -> None:
    """Refuse an output inside the copy of `ray job submit --working-dir`, which Ray deletes."""
    if output.is_local and is_in_rays_copy(os.path.realpath(output.path)):
        raise InputError(
            f"{output} is inside Ray's temporary copy of the working directory, which is deleted "
            "after the job. Give -o a URI such as s3://bucket/runs/first, or the absolute path of "
            "a folder that lasts."
        )


def require_usable(resources: object) -> None:
    """Raise an `InputError` unless a caller's `resources` are None, or have a Ray to run on."""
    if not isinstance(resources, Resources | None):
        raise InputError(f"resources is {resources!r}. Give a Resources, or None.")
    if resources and not is_connected():
        raise InputError(
            "resources were given, but Ray is not initialised. Call ray.init() first, or leave "
            "resources as None to run in this process."
        )


def worth_starting(shareable_seconds: float) -> bool:
    """Tell whether spreading that much one-core work over this machine pays for starting Ray."""
    return bool(shareable_seconds * (1 - 1 / joblib.cpu_count()) > START_UP_SECONDS)


@contextmanager
def connect(where: str, start_local: bool, quiet: bool = False) -> Iterator[bool]:
    """Act on `--ray auto|off|local|ADDRESS`, say what was chosen, and yield whether Ray is used.

    `start_local` is what `auto` does when there is no cluster to join. With `quiet`, staying in
    this process goes without saying.
    """
    if where == "auto" and not is_connected():
        address = os.environ.get("RAY_ADDRESS") or ("auto" if is_job_driver() else None)
        if not address and not start_local:
            if not quiet:
                log.info("Running in this process, since Ray would cost more time than it saves.")
            yield False
            return
        where = address or "local"
    if where == "off":
        if not quiet:
            log.info("Running in this process.")
        yield False
        return
    with ExitStack() as stack:
        if is_connected():
            if not is_running_on_ray():
                log.info("Running on the Ray that is already connected.")
            stack.enter_context(working_directory_kept())
        else:
            stack.enter_context(_local_ray() if where == "local" else _joined_ray(where))
        _open_connections.append(where)
        stack.callback(_open_connections.pop)
        yield True


@contextmanager
def _local_ray() -> Iterator[None]:
    """Start a Ray on this machine's loopback interface, and shut it down afterwards.

    The environment reaches only the processes that Ray starts. This one has read it on importing
    Ray, and `ray.init` turns a loopback address that it is given into the outward one. So the
    function that Ray asks for the node's address is replaced for as long as this Ray runs.
    """
    log.info("Starting a local Ray.")
    import ray

    from raymiml.cluster.capacity import is_on_loopback

    get_address = ray.util.get_node_ip_address
    ray.util.get_node_ip_address = lambda address=None: "127.0.0.1"
    try:
        with _session(_LOCAL_ENVIRONMENT, address="local", include_dashboard=False):
            if not is_on_loopback():
                raise RunError("This Ray does not stay on the loopback interface. Use --ray off.")
            yield
    finally:
        ray.util.get_node_ip_address = get_address


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    """Join the cluster at `address`, and leave it afterwards."""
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
    with working_directory_kept() as is_rays_copy, _session({}, address=address):
        if is_rays_copy:
            wait_until_unpacked()
        yield


@contextmanager
def _session(environment: dict[str, str], **options: Any) -> Iterator[None]:
    """Call `ray.init(**options)` quietly, and `ray.shutdown` afterwards, also on SIGTERM."""
    import ray

    # By default Ray repeats a task for ever if its memory monitor ends it.
    retries = "RAY_task_oom_retries"
    environment = environment | {retries: os.environ.get(retries, "4")}
    with process_state_restored(**environment), ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            with stderr_discarded():
                ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise RunError(f"Ray could not be reached: {error}") from error
        except Exception as error:  # A start that times out raises a plain Exception.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise RunError(
                f"Ray did not start: {cause}\nThe machine may be overloaded, so try again. Ray's "
                "logs are under ray/ in the temporary folder, or in RAY_TMPDIR."
            ) from error
        if threading.current_thread() is threading.main_thread():
            # Ray's own handler prints a C++ stack.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        n_cpus = int(ray.cluster_resources().get("CPU", 0))
        n_nodes = sum(node["Alive"] for node in ray.nodes())
        log.info("Ray has %s on %s.", counted(n_cpus, "CPU"), counted(n_nodes, "node"))
        yield


def is_in_rays_copy(path: str) -> bool:
    """Tell whether an absolute path is inside Ray's copy of a job's working directory."""
    return "/runtime_resources/working_dir_files/" in path


@contextmanager
def working_directory_kept() -> Iterator[bool]:
    """Enter the working directory again whenever Ray has replaced it. Yield whether it is Ray's.

    Each node unpacks `ray job submit --working-dir` for itself, and first removes what is at that
    path. So a node that shares the driver's temporary folder replaces the driver's directory, when
    the driver connects or when the node joins.
    """
    job, paths = os.environ.get(JOB_VARIABLE, ""), os.environ.get("PYTHONPATH", "")
    if '"working_dir"' in job and not is_in_rays_copy(paths):
        raise RunError("This Ray keeps a job's working directory elsewhere than Ray 2.61 does.")
    path = _current_directory()
    if path is None or not is_in_rays_copy(path):
        yield False
        return
    has_ended = threading.Event()

    def watch() -> None:
        # Ray gives no notice of it. It happens before that node's first worker starts.
        while not has_ended.wait(_CHECK_SECONDS):
            if _current_directory() is None:
                with suppress(FileNotFoundError):  # Not unpacked yet.
                    os.chdir(path)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield True
    finally:
        has_ended.set()


def wait_until_unpacked() -> None:
    """Wait until this machine's other nodes have unpacked the job, which holds modules to import.

    A node runs a job's first task only after that.
    """
    import ray

    nodes = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]}
    host = nodes.pop(ray.get_runtime_context().get_node_id())
    task = ray.remote(num_cpus=0)(lambda: None)
    calls = [
        task.options(label_selector={"ray.io/node-id": node}).remote()
        for node, its_host in nodes.items()
        if its_host == host
    ]
    # The limit is for a node that leaves meanwhile.
    ray.wait(calls, num_returns=len(calls), timeout=60)


def _current_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
