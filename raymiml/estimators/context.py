"""`FitContext`: how a fit runs, as opposed to what it learns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymiml.cluster import gpus
from raymiml.cluster.connection import is_connected
from raymiml.cluster.resources import Resources
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.storage.location import Location

EpochCallback = Callable[[dict[str, Any], int], None]


@dataclass(frozen=True)
class FitContext:
    """The workers, the checkpoint folder, the precomputed work and the callbacks of a fit.

    resources: the Ray workers to use, or None for this process.
    checkpoint_dir: where a fit keeps what it needs to resume after this process has ended.
    precomputed: what `MethodSpec.precompute` has done for the same data and seed.
    callbacks: each gets an epoch's metrics and the number of epochs. It may raise to stop the fit.
    digests: the digest of each stored sample's content, by its reference, if they were checked.
    """

    resources: Resources | None = None
    checkpoint_dir: Location | None = None
    precomputed: dict[Any, Any] = field(default_factory=dict)
    callbacks: Sequence[EpochCallback] = ()
    digests: dict[str, str] = field(default_factory=dict)

    def has_checked(self, references: Sequence[str]) -> bool:
        return self.digests.keys() >= set(references)

    @property
    def executor(self) -> Executor:
        """The executor for work on CPUs: Ray tasks if there are resources, or else a loop."""
        if self.resources is None:
            return SerialExecutor()
        from raymiml.cluster.executor import RayExecutor

        return RayExecutor(self.resources)

    @property
    def torch_executor(self) -> Executor:
        """The executor for work that can use a GPU: actors if the resources have GPUs."""
        if self.resources is None or not self.resources.gpus_per_worker:
            return self.executor
        from raymiml.cluster.actor_pool import ActorPoolExecutor

        return ActorPoolExecutor(self.resources)

    @property
    def may_use_gpu(self) -> bool:
        """Whether the work that stays in this process may take a GPU."""
        return gpus.may_use_gpu(has_workers=self.resources is not None and is_connected())
