"""Map a function over a data set's parts with Ray Data, in order and in bounded memory."""

import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
import ray.data
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity, gpus
from raymiml.cluster.actor_pool import ActorPoolExecutor
from raymiml.cluster.executor import RayExecutor, get_cached
from raymiml.cluster.lost_work import is_loss
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError
from raymiml.core.progress import count_in_stage

_ITEMS_PER_WORKER, _MAX_ITEMS_PER_TASK = 8, 4


def stream_on_ray(
    function: Callable[[Any, Any], Any], shared: Any, items: Iterator[Any], resources: Resources
) -> Generator[Any, None, None]:
    """Yield `function(shared, item)` for each item of a stream that the driver reads, in order.

    Ray Data has no source that the driver feeds as it goes, and workers may not reach the driver's
    files, so the items go out a window at a time. Its actors would end with each window, so GPUs
    get a pool that lasts.
    """
    if resources.gpus_per_worker:
        yield from ActorPoolExecutor(resources).map(function, shared, items)
        return
    shared_ref = ray.put(shared)
    while window := list(
        islice(items, _ITEMS_PER_WORKER * max(1, capacity.max_workers(resources)))
    ):
        yield from _map_items(function, shared_ref, window, resources)


def map_with_ray_data(
    function: Callable[[Any, Any], Any], shared: Any, items: Sequence[Any], resources: Resources
) -> Iterator[Any]:
    """Yield `function(shared, item)` for each item, in order. The items are small references.

    Ray Data holds the tasks back while their results wait.
    """
    return _map_items(function, ray.put(shared), items, resources)


def _map_items(
    function: Callable[[Any, Any], Any], shared_ref: Any, items: Sequence[Any], resources: Resources
) -> Iterator[Any]:
    """Map with Ray Data until a worker is lost, and the rest with tasks, which count the tries."""
    n_done = 0
    try:
        for result in _map_batches(function, shared_ref, items, resources):
            yield result
            n_done += 1
    except Exception as error:
        if not is_loss(error):
            raise
    if n_done < len(items):
        yield from RayExecutor(resources).map(function, ray.get(shared_ref), items[n_done:])


def _map_batches(
    function: Callable[[Any, Any], Any], shared_ref: Any, items: Sequence[Any], resources: Resources
) -> Iterator[Any]:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    item_refs, n_threads = [ray.put(item) for item in items], resources.cpus_per_worker
    capacity.CapacityWaiter(resources, 1).wait()
    n_workers = resources.n_workers or capacity.max_workers(resources)
    dataset = ray.data.from_blocks(list(_numbered_blocks(len(items), max(1, n_workers))))
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    with warnings.catch_warnings():
        # `max_retries` is endless by default, and has no named parameter to move to.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        dataset = dataset.map_batches(
            partial(_apply, function, shared_ref, item_refs, n_threads),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=resources.n_workers),
            num_cpus=n_threads,
            max_retries=0,
        )
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        for cell in batch["result"]:
            node, result = ray.cloudpickle.loads(cell.as_buffer())
            if isinstance(result, Exception):
                raise result
            count_in_stage("tasks_by_node", node[:8])
            yield result


def _numbered_blocks(n_items: int, n_workers: int) -> Iterator[pa.Table]:
    """Give each task some items' numbers, and the last tasks one each, so that all end together.

    Ray Data leaves a worker idle for about a tenth of a second between two tasks.
    """
    start = 0
    while start < n_items:
        size = min(_MAX_ITEMS_PER_TASK, max(1, (n_items - start) // (4 * n_workers)))
        yield pa.table({"number": range(start, start + size)})
        start += size


def _apply(function: Any, shared_ref: Any, item_refs: Any, n_threads: int, block: Any) -> pa.Table:
    """Apply `function` to the items that `block` numbers, and pickle each result or error."""
    gpus.hide_unreserved_gpus()
    node, contents = ray.get_runtime_context().get_node_id(), []
    for number in block["number"].to_pylist():
        try:
            with threadpool_limits(n_threads):
                result = function(get_cached(shared_ref), ray.get(item_refs[number]))
        except (InputError, RunError, FileNotFoundError, MemoryError) as error:
            result = error
        contents.append(ray.cloudpickle.dumps((node, result)))
    return pa.table({"result": pa.array(contents, pa.large_binary())})
