"""The training loop. Every worker runs it, and so does a fit in one process."""

import io
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raymiml.coasl.config import EpochRecord, EpochWeights, TrainingInputs, TrainingResult, Update
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.loaders import WorkerDevice, make_loader
from raymiml.coasl.selection import PeerOutputs
from raymiml.coasl.stored_loader import sample_order
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import InputError, RunError
from raymiml.core.executor import batch_slices
from raymiml.encoders.torch_network import state_arrays
from raymiml.evaluation.metrics import expected_map

FIRST_TRAINING = "Training"
_STEPS_BETWEEN_REPORTS = 50
_MAX_CHECKPOINT_TIME_FRACTION = 0.1

Callback = Callable[[Update], None]


def train(
    inputs: TrainingInputs,
    device: WorkerDevice,
    callback: Callback,
    saved: bytes | None = None,
    save: bool = False,
    name: str = FIRST_TRAINING,
) -> TrainingResult:
    """Train the peers by Algorithm 1, from the start or from the checkpoint `saved`.

    Every rank calls `callback`, equally often: at the start, every `_STEPS_BETWEEN_REPORTS` steps,
    and after each epoch. With `save`, rank 0 passes it a checkpoint after the last epoch, and after
    any other unless saving would take more than `_MAX_CHECKPOINT_TIME_FRACTION` of the time.
    """
    gpus = [device.device] if device.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad():
            return _Trainer(inputs, device, callback, name).run(saved, save)
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The GPU ran out of memory with a batch_size of {inputs.config.batch_size}. Lower "
            "batch_size or image_size, or share the batch among more workers."
        ) from error


