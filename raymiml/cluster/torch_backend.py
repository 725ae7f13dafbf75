"""Start torch's process group on Ray Train's workers, once their GPUs have been checked."""

import os
import socket
import uuid
from typing import Any

import ray
import torch
from ray.train.torch import TorchConfig

from raymiml.cluster import capacity, gpus
from raymiml.core.errors import RunError


class CheckedTorchConfig(TorchConfig):
    """Ray Train's configuration for torch, with the backend below."""

    @property
    def backend_cls(self) -> Any:
        return _CheckedBackend


class _CheckedBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Checks each worker's GPU before NCCL meets it, and keeps a loopback Ray on loopback."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        if errors := [error for error in worker_group.execute(_prepare_worker) if error]:
            raise errors[0]
        if capacity.is_on_loopback():
            # torch's usual TCP store would listen on all interfaces, so they meet through a file.
            store_url = f"file://{capacity.session_dir()}-{uuid.uuid4().hex}"
            worker_group.execute(_init_process_group, store_url)
        else:
            super().on_start(worker_group, backend_config)


def _prepare_worker() -> RunError | None:
    """Return the error, since one that is raised comes back with a traceback for a message."""
    try:
        gpus.prepare_worker()
    except RunError as error:
        return error
    return None


def _init_process_group(store_url: str) -> None:
    """Join torch's process group on the loopback interface."""
    interface = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    backend = "nccl" if ray.get_gpu_ids() else "gloo"
    torch.distributed.init_process_group(backend, store_url, rank=rank, world_size=size)
