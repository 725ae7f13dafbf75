"""Record a run's stages in history.jsonl, and its epochs, trials and scores for the trackers.

Those are TensorBoard and, through Ray's integrations, MLflow and W&B. Each write of TensorBoard's
events is a new, whole file. It reads a folder's files in the order of their names, so it follows a
run as it goes, on an object store too.
"""

import json
import logging
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from raymiml.config.job import Job, MLflowSection, WandbSection
from raymiml.core.credentials import values_without_credentials, without_credentials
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
# What MLflow does not take in a name.
_ODD_CHARACTER = re.compile(r"[^\w./ -]")

# Logs some numbers, with the name and the value of their step if they have one.
Send = Callable[[dict[str, float], str, int], object]


def _sections(job: Job) -> dict[str, Any]:
    """Give the sections of the trackers that are switched on, by their packages' names."""
    return {name: own for name, own in vars(job.tracking).items() if own} if job.tracking else {}


def require_trackers(job: Job) -> None:
    for name in _sections(job):
        if not find_spec(name):
            raise InputError(
                f"tracking.{name} is set, but {name} is not installed. Run `pip install {name}`, "
                f"or add --set tracking.{name}=null."
            )


def read_epochs(directory: RunDirectory) -> list[dict[str, Any]]:
    """Read the epochs' records from history.jsonl, or none if it is missing or damaged."""
    with suppress(FileNotFoundError, InputError, KeyError, TypeError):
        file = directory / "history.jsonl"
        entries = [parse_json(line, file) for line in read_text(file).splitlines()]
        return [entry for entry in entries if entry["stage"] == "Epoch"]
    return []


@contextmanager
def tracking(job: Job, settings: Mapping[str, Any], directory: RunDirectory) -> Iterator[None]:
    """Record the block's work in the folder, and as one run of each tracker that the job names."""
    with ExitStack() as stack:
        recorders: list[_Tracker | _History] = []
        for name, section in _sections(job).items():
            recorders.append(tracker := _Tracker(name))
            stack.push(tracker.finish)
            tracker.start(section, directory.location.name, values_without_credentials(settings))
        recorders.append(history := _History(directory))
        stack.callback(history.flush)
        for recorder in recorders:
            stack.enter_context(listening(recorder.listen))
        yield
        for recorder, split in product(recorders, scores := directory.read_json("metrics.json")):
            recorder.add(split, scores[split])


def _numbers(group: str, values: Mapping[str, Any]) -> dict[str, float]:
    return {f"{group}/{key}": float(own) for key, own in values.items() if isinstance(own, Real)}


class _History:
    """Writes history.jsonl and TensorBoard's events. A failure is told once, and ends no run."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._folder = directory, directory / FOLDER_NAME
        self._lines, self._events, self._failed = list[str](), list[Any](), set[str]()
        self._n_files, self._written_at = 0, 0.0
        # A model that is kept also keeps the history of its training. Otherwise all is told again.
        self._keeps_earlier = directory.is_intact(model_file.FILE_NAME)
        with suppress(OSError, InputError):
            for entry in () if self._keeps_earlier else self._folder.entries(recursive=True):
                if entry.is_file and entry.base_name.startswith(_PREFIX):
                    self._folder.filesystem.delete_file(entry.path)

    def listen(self, stage: Stage) -> None:
        details = dict(stage.details)
        if stage.seconds is not None and not self._keeps_earlier:
            entry = {"stage": stage.name, **details, "seconds": round(stage.seconds, 3)}
            self._lines.append(json.dumps(entry) + "\n")
            with self._going_on_without("history.jsonl"):
                self._directory.confirm()
                (self._directory / "history.jsonl").write("".join(self._lines))
        if stage.name == "Epoch":
            step = details.pop("epoch")
            self.add("epoch", details, step)
        elif stage.name == "Trial":
            self._add_trial(details.pop("trial"), details, stage.scores)
        if self._events and time.monotonic() - self._written_at >= _SECONDS_BETWEEN_FILES:
            self.flush()

    def add(self, group: str, values: Mapping[str, Any], step: int | None = None) -> None:
        self._events += _scalars(group, values, step or 0)

    def flush(self) -> None:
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
        events = [(own, 0) for own in hparams(settings, tagged)] + _scalars("trial", scores, 0)
        for rung, value in enumerate(scores.get("rungs", ()), start=1):
            events += _scalars("trial", {"map_at_rung": value}, rung)
        self._write(self._folder / f"trial-{number:04}", events)
        self.add("sweep", {key: details[key] for key in scores if key in details}, number)

    def _write(self, folder: Location, events: Iterable[tuple[Any, int]]) -> None:
        """Write summaries, each with its step, as one file."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self._n_files, now = self._n_files + 1, time.time()
        with self._going_on_without("TensorBoard's events"), tempfile.TemporaryDirectory() as spool:
            with closing(RecordWriter(file := f"{spool}/events")) as out:
                out.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
                for summary, step in events:
                    out.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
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

    return [(scalar(tag, value), step) for tag, value in _numbers(group, values).items()]


