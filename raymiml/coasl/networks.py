"""The peer networks. The attribute names of these modules are keys in stored models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.coasl.config import Architecture, TrainingInputs
from raymiml.coasl.loss import asymmetric_loss
from raymiml.data.passes import stacked
from raymiml.labels.calibration import label_log_odds

EMPTY_BAG_LOGIT = -10.0
_INPUT_DROPOUT_RATIO = 0.4
_INSTANCES_PER_PIECE = 16_384
_MANY_FEATURES = 128

# Pictures as (n, n_cells, D) cells, and as (n, 2 * D) vectors: pooled, and the mean cell.
CellBatch = tuple[Tensor, Tensor]


class BagBatch(NamedTuple):
    """A batch of bags, with their instances concatenated.

    `instances` is (n_instances, n_features), and `bag_indices` gives each instance's bag. Nothing
    is padded, so one huge bag costs only its own size.
    """

    instances: Tensor
    bag_indices: Tensor
    n_bags: int

    @classmethod
    def from_bags(cls, bags: Sequence[np.ndarray]) -> "BagBatch":
        """Concatenate the bags as float32, on the CPU."""
        bag_indices = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
        instances = np.concatenate(bags, dtype=np.float32)
        return cls(torch.from_numpy(instances), torch.from_numpy(bag_indices), len(bags))

    def to(self, device: torch.device) -> "BagBatch":
        """Copy the batch to `device` without making the host wait."""
        tensors = (tensor.pin_memory() if device.type == "cuda" else tensor for tensor in self[:2])
        instances, bag_indices = (tensor.to(device, non_blocking=True) for tensor in tensors)
        return BagBatch(instances, bag_indices, self.n_bags)


def attention_weights(attention: Tensor, bags: BagBatch) -> Tensor:
    """Turn (n_instances, L) attention logits into weights whose maximum in each bag is 1."""
    maxima = attention.new_zeros((bags.n_bags, attention.shape[1]))
    index = bags.bag_indices[:, None].expand_as(attention)
    maxima.scatter_reduce_(0, index, attention.detach(), "amax", include_self=False)
    return (attention - maxima[bags.bag_indices]).exp()


def attention_pool(logits: Tensor, attention: Tensor, bags: BagBatch) -> Tensor:
    """Average each bag's instance logits under a softmax of each label's own attention.

    Returns (n_bags, L) logits. A bag without instances gets a low logit for every label.
    """
    weights = attention_weights(attention, bags)
    zeros = logits.new_zeros((bags.n_bags, logits.shape[1]))
    total, mass = (zeros.index_add(0, bags.bag_indices, x) for x in (weights * logits, weights))
    return torch.where(mass > 0, total / mass.clamp(min=1), EMPTY_BAG_LOGIT)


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
        if architecture.backbone:
            # Here, since timm takes seconds to import, and an MLP does not need it.
            from raymiml.encoders.backbones import NormalizedBackbone

            self.encoder: Any = NormalizedBackbone(architecture.backbone)
        else:
            self.encoder = _build_mlp_encoder(architecture)
        width = architecture.n_features if architecture.backbone else architecture.hidden_size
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


class CellStandardizer(nn.Module):
    """Takes pictures' bags apart, and standardises their cells and their vectors."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self._shape = architecture.n_cells + 1, architecture.n_features
        self.cells = FeatureStandardizer(architecture.n_features)
        self.vectors = FeatureStandardizer(2 * architecture.n_features)

    def _split(self, instances: Tensor) -> CellBatch:
        bags = instances.reshape(-1, *self._shape)
        return bags[:, :-1], torch.cat([bags[:, -1], bags[:, :-1].mean(dim=1)], dim=1)

    def fit(self, instances: np.ndarray) -> None:
        cells, vectors = self._split(as_float_tensor(instances))
        self.cells.fit(cells.flatten(0, 1).numpy())
        self.vectors.fit(vectors.numpy())

    def forward(self, bags: BagBatch | Tensor) -> CellBatch:
        cells, vectors = self._split(bags.instances if isinstance(bags, BagBatch) else bags)
        return self.cells(cells), self.vectors(vectors)


