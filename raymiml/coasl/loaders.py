"""Load a worker's batches of vectors, bags or pictures onto its device."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raymiml.coasl.attention import BagBatch
from raymiml.coasl.config import CoASLConfig
from raymiml.coasl.devices import WorkerDevice
from raymiml.coasl.networks import as_float_tensor
from raymiml.coasl.picture_loader import PictureLoader
from raymiml.coasl.stored_loader import StoredLoader
from raymiml.data.stored_samples import StoredSamples

BatchLoader = Callable[[list[np.ndarray], int | None], Iterator[Tensor | BagBatch]]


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
    return VectorLoader(X, worker.device)


class VectorLoader:
    """Keeps all feature vectors on the device, and indexes batches from them."""

    def __init__(self, X: np.ndarray, device: torch.device) -> None:
        self._X = as_float_tensor(X).to(device)

    def __call__(self, batches: list[np.ndarray], epoch: int | None) -> Iterator[Tensor]:
        # One copy to the device for the epoch, since each such copy makes the host wait.
        order = torch.from_numpy(np.concatenate(batches)).to(self._X.device)
        return (self._X[indices] for indices in order.split([len(batch) for batch in batches]))
