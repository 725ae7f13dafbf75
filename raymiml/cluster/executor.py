"""The ordered map as Ray remote tasks."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError
from raymiml.core.executor import Item, Result, batch_slices
from raymiml.core.progress import count_in_stage

# Several chunks per worker even out columns of unequal cost, and leave work for nodes that join.
_CHUNKS_PER_WORKER = 8
_FEWEST_CHUNKS = 32
_RETRIES = 10
# Chunks sent per worker: enough for an autoscaler to see a queue, and few enough to let them run
# out after an error. `ray.cancel` can abort the caller's process if it meets a task as it ends.
_AHEAD = 2


def _run_chunk(
    function: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any], n_threads: int
) -> tuple[str, list[Any]]:
    with threadpool_limits(n_threads):
        return ray.get_runtime_context().get_node_id(), [function(shared, item) for item in items]


_on_cpus = ray.remote(scheduling_strategy="SPREAD", max_retries=_RETRIES)(_run_chunk)
# A process gives its GPU memory back only when it ends.
_on_a_gpu = ray.remote(scheduling_strategy="SPREAD", max_retries=_RETRIES, max_calls=1)(_run_chunk)


@lru_cache(maxsize=1)
def fetched(reference: Any) -> Any:
    """One copy for all that a process does, so that what is built on it is built once."""
    return ray.get(reference)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError | MemoryError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise RunError(
            f"A Ray task could not be finished ({type(error).__name__}). If its workers ran out of "
            "memory, lower resources.n_workers or use larger nodes."
        ) from error


class RayExecutor:
    """A `Executor` that puts `shared` in the object store once and sends the items in chunks."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]:
        n_workers, n_threads = self._resources.n_workers, self._resources.cpus_per_worker
        n_gpus = self._resources.gpus_per_worker
        n_slots = n_workers or capacity.max_workers(self._resources)
        # Each chunk on a GPU starts a process, which takes seconds.
        n_chunks = max(n_slots, 1) if n_gpus else max(_CHUNKS_PER_WORKER * n_slots, _FEWEST_CHUNKS)
        size = max(1, math.ceil(len(items) / n_chunks))
        waiting = deque(batch_slices(len(items), size))
        remote = (_on_a_gpu if n_gpus else _on_cpus).options(num_cpus=n_threads, num_gpus=n_gpus)
        stored = ray.put(shared)
        patience = capacity.CapacityWaiter(self._resources, n_workers=1)

        running: dict[Any, slice] = {}
        finished: dict[int, list[Result]] = {}
        n_yielded = 0
        while waiting or running:
            most = n_workers or _AHEAD * (capacity.max_workers(self._resources) + 1)
            while waiting and len(running) < most:
                chunk = waiting.popleft()
                running[remote.remote(function, stored, items[chunk], n_threads)] = chunk
            ready, _ = ray.wait(list(running), timeout=1)
            if not ready:
                patience.has_room()
            for reference in ready:
                node, finished[running.pop(reference).start] = _result(reference)
                count_in_stage("tasks_by_node", node[:8])
            while n_yielded in finished:
                results = finished.pop(n_yielded)
                n_yielded += len(results)
                yield from results
