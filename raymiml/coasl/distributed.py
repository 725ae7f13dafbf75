"""The workers of one run, over plain `torch.distributed`. Without a process group there is one."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class DataParallelGroup:
    rank: int
    size: int

    @classmethod
    def current(cls) -> "DataParallelGroup":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(0, 1)

    def share(self, rows: np.ndarray, spare: np.ndarray) -> np.ndarray:
        """This worker's slice of a global batch.

        All slices have one length, and at least 2 for the sake of batch norm. Rows from `spare`
        fill the last ones up; they come after the batch's own, and count for nothing.
        """
        length = max(2, math.ceil(len(rows) / self.size))
        padded = np.concatenate([rows, np.resize(spare[: length * self.size], length * self.size)])
        return padded[self.rank * length :][:length]

    def gather(self, local: Tensor, n_rows: int) -> Tensor:
        """The global batch, from each worker's slice of it along the last axis but one."""
        if dist.is_initialized():
            slices = [torch.empty_like(local) for _ in range(self.size)]
            dist.all_gather(slices, local.contiguous())
            local = torch.cat(slices, dim=-2)
        return local[..., :n_rows, :]

    def own(self, whole: Tensor, length: int) -> Tensor:
        """The inverse of `gather`, with zeros for the rows that only fill up."""
        part = whole[..., self.rank * length : (self.rank + 1) * length, :]
        return nn.functional.pad(part, (0, 0, 0, length - part.shape[-2]))

    def parallel(self, module: nn.Module, device: torch.device) -> nn.Module:
        """`module` under DDP, with no broadcast of buffers in each step: see `agree_on_buffers`."""
        if not dist.is_initialized():
            return module
        wrapper = nn.parallel.DistributedDataParallel
        renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters  # torch 2.13
        return wrapper(
            module,
            device_ids=[device] if device.type == "cuda" else None,
            gradient_as_bucket_view=True,
            **{"forward_sync_buffers" if renamed else "broadcast_buffers": False},  # type: ignore[arg-type]
        )

    def agree_on_buffers(self, module: nn.Module) -> None:
        """Give all workers the first one's batch statistics, which are the ones that are saved."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)
