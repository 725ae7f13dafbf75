"""Co-ASL's loop on Ray Train, as the driver sees it."""

import logging
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raymiml.cluster import capacity
from raymiml.cluster.launcher import MAX_RESTARTS, Launcher
from raymiml.cluster.resources import Resources
from raymiml.coasl.config import ProgressCallback, TrainingInputs, TrainingProgress, TrainingResult
from raymiml.core.errors import RunError
from raymiml.core.messages import counted

log = logging.getLogger(__name__)

_TIDYING_SECONDS = 30


def train_on_ray(
    lesson: TrainingInputs, resources: Resources, report: ProgressCallback, saved: bytes | None
) -> TrainingResult:
    n_workers = resources.n_workers or 1
    patience = capacity.CapacityWaiter(resources, n_workers)
    here = ray.get_runtime_context().get_node_id()
    on_loopback = all(node["NodeManagerAddress"] in ("127.0.0.1", "::1") for node in ray.nodes())
    log.info("Training with %s.", capacity.describe_workers(resources, n_workers))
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
    ended = launcher.launch.remote([stored], resources, on_loopback)
    try:
        while True:
            is_over = bool(ray.wait([ended], timeout=0)[0])
            for news in ray.get(launcher.take.remote(1)):
                if isinstance(news, TrainingResult):
                    return news
                if isinstance(news, Exception):
                    raise news
                if isinstance(news, TrainingProgress):
                    report(news)
                else:
                    if group:
                        log.info("A worker was lost. Training goes on from the last checkpoint.")
                    group = news
            if is_over:
                restarts = counted(MAX_RESTARTS, "restart")
                raise RunError(f"Training gave up after {restarts}: {ray.get(ended)}")
            patience.has_room(is_queued=not group)
    finally:
        if ray.is_initialized():
            with suppress(ray.exceptions.RayError):
                _stop(launcher, ended, group, resources)
            ray.kill(launcher)


def _stop(launcher: Any, ended: Any, group: PlacementGroup | None, resources: Resources) -> None:
    """Let the trainer end in order. Killed, it would keep its CPUs and GPUs until the job ends."""
    ray.get(launcher.stop.remote())
    for second in range(_TIDYING_SECONDS):
        news = ray.get(launcher.take.remote(0))
        groups = [group, *(item for item in news if isinstance(item, PlacementGroup))]
        is_slow = second >= 3 or not group
        for found in filter(None, [*groups, *(_pending_groups(resources) if is_slow else ())]):
            ray.util.remove_placement_group(found)
        if ray.wait([ended], timeout=1)[0]:
            return


def _pending_groups(resources: Resources) -> list[PlacementGroup]:
    """This job's that wait for such workers. If one is another trainer's, that one asks again."""
    job = ray.get_runtime_context().get_job_id()
    bundles = [capacity.worker_bundle(resources)] * (resources.n_workers or 1)
    return [
        PlacementGroup(ray.PlacementGroupID.from_hex(name))
        for name, row in ray.util.placement_group_table().items()
        if name.endswith(job)
        and row["state"] == "PENDING"
        and list(row["bundles"].values()) == bundles
    ]
