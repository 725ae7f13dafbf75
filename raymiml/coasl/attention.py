"""Batch bags of instances without padding, and pool their logits with per-label attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

EMPTY_BAG_LOGIT = -10.0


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
