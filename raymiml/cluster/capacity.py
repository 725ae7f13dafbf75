"""Whether the connected Ray has room for the workers asked for, and waiting until it has."""

import logging
import time
from dataclasses import replace

import ray

from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError
from raymiml.core.messages import counted

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 60
# With fewer samples than this on a worker, batch statistics get too noisy.
_MIN_PER_WORKER = 16
_LOADERS_PER_GPU = 8


def worker_bundle(resources: Resources) -> dict[str, int]:
    """One worker's, in Ray's terms."""
    asked = {"CPU": resources.cpus_per_worker, "GPU": resources.gpus_per_worker}
    return {kind: need for kind, need in asked.items() if need}


def max_workers(resources: Resources) -> int:
    """How many such workers the living nodes could hold, if they did nothing else."""
    return sum(
        min(
            int(node["Resources"].get(kind, 0) // need)
            for kind, need in worker_bundle(resources).items()
        )
        for node in ray.nodes()
        if node["Alive"]
    )


def with_gpu(resources: Resources) -> Resources:
    """If `n_workers` is open and the cluster has GPUs: a GPU each, and CPUs to feed it."""
    is_open = resources.n_workers is None and not resources.gpus_per_worker
    if not is_open or not ray.cluster_resources().get("GPU"):
        return resources
    resources = replace(resources, gpus_per_worker=1)
    n_gpus = max_workers(resources)
    roomier = (
        replace(resources, cpus_per_worker=n)
        for n in range(_LOADERS_PER_GPU, resources.cpus_per_worker, -1)
    )
    return next((r for r in roomier if max_workers(r) == n_gpus), resources)


def for_backbone(resources: Resources, batch_size: int) -> Resources:
    """If `n_workers` is open: a worker for each GPU that the cluster has, or else for each CPU."""
    if resources.n_workers is not None:
        return resources
    if not max_workers(resources):
        raise InputError(
            f"The cluster has {_present()} now, so there is no telling how many workers to train "
            "with. Set resources.n_workers, and resources.gpus_per_worker for GPUs."
        )
    resources = with_gpu(resources)
    n_workers = min(max_workers(resources), batch_size // _MIN_PER_WORKER)
    return replace(resources, n_workers=max(1, n_workers))


def this_node() -> str:
    """The name of a resource that only this machine has."""
    here = ray.get_runtime_context().get_node_id()
    return next(f"node:{n['NodeManagerAddress']}" for n in ray.nodes() if n["NodeID"] == here)


def is_local() -> bool:
    """Whether this process started its own Ray, which no autoscaler will add nodes to."""
    node = ray._private.worker._global_node
    return node is not None and bool(node.is_head())


def session_folder() -> str:
    """Scratch space on this node, inside Ray's own folder for logs."""
    node = ray._private.worker._global_node
    assert node is not None
    return f"{node.get_session_dir_path()}/raymiml"


def refuse_excess(resources: Resources) -> None:
    n_workers = resources.n_workers or 1
    if is_local() and max_workers(resources) < n_workers:
        raise InputError(
            f"The resources ask for {describe_workers(resources, n_workers)}, but this local "
            f"Ray has {_present()}. Ask for fewer, or run on a cluster."
        )


class CapacityWaiter:
    """Says what is awaited while the cluster is too small, and gives up after `wait_seconds`."""

    def __init__(self, resources: Resources, n_workers: int) -> None:
        self._resources, self._n_workers = resources, n_workers
        self._short_since: float | None = None
        self._said_at = -float("inf")

    def has_room(self, is_queued: bool = False) -> bool:
        """is_queued: the workers have been asked for and have not started, so others may have
        their place."""
        fits = max_workers(self._resources) >= self._n_workers
        if fits and not (is_queued and self._is_busy()):
            self._short_since = None
            return True
        now, limit = time.monotonic(), self._resources.wait_seconds
        if self._short_since is None:
            self._short_since = now
        # Workers that have only just been placed look like a busy cluster for a moment.
        if fits and now - self._short_since < _REMINDER_SECONDS:
            return False
        present = _present() + (", but other work holds them" if fits else "")
        lacking = describe_workers(self._resources, self._n_workers)
        if now - self._short_since >= limit:
            raise RunError(
                f"Gave up after waiting {limit:g} s for {lacking}. The cluster has {present}. "
                "Add nodes, ask for less, or raise resources.wait_seconds."
            )
        if now - self._said_at >= _REMINDER_SECONDS:
            self._said_at = now
            log.info("Waiting up to %g s for %s. The cluster has %s.", limit, lacking, present)
        return False

    def wait(self) -> None:
        """Until there is room. Meanwhile a task stands in line, for an autoscaler to see."""
        if not self.has_room():
            n_cpus, n_gpus = self._resources.cpus_per_worker, self._resources.gpus_per_worker
            waiting = ray.remote(num_cpus=n_cpus, num_gpus=n_gpus)(lambda: None).remote()
            while not ray.wait([waiting], timeout=1)[0]:
                self.has_room()

    def _is_busy(self) -> bool:
        free, each = ray.available_resources(), worker_bundle(self._resources)
        return any(free.get(kind, 0) < need * self._n_workers for kind, need in each.items())


def describe_workers(resources: Resources, n_workers: int) -> str:
    each = counted(resources.cpus_per_worker, "CPU")
    if resources.gpus_per_worker:
        each += f" and {counted(resources.gpus_per_worker, 'GPU')}"
    return f"{counted(n_workers, 'worker')} with {each}{' each' if n_workers > 1 else ''}"


def _present() -> str:
    total = ray.cluster_resources()
    return " and ".join(counted(int(total.get(kind, 0)), kind) for kind in ("CPU", "GPU"))
