"""The actor that runs Ray Train's `TorchTrainer`, and carries news from its workers to the driver.

Checkpoints travel this way too, so workers need no storage in common. `TorchTrainer.fit` blocks
and cannot be stopped from outside, but it ends when its placement group is removed, provided that
it does not restart the workers itself. So the restarts are made here.
"""

import os
import socket
import uuid
from collections import deque
from dataclasses import dataclass
from threading import Condition
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from raymiml.cluster import capacity
from raymiml.cluster.resources import Resources
from raymiml.cluster.train_worker import work
from raymiml.coasl.config import TrainingProgress

MAX_RESTARTS = 5
_NO_RESTARTS = ray.train.FailureConfig(controller_failure_limit=0)  # type: ignore[call-arg]


class Launcher:
    def __init__(self, saved: bytes | None) -> None:
        self._saved = saved
        self._news: deque[Any] = deque()
        self._changed = Condition()
        self._is_stopped = False

    def launch(self, lesson: list[Any], resources: Resources, on_loopback: bool) -> str:
        """Returns why training ended, which matters only if no result was posted.

        `lesson` holds an object reference, in a list so that Ray passes it on unopened.
        """
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "600")
        n_losses = 0
        while not self._is_stopped:
            try:
                self._trainer(lesson, resources, on_loopback).fit()
                break
            except ray.train.TrainingFailedError as error:
                # Waiting for a busy cluster is no loss.
                cause = getattr(error, "controller_failure", None)
                n_losses += "StartupTimeout" not in type(cause).__name__
                if n_losses > MAX_RESTARTS:
                    return str(error)
        return "the workers returned no model"

    def stop(self) -> None:
        self._is_stopped = True

    def _trainer(self, lesson: list[Any], resources: Resources, on_loopback: bool) -> TorchTrainer:
        # Ray Train keeps only its own bookkeeping here.
        folder = capacity.session_folder()
        name = uuid.uuid4().hex
        needs = capacity.worker_bundle(resources)
        launcher = ray.get_runtime_context().current_actor
        return TorchTrainer(
            work,
            train_loop_config={"lesson": lesson, "launcher": launcher, "n_cpus": needs["CPU"]},
            torch_config=_LoopbackConfig(folder=f"{folder}/{name}") if on_loopback else None,
            scaling_config=ScalingConfig(
                num_workers=resources.n_workers or 1,
                use_gpu=resources.gpus_per_worker > 0,
                resources_per_worker=needs,
            ),
            run_config=RunConfig(
                name=name,
                storage_path=folder,
                failure_config=_NO_RESTARTS,
            ),
        )

    def join(self, rank: int, group: Any) -> bytes | None:
        """A worker has started, in the placement group `group`. It gets the newest checkpoint."""
        if rank == 0:
            self.post(group)
        return self._saved

    def post(self, news: Any) -> None:
        with self._changed:
            if isinstance(news, TrainingProgress) and news.checkpoint:
                self._saved = news.checkpoint
                # A driver that falls behind needs only the newest checkpoint.
                self._news = deque(
                    old for old in self._news if not isinstance(old, TrainingProgress)
                )
            self._news.append(news)
            self._changed.notify()

    def take(self, timeout: float) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._news, timeout)
            news, self._news = list(self._news), deque()
        return news


@dataclass
class _LoopbackConfig(TorchConfig):
    """For a Ray on the loopback interface. torch's usual TCP store would listen on all of them."""

    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: _LoopbackConfig) -> None:
        meeting = f"file://{backend_config.folder}/{uuid.uuid4().hex}"
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        size = len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join_group, backend, meeting, rank, size)
                for rank in range(size)
            ]
        )


def _join_group(backend: str, meeting: str, rank: int, size: int) -> None:
    import torch.distributed as dist

    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    dist.init_process_group(backend, meeting, rank=rank, world_size=size)
