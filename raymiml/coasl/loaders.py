"""One worker's inputs, batch after batch, on its device."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raymiml.coasl.attention import BagBatch
from raymiml.coasl.config import CoASLConfig
from raymiml.core.errors import InputError
from raymiml.encoders import picture_transforms


class WorkerDevice(NamedTuple):
    """A worker's device, and how many processes may decode pictures for it."""

    device: torch.device
    n_loaders: int = 0

    @classmethod
    def alone(cls, device: torch.device) -> "WorkerDevice":
        """On a CPU the network needs all cores, so pictures are decoded between steps."""
        return cls(device, min(8, torch.get_num_threads()) if device.type == "cuda" else 0)


class BatchLoader(Protocol):
    def __call__(self, slices: list[np.ndarray], epoch: int | None = None) -> Iterator[Any]:
        """The samples of each slice. With an epoch they are for training, and may be augmented."""


def make_loader(X: Any, plan: CoASLConfig, seat: WorkerDevice) -> BatchLoader:
    if plan.architecture.backbone:
        return PictureLoader(X, plan, seat)
    return (BagLoader if plan.architecture.takes_bags else VectorLoader)(X, seat.device)


class BagLoader:
    def __init__(self, bags: Sequence[np.ndarray], device: torch.device) -> None:
        self._bags, self._device = bags, device

    def __call__(self, slices: list[np.ndarray], epoch: int | None = None) -> Iterator[BagBatch]:
        return (BagBatch.of([self._bags[row] for row in rows]).to(self._device) for rows in slices)


class VectorLoader:
    def __init__(self, X: np.ndarray, device: torch.device) -> None:
        self._X = torch.tensor(X, dtype=torch.float32, device=device)

    def __call__(self, slices: list[np.ndarray], epoch: int | None = None) -> Iterator[Tensor]:
        # One copy to the device for the epoch, since each such copy makes the host wait.
        rows = torch.from_numpy(np.concatenate(slices)).to(self._X.device)
        return (self._X[part] for part in rows.split([len(part) for part in slices]))


class _Slices(Dataset[Tensor | InputError]):
    def __init__(self, paths: Sequence[str], plan: CoASLConfig) -> None:
        assert plan.architecture.backbone
        self._paths, self._plan, self._size = paths, plan, plan.architecture.backbone.image_size

    def __getitem__(self, request: tuple[np.ndarray, int | None]) -> Tensor | InputError:
        rows, epoch = request
        try:
            return picture_transforms.as_batch([self._load(int(row), epoch) for row in rows])
        except InputError as error:
            # Raised in a loader process, it would come back with a traceback for a message.
            return error

    def _load(self, row: int, epoch: int | None) -> np.ndarray:
        seed = None
        if epoch is not None and self._plan.augment:
            seed = self._plan.seed_for("augment", epoch, row)
        return picture_transforms.load(self._paths[row], self._size, seed)


class PictureLoader:
    """Streams from the files. Pictures travel to the device as uint8, a quarter of their size."""

    def __init__(self, paths: Sequence[str], plan: CoASLConfig, seat: WorkerDevice) -> None:
        self._device = seat.device
        self._requests: list[tuple[np.ndarray, int | None]] = []
        self._loader = DataLoader(
            _Slices(paths, plan),
            sampler=self._requests,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=seat.n_loaders,
            persistent_workers=seat.n_loaders > 0,
            pin_memory=seat.device.type == "cuda",
            # The loader draws a seed, which must not come from the stream that dropout uses.
            generator=torch.Generator(),
        )

    def __call__(self, slices: list[np.ndarray], epoch: int | None = None) -> Iterator[Tensor]:
        self._requests[:] = [(rows, epoch) for rows in slices]
        for batch in self._loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch.to(self._device, non_blocking=True)


def _unchanged(batch: Any) -> Any:
    return batch