class _Trainer:
    """Runs one worker's epochs: training, validation, checkpoints and progress reports."""

    def __init__(
        self, inputs: TrainingInputs, worker: WorkerDevice, callback: Callback, name: str
    ) -> None:
        self._inputs, self._config, self._device = inputs, inputs.config, worker.device
        self._group, self._callback, self._name = DataParallelGroup.current(), callback, name
        self._state = TrainState(inputs, self._group, worker.device)
        self._train_loader = make_loader(inputs.train.X, inputs.config, worker)
        if inputs.validation:
            self._validation_loader = make_loader(inputs.validation.X, inputs.config, worker)
        self._history: list[EpochRecord] = []

    def run(self, saved: bytes | None, save: bool) -> TrainingResult:
        """Run the epochs that remain, and return the last one's weights and the best one's."""
        state, n_epochs = self._state, self._config.n_epochs
        best = self._load_checkpoint(saved) if saved else None
        self._report()
        next_save = 0.0
        for epoch in range(len(self._history), n_epochs):
            started = time.monotonic()
            record = {"epoch": epoch + 1} | self._train_epoch(epoch)
            logits, metrics = self._validate()
            self._history.append(record | metrics | {"seconds": time.monotonic() - started})
            maps = [line.get("map") or 0.0 for line in self._history]
            if best is None or maps[-1] >= maps[best.epoch - 1]:
                best = EpochWeights(epoch + 1, state_arrays(state.ema_model), logits)

            started, checkpoint = time.monotonic(), None
            if save and self._group.rank == 0 and (started >= next_save or epoch + 1 == n_epochs):
                checkpoint = self._dump_checkpoint(best)
            self._report(checkpoint)
            if checkpoint:
                next_save = started + (time.monotonic() - started) / _MAX_CHECKPOINT_TIME_FRACTION
        assert best is not None
        last = best
        if best.epoch < n_epochs:
            last = EpochWeights(n_epochs, state_arrays(state.ema_model), self._validate()[0])
        return TrainingResult(last, best, self._history)

    def _train_epoch(self, epoch: int) -> EpochRecord:
        """Shuffle the samples, take a step on each batch, and return the epoch's metrics.

        Asking whether the loss is finite makes the host wait for the device, so it is only done
        before each report.
        """
        config, state, group = self._config, self._state, self._group
        dropout_seed = config.seed_for("dropout", epoch, group.rank)
        torch.default_generator.manual_seed(dropout_seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(dropout_seed)
        rng = np.random.default_rng(config.seed_for("order", epoch))
        order = sample_order(self._inputs.train.X, config.batch_size, rng)
        blocks = batch_slices(len(order), config.batch_size)
        shards = [group.shard_indices(order[block], order) for block in blocks]
        batches = torch.from_numpy(order).to(self._device).split(config.batch_size)
        rates = state.selection_rule.begin_epoch(epoch)
        metrics = EpochMetrics(self._inputs.train.true_Y, self._device)
        for shard, indices in zip(self._train_loader(shards, epoch), batches, strict=True):
            metrics.update(*state.step(shard, indices))
            if state.global_step % _STEPS_BETWEEN_REPORTS == 0:
                self._require_finite(metrics.is_finite())
                self._report()
        group.broadcast_buffers(state.model)
        group.broadcast_buffers(state.ema_model)
        weights = state.model.state_dict().values()
        self._require_finite(metrics.is_finite() and all(w.isfinite().all() for w in weights))
        return metrics.compute() | rates

    @torch.no_grad()
    def _validate(self) -> tuple[np.ndarray | None, EpochRecord]:
        """Return the EMA model's validation logits, and the mAP of the pair and of each peer."""
        if not self._inputs.validation:
            return None, {}
        Y, outputs = self._inputs.validation.probabilities, []
        indices = sample_order(self._inputs.validation.X, 2 * self._config.batch_size)
        batches = [indices[block] for block in batch_slices(len(Y), 2 * self._config.batch_size)]
        shards = [self._group.shard_indices(batch, indices) for batch in batches]
        for shard, batch in zip(self._validation_loader(shards, None), batches, strict=True):
            with self._state.autocast():
                outputs.append(self._group.all_gather(self._state.ema_model(shard), len(batch)))
        logits = torch.cat(outputs, dim=1).cpu().numpy()[:, np.argsort(indices)]
        self._require_finite(bool(np.isfinite(logits).all()))
        scores = {"map": logits.mean(axis=0)}
        if len(logits) > 1:
            scores |= {"map_peer1": logits[0], "map_peer2": logits[1]}
        return logits, {key: expected_map(Y, value) for key, value in scores.items()}

    def _require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            raise RunError(
                f"The loss or the weights stopped being finite in epoch {len(self._history) + 1}, "
                f"so training has stopped. Lower learning_rate, which is "
                f"{self._config.learning_rate:g}, or on a GPU set mixed_precision to false."
            )

    def _report(self, checkpoint: bytes | None = None) -> None:
        plan = self._name, self._config.n_steps(len(self._state.Y)), self._config.n_epochs
        self._callback(Update(*plan, self._state.global_step, list(self._history), checkpoint))

    def _dump_checkpoint(self, best: EpochWeights) -> bytes:
        saved = {
            "train_state": self._state.state_dict(),
            "history": self._history,
            "best_epoch": best.epoch,
            "best_weights": {name: torch.from_numpy(array) for name, array in best.weights.items()},
            "best_logits": None if best.logits is None else torch.from_numpy(best.logits),
        }
        torch.save(saved, buffer := io.BytesIO())
        return buffer.getvalue()

    def _load_checkpoint(self, content: bytes) -> EpochWeights:
        """Restore the state and the history, and return the best epoch so far."""
        try:
            saved = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            self._state.load_state_dict(saved["train_state"])
            self._history = saved["history"]
            weights = {name: tensor.numpy() for name, tensor in saved["best_weights"].items()}
            logits = None if saved["best_logits"] is None else saved["best_logits"].numpy()
            return EpochWeights(saved["best_epoch"], weights, logits)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # torch's reader fails in many ways on a damaged archive.
            raise InputError(
                f"The run's checkpoint is damaged ({type(error).__name__}). Delete the run's ray "
                "folder to train from the start."
            ) from error


class EpochMetrics:
    """An epoch's mean loss and label purity, summed on the device until they are asked for.

    Purity needs `true_Y`, the labels from before noise was injected. It is the fraction of right
    labels among the entries that were trained on, and among those dropped. True negatives do not
    count, since their number would put every purity near 1.
    """

    def __init__(self, true_Y: np.ndarray | None, device: torch.device) -> None:
        self._true_Y = None if true_Y is None else torch.tensor(true_Y, device=device)
        self._loss = torch.zeros((), dtype=torch.float64, device=device)
        self._n_samples = 0
        self._purity_counts = torch.zeros((2, 2), dtype=torch.int64, device=device)

    def update(self, batch: PeerOutputs, train_mask: Tensor) -> None:
        """Add one step. Purity is counted as (trained on, dropped) by (right, all)."""
        # Times 0, an infinite logit whose loss is finite still leaves a NaN.
        self._loss += batch.losses.sum() / len(train_mask) + batch.logits.mul(0).sum()
        self._n_samples += len(batch.indices)
        if self._true_Y is not None:
            given, true = batch.targets == 1, self._true_Y[batch.indices] == 1
            counted = torch.stack([given & true, given | true])[:, None]
            masks = torch.stack([train_mask, ~train_mask])[:, None]
            self._purity_counts += (masks & counted).sum((2, 3, 4))

    def is_finite(self) -> bool:
        """Say whether all losses and logits were finite. All workers give the same answer."""
        return bool(self._loss.isfinite())

    def compute(self) -> EpochRecord:
        record: EpochRecord = {"loss": float(self._loss) / self._n_samples}
        if self._true_Y is not None:
            purities = (n_right / n if n else None for n_right, n in self._purity_counts.tolist())
            record |= zip(("purity", "purity_dropped"), purities, strict=True)
        return record
