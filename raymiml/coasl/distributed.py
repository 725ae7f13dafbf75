"""Data-parallel training over plain `torch.distributed`."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class DataParallelGroup:
    """This worker's place among those of a run, and how global batches are sharded among them."""

    rank: int
    world_size: int

    @classmethod
    def current(cls) -> "DataParallelGroup":
        """Describe the default process group, or a single worker if there is none."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(0, 1)

    def shard_indices(self, indices: np.ndarray, padding: np.ndarray) -> np.ndarray:
        """Return this worker's shard of a global batch's sample indices.

        All shards have one size, and at least 2 for the sake of batch norm. Indices from `padding`
        fill the last ones up; they come after the batch's own, and get no weight in the loss.
        """
        shard_size = max(2, math.ceil(len(indices) / self.world_size))
        n_padded = shard_size * self.world_size
        padded = np.concatenate([indices, np.resize(padding[:n_padded], n_padded)])
        return padded[self.rank * shard_size :][:shard_size]

    def all_gather(self, shard: Tensor, batch_size: int) -> Tensor:
        """Concatenate all workers' shards along the last axis but one, and drop the padding."""
        if dist.is_initialized():
            shards = [torch.empty_like(shard) for _ in range(self.world_size)]
            dist.all_gather(shards, shard.contiguous())
            shard = torch.cat(shards, dim=-2)
        return shard[..., :batch_size, :]

    def shard_tensor(self, batch: Tensor, shard_size: int) -> Tensor:
        """Return this worker's shard of `batch`, padded with zeros: the inverse of `all_gather`."""
        shard = batch[..., self.rank * shard_size : (self.rank + 1) * shard_size, :]
        return nn.functional.pad(shard, (0, 0, 0, shard_size - shard.shape[-2]))

    def wrap_ddp(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Wrap `module` in DDP if there is a process group, leaving out its broadcast of buffers.

        `broadcast_buffers` does that once an epoch instead. torch 2.13 renamed DDP's option.
        """
        if not dist.is_initialized():
            return module
        ddp = nn.parallel.DistributedDataParallel
        renamed = "forward_sync_buffers" in inspect.signature(ddp).parameters
        return ddp(
            module,
            device_ids=[device] if device.type == "cuda" else None,
            gradient_as_bucket_view=True,
            **{"forward_sync_buffers" if renamed else "broadcast_buffers": False},  # type: ignore[arg-type]
        )

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give all workers rank 0's batch statistics, which are the ones that are saved."""
        if self.world_size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)
