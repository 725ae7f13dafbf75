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
        The GPUs that each worker reserves. IMIMLC uses them only for its encoder.
    min_workers : int, default=1
        Co-ASL starts on all its workers. If nodes leave, it goes on with at least this many.
    storage_path : str, optional
        A URI, or a folder that all nodes mount, for the checkpoints from which Co-ASL goes on when
        a worker is lost. One machine needs none, and a run uses its own folder.
    wait_seconds : float, default=1200
        How long a cluster may lack the nodes for these workers before the fit gives up.

    Examples
    --------
    >>> from raymiml import Resources
    >>> Resources(4, gpus_per_worker=1, min_workers=2).n_workers
    4
    """

    n_workers: int | None
    cpus_per_worker: int = 1
    gpus_per_worker: int = 0
    min_workers: int = field(default=1, kw_only=True)
    storage_path: str | None = field(default=None, kw_only=True)
    wait_seconds: float = field(default=1200, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("n_workers", "cpus_per_worker", "gpus_per_worker", "min_workers"):
            value, minimum = getattr(self, name), int(name != "gpus_per_worker")
            if name == "n_workers" and value is None:
                continue
            if not isinstance(value, Integral) or int(value) < minimum:
                raise InputError(f"{name} is {value!r}. Give a whole number of {minimum} or more.")
        if not isinstance(self.wait_seconds, Real) or not self.wait_seconds >= 0:
            raise InputError(f"wait_seconds is {self.wait_seconds!r}. Give a number of 0 or more.")
