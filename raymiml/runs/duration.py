"""Say how long a run should take, and keep it short where there is no GPU.

Both go by the methods' fixed estimates, and never by the clock.
"""

import logging
from typing import NamedTuple

import joblib

from raymiml.cluster.connection import connect, worth_starting
from raymiml.cluster.resources import Resources
from raymiml.config.job import Job
from raymiml.core.errors import counted, format_duration
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.encoders.base import encoder_class
from raymiml.estimators.context import FitContext
from raymiml.estimators.spec import MethodSpec

log = logging.getLogger(__name__)

_LONG_SECONDS = 30
# The same on every machine, so that a job's model does not depend on the number of cores.
_LAPTOP_CORES, _MAX_LAPTOP_SECONDS = 4, 3600


class Work(NamedTuple):
    """A run's seconds on one core, and whether a local Ray would save more than its start takes.

    spreads: whether the fits can be shared among workers.
    """

    fit_seconds: float
    encoding_seconds: float
    spreads: bool
    gains_from_ray: bool


def estimate_work(
    spec: MethodSpec, parts: list[LabeledData], seconds: float, spreads: bool, start_up: float = 1
) -> Work:
    """Add the encoding of `parts` to the `seconds` that the method estimates for a run's fits.

    start_up: how many times as long as Ray itself the fits' workers take to start.
    """
    kind, encoding = kind_of(parts[0]), 0.0
    shared = seconds / start_up if spreads else 0
    if kind.encoder and not spec.trains_backbone(parts[0]):
        encoder = encoder_class(kind)
        settings = spec.encoder_settings(parts[0])
        encoding = sum(encoder.estimate_seconds(part.X, settings) for part in parts)
        shared += 0 if encoder.uses_all_cores else encoding
    gains = worth_starting(shared)
    if not (gains or spreads) and kind.is_file and spec.can_use_gpu:
        import torch

        gains = torch.cuda.device_count() > 1
    return Work(seconds, encoding, spreads, gains)


def log_estimate(work: Work, data: LabeledData, resources: Resources | None) -> None:
    """Turn one core's seconds into this run's, and log them if they are many."""
    seconds, uses_encoder = work.fit_seconds + work.encoding_seconds, kind_of(data).encoder
    if resources:
        from raymiml.cluster.capacity import max_workers

        n_workers = resources.n_workers or max(1, max_workers(resources))
        n_cores = n_workers * resources.cpus_per_worker if work.spreads or uses_encoder else 1
    else:
        n_cores = joblib.cpu_count() if uses_encoder else 1
    if seconds / n_cores < _LONG_SECONDS:
        return
    estimate = f"about {format_duration(seconds / n_cores)} on {counted(n_cores, 'core')}"
    if uses_encoder and _has_gpu(resources):
        log.info("Without the GPU, this would take %s.", estimate)
    else:
        may_be_cached = work.encoding_seconds > seconds / 10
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
    where = "auto" if job.ray == "local" else job.ray
    with connect(where, start_local=False, quiet=True) as on_ray:
        if _has_gpu(job.resources if on_ray else None):
            return False
    log.info(
        "There is no GPU, and fine-tuning %s would take a laptop about %s. So the backbone is "
        "frozen. To fine-tune it all the same, add --set model.freeze_backbone=false.",
        spec.encoder_settings(data)["encoder"],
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
