"""Trials on Ray Tune. The sweep decides what they are, and Tune places, retries and reuses."""

import logging
import os
import uuid
from collections.abc import Callable
from typing import Any, Protocol
from unittest.mock import patch

import ray
from ray import tune
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity
from raymiml.cluster.executor import fetched
from raymiml.cluster.resources import Resources
from raymiml.core.errors import RunError
from raymiml.core.progress import count_in_stage

_RETRIES = 3


class Source(Protocol):
    is_exhausted: bool
    is_timed: bool

    def next(self) -> Any: ...

    def finish(self, trial: Any) -> None: ...

    def fail(self, trial: Any, cause: str) -> None: ...


def run_on_tune(
    function: Callable[[Any, Any], Any],
    shared: Any,
    source: Source,
    resources: Resources,
    n_parallel: int,
) -> None:
    """Hand `source` the result of `function(shared, trial)` for each trial that it gives.

    A trial with one worker is that worker. A trial with several holds no CPU or GPU itself, and
    asks for its workers all at once, so no trial can hold what another one is waiting for.
    """
    n_workers = resources.n_workers or 1
    needs = capacity.worker_bundle(resources)
    bundle: dict[str, Any] = needs if n_workers == 1 else {capacity.this_node(): 0.001}
    searcher = _Searcher(source, resources, n_parallel)
    # A reference, since Tune pickles the trainable for each trial.
    stored = ray.put(shared)
    trainable = tune.with_parameters(_trial, function=function, stored=[stored], needs=needs)
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([bundle])),
        tune_config=tune.TuneConfig(search_alg=searcher, num_samples=-1, reuse_actors=True),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex,
            storage_path=capacity.session_folder(),
            failure_config=tune.FailureConfig(max_failures=_RETRIES),
            callbacks=[_Watch(searcher, capacity.CapacityWaiter(resources, n_workers))],
            verbose=0,
        ),
    )
    environment = {
        "RAY_AIR_NEW_OUTPUT": "0",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(n_parallel),
    }
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with patch.dict(os.environ, environment):
            tuner.fit()
    except tune.TuneError as error:
        raise RunError(f"Ray Tune failed: {error}") from error
    finally:
        logger.setLevel(level)
        if searcher.error:
            raise searcher.error
    # Tune ends quietly on Ctrl-C.
    if searcher.running or not source.is_exhausted:
        raise KeyboardInterrupt


class _Sealed:
    """Tune flattens and rewrites the dicts, lists and dataclasses in a config or a result."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _trial(config: dict[str, Any], function: Any, stored: list[Any], needs: dict[str, int]) -> None:
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with threadpool_limits(needs["CPU"]):
        result = function(fetched(stored[0]), config["trial"].content)
    tune.report({"outcome": _Sealed(result), "node": ray.get_runtime_context().get_node_id()})


class _Searcher(tune.search.Searcher):
    def __init__(self, source: Source, resources: Resources, n_parallel: int) -> None:
        super().__init__()
        self._source, self._resources, self._n_parallel = source, resources, n_parallel
        self.running: dict[str, Any] = {}
        # Tune would wrap an error in one of its own, so it waits here until Tune has ended.
        self.error: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for a resume of its own, which is not used."""
        return {"_metric": None, "_mode": None}

    def suggest(self, trial_id: str) -> Any:
        n_workers = self._resources.n_workers or 1
        # One more than fits, so that an autoscaler sees the demand.
        room = capacity.max_workers(self._resources) // n_workers + (not capacity.is_local())
        # A trial that is handed over early would start however late it then is.
        may_queue = n_workers == 1 and not self._source.is_timed
        if len(self.running) >= min(self._n_parallel, self._n_parallel if may_queue else room):
            return None
        trial = self.guarded(self._source.next)
        if trial is None:
            return self.FINISHED if self._source.is_exhausted else None
        self.running[trial_id] = trial
        return {"trial": _Sealed(trial)}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "outcome" in result and self.running.pop(trial_id, None):
            count_in_stage("trials_by_node", result["node"][:8])
            self.guarded(self._source.finish, result["outcome"].content)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if trial := self.running.pop(trial_id, None):
            cause = f"Its worker died {_RETRIES + 1} times. It may have run out of memory."
            self.guarded(self._source.fail, trial, cause)

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            self.error = error
            raise

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError


class _Watch(tune.Callback):
    def __init__(self, searcher: _Searcher, patience: capacity.CapacityWaiter) -> None:
        self._searcher, self._patience = searcher, patience

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._searcher.guarded(self._patience.has_room)
