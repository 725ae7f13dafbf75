"""Map a function over items with Ray tasks, in order, and give up on one that kills its workers.

The losses are counted here, since Ray repeats a task for ever if its memory monitor ended the
worker, whatever `max_retries` above 0 says, and its errors name no item.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import ray

from raymiml.cluster import capacity, gpus
from raymiml.cluster.connection import get_result
from raymiml.cluster.resources import Resources
from raymiml.core.credentials import without_credentials
from raymiml.core.errors import RunError, counted, first_and_last, quoted
from raymiml.core.executor import Handle, Item, Result, thread_limit
from raymiml.core.progress import count_in_stage
from raymiml.data.dataset import LabeledData
from raymiml.data.passes import StoredSamples
from raymiml.storage.location import Location

# A chunk takes this share of what is left for each worker, so that all end together.
_SHARE_OF_REST, _MAX_CHUNK_SIZE = 1 / 8, 8
# Chunks sent per worker: enough for an autoscaler to see a queue, and few enough to let them run
# out after an error. `ray.cancel` can abort the caller's process if it meets a task as it ends.
_IN_FLIGHT_PER_WORKER = 2
# How many times as many may wait for an earlier one. That bounds the driver's memory.
_BACKLOG = 4
# An item that was lost so often runs alone, in case the others took the memory that it needs.
_LOSSES_BEFORE_ALONE = 2

MAX_TRIES = 5
_MAX_NAMES, _MAX_NAME_LENGTH = 32, 200


@ray.remote(scheduling_strategy="SPREAD", max_retries=0)
def _run_chunk(work: tuple[Any, Any, int, bool], items: Sequence[Any]) -> tuple[str, list[Any]]:
    """Apply a function to each item, and return this node's id with the results."""
    gpus.hide_unreserved_gpus()
    function, reference, n_threads, keeps_shared = work
    shared = get_cached(reference) if keeps_shared else ray.get(reference)
    with thread_limit(n_threads):
        return ray.get_runtime_context().get_node_id(), [function(shared, item) for item in items]


@lru_cache(maxsize=1)
def get_cached(reference: Any) -> Any:
    """Get an object once per process, so that what is built on it is built once."""
    return ray.get(reference)


@dataclass(frozen=True)
class _ObjectHandle:
    """Refers to what `_run_chunk` has returned for one item."""

    number: int
    reference: Any

    def get(self) -> Any:
        try:
            return get_result(self.reference)[1][0]
        except ray.exceptions.RayError as error:
            if is_loss(error):
                raise death_error(self.number, None, error) from error
            raise


class RayExecutor:
    """An `Executor` on CPUs. It stores `shared` once, and sends the items in chunks."""

    def __init__(self, resources: Resources) -> None:
        self._resources = replace(resources, gpus_per_worker=0)

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Yield `function(shared, item)` for each item, in order.

        Of a stream, each item is a task, and workers keep `shared`, such as a network. The items
        of a chunk whose worker is lost are sent again one by one.
        """
        resources = self._resources
        work = function, ray.put(shared), resources.cpus_per_worker, not isinstance(items, Sized)
        task = _run_chunk.options(num_cpus=resources.cpus_per_worker)
        chunks, lost = self._chunks(items), deque[tuple[int, list[Item]]]()
        running, finished = dict[Any, tuple[int, list[Item]]](), dict[int, list[Result]]()
        waiter, n_yielded, losses = capacity.CapacityWaiter(resources, 1), 0, Counter[int]()
        while True:
            limit = resources.n_workers
            limit = limit or _IN_FLIGHT_PER_WORKER * (capacity.max_workers(resources) + 1)
            limit = 1 if max(losses.values(), default=0) >= _LOSSES_BEFORE_ALONE else limit
            while len(running) < limit and (lost or len(finished) < _BACKLOG * limit):
                if not (chunk := lost.popleft() if lost else next(chunks, None)):
                    break
                running[task.remote(work, chunk[1])] = chunk
            if not running:
                return
            ready, _ = ray.wait(list(running), timeout=1)
            if not ready:
                waiter.has_room()
            for reference in ready:
                start, sent = running.pop(reference)
                try:
                    node, finished[start] = get_result(reference)
                except Exception as error:
                    if not is_loss(error):
                        raise
                    for number, item in enumerate(sent, start):
                        losses[number] += 1
                        if losses[number] >= MAX_TRIES:
                            raise death_error(number, item, error) from error
                        lost.append((number, [item]))
                else:
                    del losses[start]
                    count_in_stage("tasks_by_node", node[:8])
            while results := finished.pop(n_yielded, None):
                n_yielded += len(results)
                yield from results

    def _chunks(self, items: Iterable[Item]) -> Iterator[tuple[int, list[Item]]]:
        """Yield each chunk with the number of its first item."""
        n_workers = self._resources.n_workers or max(4, capacity.max_workers(self._resources))
        start, n_items, rest = 0, len(items) if isinstance(items, Sized) else 0, iter(items)
        while True:
            size = min(int(_SHARE_OF_REST * (n_items - start) / n_workers), _MAX_CHUNK_SIZE)
            if not (chunk := list(islice(rest, max(1, size)))):
                return
            yield start, chunk
            start += len(chunk)

    def map_to_handles(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Sequence[Item]
    ) -> list[Handle[Result]]:
        """Run a task per item, whose result stays on its node. Ray repeats it if that is lost."""
        work = function, ray.put(shared), (n_threads := self._resources.cpus_per_worker), False
        task = _run_chunk.options(num_cpus=n_threads, max_retries=MAX_TRIES - 1)
        waiter = capacity.CapacityWaiter(self._resources, 1)
        references, running = list[Any](), list[Any]()
        while running or len(references) < len(items):
            n_free = (self._resources.n_workers or len(items)) - len(running)
            for item in items[len(references) :][:n_free]:
                references.append(task.remote(work, [item]))
                running.append(references[-1])
            ready, running = ray.wait(running, timeout=1, fetch_local=False)
            if not ready:
                waiter.has_room()
        return [_ObjectHandle(*numbered) for numbered in enumerate(references)]


def is_loss(error: BaseException) -> bool:
    """Tell the loss of a worker, or of its node, from an error that the work itself raised."""
    return isinstance(error, ray.exceptions.RayError) and not isinstance(
        error, ray.exceptions.RayTaskError
    )


def death_error(number: int, item: Any, error: BaseException) -> RunError:
    return RunError(
        f"A Ray worker died {MAX_TRIES} times while on {_describe(item) or f'part {number + 1:,}'} "
        f"({type(error).__name__}). That may need more memory than a node has, or a damaged file "
        "may crash its decoder. Leave it out, lower resources.n_workers, or use larger nodes."
    )


def _describe(item: Any) -> str | None:
    """Name the samples or the files that an item stands for, if it has any."""
    if isinstance(item, tuple) and item:
        item = getattr(item, "samples", item[0])
    if isinstance(item, LabeledData):
        ids = first_and_last(item.ids, _MAX_NAMES)
        return f"the chunk of {item.origin.source} with {counted(len(item), 'sample')}, {ids}"
    names = item.files if isinstance(item, StoredSamples) else item
    names = names if isinstance(names, list) else [names]
    if names and all(isinstance(name, str | Location) for name in names):
        shown = (without_credentials(str(name))[:_MAX_NAME_LENGTH] for name in names)
        return f"the chunk of {quoted(shown, _MAX_NAMES)}"
    return None
