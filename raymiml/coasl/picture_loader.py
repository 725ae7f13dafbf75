"""Load a worker's batches of pictures from their files."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raymiml.coasl.config import CoASLConfig
from raymiml.coasl.devices import WorkerDevice
from raymiml.core.errors import InputError
from raymiml.encoders.picture_transforms import load_pictures


class _PictureBatchDataset(Dataset[Tensor | Exception]):
    """Maps (sample indices, epoch) to a batch of decoded pictures.

    An error for the user is returned, not raised: from a loader process it would come back with a
    traceback for a message.
    """

    def __init__(self, paths: Sequence[str], config: CoASLConfig) -> None:
        backbone = config.architecture.backbone
        assert backbone
        self._paths, self._config, self._image_size = paths, config, backbone.image_size

    def __getitem__(self, key: tuple[np.ndarray, int | None]) -> Tensor | Exception:
        (indices, epoch), seeds = key, None
        if epoch is not None and self._config.augment:
            seeds = [self._config.seed_for("augment", epoch, int(index)) for index in indices]
        try:
            return load_pictures([self._paths[index] for index in indices], self._image_size, seeds)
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
