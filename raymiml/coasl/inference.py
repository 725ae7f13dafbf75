"""Trained networks as plain arrays, and their outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from raymiml.coasl.attention import BagBatch
from raymiml.coasl.config import Architecture
from raymiml.coasl.networks import Peers, on_device
from raymiml.core.executor import Executor, batch_slices
from raymiml.core.limits import MAX_IMAGE_SIZE
from raymiml.core.progress import Stage
from raymiml.encoders import picture_transforms
from raymiml.encoders.backbones import PictureEncoder, load_arrays
from raymiml.encoders.config import BackboneConfig
from raymiml.storage.model_file import Arrays

_PICTURES_PER_BATCH = 32
_PICTURES_PER_TASK = 256
_VECTORS_PER_BATCH = 4096
_BAGS_PER_BATCH = 256


@dataclass(frozen=True)
class InferenceNetwork:
    """The peers of an `Architecture`, or the frozen encoder of a `BackboneConfig`.

    The torch module is built on first use, wherever this has been sent. It takes a GPU if
    `may_use_gpu` and there is one.
    """

    shape: Architecture | BackboneConfig
    weights: Arrays
    may_use_gpu: bool = True

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def backbone(self) -> BackboneConfig | None:
        return self.shape if isinstance(self.shape, BackboneConfig) else self.shape.backbone

    def check_size(self) -> None:
        """Refuse a shape, as a model file declares it, that the weights are too few for."""
        if self.backbone and self.backbone.image_size > MAX_IMAGE_SIZE:
            raise ValueError(f"its image_size is past the limit of {MAX_IMAGE_SIZE}")
        if isinstance(shape := self.shape, Architecture):
            inner = 1 if shape.backbone else shape.hidden_size
            claimed = shape.n_peers * inner * max(shape.n_features, shape.n_labels)
            if shape.n_peers > 2 or claimed > sum(array.size for array in self.weights.values()):
                raise ValueError("its header declares a larger network than it has weights for")

    @cached_property
    def device(self) -> torch.device:
        return default_device() if self.may_use_gpu else torch.device("cpu")

    @cached_property
    def module(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            module = (
                PictureEncoder(self.shape)
                if isinstance(self.shape, BackboneConfig)
                else Peers(self.shape)
            )
        load_arrays(module.body if isinstance(module, PictureEncoder) else module, self.weights)
        return on_device(module, self.device).eval()

    @torch.no_grad()
    def outputs(self, X: Any) -> np.ndarray:
        """(n, n_features) from an encoder, or (peers, n, L) logits. In float32 throughout."""
        batches: Iterator[Any]
        if self.backbone:
            size = self.backbone.image_size
            batches = (
                picture_transforms.load_batch(X[b], size)
                for b in batch_slices(len(X), _PICTURES_PER_BATCH)
            )
        elif isinstance(self.shape, Architecture) and self.shape.takes_bags:
            batches = self._bag_batches(X)
        else:
            batches = (torch.tensor(X[b]).float() for b in batch_slices(len(X), _VECTORS_PER_BATCH))
        parts = [self.module(batch.to(self.device)).cpu().numpy() for batch in batches]
        return np.concatenate(parts, axis=-2)

    @torch.no_grad()
    def explain(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        assert isinstance(self.module, Peers)
        parts = [self.module.explain(b.to(self.device)).cpu() for b in self._bag_batches(bags)]
        return np.split(torch.cat(parts).double().numpy(), np.cumsum([len(b) for b in bags])[:-1])

    def _bag_batches(self, bags: Sequence[np.ndarray]) -> Iterator[BagBatch]:
        return (BagBatch.of(bags[block]) for block in batch_slices(len(bags), _BAGS_PER_BATCH))


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def picture_outputs(
    network: InferenceNetwork,
    paths: Sequence[str],
    executor: Executor,
    use_gpu: bool,
    progress: Stage,
) -> np.ndarray:
    """`network.outputs`, spread over whatever `executor` has."""
    if use_gpu != network.may_use_gpu:
        network = replace(network, may_use_gpu=use_gpu)
    parts = []
    chunks = [paths[block] for block in batch_slices(len(paths), _PICTURES_PER_TASK)]
    for part in executor.map(InferenceNetwork.outputs, network, chunks):
        parts.append(part)
        progress.advance(part.shape[-2])
    return np.concatenate(parts, axis=-2)
