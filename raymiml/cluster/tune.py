"""Run a sweep's trials on Ray Tune, which places them, retries them and records their results."""

import logging
import uuid
from collections.abc import Callable
from typing import Any, Protocol

import ray
from ray import tune
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity, gpus
from raymiml.cluster.executor import get_cached
from raymiml.cluster.resources import Resources
from raymiml.core.errors import RunError
from raymiml.core.process import process_state_restored
from raymiml.core.progress import count_in_stage

_MAX_RETRIES = 3


class TrialSource(Protocol):
    """Proposes trials and takes their outcomes.

    A trial has a `number`, `settings`, `scores` and a `status`. `next` returns None if there is no
    more (`is_exhausted`) or none yet. `is_timed` says that there is a deadline for starting trials.
    """

    is_exhausted: bool
    is_timed: bool

    def next(self) -> Any: ...

    def finish(self, trial: Any) -> None: ...

    def fail(self, trial: Any, cause: str) -> None: ...


def run_on_tune(
    function: Callable[..., Any],
    shared: Any,
    source: TrialSource,
    resources: Resources,
    n_parallel: int,
) -> None:
    """Run `function(shared, trial, report_epoch)` for each trial, and give `source` the result.

    A trial with one worker is that worker. A trial with several holds no CPU or GPU itself, and
    asks for its workers all at once, so no trial can hold what another one is waiting for.
    """
    n_workers = resources.n_workers or 1
    bundle: dict[str, Any] = capacity.worker_bundle(resources)
    if n_workers > 1:
        bundle = {f"node:{ray.util.get_node_ip_address()}": 0.001}  # Beside the driver.
    # A reference, since Tune pickles the trainable for each trial.
    shared_ref = ray.put(shared)

    def raymiml_trial(config: dict[str, Any]) -> None:
        try:
            gpus.prepare_worker()
        except RunError as error:
            tune.report({"gpu_fault": str(error)})
            return
        with threadpool_limits(resources.cpus_per_worker):
            trial = function(get_cached(shared_ref), config["trial"].trial, tune.report)
        node = ray.get_runtime_context().get_node_id()
        tune.report(trial.scores | {"status": trial.status, "node": node, "trial": _Opaque(trial)})

    searcher = _TrialSourceSearcher(source, resources)
    tuner = tune.Tuner(
        tune.with_resources(raymiml_trial, tune.PlacementGroupFactory([bundle])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=n_parallel,
            reuse_actors=True,
            trial_name_creator=_name_trial,
            trial_dirname_creator=_name_trial,
        ),
        run_config=tune.RunConfig(
            name=f"raymiml-sweep-{uuid.uuid4().hex[:8]}",
            storage_path=capacity.session_dir(),
            failure_config=tune.FailureConfig(max_failures=_MAX_RETRIES),
            callbacks=[_CapacityCallback(resources, n_workers)],
            verbose=0,
        ),
    )
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with process_state_restored(RAY_AIR_NEW_OUTPUT="0"):  # No table of trials.
            tuner.fit()
    except tune.TuneError as error:
        # Tune wraps an error of the searcher's, such as a full disk, in one of its own.
        raise error.__context__ or RunError(f"Ray Tune failed: {error}") from None
    finally:
        logger.setLevel(level)
    # On Ctrl-C, Tune stops its trials and returns.
    if searcher.running or not source.is_exhausted:
        raise KeyboardInterrupt


class _Opaque:
    """Keeps a trial whole. Tune rewrites the dicts, lists and dataclasses in a config or result."""

    def __init__(self, trial: Any) -> None:
        self.trial = trial

    def __repr__(self) -> str:
        return str(self.trial.number)


def _name_trial(tune_trial: Any) -> str:
    return f"raymiml-trial-{tune_trial.config['trial']}"


class _TrialSourceSearcher(tune.search.Searcher):
    """Suggests a `TrialSource`'s trials to Tune, and hands the outcomes back."""

    def __init__(self, source: TrialSource, resources: Resources) -> None:
        super().__init__()
        self._source, self._resources = source, resources
        self.running: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the source out. Tune pickles its searcher for its own resume, which is not used."""
        return {"_metric": None, "_mode": None}

    def suggest(self, trial_id: str) -> Any:
        """Return the next trial's config, None to be asked again later, or `FINISHED`."""
        n_workers = self._resources.n_workers or 1
        # One more than fits, so that an autoscaler sees the demand.
        n_slots = capacity.max_workers(self._resources) // n_workers + (not capacity.is_local())
        # A trial that is handed over early would start however late it then is.
        may_queue = n_workers == 1 and not self._source.is_timed
        if not may_queue and len(self.running) >= n_slots:
            return None
        trial = self._source.next()
        if trial is None:
            return self.FINISHED if self._source.is_exhausted else None
        self.running[trial_id] = trial
        return {**trial.settings, "trial": _Opaque(trial)}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Hand over the outcome, if this is the trial's last report and not an epoch's."""
        if "gpu_fault" in result:
            # The node would fail every trial that it got, whatever the settings.
            raise RunError(result["gpu_fault"])
        if "trial" in result and self.running.pop(trial_id, None):
            count_in_stage("trials_by_node", result["node"][:8])
            self._source.finish(result["trial"].trial)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Fail a trial that has ended without an outcome."""
        if trial := self.running.pop(trial_id, None):
            cause = f"Its worker died {_MAX_RETRIES + 1} times. It may have run out of memory."
            self._source.fail(trial, cause)


class _CapacityCallback(capacity.CapacityWaiter, tune.Callback):
    """Says what the sweep waits for while no trial runs, and ends it after `wait_seconds`."""

    def on_step_begin(self, iteration: int, trials: list[Any], **_: Any) -> None:
        self.has_room(is_queued=all(trial.status != "RUNNING" for trial in trials))
