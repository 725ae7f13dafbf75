"""Write a run's epochs, trials and scores as TensorBoard events.

Each write is a new, whole file. TensorBoard reads a folder's files in the order of their names, so
it follows a run as it goes, on an object store too.
"""

import logging
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any

from raymiml.core.credentials import without_credentials
from raymiml.core.errors import InputError
from raymiml.core.progress import Stage, listening
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

FOLDER_NAME = "tensorboard"
_PREFIX = "events.out.tfevents."
_SECONDS_BETWEEN_FILES = 10


class EventWriter:
    """Listens to a run's stages. A failure to write is reported once, and ends no run."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._pending = folder, list[Any]()
        self._n_files, self._written_at, self._has_failed = 0, 0.0, False

    @contextmanager
    def recording(self, keeps_earlier: bool) -> Iterator[None]:
        """Record the block's stages. A resumed run tells all of its again, so earlier events go."""
        with suppress(OSError, InputError):
            for entry in () if keeps_earlier else self._folder.entries(recursive=True):
                if entry.is_file and entry.base_name.startswith(_PREFIX):
                    self._folder.filesystem.delete_file(entry.path)
        try:
            with listening(self.on_stage):
                yield
        finally:
            self.flush()

    def on_stage(self, stage: Stage) -> None:
        details = dict(stage.details)
        if stage.name == "Epoch":
            step = details.pop("epoch")
            self._pending += _scalars({f"epoch/{k}": value for k, value in details.items()}, step)
        elif stage.name == "Trial":
            self._add_trial(details.pop("trial"), details, stage.scores)
        if self._pending and time.monotonic() - self._written_at >= _SECONDS_BETWEEN_FILES:
            self.flush()

    def add_scores(self, by_split: Mapping[str, Mapping[str, Any]]) -> None:
        for split, scores in by_split.items():
            self._pending += _scalars({f"{split}/{key}": v for key, v in scores.items()}, 0)

    def flush(self) -> None:
        if self._pending:
            self._write(self._folder, self._pending)
        self._pending, self._written_at = [], time.monotonic()

    def _add_trial(self, number: int, details: dict[str, Any], scores: Mapping[str, Any]) -> None:
        """Give a trial a folder of its own, as TensorBoard's table of hyperparameters needs."""
        from tensorboardX.summary import hparams

        settings = {
            key: value if isinstance(value, Real) else without_credentials(str(value))
            for key, value in details.items()
            if key not in (*scores, "error", "same_as")
        }
        tagged = {f"trial/{key}": v for key, v in scores.items() if not isinstance(v, list)}
        events = [_event(summary, 0) for summary in hparams(settings, tagged)]
        events += _scalars(tagged, 0)
        for rung, value in enumerate(scores.get("rungs", ()), start=1):
            events += _scalars({"trial/map_at_rung": value}, rung)
        self._write(self._folder / f"trial-{number:04}", events)
        self._pending += _scalars(
            {f"sweep/{k}": details[k] for k in scores if k in details}, number
        )

    def _write(self, folder: Location, events: Iterable[Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self._n_files += 1
        try:
            with tempfile.TemporaryDirectory() as temporary:
                writer = RecordWriter(file := f"{temporary}/events")
                for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *events):
                    writer.write(event.SerializeToString())
                writer.close()
                name = f"{_PREFIX}{int(time.time())}.raymiml.{self._n_files:06}"
                (folder / name).write(Path(file).read_bytes())
        except (OSError, InputError) as error:
            if not self._has_failed:
                log.warning("TensorBoard's events could not be written. The run goes on. %s", error)
            self._has_failed = True


def _scalars(values: Mapping[str, Any], step: int) -> list[Any]:
    from tensorboardX.summary import scalar

    return [_event(scalar(tag, v), step) for tag, v in values.items() if isinstance(v, Real)]


def _event(summary: Any, step: int) -> Any:
    from tensorboardX.proto.event_pb2 import Event

    return Event(wall_time=time.time(), step=step, summary=summary)
