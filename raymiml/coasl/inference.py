"""Run trained networks, whose weights are kept as NumPy arrays, and blend their logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from raymiml.coasl.config import Architecture
from raymiml.coasl.networks import BagBatch, PeerEnsemble, as_float_tensor
from raymiml.core.executor import batch_slices
from raymiml.data.passes import load_if_stored, sizes_of
from raymiml.encoders.torch_network import TorchNetwork
from raymiml.storage.model_file import Arrays

_ROUNDING = 1e-9
_VECTORS_PER_BATCH = 4096
_BAGS_PER_BATCH, _NUMBERS_PER_BATCH = 256, 2**26


class InferenceNetwork(TorchNetwork):
    """The trained peers, or a single network, for prediction."""

    config: Architecture

    @classmethod
    def from_stored(cls, config: Architecture, weights: Arrays) -> Self:
        """Rebuild a network from a model file, which has what `stored_weights` gave."""
        cls(config, weights).check_size()
        return cls(config, _renamed(config, weights, "from_published"))

    def stored_weights(self) -> Arrays:
        return _renamed(self.config, self.weights, "to_published")

    def build(self) -> PeerEnsemble:
        return PeerEnsemble(self.config)

    def check_size(self) -> None:
        if self.config.backbone:
            from raymiml.encoders.picture_encoder import check_image_size

            check_image_size(self.config.backbone)
        if self.config.n_peers > 2:
            raise ValueError("its header declares a larger network than it has weights for")
        super().check_size()

    @torch.no_grad()
    def outputs(self, X: Any) -> np.ndarray:
        """Compute the peers' (n_peers, n, L) logits, in float32."""
        parts = [self.module(batch.to(self.device)).cpu().numpy() for batch in self._batches(X)]
        return np.concatenate(parts, axis=-2)

    @torch.no_grad()
    def explain(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Score how much each instance speaks for each label: (n_instances, L) for each bag."""
        parts = [self.module.explain(batch.to(self.device)).cpu() for batch in self._batches(bags)]
        return np.split(torch.cat(parts).double().numpy(), np.cumsum([len(b) for b in bags])[:-1])

    def _batches(self, X: Any) -> Iterator[Any]:
        """Load picture files, bags or vectors in batches, on the CPU."""
        if backbone := self.config.backbone:
            from raymiml.encoders.picture_encoder import picture_batches

            return (batch.pixels for batch in picture_batches(X, backbone, self.device))
        if self.config.takes_bags:
            return (BagBatch.from_bags(load_if_stored(X[rows])) for rows in self._bag_slices(X))
        return (as_float_tensor(X[b]) for b in batch_slices(len(X), _VECTORS_PER_BATCH))

    def _bag_slices(self, bags: Any) -> Iterator[slice]:
        start, n_numbers = 0, 0
        for stop, size in enumerate(sizes_of(bags), 1):
            n_numbers += int(size) * self.config.n_features
            if stop in (start + _BAGS_PER_BATCH, len(bags)) or n_numbers >= _NUMBERS_PER_BATCH:
                yield slice(start, stop)
                start, n_numbers = stop, 0


def _renamed(config: Architecture, weights: Arrays, direction: str) -> Arrays:
    """Rename a backbone's weights. Its libraries take seconds to import, so an MLP leaves them."""
    if not config.backbone:
        return weights
    from raymiml.encoders import backbones, hub

    return backbones.renamed_bodies(config.backbone, weights, getattr(hub, direction))


class Member(NamedTuple):
    """A network whose logits are blended with the peers', and its share of the blend.

    held_out_weight: its share in the blend of the networks that did not see the validation data.
    """

    network: InferenceNetwork
    weight: float
    held_out_weight: float


class Blend(NamedTuple):
    """The peers, and the networks that join them. The peers have the share that those leave."""

    peers: InferenceNetwork
    others: tuple[Member, ...] = ()

    @property
    def cross_entropy_share(self) -> float:
        """Before the refit, the cross-entropy network is the only other one."""
        return sum(member.held_out_weight for member in self.others)

    @property
    def is_refitted(self) -> bool:
        return not all(member.held_out_weight for member in self.others)

    def before_refit(self) -> "Blend":
        """Give the blend of the networks that did not train on the validation data."""
        held_out = (member._replace(weight=member.held_out_weight) for member in self.others)
        return Blend(self.peers, tuple(member for member in held_out if member.weight))

    def weighted(self) -> list[tuple[float, InferenceNetwork]]:
        pairs = [(member.weight, member.network) for member in self.others]
        pairs = [(1 - sum(weight for weight, _ in pairs), self.peers), *pairs]
        return [(weight, network) for weight, network in pairs if weight > _ROUNDING]

    def scores(self, outputs: Callable[[InferenceNetwork], np.ndarray]) -> np.ndarray:
        """Blend the (n_peers, n, L) logits that `outputs` computes with each network."""
        parts = [w * outputs(net).mean(axis=0, dtype=np.float64) for w, net in self.weighted()]
        return np.sum(parts, axis=0)

    def explain(self, bags: list[np.ndarray], may_use_gpu: bool) -> list[np.ndarray]:
        """Blend the networks' scores of each bag's instances."""
        weights, networks = zip(*self.weighted(), strict=True)
        by_bag = zip(*(net.placed(may_use_gpu).explain(bags) for net in networks), strict=True)
        return [np.tensordot(weights, scores, axes=1).clip(0, 1) for scores in by_bag]
