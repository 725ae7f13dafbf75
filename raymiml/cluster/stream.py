"""A long stream of work through Ray Data, in order and in bounded memory."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import ray
import ray.data
from threadpoolctl import threadpool_limits

from raymiml.cluster import capacity
from raymiml.cluster.executor import fetched
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError

_ITEMS_PER_WORKER = 8


def stream_on_ray(
    function: Callable[[Any, Any], Any], shared: Any, items: Iterator[Any], resources: Resources
) -> Iterator[Any]:
    """Yields `function(shared, item)`. Ray Data has no source that the driver feeds as it goes, and
    workers may not reach the driver's files, so the items go out a window at a time."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    stored, patience = ray.put(shared), capacity.CapacityWaiter(resources, 1)
    while window := list(
        islice(items, _ITEMS_PER_WORKER * max(1, capacity.max_workers(resources)))
    ):
        patience.wait()
        references = [ray.put(item) for item in window]
        del window
        work = {"function": function, "stored": [stored], "items": references}
        dataset = ray.data.range(len(references), override_num_blocks=len(references))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        dataset = dataset.map(
            _one,  # type: ignore[arg-type]
            fn_kwargs=work | {"n_threads": resources.cpus_per_worker},
            num_cpus=resources.cpus_per_worker,
            num_gpus=resources.gpus_per_worker,
        )
        for row in sorted(dataset.take_all(), key=lambda row: row["id"]):
            result = ray.cloudpickle.loads(row["result"].tobytes())
            if isinstance(result, Exception):
                raise result
            yield result


def _one(row: dict[str, Any], function: Any, stored: Any, items: Any, n_threads: int) -> Any:
    try:
        with threadpool_limits(n_threads):
            result = function(fetched(stored[0]), ray.get(items[row["id"]]))
    except (InputError, RunError) as error:
        result = error
    return {"id": row["id"], "result": np.frombuffer(ray.cloudpickle.dumps(result), np.uint8)}
