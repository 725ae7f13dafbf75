"""Co-ASL's loop on Ray Train, as the driver sees it."""

import logging
from dataclasses import replace
from typing import Any

import ray

from raymiml.cluster import capacity
from raymiml.cluster.launcher import MOST_RESTARTS, Launcher
from raymiml.cluster.resources import Resources
from raymiml.coasl.plan import Lesson, Report, Reporter, Trained
from raymiml.errors import RunError, counted

log = logging.getLogger(__name__)

# With fewer samples than this on a worker, batch statistics get too noisy.
_LEAST_PER_WORKER = 16
_LOADERS_PER_GPU = 8


def for_pictures(resources: Resources, batch_size: int) -> Resources:
    """If `n_workers` is open: a worker for each GPU that the cluster has, or else for each CPU."""
    if resources.n_workers is not None:
        return resources
    total = ray.cluster_resources()
    if total.get("GPU") and not resources.gpus_per_worker:
        resources = replace(resources, gpus_per_worker=1)
        n_slots = capacity.n_slots(resources)
        roomier = (
            replace(resources, cpus_per_worker=n)
            for n in range(_LOADERS_PER_GPU, resources.cpus_per_worker, -1)
        )
        resources = next((r for r in roomier if capacity.n_slots(r) == n_slots), resources)
    n_workers = min(capacity.n_slots(resources), batch_size // _LEAST_PER_WORKER)
    return replace(resources, n_workers=max(1, n_workers))


def train_on_ray(
    lesson: Lesson, resources: Resources, report: Reporter, saved: bytes | None
) -> Trained:
    n_workers = resources.n_workers or 1
    patience = capacity.Patience(resources, n_workers)
    here = ray.get_runtime_context().get_node_id()
    on_loopback = all(node["NodeManagerAddress"] in ("127.0.0.1", "::1") for node in ray.nodes())
    log.info("Training with %s.", capacity.wanted(resources, n_workers))
    actor = ray.remote(Launcher).options(
        num_cpus=0, max_concurrency=4, label_selector={"ray.io/node-id": here}
    )
    launcher: Any = actor.remote(saved)
    stored = ray.put(lesson)
    n_starts = 0
    try:
        ended = launcher.launch.remote([stored], resources, on_loopback)
        while True:
            is_over = bool(ray.wait([ended], timeout=0)[0])
            for news in ray.get(launcher.take.remote(1)):
                if isinstance(news, Trained):
                    return news
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, Report):
                    report(news)
                elif (n_starts := n_starts + 1) > 1:
                    log.info("A worker was lost. Training goes on from the last checkpoint.")
            if is_over:
                restarts = counted(MOST_RESTARTS, "restart")
                raise RunError(f"Training gave up, with at most {restarts}: {ray.get(ended)}")
            patience.has_room()
    finally:
        if ray.is_initialized():
            ray.kill(launcher)
