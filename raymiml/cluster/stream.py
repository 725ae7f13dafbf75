"""Map a function over a long stream on Ray, in order and in bounded memory."""

import logging
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import ray
import ray.data
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity, gpus
from raymiml.cluster.actor_pool import ActorPoolExecutor
from raymiml.cluster.executor import get_cached
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError

_ITEMS_PER_WORKER = 8


def stream_on_ray(
    function: Callable[[Any, Any], Any], shared: Any, items: Iterator[Any], resources: Resources
) -> Generator[Any, None, None]:
    """Yield `function(shared, item)` for each item, in order.

    Ray Data has no source that the driver feeds as it goes, and workers may not reach the driver's
    files, so the items go out a window at a time. Its actors would end with each window, so GPUs
    get a pool that lasts.
    """
    if resources.gpus_per_worker:
        yield from ActorPoolExecutor(resources).map(function, shared, items)
        return
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    shared_ref, waiter = ray.put(shared), capacity.CapacityWaiter(resources, 1)
    while True:
        n_items = _ITEMS_PER_WORKER * max(1, capacity.max_workers(resources))
        if not (item_refs := [ray.put(item) for item in islice(items, n_items)]):
            return
        waiter.wait()
        dataset = ray.data.range(len(item_refs), override_num_blocks=len(item_refs))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        dataset = dataset.map(
            partial(_apply, function, shared_ref, item_refs, resources.cpus_per_worker),
            num_cpus=resources.cpus_per_worker,
        )
        for row in sorted(dataset.take_all(), key=lambda row: row["id"]):
            result = ray.cloudpickle.loads(row["result"].tobytes())
            if isinstance(result, Exception):
                raise result
            yield result


def _apply(function: Any, shared_ref: Any, item_refs: Any, n_threads: int, row: Any) -> Any:
    """Apply `function` to the item that `row` numbers, and pickle the result or the error."""
    gpus.hide_unreserved_gpus()
    try:
        with threadpool_limits(n_threads):
            result = function(get_cached(shared_ref), ray.get(item_refs[row["id"]]))
    except (InputError, RunError) as error:
        result = error
    return {"id": row["id"], "result": np.frombuffer(ray.cloudpickle.dumps(result), np.uint8)}