class CellPeerNetwork(PeerNetwork):
    """A peer for pictures as bags of cells, with two heads that each learn on their own.

    One is the MLP, on the picture's vector. The other scores each cell linearly, and gives each
    label the mean of its cells' logits under their own softmax. So it also says where a label is.
    """

    def __init__(self, architecture: Architecture) -> None:
        n_features = architecture.n_features
        super().__init__(replace(architecture, n_features=2 * n_features, takes_bags=False))
        # It drops a feature in all of a picture's cells.
        self.cell_dropout = nn.Dropout1d(_INPUT_DROPOUT_RATIO * architecture.dropout)
        self.cell_head = nn.Linear(n_features, architecture.n_labels)
        # Random weights would favour some cells at the start, and the softmax may stay there.
        nn.init.zeros_(self.cell_head.weight)

    def forward(self, inputs: Any) -> Tensor:
        """Give the (n, L) mean of the heads' logits or, in training, those of both: (2, n, L)."""
        cells, vectors = inputs
        logits = self.cell_head(self.cell_dropout(cells.mT).mT).float()
        by_cells = (logits * logits.softmax(dim=1)).sum(dim=1)
        heads = torch.stack([super().forward(vectors).float(), by_cells])
        return heads if self.training else heads.mean(dim=0)

    def explain(self, inputs: Any) -> Tensor:
        """Return each cell's weight in that softmax, over the best cell's: (n_instances, L)."""
        logits = self.cell_head(inputs[0])
        shares = (logits - logits.amax(dim=1, keepdim=True)).exp()
        # The pooled vector is an instance too, but is no place.
        return nn.functional.pad(shares, (0, 0, 0, 1)).flatten(0, 1)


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

    So one DDP wrapper and one optimizer serve both peers. Peers with several heads give
    (n_peers, n_heads, n, L) in training.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.prepare: nn.Module = nn.Identity()
        peer_class = AttentionPoolingPeerNetwork if architecture.takes_bags else PeerNetwork
        if architecture.n_cells:
            self.prepare, peer_class = CellStandardizer(architecture), CellPeerNetwork
        elif not architecture.backbone:
            self.prepare = FeatureStandardizer(architecture.n_features)
        self.peers = nn.ModuleList(peer_class(architecture) for _ in range(architecture.n_peers))

    def forward(self, inputs: Tensor | BagBatch) -> Tensor:
        inputs = self.prepare(inputs)
        return torch.stack([peer(inputs).float() for peer in self.peers])

    def explain(self, bags: BagBatch) -> Tensor:
        """Return the mean of the peers' (n_instances, L) instance scores."""
        peers: Any = self.peers
        return torch.stack([peer.explain(self.prepare(bags)) for peer in peers]).mean(dim=0)


def init_peers(inputs: TrainingInputs) -> PeerEnsemble:
    """Build the peers to train, the same on every worker. They differ by their random weights."""
    torch.default_generator.manual_seed(inputs.config.seed_for("weights"))
    model, X = PeerEnsemble(inputs.config.architecture), inputs.train.X
    if isinstance(model.prepare, FeatureStandardizer | CellStandardizer):
        rows = X if inputs.sample is None else inputs.sample
        model.prepare.fit(stacked(rows))
    for module in model.modules():
        if isinstance(module, PeerNetwork) and inputs.pretrained:
            module.encoder.load_body(inputs.pretrained)
        elif isinstance(module, CellPeerNetwork):
            # From 0, a linear head spends most of its training on learning that labels are rare.
            module.cell_head.bias.detach().copy_(_best_constants(inputs))
    if inputs.initial:
        for name, tensor in model.state_dict().items():
            earlier = torch.tensor(inputs.initial[name])
            tensor.copy_(torch.where(earlier.isnan(), tensor, earlier))
    return model


def _best_constants(inputs: TrainingInputs) -> Tensor:
    """Give each label the one logit for all samples that has the least loss."""
    logits, settings = torch.linspace(-10, 10, 201)[:, None], inputs.config.loss_settings
    shares = as_float_tensor(label_log_odds(inputs.train.probabilities)).sigmoid()
    if_absent, if_present = (asymmetric_loss(logits, mark, *settings) for mark in torch.arange(2.0))
    return logits[(shares * if_present + (1 - shares) * if_absent).argmin(dim=0), 0]


def as_float_tensor(array: np.ndarray) -> Tensor:
    """Copy an array to a float32 tensor. torch itself refuses a reversed view."""
    return torch.from_numpy(np.array(array, dtype=np.float32, order="C"))
