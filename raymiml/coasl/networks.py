"""The peers, as one module, so that one DDP wrapper and one optimiser serve both."""

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.coasl.backbones import Encoder, load_arrays
from raymiml.coasl.plan import Architecture, Lesson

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
        self.encoder = Encoder(shape.backbone) if shape.backbone else _hidden_layer(shape)
        width = shape.n_features if shape.backbone else shape.hidden_size
        self.dropout = nn.Dropout(shape.dropout)
        self.head = nn.Linear(width, shape.n_labels)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.dropout(self.encoder(inputs)))


def _hidden_layer(shape: Architecture) -> nn.Module:
    rate = shape.dropout * _INPUT_DROPOUT * min(1, shape.n_features / _MANY_FEATURES)
    return nn.Sequential(
        nn.Dropout(rate), nn.Linear(shape.n_features, shape.hidden_size), nn.ReLU()
    )


class Peers(nn.Module):
    """A batch to (peers, n, L) float32 logits."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.prepare = nn.Identity() if shape.backbone else Standardise(shape.n_features)
        self.peers = nn.ModuleList(Peer(shape) for _ in range(shape.n_peers))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = self.prepare(inputs)
        return torch.stack([peer(inputs).float() for peer in self.peers])


def fresh_peers(lesson: Lesson) -> Peers:
    """The same on every worker. Peers differ by their random first weights."""
    torch.default_generator.manual_seed(lesson.plan.seed_for("weights"))
    peers = Peers(lesson.plan.architecture)
    if isinstance(peers.prepare, Standardise):
        peers.prepare.fit(lesson.train.X)
    for peer in peers.modules():
        if isinstance(peer, Encoder) and lesson.pretrained:
            load_arrays(peer.body, lesson.pretrained)
    return peers


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
