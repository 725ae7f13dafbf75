"""`Resources`: how much of a Ray cluster a fit may use."""

from dataclasses import dataclass, field
from numbers import Integral, Real

from raymiml.core.errors import InputError


@dataclass(frozen=True)
class Resources:
    """Workers on the Ray that the caller has initialised.

    n_workers: how many work at once. None takes what the cluster has.
    wait_seconds: how long a cluster may lack the nodes for this before the fit gives up.
    """

    n_workers: int | None
    cpus_per_worker: int = 1
    gpus_per_worker: int = 0
    wait_seconds: float = field(default=1200, kw_only=True)

    def __post_init__(self) -> None:
        for name, least in (("n_workers", 1), ("cpus_per_worker", 1), ("gpus_per_worker", 0)):
            value = getattr(self, name)
            if name == "n_workers" and value is None:
                continue
            if not isinstance(value, Integral) or int(value) < least:
                raise InputError(f"{name} is {value!r}. Give a whole number of {least} or more.")
        if not isinstance(self.wait_seconds, Real) or not self.wait_seconds >= 0:
            raise InputError(f"wait_seconds is {self.wait_seconds!r}. Give a number of 0 or more.")
