"""What Ray Train's workers and its controller run."""

import json
import logging
import tempfile
import time
import uuid
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, cast

import ray
import ray.train.collective
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, get_device

from raymiml.cluster import capacity, gpus
from raymiml.cluster.resources import Resources
from raymiml.coasl.config import Recipe, Update
from raymiml.core.errors import InputError, RunError
from raymiml.data.targets import PackedMarks

# Ray picks Train's classes at run time, and type checkers see those of its older API.
train: Any = ray.train

MAX_RESTARTS = 5
# A report stops the workers until the controller has taken the one before.
_SECONDS_BETWEEN_REPORTS = 0.5


class _WithoutProcessGroup(Backend):
    share_cuda_visible_devices = True


class LoopbackConfig(TorchConfig):
    """Leaves the process group to the workers, since torch's TCP store is open to all hosts."""

    backend_cls: Any = _WithoutProcessGroup


def loop_config(
    recipe: Recipe, resources: Resources, saved: dict[str, bytes] | None
) -> dict[str, Any]:
    """Make the config of `train_loop_per_worker`. With `saved` as None it makes no checkpoint."""
    samples = recipe.inputs.train._replace(Y=cast(Any, PackedMarks(recipe.inputs.train.Y)))
    recipe = recipe._replace(inputs=recipe.inputs._replace(train=samples))
    return {"inputs": ray.put((recipe, saved)), "n_cpus": resources.cpus_per_worker}


def train_loop_per_worker(config: dict[str, Any]) -> Any:
    """Train from the latest checkpoint. Rank 0 returns the result, and the lines of its log."""
    from raymiml.coasl.loaders import WorkerDevice
    from raymiml.coasl.recipe import train_recipe

    gpus.prepare_worker()
    on_gpu, context = get_device().type == "cuda", train.get_context()
    if not dist.is_initialized():
        own = f"file://{capacity.session_dir()}-{uuid.uuid4().hex}"
        place = {"rank": context.get_world_rank(), "world_size": context.get_world_size()}
        store = train.collective.broadcast_from_rank_zero(own)
        dist.init_process_group("nccl" if on_gpu else "gloo", store, **place)
    torch.set_num_threads(1 if on_gpu else config["n_cpus"])
    torch.backends.cudnn.benchmark = True
    (log := logging.getLogger("raymiml.coasl")).addHandler(notes := BufferingHandler(1000))
    log.setLevel(logging.INFO)
    recipe, saved = ray.get(config["inputs"])
    device = WorkerDevice(get_device(), config["n_cpus"] if on_gpu else 0)
    with tempfile.TemporaryDirectory() as folder:
        reporter = _Reporter(Path(folder), saved or {})
        trained = train_recipe(recipe, device, reporter, None if saved is None else reporter.read)
    return None if dist.get_rank() else (trained, [note.getMessage() for note in notes.buffer])


class _Reporter:
    """Reports a worker's updates. Ray's checkpoint is a folder with a file for each training."""

    def __init__(self, folder: Path, saved: dict[str, bytes]) -> None:
        self._folder, self._updates, self._n_known = folder, list[Any](), dict[str, int]()
        self._reported_at = 0.0
        if latest := train.get_checkpoint():
            latest.to_directory(folder)
        for name, content in {} if latest else saved.items():
            (folder / name).write_bytes(content)

    def read(self, name: str) -> bytes | None:
        return file.read_bytes() if (file := self._folder / name).exists() else None

    def __call__(self, update: Update) -> None:
        from raymiml.coasl.recipe import checkpoint_name

        *state, history, content = update
        n_known = self._n_known.get(update.training, 0)
        self._n_known[update.training] = len(history)
        self._updates.append([*state, n_known, history[n_known:]])
        is_late = time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS
        # Every worker has to report equally often, so rank 0 decides.
        is_due = torch.tensor([is_late or bool(content) or len(history) == update.n_epochs])
        dist.broadcast(is_due := is_due.to(get_device(), torch.uint8), 0)
        if not is_due.item():
            return
        if content:
            (self._folder / checkpoint_name(update.training)).write_bytes(content)
        metrics = {"n_workers": dist.get_world_size(), "updates": self._updates}
        metrics |= history[-1] if history else {}
        train.report(metrics, train.Checkpoint.from_directory(self._folder) if content else None)
        self._updates, self._reported_at = [], time.monotonic()


class ReportToFile(train.UserCallback):
    """Appends each report to a file that the driver reads, and null for a failure.

    It runs in the controller, which Ray puts on the driver's node. An error here ends the run.
    """

    def __init__(self, file: str) -> None:
        self._file, self._furthest, self._n_failures = file, dict[str, int](), 0

    def after_report(self, run_context: Any, metrics: list[Any], checkpoint: Any) -> None:
        for name, _, _, step, *_ in metrics[0]["updates"]:
            if step > self._furthest.get(name, 0):
                self._furthest[name], self._n_failures = step, 0
        self._append(metrics[0])

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        """End the run on an error that a restart would only meet again."""
        self._n_failures += 1
        for error in worker_exceptions.values():
            if isinstance(error, InputError | RunError):
                raise error
        if self._n_failures > MAX_RESTARTS:
            cause = next(iter(worker_exceptions.values()), "")
            raise RunError(f"Training gave up after {MAX_RESTARTS} restarts in vain: {cause}")
        self._append(None)

    def _append(self, report: Any) -> None:
        with open(self._file, "r+") as file:
            file.seek(0, 2)
            print(json.dumps(report), file=file)
