"""`FitContext`: how a fit runs, as opposed to what it learns."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymiml.cluster import gpus
from raymiml.cluster.connection import is_connected, is_job_driver
from raymiml.cluster.resources import Resources
from raymiml.core.errors import RunError
from raymiml.core.executor import Executor, SerialExecutor
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.feature_cache import cache_limit
from raymiml.imimlc.paths import Precomputed
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# In a fit's checkpoint folder, that of its run of Ray Train.
TRAIN_FOLDER = "raymiml-coasl"

EpochCallback = Callable[[dict[str, Any], int], None]


@dataclass(frozen=True)
class FitContext:
    """The workers, the checkpoint folder, the callbacks, and the work that a run's fits share.

    resources: the Ray workers to use, or None for this process.
    checkpoint_dir: where a fit keeps what it needs to resume after this process has ended.
    callbacks: each gets an epoch's metrics and the number of epochs. It may raise to stop the fit.
    digests: the digest of each stored sample's content, by its reference, if they were checked.
    encoders: those that have been opened, by their settings.
    encoded: by an encoder's key, each sample that it has encoded. A sweep's trials so get them
        also on nodes that do not share the cache on disk.
    cache_bytes: the limit of the cache on disk, wherever the work runs. With 0 it is not used.
    precomputed: what IMIMLC has done for the same data and seed, by the settings behind it.
    corrected: the corrected marks of the training and validation data, by what they depend on.
    """

    resources: Resources | None = None
    checkpoint_dir: Location | None = None
    precomputed: dict[str, Precomputed] = field(default_factory=dict)
    callbacks: Sequence[EpochCallback] = ()
    digests: dict[str, str] = field(default_factory=dict)
    encoders: dict[str, Encoder] = field(default_factory=dict)
    encoded: dict[str, dict[Any, Encoded]] = field(default_factory=dict)
    cache_bytes: int = field(default_factory=cache_limit)
    corrected: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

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
        from raymiml.cluster.gpu_pool import GpuExecutor

        return GpuExecutor(self.resources)

    @property
    def may_use_gpu(self) -> bool:
        """Whether the work that stays in this process may take a GPU."""
        return gpus.may_use_gpu(has_workers=self.resources is not None and is_connected())


def check_own_gpu() -> bool:
    """Tell whether this process will compute on a GPU, and warn if it leaves one unused."""
    import torch

    from raymiml.encoders.devices import find_gpu_fault, has_nvidia_gpu

    if not gpus.may_use_gpu(has_workers=False):
        if is_job_driver() and has_nvidia_gpu():
            log.warning(
                "This runs on the CPU, since the job has reserved no GPU for its driver. Give "
                "`ray job submit` the option --entrypoint-num-gpus 1."
            )
        return False
    is_available = torch.cuda.is_available()
    if (is_available or has_nvidia_gpu()) and (fault := find_gpu_fault()):
        if is_available:
            raise RunError(
                f"torch cannot use this machine's GPU: {fault} To use the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing."
            )
        log.warning("This runs on the CPU, since torch cannot use this machine's GPU: %s", fault)
    return is_available
