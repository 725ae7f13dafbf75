"""Map a function over items on GPUs, with Ray Data's pool of actors.

Tasks will not do, since Ray ends the process of each task that had a GPU.
"""

import logging
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import ray.data
from ray import cloudpickle

from raymiml.cluster import capacity, gpus
from raymiml.cluster.executor import MAX_TRIES, RayExecutor, death_error, is_loss
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError, RunError
from raymiml.core.executor import Item, Result, thread_limit
from raymiml.core.process import in_background
from raymiml.core.progress import count_in_stage


def on_actors(dataset: Any, actor: type, argument: Any, n_rows: int, resources: Resources) -> Any:
    """Map a Dataset's Arrow batches of `n_rows` with as many actors as the resources allow."""
    size = resources.n_workers or max(1, capacity.max_workers(resources))
    with warnings.catch_warnings():
        # The tries are endless by default, and have no named parameter to move to.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(
            actor,
            fn_constructor_args=[argument],
            batch_size=n_rows,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=size),
            num_cpus=resources.cpus_per_worker,
            num_gpus=resources.gpus_per_worker,
            max_task_retries=MAX_TRIES - 1,
        )


class _Worker:
    """Keeps `shared`, and so whatever the function builds on it, from one item to the next."""

    def __init__(self, work: tuple[Callable[[Any, Any], Any], Any, int]) -> None:
        self._function, self._shared, self._n_threads = work

    def __call__(self, block: Any) -> Any:
        results = [self._apply(cloudpickle.loads(item)) for item in block["item"].to_pylist()]
        node = ray.get_runtime_context().get_node_id()
        return block.set_column(0, "item", [[cloudpickle.dumps((node, own)) for own in results]])

    def _apply(self, item: Any) -> Any:
        """Return an error for the user, which Ray Data would wrap in a traceback."""
        try:
            gpus.prepare_worker()
            with thread_limit(self._n_threads):
                return self._function(self._shared, item)
        except (InputError, RunError, MemoryError) as error:
            return error


class GpuExecutor(RayExecutor):
    """An `Executor` whose workers each have a GPU. Its items are small, such as files' names."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def map(
        self, function: Callable[[Any, Item], Result], shared: Any, items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        if not (items := list(items)):
            return
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        capacity.wait_for_nodes(self._resources)
        waiter = capacity.CapacityWaiter(self._resources, 1)
        rows = [{"item": cloudpickle.dumps(item)} for item in items]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        dataset.context.execution_options.preserve_order = True
        work = function, shared, self._resources.cpus_per_worker
        results = iter(on_actors(dataset, _Worker, work, 1, self._resources).iter_rows())
        try:
            for number, item in enumerate(items):
                row = in_background(lambda: next(results))
                while not wait([row], timeout=1).done:
                    waiter.has_room()
                if (error := row.exception()) and is_loss(error):
                    raise death_error(number, item, error)
                node, result = cloudpickle.loads(row.result()["item"])
                if isinstance(result, Exception):
                    raise result
                count_in_stage("tasks_by_node", node[:8])
                yield result
        finally:
            # Until it is closed, Ray Data keeps the GPUs, and a thread that would connect anew
            # after `ray.shutdown`. It cannot be closed while it waits for a node.
            with suppress(ValueError):
                results.close()
