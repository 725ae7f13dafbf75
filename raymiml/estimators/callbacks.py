"""The callback that receives a Co-ASL fit's progress in the driver."""

import logging
import time

from raymiml.coasl.config import TrainingProgress
from raymiml.core import progress
from raymiml.core.errors import InputError
from raymiml.estimators.context import FitContext
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_RETRY_SECONDS = (1, 4)


class CheckpointCallback:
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
