"""Say how long a run should take, and keep it short where there is no GPU.

Both go by the methods' fixed estimates, and never by the clock.
"""

import logging

import joblib

from raymiml.cluster.connection import connect
from raymiml.cluster.resources import Resources
from raymiml.config.job import Job
from raymiml.core.messages import counted, format_duration
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.estimators.context import FitContext
from raymiml.estimators.spec import MethodSpec

log = logging.getLogger(__name__)

_LONG_SECONDS = 30
# The same on every machine, so that a job's model does not depend on the number of cores.
_LAPTOP_CORES, _MAX_LAPTOP_SECONDS = 4, 3600


def log_estimate(
    seconds: float, spec: MethodSpec, data: LabeledData, context: FitContext, spreads: bool
) -> None:
    """Turn one core's `seconds` into this run's, and log them if they are many."""
    uses_encoder = kind_of(data).is_file or kind_of(data).has_spans
    if context.resources:
        from raymiml.cluster.capacity import max_workers

        n_workers = context.resources.n_workers or max(1, max_workers(context.resources))
        n_cores = n_workers * context.resources.cpus_per_worker if spreads or uses_encoder else 1
    else:
        n_cores = joblib.cpu_count() if uses_encoder else 1
    if seconds / n_cores < _LONG_SECONDS:
        return
    estimate = f"about {format_duration(seconds / n_cores)} on {counted(n_cores, 'core')}"
    if uses_encoder and _has_gpu(context.resources):
        log.info("Without the GPU, this would take %s.", estimate)
    else:
        may_be_cached = spec.encoding_seconds(data) > seconds / 10
        rest = ", or less if the features are cached" if may_be_cached else ""
        log.info("This should take %s%s.", estimate, rest)


def should_freeze(job: Job, data: LabeledData, n_fits: float) -> bool:
    """Tell whether fine-tuning would take a laptop too long and there is no GPU, and say so."""
    spec = job.spec
    if not (spec.trains_backbone(data) and spec.settings["pretrained"]):
        return False
    seconds = n_fits * spec.estimate_seconds(data, True) / _LAPTOP_CORES
    if seconds <= _MAX_LAPTOP_SECONDS or job.resources.gpus_per_worker:
        return False
    with connect(
        "auto" if job.ray == "local" else job.ray, start_local=False, quiet=True
    ) as on_ray:
        if _has_gpu(job.resources if on_ray else None):
            return False
    log.info(
        "There is no GPU, and fine-tuning %s would take a laptop about %s. So the backbone is "
        "frozen. To fine-tune it all the same, add --set model.freeze_backbone=false.",
        spec.settings["backbone"],
        format_duration(seconds),
    )
    return True


def _has_gpu(resources: Resources | None) -> bool:
    """Tell whether the connected Ray has a GPU or, without resources, this process."""
    if resources is not None:
        from raymiml.cluster.capacity import has_gpus

        return bool(resources.gpus_per_worker) or has_gpus()
    import torch

    return FitContext().may_use_gpu and torch.cuda.is_available()
