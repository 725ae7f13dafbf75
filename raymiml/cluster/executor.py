"""Map a function over items with Ray tasks, keeping their order."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import ray

from raymiml.cluster import capacity, gpus
from raymiml.cluster.lost_work import MAX_TRIES, Losses, is_loss
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError
from raymiml.core.executor import Handle, Item, Result, batch_slices, thread_limit
from raymiml.core.progress import count_in_stage

# Several chunks per worker even out columns of unequal cost, and leave work for nodes that join.
_CHUNKS_PER_WORKER = 8
_MIN_CHUNKS = 32
# Chunks sent per worker: enough for an autoscaler to see a queue, and few enough to let them run
# out after an error. `ray.cancel` can abort the caller's process if it meets a task as it ends.
_IN_FLIGHT_PER_WORKER = 2
# An item that was lost so often runs alone, in case the others took the memory that it needs.
_LOSSES_BEFORE_ALONE = 2


@ray.remote(scheduling_strategy="SPREAD", max_retries=0)
def _run_chunk(
    function: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any], n_threads: int
) -> tuple[str, list[Any]]:
    """Apply `function` to each item, and return this node's id with the results."""
    gpus.hide_unreserved_gpus()
    with thread_limit(n_threads):
        return ray.get_runtime_context().get_node_id(), [function(shared, item) for item in items]


@lru_cache(maxsize=1)
def get_cached(reference: Any) -> Any:
    """Get an object once per process, so that what is built on it is built once."""
    return ray.get(reference)


def get_result(reference: Any, may_retry: bool = False) -> Any:
    """Get a task's result, raising raymiml's own errors as they were raised in the task.

    The loss of its worker is a `RunError`, or with `may_retry` Ray's own error.
    """
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError | MemoryError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        if may_retry:
            raise
        raise RunError(
            f"A Ray task could not be finished ({type(error).__name__}). If its workers ran out of "
            "memory, lower resources.n_workers or use larger nodes."
        ) from error


@dataclass(frozen=True)
class _ObjectHandle:
    """Refers to what `_run_chunk` has returned for one item."""

    reference: Any

    def get(self) -> Any:
        return get_result(self.reference)[1][0]


class RayExecutor:
    """An `Executor` on CPUs. It stores `shared` once, and sends the items in chunks."""

    def __init__(self, resources: Resources) -> None:
        self._resources = replace(resources, gpus_per_worker=0)

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Yield `function(shared, item)` for each item, in order.

        The items of a chunk whose worker is lost are sent again one by one.
        """
        n_workers, n_threads = self._resources.n_workers, self._resources.cpus_per_worker
        n_slots = n_workers or capacity.max_workers(self._resources)
        n_chunks = max(_CHUNKS_PER_WORKER * n_slots, _MIN_CHUNKS)
        size = max(1, math.ceil(len(items) / n_chunks))
        waiting = deque(batch_slices(len(items), size))
        task = _run_chunk.options(num_cpus=n_threads)
        shared_ref = ray.put(shared)
        waiter = capacity.CapacityWaiter(self._resources, n_workers=1)

        running: dict[Any, slice] = {}
        finished: dict[int, list[Result]] = {}
        n_yielded, losses = 0, Losses()
        while waiting or running:
            limit = n_workers or _IN_FLIGHT_PER_WORKER * (capacity.max_workers(self._resources) + 1)
            if max(losses.values(), default=0) >= _LOSSES_BEFORE_ALONE:
                limit = 1
            while waiting and len(running) < limit:
                chunk = waiting.popleft()
                running[task.remote(function, shared_ref, items[chunk], n_threads)] = chunk
            ready, _ = ray.wait(list(running), timeout=1)
            if not ready:
                waiter.has_room()
            for reference in ready:
                chunk = running.pop(reference)
                try:
                    node, finished[chunk.start] = get_result(reference, may_retry=True)
                except Exception as error:
                    if not is_loss(error):
                        raise
                    for number in reversed(range(chunk.start, chunk.stop)):
                        losses.record(number, items[number], error)
                        waiting.appendleft(slice(number, number + 1))
                else:
                    del losses[chunk.start]
                    count_in_stage("tasks_by_node", node[:8])
            while n_yielded in finished:
                results = finished.pop(n_yielded)
                n_yielded += len(results)
                yield from results

    def map_stored(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> Iterator[Result]:
        """Do as `map` does, with a Ray Data task for each item."""
        from raymiml.cluster.stream import map_with_ray_data

        return map_with_ray_data(function, shared, items, self._resources)

    def map_to_handles(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> list[Handle[Result]]:
        """Run a task per item, whose result stays on its node. Ray repeats it if that is lost."""
        n_threads, shared_ref = self._resources.cpus_per_worker, ray.put(shared)
        task = _run_chunk.options(num_cpus=n_threads, max_retries=MAX_TRIES - 1)
        waiter = capacity.CapacityWaiter(self._resources, 1)
        references, running = [], list[Any]()
        for item in items:
            while len(running) >= (self._resources.n_workers or len(items)):
                ready, running = ray.wait(running, timeout=1, fetch_local=False)
                if not ready:
                    waiter.has_room()
            references.append(task.remote(function, shared_ref, [item], n_threads))
            running.append(references[-1])
        while running:
            ready, running = ray.wait(
                running, num_returns=len(running), timeout=1, fetch_local=False
            )
            if not ready:
                waiter.has_room()
        return [_ObjectHandle(reference) for reference in references]
