"""Run Co-ASL's training loop on Ray Train, with a process group on the workers' own GPUs."""

import _thread
import logging
import os
import threading
import time
import uuid
from contextlib import suppress
from typing import Any, cast

import psutil
import ray
import torch
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.placement_group import PlacementGroup
from ray.util.queue import Empty, Queue

from raymiml.cluster import capacity, gpus
from raymiml.cluster.connection import is_worker
from raymiml.cluster.executor import get_result
from raymiml.cluster.resources import Resources
from raymiml.coasl.config import ProgressCallback, TrainingInputs, TrainingProgress, TrainingResult
from raymiml.core.errors import InputError, RunError
from raymiml.data.targets import PackedMarks

log = logging.getLogger(__name__)

# Ray picks Train's classes at run time, and type checkers see those of its older API.
train: Any = ray.train

MAX_RESTARTS = 5
_STOP_SECONDS = 60
_NO_UPLOAD = train.CheckpointUploadMode.NO_UPLOAD
_TRAIN_ENVIRONMENT = {
    # The controller takes one report per health check, and workers wait for it.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    # Waiting for room is no failure. The driver says what it waits for, and gives up.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1000000",
    # For the dashboard.
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",
}


class CheckedTorchConfig(TorchConfig):
    """Ray Train's configuration for torch, with the backend below."""

    @property
    def backend_cls(self) -> Any:
        return _CheckedBackend


class _CheckedBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Checks each worker's GPU before NCCL meets it, and keeps a loopback Ray on loopback."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        if errors := [error for error in worker_group.execute(_prepare_worker) if error]:
            raise errors[0]
        if capacity.is_on_loopback():
            # torch's usual TCP store would listen on all interfaces, so they meet through a file.
            store_url = f"file://{capacity.session_dir()}-{uuid.uuid4().hex}"
            worker_group.execute(_init_process_group, store_url)
        else:
            super().on_start(worker_group, backend_config)


def _prepare_worker() -> RunError | None:
    """Return the error, since one that is raised comes back with a traceback for a message."""
    try:
        gpus.prepare_worker()
    except RunError as error:
        return error
    return None


def _init_process_group(store_url: str) -> None:
    """Join torch's process group on the loopback interface."""
    addresses = psutil.net_if_addrs()
    interface = next(n for n in addresses if any(a.address == "127.0.0.1" for a in addresses[n]))
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    backend = "nccl" if ray.get_gpu_ids() else "gloo"
    torch.distributed.init_process_group(backend, store_url, rank=rank, world_size=size)


def train_on_ray(
    inputs: TrainingInputs,
    resources: Resources,
    callback: ProgressCallback,
    saved: bytes | None,
    passes_checkpoints: bool = True,
) -> TrainingResult:
    """Run Co-ASL's training loop on Ray Train's workers, from the checkpoint `saved` if given.

    `callback` is called in this process. An exception from it ends the workers and is raised.
    It gets the checkpoints only if `passes_checkpoints`, since they grow with the data.
    """
    n_workers = resources.n_workers or 1
    waiter = capacity.CapacityWaiter(resources, n_workers)
    log.info("Training with %s.", capacity.describe_workers(resources, n_workers))
    beside_driver: dict[str, Any] = {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        # Not in the placement group of a Tune trial that may be calling.
        "scheduling_strategy": "DEFAULT",
    }
    reports = Queue(actor_options=beside_driver)
    run_path = f"{capacity.session_dir()}/raymiml-coasl-{uuid.uuid4().hex[:8]}"
    inputs = inputs._replace(train=inputs.train._replace(Y=cast(Any, PackedMarks(inputs.train.Y))))
    config = {"inputs": ray.put(inputs), "saved": ray.put(saved), "run_path": run_path}
    config["passes_checkpoints"] = passes_checkpoints
    fit = _fit_trainer.options(**beside_driver).remote(config, resources, reports)
    is_running, n_failures = False, 0
    try:
        while True:
            has_ended = bool(ray.wait([fit], timeout=0)[0])
            for progress in _take_reports(reports):
                n_failures += progress is None
                if progress:
                    callback(progress)
                elif is_running and n_failures <= MAX_RESTARTS:
                    log.info("A worker was lost. Training goes on from the last checkpoint.")
                is_running = progress is not None
            if has_ended:
                return get_result(fit)
            # A sweep's trial queues behind the other trials, however long they take.
            is_starting = not is_running and not is_worker()
            waiter.has_room(is_queued=is_starting and bool(_pending_groups(resources)))
    finally:
        if ray.is_initialized():
            reports.shutdown(force=True)
            deadline = time.monotonic() + _STOP_SECONDS
            while not ray.wait([fit], timeout=0.2)[0] and time.monotonic() < deadline:
                # The controller hears no abort while it waits for its placement group.
                for group in [] if is_running else _pending_groups(resources):
                    ray.util.remove_placement_group(group)


def _take_reports(reports: Queue) -> list[Any]:
    """Take the queued reports, leaving out any that a later checkpoint has made obsolete."""
    try:
        batch = [reports.get(timeout=0.5), *reports.get_nowait_batch(reports.size())]
    except Empty:
        return []
    newest = max((i for i, report in enumerate(batch) if report and report.checkpoint), default=0)
    return [report for i, report in enumerate(batch) if i >= newest or report is None]


