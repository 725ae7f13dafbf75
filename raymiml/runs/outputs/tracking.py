"""Log a run's settings, epochs, trials and scores to MLflow and W&B, through Ray's integrations."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from numbers import Real
from typing import Any

from raymiml.config.job import Job, MLflowSection, WandbSection
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError
from raymiml.core.progress import Stage, listening
from raymiml.runs.outputs.directory import RunDirectory

log = logging.getLogger(__name__)

# Logs some numbers, with the name and the value of their step if they have one.
Send = Callable[[dict[str, float], str, int], object]

# What MLflow does not take in a name.
_ODD_CHARACTER = re.compile(r"[^\w./ -]")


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


@contextmanager
def tracking(job: Job, settings: Mapping[str, Any], directory: RunDirectory) -> Iterator[None]:
    """Log the block's work as one run of each tracker that the job names."""
    trackers = [_Tracker(name) for name in _sections(job)]
    has_failed = True
    try:
        with ExitStack() as stack:
            for tracker, section in zip(trackers, _sections(job).values(), strict=True):
                tracker.start(section, directory.location.name, settings)
                stack.enter_context(listening(tracker.listen))
            yield
        for tracker in trackers:
            for split, scores in directory.read_json("metrics.json").items():
                tracker.send(split, scores)
        has_failed = False
    finally:
        for tracker in trackers:
            tracker.finish(has_failed)


class _Tracker:
    """Listens to a run's stages for one tracker. After a failure it warns, and sends no more."""

    def __init__(self, name: str) -> None:
        self._name, self._has_warned, self._has_run_failed = name, False, False
        self._send: Send | None = None
        self._ending = ExitStack()

    def start(self, section: Any, run_name: str, settings: Mapping[str, Any]) -> None:
        start = self._start_mlflow if isinstance(section, MLflowSection) else self._start_wandb
        with self._going_on():
            self._send = start(section, run_name, values_without_credentials(settings))

    def listen(self, stage: Stage) -> None:
        if stage.name in ("Epoch", "Trial"):
            values: dict[str, Any] = stage.details | stage.scores | {"seconds": stage.seconds}
            self.send(group := stage.name.lower(), values, values.pop(group))

    def send(self, group: str, values: Mapping[str, Any], step: int = 0) -> None:
        numbers = {f"{group}/{k}": float(v) for k, v in values.items() if isinstance(v, Real)}
        if self._send:
            with self._going_on():
                self._send(numbers, group if step else "", step)

    def finish(self, has_failed: bool) -> None:
        self._has_run_failed = has_failed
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
