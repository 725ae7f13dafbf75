"""Measure the machine's memory, and refuse a fit that needs more."""

from contextlib import suppress
from pathlib import Path

import psutil

from raymiml.core.errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_bytes() -> int:
    """Return the physical memory, or the container's limit if that is lower."""
    n_bytes = int(psutil.virtual_memory().total)
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            n_bytes = min(n_bytes, int(Path(path).read_text()))
    return n_bytes


def gigabytes(n_bytes: float) -> str:
    """Format a number of bytes in GB."""
    return f"{n_bytes / 1e9:,.1f} GB"


def require_memory(n_bytes: float, advice: str) -> None:
    """Raise if `n_bytes` is more than the machine has. `advice` ends the message."""
    if n_bytes > machine_bytes():
        raise InputError(
            f"This fit needs about {gigabytes(n_bytes)} of memory, and this machine has "
            f"{gigabytes(machine_bytes())}. {advice}"
        )