def _pending_groups(resources: Resources) -> list[PlacementGroup]:
    """List this job's placement groups that are waiting for room for such workers."""
    job_id = ray.get_runtime_context().get_job_id()
    bundles = [capacity.worker_bundle(resources)] * (resources.n_workers or 1)
    return [
        PlacementGroup(ray.PlacementGroupID.from_hex(group_id))
        for group_id, row in ray.util.placement_group_table().items()
        if group_id.endswith(job_id)
        and row["state"] == "PENDING"
        and list(row["bundles"].values()) == bundles
    ]


@ray.remote(max_calls=1, max_retries=0)
def _fit_trainer(config: dict[str, Any], resources: Resources, reports: Queue) -> Any:
    """Run `TorchTrainer.fit` until it ends or the driver shuts `reports` down.

    It has a process of its own because it blocks, is configured through the environment, and
    can be aborted only by a SIGINT, whose handler it replaces for good. `config` holds references
    to the training `inputs` and to the `saved` checkpoint or None, and a `run_path` on this node,
    where only the controller writes.
    """
    os.environ.update(_TRAIN_ENVIRONMENT | dict(os.environ))
    threading.Thread(target=_abort_on_shutdown, args=[reports], daemon=True).start()
    storage_path, name = os.path.split(config["run_path"])
    trainer = TorchTrainer(
        train_loop_per_worker,
        train_loop_config=config | {"n_cpus": resources.cpus_per_worker},
        torch_config=CheckedTorchConfig(),
        scaling_config=train.ScalingConfig(
            num_workers=resources.n_workers or 1,
            use_gpu=resources.gpus_per_worker > 0,
            resources_per_worker=capacity.worker_bundle(resources),
        ),
        run_config=train.RunConfig(
            name=name,
            storage_path=storage_path,
            failure_config=train.FailureConfig(MAX_RESTARTS, controller_failure_limit=MAX_RESTARTS),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
            callbacks=[ReportToDriver(reports, config["passes_checkpoints"])],
        ),
    )
    try:
        return trainer.fit().return_value  # type: ignore[attr-defined]
    except train.ControllerError as error:
        if isinstance(error.controller_failure, InputError | RunError):
            raise error.controller_failure from None
        raise RunError(f"Ray Train failed: {error.controller_failure}") from None
    except train.TrainingFailedError as error:
        raise RunError(f"Training gave up after {MAX_RESTARTS} restarts: {error}") from None


def _abort_on_shutdown(reports: Queue) -> None:
    """Wait until the queue is gone, and then set off Ray Train's SIGINT handler."""
    with suppress(ray.exceptions.RayError):
        while True:
            reports.size()
            time.sleep(0.2)
    _thread.interrupt_main()


class InMemoryCheckpoint(train.Checkpoint):
    """A checkpoint that carries its content, so that nodes need no storage in common.

    The controller keeps the latest one and gives it to restarted workers. `path` only names it.
    """

    def __init__(self, path: str, content: bytes) -> None:
        super().__init__(path)
        self.content = content


def train_loop_per_worker(config: dict[str, Any]) -> Any:
    """Train from the latest checkpoint, reporting the step and the last epoch's metrics.

    Rank 0 returns the `TrainingResult`.
    """
    # Here, so that Ray Train's controller does not spend seconds importing timm.
    from raymiml.coasl import loop
    from raymiml.coasl.loaders import WorkerDevice

    on_gpu = get_device().type == "cuda"
    torch.set_num_threads(1 if on_gpu else config["n_cpus"])
    torch.backends.cudnn.benchmark = True
    device = WorkerDevice(get_device(), config["n_cpus"] if on_gpu else 0)
    latest = train.get_checkpoint()
    saved = latest.content if latest else ray.get(config["saved"])
    is_first = True

    def report(progress: TrainingProgress) -> None:
        nonlocal is_first
        step, history, content = progress
        metrics = {"step": step, **(history[-1] if history else {})}
        if is_first:
            metrics["history"], is_first = history, False
        path = f"{config['run_path']}/checkpoint_{len(history):06}"
        checkpoint = InMemoryCheckpoint(path, content) if content else None
        train.report(metrics, checkpoint, checkpoint_upload_mode=_NO_UPLOAD)

    result = loop.train(ray.get(config["inputs"]), device, report, saved, True)
    return result if torch.distributed.get_rank() == 0 else None


class ReportToDriver(train.UserCallback):
    """Puts each report on the driver's queue as a `TrainingProgress`, and None for a failure."""

    def __init__(self, reports: Queue, passes_checkpoints: bool) -> None:
        self._reports, self._passes_checkpoints = reports, passes_checkpoints
        self._history: list[dict[str, Any]] = []

    def after_report(self, run_context: Any, metrics: list[Any], checkpoint: Any) -> None:
        """Rebuild the history, which workers report in full only when they start."""
        record = dict(metrics[0])
        step, self._history = record.pop("step"), record.pop("history", self._history)
        if record.get("epoch", 0) > len(self._history):
            self._history = [*self._history, record]
        if checkpoint:
            # Ray Train fails if a checkpoint that it wants to delete has no folder.
            os.makedirs(checkpoint.path, exist_ok=True)
        content = checkpoint.content if checkpoint and self._passes_checkpoints else None
        self._reports.put(TrainingProgress(step, self._history, content))

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        """End the run on an error that a restart would only meet again."""
        for error in worker_exceptions.values():
            if isinstance(error, InputError | RunError):
                raise error
        self._reports.put(None)
