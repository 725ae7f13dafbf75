"""Load a worker's batches of vectors, bags or pictures onto its device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raymiml.coasl.config import CoASLConfig
from raymiml.coasl.networks import BagBatch, as_float_tensor
from raymiml.coasl.stored_loader import StoredLoader
from raymiml.core.errors import InputError
from raymiml.data.passes import StoredSamples

BatchLoader = Callable[[list[np.ndarray], int | None], Iterator[Tensor | BagBatch]]


class WorkerDevice(NamedTuple):
    """A worker's device, and the number of processes that decode pictures for it."""

    device: torch.device
    n_loader_processes: int = 0


def make_loader(X: Any, config: CoASLConfig, worker: WorkerDevice) -> BatchLoader:
    """Build the loader for the kind of sample in `X`.

    Call it with each batch's sample indices and the epoch, and it yields the batches. With an
    epoch they are for training, and may be augmented. With None they are for evaluation.
    """
    if config.architecture.backbone:
        return PictureLoader(X, config, worker)
    if isinstance(X, StoredSamples):
        return StoredLoader(X, worker.device)
    if config.architecture.takes_bags:
        return lambda batches, _: (
            BagBatch.from_bags([X[i] for i in indices]).to(worker.device) for indices in batches
        )
    vectors = as_float_tensor(X).to(worker.device)

    def from_device(batches: list[np.ndarray], epoch: int | None) -> Iterator[Tensor]:
        # One copy to the device for the epoch, since each such copy makes the host wait.
        order = torch.from_numpy(np.concatenate(batches)).to(worker.device)
        return (vectors[indices] for indices in order.split([len(batch) for batch in batches]))

    return from_device


@dataclass
class _PictureBatchDataset(Dataset[Tensor | Exception]):
    """Maps (sample indices, epoch) to a batch of decoded pictures.

    An error for the user is returned, not raised: from a loader process it would come back with a
    traceback for a message.
    """

    paths: Sequence[str]
    config: CoASLConfig

    def __getitem__(self, key: tuple[np.ndarray, int | None]) -> Tensor | Exception:
        from raymiml.encoders.picture_encoder import load_pictures

        (indices, epoch), backbone, seeds = key, self.config.architecture.backbone, None
        assert backbone
        if epoch is not None and self.config.augment:
            seeds = [self.config.seed_for("augment", epoch, int(index)) for index in indices]
        try:
            return load_pictures([self.paths[index] for index in indices], backbone, seeds).pixels
        except (InputError, MemoryError) as error:
            return error


class PictureLoader:
    """Streams batches from picture files. They go to the device as uint8, a quarter of the size."""

    def __init__(self, paths: Sequence[str], config: CoASLConfig, worker: WorkerDevice) -> None:
        self._device = worker.device
        self._sampler: list[tuple[np.ndarray, int | None]] = []
        self._loader = DataLoader(
            _PictureBatchDataset(paths, config),
            sampler=self._sampler,
            batch_size=None,
            num_workers=worker.n_loader_processes,
            persistent_workers=worker.n_loader_processes > 0,
            pin_memory=worker.device.type == "cuda",
            # The loader draws a seed, which must not come from the stream that dropout uses.
            generator=torch.Generator(),
        )

    def __call__(self, batches: list[np.ndarray], epoch: int | None) -> Iterator[Tensor]:
        self._sampler[:] = [(indices, epoch) for indices in batches]
        for batch in self._loader:
            if isinstance(batch, Exception):
                raise batch
            yield batch.to(self._device, non_blocking=True)
