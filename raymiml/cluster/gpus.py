"""Keep each process to the GPUs that Ray has reserved for it."""

import os
from functools import cache
from typing import Any

from raymiml.cluster import connection
from raymiml.core.errors import RunError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def has_reserved_gpu() -> bool | None:
    """Tell whether Ray has reserved a GPU for this process, or None if Ray did not start it."""
    if connection.is_worker():
        import ray

        return bool(ray.get_gpu_ids())
    if connection.is_job_driver():
        # Ray sets the second variable for a job that has asked for no resources.
        is_unlimited = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES" in os.environ
        return bool(os.environ.get(_VISIBLE)) and not is_unlimited
    return None


def may_use_gpu(has_workers: bool) -> bool:
    """Tell whether this process may use a GPU. A driver with workers leaves the GPUs to them."""
    if (is_reserved := has_reserved_gpu()) is not None:
        return is_reserved
    return not has_workers and not connection.is_running_on_ray()


def hide_unreserved_gpus() -> None:
    """Hide all GPUs from a process that Ray started without one.

    Ray shows it all of them, and torch's optimizers turn to the first even for weights on the CPU.
    Ray never gives such a worker a GPU later.
    """
    if has_reserved_gpu() is False:
        os.environ[_VISIBLE] = ""


@cache
def prepare_worker() -> None:
    """Hide the GPUs that this worker has not reserved, or check that torch can use its own."""
    import ray

    hide_unreserved_gpus()
    # Ray Train shows a worker the GPUs of its neighbours too. Other makers' are not listed here.
    visible = os.environ.get(_VISIBLE, "").split(",")
    for gpu_id in map(str, ray.get_gpu_ids()):
        from raymiml.encoders.devices import find_gpu_fault

        if fault := find_gpu_fault(visible.index(gpu_id) if gpu_id in visible else None):
            node = ray.util.get_node_ip_address()
            raise RunError(f"torch cannot use GPU {gpu_id} of the node {node}: {fault}")


def check_group(group: Any, n_gpus: int) -> None:
    """Raise a `RunError` unless torch can use the GPUs of each bundle of a placement group."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    task = ray.remote(num_cpus=0, num_gpus=n_gpus)(lambda: prepare_worker())
    places = [PlacementGroupSchedulingStrategy(group, n) for n in range(group.bundle_count)]
    connection.get_result([task.options(scheduling_strategy=place).remote() for place in places])
