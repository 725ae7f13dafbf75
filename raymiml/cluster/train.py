"""Run all the trainings of a Co-ASL fit as one run of Ray Train, and follow it from the driver."""

import json
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from typing import IO, Any

import psutil
import ray
from ray.train.torch import TorchConfig, TorchTrainer

from raymiml.cluster import capacity, train_worker
from raymiml.cluster.connection import is_worker
from raymiml.cluster.resources import Resources
from raymiml.cluster.shared_files import unshared_folder
from raymiml.cluster.train_worker import LoopbackConfig, ReportToFile, train
from raymiml.coasl.config import CHECKPOINT_NAMES, Recipe, Update
from raymiml.core.errors import InputError, RunError, counted
from raymiml.core.process import in_background, process_state_restored
from raymiml.core.progress import stage
from raymiml.storage.folderless import without_folders
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_POLL_SECONDS, _STOP_SECONDS = 0.1, 60
_ENVIRONMENT = {
    # The controller takes one report per health check, and workers wait for it.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    # An elastic run may first ask for a node that has just left.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
}
# Each starts an actor, for the dashboard and for spot nodes. A local Ray has neither.
_FOR_CLUSTERS = "RAY_TRAIN_ENABLE_STATE_TRACKING", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"


def train_on_ray(
    recipe: Recipe, resources: Resources, callback: Callable[[Update], None], run: Location | None
) -> Any:
    """Do as `train_recipe` does, on Ray Train's workers.

    callback: is called in this process. An exception from it ends the workers and is raised.
    run: the folder of Ray's checkpoints, if they are to outlast this call. Those that one process
        wrote beside it are where training starts if Ray has none.
    """
    n_workers = resources.n_workers or 1
    with ExitStack() as stack:
        starting = stack.enter_context(ExitStack())
        starting.enter_context(stage(f"Starting {capacity.describe_workers(resources, n_workers)}"))
        # Ray's own backend starts NCCL before our code, and would hide why a GPU is of no use.
        check_gpus = resources.gpus_per_worker > 0 and not capacity.is_on_loopback()
        capacity.wait_for_room(resources, n_workers, check_gpus)
        storage = Location.of(resources.storage_path or capacity.session_dir())
        folder = run or storage / f"raymiml-coasl-{uuid.uuid4().hex[:8]}"
        if not run:
            stack.callback(folder.delete_folder)
        if problem := unshared_folder(folder, resources):
            remedy = "Set resources.storage_path to a URI, or to a folder that all nodes mount."
            log.warning("%s So the loss of a worker would start training anew. %s", problem, remedy)
        names = [n for n in run.parent.names() if fnmatch(n, CHECKPOINT_NAMES)] if run else []
        saved = {name: (folder.parent / name).read_bytes() for name in names}
        config = train_worker.loop_config(recipe, resources, None if problem else saved)
        reports = stack.enter_context(tempfile.NamedTemporaryFile("r", prefix="raymiml-"))
        switches = dict.fromkeys(_FOR_CLUSTERS, str(int(not capacity.is_local())))
        stack.enter_context(process_state_restored(**_ENVIRONMENT | switches | os.environ))
        fit = in_background(_trainer(config, resources, folder, reports.name).fit)
        try:
            for update in _follow(fit, reports.file, resources):
                starting.close()
                callback(update)
        finally:
            # Without the file, the controller ends the run at the next report.
            reports.close()
            if ray.is_initialized() and capacity.max_workers(resources):
                wait([fit], _STOP_SECONDS)
    try:
        trained, notes = fit.result().return_value
    except train.TrainingFailedError as error:
        if isinstance(cause := getattr(error, "controller_failure", error), InputError | RunError):
            raise cause from None
        raise RunError(f"Ray Train failed: {cause}") from None
    for note in notes:
        log.info("%s", note)
    return trained


def _trainer(config: dict[str, Any], resources: Resources, run: Location, reports: str) -> Any:
    least, most = _worker_range(resources)
    environment = {} if resources.gpus_per_worker else {"CUDA_VISIBLE_DEVICES": ""}
    if on_loopback := capacity.is_on_loopback():
        addresses = psutil.net_if_addrs().items()
        name = next(n for n, own in addresses if any(a.address == "127.0.0.1" for a in own))
        environment |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return TorchTrainer(
        train_worker.train_loop_per_worker,
        train_loop_config=config,
        torch_config=LoopbackConfig() if on_loopback else TorchConfig(),
        scaling_config=train.ScalingConfig(
            num_workers=(least, most) if least < most else most,
            use_gpu=resources.gpus_per_worker > 0,
            resources_per_worker=capacity.worker_bundle(resources),
        ),
        run_config=train.RunConfig(
            name=run.name,
            storage_path=run.parent.path,
            storage_filesystem=without_folders(run),
            # `ReportToFile` counts the failures, since Ray would count over the whole run.
            failure_config=train.FailureConfig(max_failures=-1),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
            callbacks=[ReportToFile(reports)],
            worker_runtime_env={"env_vars": environment},
        ),
    )


def _worker_range(resources: Resources) -> tuple[int, int]:
    """A local Ray loses no node, and trials of a sweep would take each other's workers."""
    most = resources.n_workers or 1
    is_fixed = is_worker() or capacity.is_local()
    return most if is_fixed else min(resources.min_workers, most), most


def _follow(fit: Future[Any], reports: IO[str], resources: Resources) -> Iterator[Update]:
    """Yield the updates until the run ends, and say what becomes of its workers."""
    waiter = capacity.CapacityWaiter(resources, _worker_range(resources)[0])
    text, n_workers, has_ended, histories = "", None, False, dict[str, list[Any]]()
    while not has_ended:
        has_ended = bool(wait([fit], _POLL_SECONDS).done)
        *lines, text = (text + reports.read()).split("\n")
        for report in map(json.loads, lines):
            if not report:
                log.info("A worker was lost. Training goes on from the last checkpoint.")
                n_workers = None
                continue
            if report["n_workers"] != n_workers:
                log.info("Training on %s.", counted(n_workers := report["n_workers"], "worker"))
            for name, n_steps, n_epochs, step, n_known, records in report["updates"]:
                histories[name] = histories.get(name, [])[:n_known] + records
                yield Update(name, n_steps, n_epochs, step, histories[name])
        if not (n_workers or has_ended or is_worker()):
            waiter.has_room()


def unpack_checkpoint(run: Location) -> None:
    """Move the files of a Train run's checkpoint beside its folder, for one process to go on."""
    with suppress(RuntimeError):  # The run has saved none.
        if latest := train.Result.from_path(run.path, without_folders(run)).checkpoint:
            source = run / latest.path.rpartition("/")[2]
            for name in source.names():
                (run.parent / name).write((source / name).read_bytes())
    run.delete_folder()
