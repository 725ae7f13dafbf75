"""The peer networks. The attribute names of these modules are keys in stored models."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.coasl.attention import BagBatch, attention_pool, attention_weights
from raymiml.coasl.config import Architecture, TrainingInputs
from raymiml.encoders.backbones import NormalizedBackbone
from raymiml.encoders.torch_network import load_state_arrays

_INPUT_DROPOUT_RATIO = 0.4
_INSTANCES_PER_PIECE = 16_384
_MANY_FEATURES = 128


class FeatureStandardizer(nn.Module):
    """Scales vectors, or the instances of bags, to mean 0 and variance 1 on the training data."""

    center: Tensor
    scale: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(n_features))
        self.register_buffer("scale", torch.ones(n_features))

    def fit(self, X: np.ndarray) -> None:
        """Store each feature's mean and standard deviation. A constant feature is not scaled."""
        std = X.std(axis=0, dtype=np.float64).astype(np.float32)
        self.center.copy_(torch.tensor(X.mean(axis=0, dtype=np.float64)))
        self.scale.copy_(torch.tensor(np.where(std > 1e-30, std, 1)))

    def forward(self, inputs: Any) -> Any:
        if isinstance(inputs, BagBatch):
            return inputs._replace(instances=self.forward(inputs.instances))
        return (inputs - self.center) / self.scale


class PeerNetwork(nn.Module):
    """One peer, the paper's f or g: a backbone or an MLP's hidden layer, and a linear head."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        backbone = architecture.backbone
        self.encoder = (
            NormalizedBackbone(backbone) if backbone else _build_mlp_encoder(architecture)
        )
        width = architecture.n_features if backbone else architecture.hidden_size
        self.dropout = nn.Dropout(architecture.dropout)
        self.head = nn.Linear(width, architecture.n_labels)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.dropout(self.encoder(inputs)))


class AttentionPoolingPeerNetwork(PeerNetwork):
    """A peer for bags: it scores each instance, and pools the logits with per-label attention.

    The attention has no bias, which would cancel in the softmax.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.attention = nn.Linear(architecture.hidden_size, architecture.n_labels, bias=False)

    def forward(self, inputs: Any) -> Tensor:
        return attention_pool(*self._score_in_pieces(inputs.instances), inputs)

    def explain(self, bags: BagBatch) -> Tensor:
        """Return each instance's probabilities times its attention weights: (n_instances, L)."""
        logits, attention = self._score_in_pieces(bags.instances)
        return logits.sigmoid() * attention_weights(attention, bags)

    def score_instances(self, instances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the label logits and the attention logits, both (n_instances, L)."""
        hidden = self.encoder(instances)
        return self.head(self.dropout(hidden)).float(), self.attention(hidden).float()

    def _score_in_pieces(self, instances: Tensor) -> tuple[Tensor, Tensor]:
        """Outside training, hold the hidden layers of only some instances at a time."""
        if self.training:
            return self.score_instances(instances)
        scored = map(self.score_instances, instances.split(_INSTANCES_PER_PIECE))
        logits, attention = zip(*scored, strict=True)
        return torch.cat(logits), torch.cat(attention)


def _build_mlp_encoder(architecture: Architecture) -> nn.Module:
    """Build an MLP's hidden layers: one for vectors, and two for the instances of bags.

    Inputs are dropped at `_INPUT_DROPOUT_RATIO` times the hidden units' rate, and less when there
    are few of them.

    Bags get a LayerNorm because the loss's margin leaves an absent label no gradient once its logit
    is high. Without a bound on the features, one large step can throw all logits there for good.
    """
    n_features, width = architecture.n_features, architecture.hidden_size
    rate = architecture.dropout * _INPUT_DROPOUT_RATIO * min(1, n_features / _MANY_FEATURES)
    layers = [nn.Dropout(rate), nn.Linear(n_features, width), nn.ReLU()]
    if architecture.takes_bags:
        layers += [nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()]
    return nn.Sequential(*layers)


class PeerEnsemble(nn.Module):
    """The peers as one module, which maps a batch of n samples to (n_peers, n, L) float32 logits.

    So one DDP wrapper and one optimizer serve both peers.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        n_features = architecture.n_features
        self.prepare = nn.Identity() if architecture.backbone else FeatureStandardizer(n_features)
        peer_class = AttentionPoolingPeerNetwork if architecture.takes_bags else PeerNetwork
        self.peers = nn.ModuleList(peer_class(architecture) for _ in range(architecture.n_peers))

    def forward(self, inputs: Tensor | BagBatch) -> Tensor:
        inputs = self.prepare(inputs)
        return torch.stack([peer(inputs).float() for peer in self.peers])

    def explain(self, bags: BagBatch) -> Tensor:
        """Return the mean of the peers' (n_instances, L) instance scores."""
        peers = (peer for peer in self.peers if isinstance(peer, AttentionPoolingPeerNetwork))
        return torch.stack([peer.explain(self.prepare(bags)) for peer in peers]).mean(dim=0)


def init_peers(inputs: TrainingInputs) -> PeerEnsemble:
    """Build the peers to train, the same on every worker. They differ by their random weights."""
    torch.default_generator.manual_seed(inputs.config.seed_for("weights"))
    model, X = PeerEnsemble(inputs.config.architecture), inputs.train.X
    for module in model.modules():
        if isinstance(module, FeatureStandardizer):
            rows = X if inputs.sample is None else inputs.sample
            module.fit(rows if isinstance(rows, np.ndarray) else np.concatenate(rows))
        elif isinstance(module, NormalizedBackbone) and inputs.pretrained:
            load_state_arrays(module.body, inputs.pretrained)
    return model


def as_float_tensor(array: np.ndarray) -> Tensor:
    """Copy an array to a float32 tensor. torch itself refuses a reversed view."""
    return torch.from_numpy(np.array(array, dtype=np.float32, order="C"))
