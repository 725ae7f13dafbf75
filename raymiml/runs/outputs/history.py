"""Record a run's stages in history.jsonl, and its epochs, trials and scores for TensorBoard.

Each write of events is a new, whole file. TensorBoard reads a folder's files in the order of their
names, so it follows a run as it goes, on an object store too.
"""

import json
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
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.storage import model_file
from raymiml.storage.documents import parse_json, read_text
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

FOLDER_NAME = "tensorboard"
_PREFIX = "events.out.tfevents."
_SECONDS_BETWEEN_FILES = 10


def read_epochs(directory: RunDirectory) -> list[dict[str, Any]]:
    """Read the epochs' records from history.jsonl, or none if it is missing or damaged."""
    with suppress(FileNotFoundError, InputError, KeyError, TypeError):
        file = directory / "history.jsonl"
        entries = [parse_json(line, file) for line in read_text(file).splitlines()]
        return [entry for entry in entries if entry["stage"] == "Epoch"]
    return []


class History:
    """Listens to a run's stages. A failure to write is reported once, and ends no run."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._folder = directory, directory / FOLDER_NAME
        # A model that is kept also keeps the history of its training.
        self._keeps_earlier = directory.is_intact(model_file.FILE_NAME)
        self._lines, self._events, self._failed = list[str](), list[Any](), set[str]()
        self._n_files, self._written_at = 0, 0.0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the block's stages and scores. A resumed run tells all of its again."""
        with suppress(OSError, InputError):
            for entry in () if self._keeps_earlier else self._folder.entries(recursive=True):
                if entry.is_file and entry.base_name.startswith(_PREFIX):
                    self._folder.filesystem.delete_file(entry.path)
        try:
            with listening(self._add_line), listening(self._add_events):
                yield
            for split, scores in self._directory.read_json("metrics.json").items():
                self._events += _scalars(split, scores, 0)
        finally:
            self._flush()

    def _add_line(self, stage: Stage) -> None:
        if stage.seconds is None or self._keeps_earlier:
            return
        entry = {"stage": stage.name, **stage.details, "seconds": round(stage.seconds, 3)}
        self._lines.append(json.dumps(entry) + "\n")
        with self._going_on_without("history.jsonl"):
            self._directory.confirm()
            (self._directory / "history.jsonl").write("".join(self._lines))

    def _add_events(self, stage: Stage) -> None:
        details = dict(stage.details)
        if stage.name == "Epoch":
            step = details.pop("epoch")
            self._events += _scalars("epoch", details, step)
        elif stage.name == "Trial":
            self._add_trial(details.pop("trial"), details, stage.scores)
        if self._events and time.monotonic() - self._written_at >= _SECONDS_BETWEEN_FILES:
            self._flush()

    def _flush(self) -> None:
        if self._events:
            self._write(self._folder, self._events)
        self._events, self._written_at = [], time.monotonic()

    def _add_trial(self, number: int, details: dict[str, Any], scores: Mapping[str, Any]) -> None:
        """Give a trial a folder of its own, as TensorBoard's table of hyperparameters needs."""
        from tensorboardX.summary import hparams

        settings = {
            key: value if isinstance(value, Real) else without_credentials(str(value))
            for key, value in details.items()
            if key not in (*scores, "error", "same_as")
        }
        tagged = {f"trial/{key}": v for key, v in scores.items() if not isinstance(v, list)}
        events = [(summary, 0) for summary in hparams(settings, tagged)]
        events += _scalars("trial", scores, 0)
        for rung, value in enumerate(scores.get("rungs", ()), start=1):
            events += _scalars("trial", {"map_at_rung": value}, rung)
        self._write(self._folder / f"trial-{number:04}", events)
        self._events += _scalars("sweep", {k: details[k] for k in scores if k in details}, number)

    def _write(self, folder: Location, events: Iterable[tuple[Any, int]]) -> None:
        """Write summaries, each with its step, as one file."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self._n_files += 1
        now = time.time()
        with self._going_on_without("TensorBoard's events"), tempfile.TemporaryDirectory() as spool:
            writer = RecordWriter(file := f"{spool}/events")
            writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for summary, step in events:
                writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
            writer.close()
            name = f"{_PREFIX}{int(now)}.raymiml.{self._n_files:06}"
            (folder / name).write(Path(file).read_bytes())

    @contextmanager
    def _going_on_without(self, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError) as error:
            if what not in self._failed:
                log.warning("%s could not be written. The run goes on. %s", what, error)
            self._failed.add(what)


def _scalars(group: str, values: Mapping[str, Any], step: int) -> list[tuple[Any, int]]:
    from tensorboardX.summary import scalar

    return [(scalar(f"{group}/{k}", v), step) for k, v in values.items() if isinstance(v, Real)]
