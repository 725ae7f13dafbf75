"""Rules that keep or drop whole samples: the paper's, and the two that it proposes to try next."""

import torch
from torch import Tensor

from raymiml.coasl.selection import ForgetRateRule, PeerOutputs, SelectionRule


class SmallLossSamples(ForgetRateRule):
    """Lines 5 to 7 of the paper's Algorithm 1. The share that is kept falls as epochs pass."""

    def pick(self, batch: PeerOutputs, scores: Tensor) -> Tensor:
        n_samples = (~batch.targets.isnan()).any(dim=1).sum().double()
        n_kept = ((1 - self.forget_rate) * n_samples).round().clamp(min=1)
        return _whole(_ranks(_sample_losses(batch)) < n_kept, batch)


class CoTeachingPlus(SmallLossSamples):
    """Yu et al. (2019): after the ramp, the small-loss share of the disputed samples only."""

    def pick(self, batch: PeerOutputs, scores: Tensor) -> Tensor:
        if self.ramp < 1:
            return super().pick(batch, scores)
        disputed = _disputed(batch)
        losses = torch.where(disputed, _sample_losses(batch), torch.inf)
        return _whole(_ranks(losses) < ((1 - self.forget_rate) * disputed.sum()).round(), batch)


class Decoupling(SelectionRule):
    """Malach and Shalev-Shwartz (2017): after the ramp, the disputed samples only."""

    def choose(self, batch: PeerOutputs) -> Tensor:
        return _whole(_disputed(batch), batch) if self.ramp == 1 else super().choose(batch)


def _sample_losses(batch: PeerOutputs) -> Tensor:
    """Return each sample's loss per checked entry, times the number of labels: (n_peers, B)."""
    checked_fraction = (~batch.targets.isnan()).sum(dim=1) / batch.targets.shape[1]
    return torch.where(checked_fraction > 0, batch.losses.sum(dim=2) / checked_fraction, torch.inf)


def _disputed(batch: PeerOutputs) -> Tensor:
    """(B,): the peers predict different sets of labels, among the checked ones."""
    first, second = batch.logits >= 0
    return ((first != second) & ~batch.targets.isnan()).any(dim=1)


def _whole(samples: Tensor, batch: PeerOutputs) -> Tensor:
    return samples[..., None].expand_as(batch.losses)


def _ranks(values: Tensor) -> Tensor:
    """Each value's place from 0 along the last axis, smallest first. Ties keep their order."""
    return values.argsort(dim=-1, stable=True).argsort(dim=-1)
