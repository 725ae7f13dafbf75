"""The epochs. Every worker runs this same loop, and so does a fit in one process."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from raymiml.coasl import checkpoint
from raymiml.coasl.config import (
    EpochRecord,
    EpochWeights,
    ProgressCallback,
    TrainingInputs,
    TrainingProgress,
    TrainingResult,
)
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.epoch_metrics import EpochMetrics
from raymiml.coasl.loaders import WorkerDevice, make_loader
from raymiml.coasl.train_state import TrainState
from raymiml.core.errors import RunError
from raymiml.core.executor import batch_slices
from raymiml.encoders.backbones import as_arrays
from raymiml.evaluation.metrics import mean_average_precision

# Asking whether the loss is finite makes the host wait for the device, so it is not done each step.
_STEPS_BETWEEN_CHECKS = 50
# An epoch goes without a checkpoint if saving would take more than this share of the time.
_CHECKPOINT_SHARE = 0.1


def train(
    lesson: TrainingInputs,
    seat: WorkerDevice,
    report: ProgressCallback,
    saved: bytes | None = None,
    save: bool = False,
) -> TrainingResult:
    """Train from the start, or from the checkpoint `saved`. Every worker reports.

    save: whether reports carry checkpoints.
    """
    gpus = [seat.device] if seat.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.enable_grad():
            return _Worker(lesson, seat, report).run(saved, save)
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The GPU ran out of memory with a batch_size of {lesson.config.batch_size}. Lower "
            "batch_size or image_size, or share the batch among more workers."
        ) from error


class _Worker:
    def __init__(
        self, lesson: TrainingInputs, seat: WorkerDevice, report: ProgressCallback
    ) -> None:
        self._lesson, self._plan, self._device = lesson, lesson.config, seat.device
        self._team = DataParallelGroup.current()
        self._report = report
        self._learner = TrainState(lesson, self._team, seat.device)
        self._feed = make_loader(lesson.train.X, lesson.config, seat)
        if lesson.validation:
            self._validation_feed = make_loader(lesson.validation.X, lesson.config, seat)
        true_Y = lesson.train.true_Y
        self._true_Y = None if true_Y is None else torch.tensor(true_Y, device=seat.device)
        self._history: list[EpochRecord] = []

    def run(self, saved: bytes | None, save: bool) -> TrainingResult:
        learner, best = self._learner, None
        if saved:
            self._history, best = checkpoint.restore(learner, saved)
        self._report(TrainingProgress(learner.n_done, list(self._history)))
        save_after = 0.0
        for epoch in range(len(self._history), self._plan.n_epochs):
            started = time.monotonic()
            record = {"epoch": epoch + 1} | self._train_epoch(epoch)
            logits = self._validation_logits()
            record |= self._scores(logits)
            self._history.append(record | {"seconds": time.monotonic() - started})
            if best is None or _merit(record) >= _merit(self._history[best.epoch - 1]):
                best = EpochWeights(epoch + 1, as_arrays(learner.averaged), logits)

            started = time.monotonic()
            is_due = started >= save_after or epoch + 1 == self._plan.n_epochs
            content = None
            if save and is_due and self._team.rank == 0:
                content = checkpoint.dump(learner, self._history, best)
            self._report(TrainingProgress(learner.n_done, list(self._history), content))
            if content:
                save_after = started + (time.monotonic() - started) / _CHECKPOINT_SHARE
        assert best is not None
        last = best
        if best.epoch < self._plan.n_epochs:
            weights = as_arrays(learner.averaged)
            last = EpochWeights(self._plan.n_epochs, weights, self._validation_logits())
        return TrainingResult(last, best, self._history)

    def _train_epoch(self, epoch: int) -> EpochRecord:
        plan, learner = self._plan, self._learner
        self._seed_dropout(plan.seed_for("dropout", epoch, self._team.rank))
        order = np.random.default_rng(plan.seed_for("order", epoch)).permutation(len(learner.Y))
        slices = [
            self._team.share(order[b], order) for b in batch_slices(len(order), plan.batch_size)
        ]
        batches = torch.from_numpy(order).to(self._device).split(plan.batch_size)
        facts = learner.rule.begin_epoch(epoch)
        tally = EpochMetrics(self._true_Y, self._device)
        for inputs, rows in zip(self._feed(slices, epoch), batches, strict=True):
            tally.add(*learner.step(inputs, rows))
            if learner.n_done % _STEPS_BETWEEN_CHECKS == 0:
                self._require(tally.is_finite())
                self._report(TrainingProgress(learner.n_done, list(self._history)))
        for module in (learner.peers, learner.averaged):
            self._team.agree_on_buffers(module)
        weights = learner.peers.state_dict().values()
        self._require(tally.is_finite() and all(value.isfinite().all() for value in weights))
        return tally.record() | facts

    def _seed_dropout(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _require(self, is_finite: bool) -> None:
        if not is_finite:
            raise RunError(
                f"The loss or the weights stopped being finite in epoch {len(self._history) + 1}, "
                f"so training has stopped. Lower learning_rate, which is "
                f"{self._plan.learning_rate:g}, or on a GPU set mixed_precision to false."
            )

    @torch.no_grad()
    def _validation_logits(self) -> np.ndarray | None:
        if not self._lesson.validation:
            return None
        rows = np.arange(len(self._lesson.validation.Y))
        batches = [rows[block] for block in batch_slices(len(rows), 2 * self._plan.batch_size)]

        def gathered() -> Iterator[torch.Tensor]:
            feed = self._validation_feed([self._team.share(batch, rows) for batch in batches])
            for inputs, batch in zip(feed, batches, strict=True):
                with self._learner.autocast():
                    logits = self._learner.averaged(inputs)
                yield self._team.gather(logits, len(batch))

        logits = torch.cat(list(gathered()), dim=1).cpu().numpy()
        self._require(bool(np.isfinite(logits).all()))
        return logits

    def _scores(self, logits: np.ndarray | None) -> EpochRecord:
        if logits is None or not self._lesson.validation:
            return {}
        each = {f"map_peer{n}": own for n, own in enumerate(logits, start=1) if len(logits) > 1}
        return {
            name: mean_average_precision(self._lesson.validation.Y, scores)
            for name, scores in ({"map": logits.mean(axis=0)} | each).items()
        }


def _merit(record: EpochRecord) -> float:
    return record.get("map") or 0.0
