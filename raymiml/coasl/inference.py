"""Run trained networks, whose weights are kept as NumPy arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from raymiml.coasl.attention import BagBatch
from raymiml.coasl.config import Architecture
from raymiml.coasl.devices import default_device
from raymiml.coasl.networks import PeerEnsemble, as_float_tensor, to_device
from raymiml.core.executor import Executor, batch_slices
from raymiml.core.limits import MAX_IMAGE_SIZE
from raymiml.core.progress import Stage
from raymiml.encoders.backbones import PictureEncoder, load_state_arrays
from raymiml.encoders.config import BackboneConfig
from raymiml.encoders.picture_transforms import load_pictures
from raymiml.storage.model_file import Arrays

_PICTURES_PER_BATCH = 32
_PICTURES_PER_TASK = 256
_VECTORS_PER_BATCH = 4096
_BAGS_PER_BATCH = 256


@dataclass(frozen=True)
class InferenceNetwork:
    """A trained network for prediction, which pickles as its description and its weights.

    It is the peers if `shape` is an `Architecture`, and a frozen encoder if it is a
    `BackboneConfig`. The torch module is built on first use, wherever this has been sent. It takes
    a GPU if `may_use_gpu` and there is one.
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
        """Raise a ValueError if a model file declares a network too large for its weights."""
        if self.backbone and self.backbone.image_size > MAX_IMAGE_SIZE:
            raise ValueError(f"its image_size is past the limit of {MAX_IMAGE_SIZE}")
        n_weights = sum(array.size for array in self.weights.values())
        if getattr(self.shape, "n_peers", 1) > 2 or self._count_parameters() > n_weights:
            raise ValueError("its header declares a larger network than it has weights for")

    def _count_parameters(self) -> float:
        """Count the declared network's parameters on the meta device, which allocates nothing."""
        try:
            with torch.device("meta"):
                return sum(parameter.numel() for parameter in self._build().parameters())
        except RuntimeError:  # A size overflows.
            return math.inf

    def _build(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            shape = self.shape
            return PeerEnsemble(shape) if isinstance(shape, Architecture) else PictureEncoder(shape)

    def placed(self, may_use_gpu: bool) -> "InferenceNetwork":
        """Return this network with that setting, whose module is built only once too."""
        return self if may_use_gpu == self.may_use_gpu else self._placed_otherwise

    @cached_property
    def _placed_otherwise(self) -> "InferenceNetwork":
        return replace(self, may_use_gpu=not self.may_use_gpu)

    @cached_property
    def device(self) -> torch.device:
        return default_device(self.may_use_gpu)

    @cached_property
    def module(self) -> nn.Module:
        """The torch module in evaluation mode. Building it leaves torch's random state alone."""
        net = self._build()
        load_state_arrays(net.body if isinstance(net, PictureEncoder) else net, self.weights)
        return to_device(net, self.device).eval()

    @torch.no_grad()
    def outputs(self, X: Any) -> np.ndarray:
        """Compute the peers' (n_peers, n, L) logits or an encoder's (n, n_features), in float32."""
        parts = [self.module(batch.to(self.device)).cpu().numpy() for batch in self._batches(X)]
        return np.concatenate(parts, axis=-2)

    @torch.no_grad()
    def explain(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Score how much each instance speaks for each label: (n_instances, L) for each bag."""
        assert isinstance(self.module, PeerEnsemble)
        parts = [self.module.explain(batch.to(self.device)).cpu() for batch in self._batches(bags)]
        return np.split(torch.cat(parts).double().numpy(), np.cumsum([len(b) for b in bags])[:-1])

    def _batches(self, X: Any) -> Iterator[Any]:
        """Load picture files, bags or vectors in batches, on the CPU."""
        if self.backbone:
            size, n_threads = self.backbone.image_size, torch.get_num_threads()
            blocks = batch_slices(len(X), _PICTURES_PER_BATCH)
            return (load_pictures(X[b], size, n_threads=n_threads) for b in blocks)
        if isinstance(self.shape, Architecture) and self.shape.takes_bags:
            return (BagBatch.from_bags(X[b]) for b in batch_slices(len(X), _BAGS_PER_BATCH))
        return (as_float_tensor(X[b]) for b in batch_slices(len(X), _VECTORS_PER_BATCH))


def picture_outputs(
    network: InferenceNetwork, paths: Sequence[str], executor: Executor, progress: Stage
) -> np.ndarray:
    """Compute `network.outputs` for picture files, in chunks that `executor` runs."""
    parts = []
    chunks = [paths[block] for block in batch_slices(len(paths), _PICTURES_PER_TASK)]
    for part in executor.map(InferenceNetwork.outputs, network, chunks):
        parts.append(part)
        progress.advance(part.shape[-2])
    return np.concatenate(parts, axis=-2)
