"""`Resources`: how much of a Ray cluster a fit may use."""

from dataclasses import dataclass, field
from numbers import Integral, Real

from raymiml.core.errors import InputError


@dataclass(frozen=True)
class Resources:
    """The workers that a fit may use, on the Ray that the caller has initialised.

    Parameters
    ----------
    n_workers : int or None
        How many workers run at once. None takes what the cluster has.
    cpus_per_worker : int, default=1
        The CPUs that each worker reserves. Its numerical libraries get as many threads.
    gpus_per_worker : int, default=0
        The GPUs that each worker reserves. IMIMLC uses them only to encode recordings or texts.
    wait_seconds : float, default=1200
        How long a cluster may lack the nodes for these workers before the fit gives up.

    Examples
    --------
    >>> from raymiml import Resources
    >>> Resources(4, gpus_per_worker=1)
    Resources(n_workers=4, cpus_per_worker=1, gpus_per_worker=1, wait_seconds=1200)
    """

    n_workers: int | None
    cpus_per_worker: int = 1
    gpus_per_worker: int = 0
    wait_seconds: float = field(default=1200, kw_only=True)

    def __post_init__(self) -> None:
        for name, minimum in (("n_workers", 1), ("cpus_per_worker", 1), ("gpus_per_worker", 0)):
            value = getattr(self, name)
            if name == "n_workers" and value is None:
                continue
            if not isinstance(value, Integral) or int(value) < minimum:
                raise InputError(f"{name} is {value!r}. Give a whole number of {minimum} or more.")
        if not isinstance(self.wait_seconds, Real) or not self.wait_seconds >= 0:
            raise InputError(f"wait_seconds is {self.wait_seconds!r}. Give a number of 0 or more.")
