"""Inspect the connected Ray: how many workers fit on it, and wait until enough do."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache

import psutil
import ray

from raymiml.cluster import gpus
from raymiml.cluster.connection import is_worker
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError, counted

log = logging.getLogger(__name__)

_BUSY_SECONDS, _REMINDER_SECONDS = 10, 60
# With fewer samples than this on a worker, batch statistics get too noisy.
_MIN_SAMPLES_PER_WORKER = 16


def worker_bundle(resources: Resources) -> dict[str, int]:
    """Return the resources of one worker as a placement group's bundle."""
    asked = {"CPU": resources.cpus_per_worker, "GPU": resources.gpus_per_worker}
    return {kind: need for kind, need in asked.items() if need}


def max_workers(resources: Resources) -> int:
    """Count the workers that the living nodes could hold, if they did nothing else."""
    bundle, nodes = worker_bundle(resources), [n["Resources"] for n in ray.nodes() if n["Alive"]]
    return sum(min(int(node.get(k, 0) // need) for k, need in bundle.items()) for node in nodes)


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def with_gpu(resources: Resources) -> Resources:
    """Give each worker a GPU and CPUs to load its data, if `n_workers` is open and GPUs exist."""
    is_open = resources.n_workers is None and not resources.gpus_per_worker
    if not is_open or not has_gpus():
        return resources
    resources = replace(resources, gpus_per_worker=1)
    n_gpus = max_workers(resources)
    shares = range(int(ray.cluster_resources().get("CPU", 0)) // max(1, n_gpus), 0, -1)
    with_more_cpus = (
        replace(resources, cpus_per_worker=n) for n in shares if n > resources.cpus_per_worker
    )
    return next((r for r in with_more_cpus if max_workers(r) == n_gpus), resources)


def for_backbone(resources: Resources, batch_size: int) -> Resources:
    """Set an open `n_workers` for training a backbone: one per GPU, or else one per CPU."""
    if resources.n_workers is not None:
        return resources
    if resources.gpus_per_worker:
        wait_for_nodes(resources)
    if not max_workers(resources):
        raise InputError(
            f"The cluster has {_describe_cluster()} now, so there is no telling how many workers "
            "to train with. Set resources.n_workers, and resources.gpus_per_worker for GPUs."
        )
    resources = with_gpu(resources)
    n_workers = min(max_workers(resources), batch_size // _MIN_SAMPLES_PER_WORKER)
    return replace(resources, n_workers=max(1, n_workers))


def is_local() -> bool:
    """Tell whether this process started its own Ray, which no autoscaler will add nodes to."""
    return _is_childs_address(ray.get_runtime_context().gcs_address) and len(ray.nodes()) == 1


@cache
def _is_childs_address(address: str) -> bool:
    ports = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            ports |= {own.laddr.port for own in child.net_connections() if own.status == "LISTEN"}
    return int(address.rpartition(":")[2]) in ports


def is_on_loopback() -> bool:
    """Tell whether every node listens on the loopback interface, and so is on this machine."""
    return all(node["NodeManagerAddress"] in ("127.0.0.1", "::1") for node in ray.nodes())


def session_dir(name: str = "raymiml") -> str:
    """Return a folder of this node's Ray session: by default, for Train's and Tune's records."""
    context = ray.get_runtime_context()
    return f"{context.get_temp_dir()}/{context.get_session_name()}/{name}"


def refuse_excess(resources: Resources) -> None:
    """Raise an `InputError` if a local Ray is asked for more workers than it can hold."""
    n_workers = resources.n_workers or 1
    if is_local() and max_workers(resources) < n_workers:
        raise InputError(
            f"The resources ask for {describe_workers(resources, n_workers)}, but this local "
            f"Ray has {_describe_cluster()}. Ask for fewer, or run on a cluster."
        )


class CapacityWaiter:
    """Logs what is awaited while the cluster is too small, and gives up after `wait_seconds`."""

    def __init__(self, resources: Resources, n_workers: int) -> None:
        self._resources, self._n_workers = resources, n_workers
        # Whether the nodes are there, and since when the workers have been held up in that state.
        self._held_up: tuple[bool, float] | None = None
        self._logged_at = -float("inf")

    def has_room(self, is_queued: bool = False) -> bool:
        """Tell whether the workers fit. Raise a `RunError` once they have not for `wait_seconds`.

        `is_queued` says that they have been asked for and have not started, so other work may
        hold their resources.
        """
        fits = max_workers(self._resources) >= self._n_workers
        if fits and not (is_queued and self._is_busy()):
            self._held_up = None
            return True
        now, limit = time.monotonic(), self._resources.wait_seconds
        if self._held_up is None or self._held_up[0] != fits:
            self._held_up = fits, now
        waited = now - self._held_up[1]
        # Workers just placed, and a node that has just joined, look like a busy cluster at first.
        if fits and waited < _BUSY_SECONDS:
            return False
        present = _describe_cluster() + (", but other work holds them" if fits else "")
        lacking = describe_workers(self._resources, self._n_workers)
        if waited >= limit:
            raise RunError(
                f"Gave up after waiting {limit:g} s for {lacking}. The cluster has {present}. "
                "Add nodes, ask for less, or raise resources.wait_seconds."
            )
        if now - self._logged_at >= _REMINDER_SECONDS:
            self._logged_at = now
            note = "Waiting for %s, for %.0f s of at most %g. The cluster has %s."
            log.info(note, lacking, waited, limit, present)
        return False

    def _is_busy(self) -> bool:
        """Tell whether too few resources are free for the workers."""
        free, bundle = ray.available_resources(), worker_bundle(self._resources)
        return any(free.get(kind, 0) < need * self._n_workers for kind, need in bundle.items())


def wait_for_room(resources: Resources, n_workers: int, check_gpus: bool = False) -> None:
    """Block until these workers could start. Meanwhile an autoscaler sees their request."""
    group = ray.util.placement_group([dict(worker_bundle(resources))] * n_workers)
    try:
        waiter = CapacityWaiter(resources, n_workers)
        while not group.wait(1):
            # A sweep's trial queues behind the other trials, however long they take.
            waiter.has_room(is_queued=not is_worker())
        if check_gpus:
            gpus.check_group(group, resources.gpus_per_worker)
    finally:
        if ray.is_initialized():
            ray.util.remove_placement_group(group)


def wait_for_nodes(resources: Resources) -> None:
    """Block until a node is there that could hold one worker."""
    if not max_workers(resources):
        wait_for_room(resources, 1)


def describe_workers(resources: Resources, n_workers: int) -> str:
    """Describe the workers in words, such as "2 workers with 1 CPU each"."""
    each = counted(resources.cpus_per_worker, "CPU")
    if resources.gpus_per_worker:
        each += f" and {counted(resources.gpus_per_worker, 'GPU')}"
    return f"{counted(n_workers, 'worker')} with {each}{' each' if n_workers > 1 else ''}"


def _describe_cluster() -> str:
    """Describe the cluster's resources in words, such as "8 CPUs and 0 GPUs"."""
    total = ray.cluster_resources()
    return " and ".join(counted(int(total.get(kind, 0)), kind) for kind in ("CPU", "GPU"))
