"""Choose the device that a process computes on."""

from typing import NamedTuple

import torch


class WorkerDevice(NamedTuple):
    """A worker's device, and the number of processes that decode pictures for it."""

    device: torch.device
    n_loader_processes: int = 0

    @classmethod
    def for_single_process(cls, device: torch.device) -> "WorkerDevice":
        """Choose the number of loader processes for a worker that has the machine to itself.

        On a CPU the network needs all cores, so pictures are decoded between steps.
        """
        return cls(device, min(8, torch.get_num_threads()) if device.type == "cuda" else 0)


def default_device(may_use_gpu: bool = True) -> torch.device:
    """Return the current GPU if there is one and it may be used, and else the CPU."""
    if may_use_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
