"""Choose the device that a process computes on, and say why a GPU cannot be used."""

import os
from glob import glob

import torch

# For each major version of CUDA, from NVIDIA's table of minor version compatibility.
_MIN_DRIVERS = {"11": 450, "12": 525, "13": 580}


def default_device(may_use_gpu: bool = True) -> torch.device:
    """Return the current GPU if there is one and it may be used, and else the CPU."""
    if may_use_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether a device has instructions for bfloat16. Without them it is the slower type."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_allowed and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_nvidia_gpu() -> bool:
    """Tell whether this process is shown an NVIDIA GPU, whether or not torch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A torch that was built without CUDA counts none.
    return bool(glob("/dev/nvidia[0-9]*") or torch.cuda.device_count())


def find_gpu_fault(index: int | None = None) -> str | None:
    """Run a kernel on a GPU. If that fails, return the cause and what this torch needs."""
    try:
        device = torch.device("cuda") if index is None else torch.device("cuda", index)
        torch.ones(1, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:
        if not (cuda := torch.version.cuda):
            return f"torch {torch.__version__} was built without CUDA. Install a build that has it."
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        oldest = _MIN_DRIVERS.get(cuda.partition(".")[0])
        needed = f"NVIDIA driver {oldest} or later" if oldest else "a driver for that version"
        return (
            f"{cause}. torch {torch.__version__} was built for CUDA {cuda}, which needs {needed}. "
            "Compare what nvidia-smi shows, and update the driver or install a torch that suits it."
        )
    return None
