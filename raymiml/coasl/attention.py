"""Bags for the peers: a batch of them as one tensor, and per-label attention pooling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The logit of every label for a bag without instances.
_NOTHING_THERE = -10.0


class BagBatch(NamedTuple):
    """instances: (N, D). owners: (N,) each one's bag. Nothing is padded, so one huge bag costs
    only its own size."""

    instances: Tensor
    owners: Tensor
    n_bags: int

    @classmethod
    def of(cls, bags: Sequence[np.ndarray]) -> "BagBatch":
        owners = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
        instances = np.concatenate(bags, dtype=np.float32)
        return cls(torch.from_numpy(instances), torch.from_numpy(owners), len(bags))

    def to(self, device: torch.device) -> "BagBatch":
        parts = (part.pin_memory() if device.type == "cuda" else part for part in self[:2])
        instances, owners = (part.to(device, non_blocking=True) for part in parts)
        return BagBatch(instances, owners, self.n_bags)


def relative_weights(attention: Tensor, bags: BagBatch) -> Tensor:
    """(N, L) weights, where each bag's most attended instance has 1."""
    tops = attention.new_zeros((bags.n_bags, attention.shape[1]))
    owners = bags.owners[:, None].expand_as(attention)
    tops.scatter_reduce_(0, owners, attention.detach(), "amax", include_self=False)
    return (attention - tops[bags.owners]).exp()


def pooled(logits: Tensor, attention: Tensor, bags: BagBatch) -> Tensor:
    """(n, L): the instances' logits, averaged under a softmax of each label's own attention."""
    weights = relative_weights(attention, bags)
    zeros = logits.new_zeros((bags.n_bags, logits.shape[1]))
    total, mass = (zeros.index_add(0, bags.owners, part) for part in (weights * logits, weights))
    return torch.where(mass > 0, total / mass.clamp(min=1), _NOTHING_THERE)
