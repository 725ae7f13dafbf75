"""Check the GPU of a process that does the work itself, without Ray's workers."""

import logging

from raymiml.cluster import gpus
from raymiml.cluster.connection import is_job_driver
from raymiml.core.errors import RunError

log = logging.getLogger(__name__)


def check_own_gpu() -> bool:
    """Tell whether this process will compute on a GPU, and warn if it leaves one unused."""
    import torch

    from raymiml.coasl.devices import find_gpu_fault, has_nvidia_gpu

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
