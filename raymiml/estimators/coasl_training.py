"""Run one of Co-ASL's trainings, here or on Ray Train, and keep its checkpoints and progress."""

import logging
import time

from raymiml.cluster import gpus
from raymiml.coasl.config import TrainingInputs, TrainingProgress, TrainingResult
from raymiml.core import progress
from raymiml.core.errors import InputError
from raymiml.estimators.context import FitContext
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_RETRY_SECONDS = (1, 4)


def train_peers(
    context: FitContext, inputs: TrainingInputs, name: str | None = None
) -> TrainingResult:
    """Run the training loop, in this process or on Ray Train, from any checkpoint there is.

    name: of a further training in the same fit. Only the first one's epochs are the fit's history.
    """
    config, resources = inputs.config, context.resources
    n_steps = config.n_steps(len(inputs.train.Y))
    with progress.stage(name or "Training", total=n_steps, n_epochs=config.n_epochs) as training:
        callback = _CheckpointCallback(training, config.n_epochs, context, name)
        checkpoint = callback.read_checkpoint()
        if resources is not None:
            from raymiml.cluster.capacity import for_backbone
            from raymiml.cluster.train import train_on_ray

            if config.architecture.backbone:
                resources = for_backbone(resources, config.batch_size)
                if not resources.gpus_per_worker and not name:
                    log.info("The backbone trains on CPUs. For GPUs set resources.gpus_per_worker.")
            return train_on_ray(
                inputs, resources, callback, checkpoint, bool(context.checkpoint_dir)
            )

        from raymiml.coasl import loaders, loop
        from raymiml.encoders import devices

        gpus.hide_unreserved_gpus()
        own = devices.default_device(context.may_use_gpu)
        device = loaders.WorkerDevice.for_single_process(own)
        training.details["device"] = device.device.type
        return loop.train(inputs, device, callback, checkpoint, context.checkpoint_dir is not None)


class _CheckpointCallback:
    """Writes each checkpoint, moves the progress bar, and passes each epoch's metrics on.

    name: of a further training in the same fit, which has a checkpoint of its own. Its epochs are
        not passed on.
    """

    def __init__(
        self, stage: progress.Stage, n_epochs: int, context: FitContext, name: str | None = None
    ) -> None:
        self._stage, self._n_epochs, self._callbacks = stage, n_epochs, context.callbacks
        suffix = f"-{name.lower().replace(' ', '-')}" if name else ""
        self._file = context.checkpoint_dir and context.checkpoint_dir / f"checkpoint{suffix}.pt"
        self._n_epochs_seen = n_epochs if name else 0
        self._is_first_call = True

    def read_checkpoint(self) -> bytes | None:
        """Read the checkpoint of an earlier attempt at this fit, if there is one."""
        return self._file.read_bytes() if self._file and self._file.is_file() else None

    def __call__(self, update: TrainingProgress) -> None:
        if self._is_first_call and update.history and not update.checkpoint:
            log.info("Going on after epoch %d.", len(update.history))
        self._is_first_call = False
        if update.checkpoint and self._file:
            _write_checkpoint(self._file, update.checkpoint)
        # After a restart, epochs since the checkpoint come again, with the same results.
        for record in update.history[self._n_epochs_seen :]:
            details = {key: value for key, value in record.items() if key != "seconds"}
            progress.publish(progress.Stage("Epoch", self._n_epochs, 0, details, record["seconds"]))
            self._n_epochs_seen += 1
            for callback in self._callbacks:
                callback(details, self._n_epochs)
        self._stage.advance(update.step - self._stage.done)


def _write_checkpoint(file: Location, content: bytes) -> None:
    """Write a checkpoint, with retries. A failure is only reported: the fit needs no file."""
    for seconds in (0, *_RETRY_SECONDS):
        time.sleep(seconds)
        try:
            return file.write(content)
        except (OSError, InputError) as error:
            cause = str(error)
    log.warning(
        "The checkpoint could not be written in %d attempts. Training goes on, but --resume "
        "would start from the last one that was. %s",
        1 + len(_RETRY_SECONDS),
        cause,
    )