class _Tracker:
    """Logs to MLflow or W&B. After a failure it warns, and sends no more."""

    def __init__(self, name: str) -> None:
        self._name, self._has_warned, self._has_run_failed = name, False, False
        self._send: Send | None = None
        self._ending = ExitStack()

    def start(self, section: Any, run_name: str, settings: dict[str, Any]) -> None:
        start = self._start_mlflow if isinstance(section, MLflowSection) else self._start_wandb
        with self._going_on():
            self._send = start(section, run_name, settings)

    def listen(self, stage: Stage) -> None:
        if stage.name in ("Epoch", "Trial"):
            values: dict[str, Any] = stage.details | stage.scores | {"seconds": stage.seconds}
            self.add(group := stage.name.lower(), values, values.pop(group))

    def add(self, group: str, values: Mapping[str, Any], step: int | None = None) -> None:
        if self._send:
            with self._going_on():
                self._send(_numbers(group, values), "" if step is None else group, step or 0)

    def finish(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._has_run_failed = error_type is not None
        with self._going_on():
            self._ending.close()

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            # A tracker prints links, and stdout is for results.
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:
            if not self._has_warned:
                log.warning("Logging to %s failed. The run goes on. %s", self._name, error)
            self._send, self._has_warned = None, True

    def _start_mlflow(self, own: MLflowSection, run_name: str, settings: dict[str, Any]) -> Send:
        import mlflow

        from raymiml.cluster.tracking import setup_mlflow

        # Ray sets both addresses for the whole process, which may be a user's own program.
        uri, registry = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
        own_uri: Any = uri if mlflow.is_tracking_uri_set() else None
        own_registry: Any = None if registry == uri else registry
        self._ending.callback(mlflow.set_tracking_uri, own_uri)
        self._ending.callback(mlflow.set_registry_uri, own_registry)
        outer, run_name = mlflow.active_run(), own.run_name or run_name

        @self._ending.callback
        def end() -> None:
            if mlflow.active_run() is not outer:
                mlflow.end_run("FAILED" if self._has_run_failed else "FINISHED")

        if outer:
            # Ray would log into that run, where a second job's settings clash with the first's.
            mlflow.start_run(None, outer.info.experiment_id, run_name, nested=True)
        setup_mlflow(
            {_ODD_CHARACTER.sub("_", key): str(value) for key, value in settings.items()},
            uri if outer else own.tracking_uri or uri,
            experiment_id=outer.info.experiment_id if outer else None,
            experiment_name=own.experiment_name,
            run_name=run_name,
            create_experiment_if_not_exists=True,
        )
        return lambda numbers, _, step: mlflow.log_metrics(
            {_ODD_CHARACTER.sub("_", key): value for key, value in numbers.items()}, step
        )

    def _start_wandb(self, own: WandbSection, run_name: str, settings: dict[str, Any]) -> Send:
        from raymiml.cluster.tracking import setup_wandb

        run = setup_wandb(
            settings,
            project=own.project,
            entity=own.entity,
            name=own.name or run_name,
            mode=own.mode,
            # Ray's defaults would end a user's own run, or go on with one that crashed.
            reinit="create_new",
            resume=None,
            # W&B would upload the command line, whose URIs may hold credentials.
            settings={"x_disable_meta": True, "console": "off"},
        )
        self._ending.callback(lambda: run.finish(exit_code=int(self._has_run_failed)))
        # W&B's own step may only rise, and trials end in any order.
        return lambda numbers, name, step: run.log(numbers | ({name: step} if name else {}))
