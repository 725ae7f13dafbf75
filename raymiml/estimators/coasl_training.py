"""Run Co-ASL's trainings, here or on Ray Train, and keep their checkpoints and progress."""

import logging
import time
from contextlib import ExitStack

import joblib

from raymiml.cluster import gpus
from raymiml.coasl.config import Recipe, Update
from raymiml.coasl.loaders import WorkerDevice
from raymiml.coasl.loop import FIRST_TRAINING
from raymiml.coasl.recipe import Trained, checkpoint_name, train_recipe
from raymiml.core import progress
from raymiml.core.errors import InputError
from raymiml.encoders.devices import default_device
from raymiml.estimators.context import TRAIN_FOLDER, FitContext
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_RETRY_SECONDS = (1, 4)


def run_recipe(recipe: Recipe, context: FitContext) -> Trained:
    """Train in this process or on Ray Train, from any checkpoints that there are."""
    config, resources, folder = recipe.inputs.config, context.resources, context.checkpoint_dir
    with ExitStack() as stages:
        reporter = _Reporter(stages, context)
        if resources is not None:
            from raymiml.cluster.capacity import for_backbone
            from raymiml.cluster.train import train_on_ray

            if config.architecture.backbone:
                resources = for_backbone(resources, config.batch_size)
                if not resources.gpus_per_worker:
                    log.info("The backbone trains on CPUs. For GPUs set resources.gpus_per_worker.")
            return train_on_ray(recipe, resources, reporter, folder and folder / TRAIN_FOLDER)

        gpus.hide_unreserved_gpus()
        reporter.details["device"] = (own := default_device(context.may_use_gpu)).type
        # On a CPU the network needs all cores, so pictures are decoded between steps.
        device = WorkerDevice(own, joblib.cpu_count() if own.type == "cuda" else 0)
        if not folder:
            return train_recipe(recipe, device, reporter, None)
        if (folder / TRAIN_FOLDER).names():
            from raymiml.cluster.train import unpack_checkpoint

            unpack_checkpoint(folder / TRAIN_FOLDER)
        return train_recipe(recipe, device, reporter, lambda name: _read_if_there(folder / name))


def _read_if_there(file: Location) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


class _Reporter:
    """Shows each training as a stage, writes its checkpoints, and passes the peers' epochs on."""

    def __init__(self, stages: ExitStack, context: FitContext) -> None:
        self._stages, self._context, self.details = stages, context, dict[str, str]()
        self._by_name, self._n_epochs_seen = dict[str, progress.Stage](), 0

    def __call__(self, update: Update) -> None:
        name, n_epochs, folder = update.training, update.n_epochs, self._context.checkpoint_dir
        if name not in self._by_name:
            self._stages.close()
            stage = progress.stage(name, update.n_steps, "", n_epochs=n_epochs, **self.details)
            self._by_name[name] = self._stages.enter_context(stage)
            if update.history:
                log.info("Going on after epoch %d.", len(update.history))
        if update.checkpoint and folder:
            _write_checkpoint(folder / checkpoint_name(name), update.checkpoint)
        # After a restart, epochs and whole trainings come again, with the same results.
        for record in update.history[self._n_epochs_seen :] if name == FIRST_TRAINING else ():
            details = {key: value for key, value in record.items() if key != "seconds"}
            progress.publish(progress.Stage("Epoch", n_epochs, 0, details, record["seconds"]))
            self._n_epochs_seen += 1
            for callback in self._context.callbacks:
                callback(details, n_epochs)
        if (state := self._by_name[name]).seconds is None:
            state.advance(update.step - state.done)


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
