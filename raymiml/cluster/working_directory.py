"""Keep a submitted job's driver in its working directory.

Each node unpacks `ray job submit --working-dir` for itself, and first removes what is at that
path. So a node that shares the driver's temporary folder replaces the driver's directory, when the
driver connects or when the node joins.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raymiml.core.errors import RunError

# `ray job submit` sets it to the job's configuration.
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_CHECK_SECONDS = 0.05


def is_in_rays_copy(path: str) -> bool:
    """Tell whether an absolute path is inside Ray's copy of a job's working directory."""
    return "/runtime_resources/working_dir_files/" in path


@contextmanager
def working_directory_kept() -> Iterator[bool]:
    """Enter the working directory again whenever Ray has replaced it. Yield whether it is Ray's."""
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
