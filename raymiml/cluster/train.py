"""Co-ASL's loop on Ray Train, as the driver sees it."""

import logging
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raymiml.cluster import capacity
from raymiml.cluster.launcher import MOST_RESTARTS, Launcher
from raymiml.cluster.resources import Resources
from raymiml.coasl.plan import Lesson, Report, Reporter, Trained
from raymiml.errors import RunError, counted

log = logging.getLogger(__name__)

_TIDYING_SECONDS = 30


def train_on_ray(
    lesson: Lesson, resources: Resources, report: Reporter, saved: bytes | None
) -> Trained:
    n_workers = resources.n_workers or 1
    patience = capacity.Patience(resources, n_workers)
    here = ray.get_runtime_context().get_node_id()
    on_loopback = all(node["NodeManagerAddress"] in ("127.0.0.1", "::1") for node in ray.nodes())
    log.info("Training with %s.", capacity.wanted(resources, n_workers))
    actor = ray.remote(Launcher).options(
        num_cpus=0,
        max_concurrency=4,
        label_selector={"ray.io/node-id": here},
        # Not in the placement group of a Tune trial that may be calling.
        scheduling_strategy="DEFAULT",
    )
    launcher: Any = actor.remote(saved)
    stored = ray.put(lesson)
    group = None
    try:
        ended = launcher.launch.remote([stored], resources, on_loopback)
        while True:
            is_over = bool(ray.wait([ended], timeout=0)[0])
            for news in ray.get(launcher.take.remote(1)):
                if isinstance(news, Trained):
                    ray.wait([ended], timeout=_TIDYING_SECONDS)
                    return news
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, Report):
                    report(news)
                else:
                    if group:
                        log.info("A worker was lost. Training goes on from the last checkpoint.")
                    group = news
            if is_over:
                restarts = counted(MOST_RESTARTS, "restart")
                raise RunError(f"Training gave up, with at most {restarts}: {ray.get(ended)}")
            patience.has_room()
    finally:
        if ray.is_initialized():
            ray.kill(launcher)
            _release(group, resources)


def _release(group: PlacementGroup | None, resources: Resources) -> None:
    """A killed trainer's reservation would otherwise last for as long as this job does.

    One that the cluster is too small for has told no worker of itself, so it is looked up.
    """
    if group:
        ray.util.remove_placement_group(group)
    n_workers = resources.n_workers or 1
    if capacity.n_slots(resources) < n_workers:
        job, bundles = (
            ray.get_runtime_context().get_job_id(),
            [capacity.needs(resources)] * n_workers,
        )
        for name, row in ray.util.placement_group_table().items():
            is_ours = name.endswith(job) and list(row["bundles"].values()) == bundles
            if is_ours and row["state"] in ("PENDING", "RESCHEDULING"):
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
