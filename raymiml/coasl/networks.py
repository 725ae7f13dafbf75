"""The peers, as one module, so that one DDP wrapper and one optimiser serve both."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.coasl.attention import BagBatch, pooled, relative_weights
from raymiml.coasl.config import Architecture, TrainingInputs
from raymiml.encoders.backbones import PictureEncoder, load_arrays

# Inputs are dropped at this share of the hidden units' rate, and less when there are few of them.
_INPUT_DROPOUT = 0.4
_MANY_FEATURES = 128


class Standardise(nn.Module):
    center: Tensor
    scale: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))

    def fit(self, X: np.ndarray) -> None:
        spread = X.std(axis=0, dtype=np.float64).astype(np.float32)
        self.center.copy_(torch.tensor(X.mean(axis=0, dtype=np.float64)))
        self.scale.copy_(torch.tensor(np.where(spread > 1e-30, spread, 1)))

    def forward(self, X: Tensor) -> Tensor:
        return (X - self.center) / self.scale


class Peer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.encoder = PictureEncoder(shape.backbone) if shape.backbone else _hidden_layer(shape)
        width = shape.n_features if shape.backbone else shape.hidden_size
        self.dropout = nn.Dropout(shape.dropout)
        self.head = nn.Linear(width, shape.n_labels)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.dropout(self.encoder(inputs)))


class BagPeer(Peer):
    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape)
        # A bias would cancel in the softmax.
        self.attention = nn.Linear(shape.hidden_size, shape.n_labels, bias=False)

    def forward(self, inputs: Any) -> Tensor:
        return pooled(*self._opinions(inputs), inputs)

    def explain(self, bags: BagBatch) -> Tensor:
        """(N, L): each instance's own probability, times the attention that it gets."""
        logits, attention = self._opinions(bags)
        return logits.sigmoid() * relative_weights(attention, bags)

    def _opinions(self, bags: BagBatch) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(bags.instances)
        return self.head(self.dropout(hidden)).float(), self.attention(hidden).float()


def _hidden_layer(shape: Architecture) -> nn.Module:
    rate = shape.dropout * _INPUT_DROPOUT * min(1, shape.n_features / _MANY_FEATURES)
    width = shape.hidden_size
    layers = [nn.Dropout(rate), nn.Linear(shape.n_features, width), nn.ReLU()]
    if shape.takes_bags:
        # The margin leaves an absent label no gradient once its logit is high. Without a bound on
        # the features, one large step can throw all logits there for good.
        layers += [nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()]
    return nn.Sequential(*layers)


class Peers(nn.Module):
    """A batch to (peers, n, L) float32 logits."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.prepare = nn.Identity() if shape.backbone else Standardise(shape.n_features)
        kind = BagPeer if shape.takes_bags else Peer
        self.peers = nn.ModuleList(kind(shape) for _ in range(shape.n_peers))

    def forward(self, inputs: Tensor | BagBatch) -> Tensor:
        inputs = self._prepared(inputs)
        return torch.stack([peer(inputs).float() for peer in self.peers])

    def explain(self, bags: BagBatch) -> Tensor:
        bags = self._prepared(bags)
        peers = (peer for peer in self.peers if isinstance(peer, BagPeer))
        return torch.stack([peer.explain(bags) for peer in peers]).mean(dim=0)

    def _prepared(self, inputs: Tensor | BagBatch) -> Any:
        if isinstance(inputs, BagBatch):
            return inputs._replace(instances=self.prepare(inputs.instances))
        return self.prepare(inputs)


def fresh_peers(lesson: TrainingInputs) -> Peers:
    """The same on every worker. Peers differ by their random first weights."""
    torch.default_generator.manual_seed(lesson.config.seed_for("weights"))
    peers = Peers(lesson.config.architecture)
    if isinstance(peers.prepare, Standardise):
        X = lesson.train.X
        peers.prepare.fit(np.concatenate(X) if lesson.config.architecture.takes_bags else X)
    for peer in peers.modules():
        if isinstance(peer, PictureEncoder) and lesson.pretrained:
            load_arrays(peer.body, lesson.pretrained)
    return peers


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
