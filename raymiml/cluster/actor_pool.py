"""Map a function over items with Ray actors, each of which loads what they share once.

This is for work on GPUs, where Ray ends a task's process after each task. `ray.util.ActorPool`
neither replaces a lost actor nor keeps items from one that is still waiting for its GPU.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity, gpus
from raymiml.cluster.executor import RayExecutor, get_result
from raymiml.cluster.lost_work import Losses, is_loss
from raymiml.cluster.resources import Resources
from raymiml.core.executor import Item, Result
from raymiml.core.progress import count_in_stage

# How far the items may be read ahead of the results, which bounds the driver's memory.
_ITEMS_PER_WORKER = 8


@ray.remote(scheduling_strategy="SPREAD")
class _PoolWorker:
    """Keeps `shared`, and so whatever the function builds on it, from one item to the next."""

    def start(self, function: Callable[[Any, Any], Any], shared: Any, n_threads: int) -> None:
        gpus.prepare_worker()
        self._function, self._shared, self._n_threads = function, shared, n_threads

    def apply(self, item: Any) -> tuple[str, Any]:
        """Return this node's id with the item's result."""
        with threadpool_limits(self._n_threads):
            return ray.get_runtime_context().get_node_id(), self._function(self._shared, item)


class ActorPoolExecutor(RayExecutor):
    """An `Executor` whose workers last for the whole of a `map`, and are replaced if lost."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Yield `function(shared, item)` for each item, in order. `items` may be a long stream."""
        pool = _Pool(function, shared, self._resources)
        waiter = capacity.CapacityWaiter(self._resources, n_workers=1)
        numbered, n_read, n_yielded = enumerate(items), 0, 0
        try:
            while True:
                size = self._resources.n_workers or max(1, capacity.max_workers(self._resources))
                n_more = max(0, _ITEMS_PER_WORKER * size - (n_read - n_yielded))
                more = list(islice(numbered, n_more))
                pool.waiting.extend(more)
                n_read += len(more)
                if n_read == n_yielded:
                    return
                pool.grow_to(min(size, n_read - n_yielded - len(pool.finished)))
                if not pool.step():
                    waiter.has_room()
                while n_yielded in pool.finished:
                    yield pool.finished.pop(n_yielded)
                    n_yielded += 1
        finally:
            pool.shut_down()


class _Pool:
    """Actors that take numbered items from `waiting`, and put their results in `finished`."""

    def __init__(self, function: Any, shared: Any, resources: Resources) -> None:
        self.waiting: deque[tuple[int, Any]] = deque()
        self.finished: dict[int, Any] = {}
        self._start_arguments = function, ray.put(shared), resources.cpus_per_worker
        self._options = {
            "num_cpus": resources.cpus_per_worker,
            "num_gpus": resources.gpus_per_worker,
        }
        self._idle: list[Any] = []
        # For each call, its actor and its numbered item. The call that starts an actor has none.
        self._busy: dict[Any, tuple[Any, tuple[int, Any] | None]] = {}
        self._losses = Losses()

    def grow_to(self, size: int) -> None:
        for _ in range(size - len(self._idle) - len(self._busy)):
            actor = _PoolWorker.options(**self._options).remote()  # type: ignore[attr-defined]
            self._busy[actor.start.remote(*self._start_arguments)] = actor, None

    def step(self) -> bool:
        """Give each idle actor an item, and tell whether a call ended within a second."""
        while self._idle and self.waiting:
            actor, numbered = self._idle.pop(), self.waiting.popleft()
            self._busy[actor.apply.remote(numbered[1])] = actor, numbered
        ready, _ = ray.wait(list(self._busy), timeout=1)
        for call in ready:
            self._collect(call)
            del self._busy[call]
        return bool(ready)

    def _collect(self, call: Any) -> None:
        """Take a call's result, or queue its item again if its actor was lost."""
        actor, numbered = self._busy[call]
        number, item = numbered or (None, None)
        try:
            outcome = get_result(call, may_retry=True)
        except Exception as error:
            if not is_loss(error):
                raise
            self._losses.record(number, item, error)
            self.waiting.extendleft([numbered] if numbered else [])
            ray.kill(actor)
            return
        del self._losses[number]
        self._idle.append(actor)
        if numbered:
            node, self.finished[numbered[0]] = outcome
            count_in_stage("tasks_by_node", node[:8])

    def shut_down(self) -> None:
        """End the actors, which frees their GPUs, and withdraw those that wait for one."""
        if ray.is_initialized():
            for actor in [*self._idle, *(actor for actor, _ in self._busy.values())]:
                ray.kill(actor)
