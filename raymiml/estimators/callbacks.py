"""A Co-ASL fit's reports become progress, history lines and a checkpoint file."""

import logging

from raymiml.coasl.config import TrainingProgress
from raymiml.core import progress
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

EPOCH = "Epoch"


class CheckpointCallback:
    """`scratch` is the folder for the checkpoint, if it is to outlive this process."""

    def __init__(self, training: progress.Stage, scratch: Location | None) -> None:
        self._training = training
        self._file = scratch and scratch / "checkpoint.pt"
        self._n_epochs = 0
        self._is_first = True

    def saved(self) -> bytes | None:
        return self._file.read_bytes() if self._file and self._file.is_file() else None

    def __call__(self, report: TrainingProgress) -> None:
        if self._is_first and report.history and not report.checkpoint:
            log.info("Going on after epoch %d.", len(report.history))
        self._is_first = False
        if report.checkpoint and self._file:
            self._file.write(report.checkpoint)
        # After a restart, epochs since the checkpoint come again, with the same results.
        for record in report.history[self._n_epochs :]:
            facts = {key: value for key, value in record.items() if key != "seconds"}
            progress.publish(progress.Stage(EPOCH, details=facts, seconds=record["seconds"]))
            self._n_epochs += 1
        self._training.advance(report.step - self._training.done)
