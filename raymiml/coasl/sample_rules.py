"""Rules that select whole samples: the paper's small-loss rule, and the two that it proposes."""

import torch
from torch import Tensor

from raymiml.coasl.selection import ForgetRateSelectionRule, PeerOutputs, SelectionRule


class SmallLossSampleSelection(ForgetRateSelectionRule):
    """Each peer selects the samples with the smallest loss: line 7 of Algorithm 1.

    It keeps the fraction 1 - forget_rate of the samples that have a checked entry. As in
    co-teaching that fraction falls over the epochs, where the paper's text says that it rises.
    """

    def select_clean(self, batch: PeerOutputs) -> Tensor:
        n_samples = (~batch.targets.isnan()).any(dim=1).sum().double()
        n_selected = ((1 - self.forget_rate) * n_samples).round().clamp(min=1)
        return _expand_to_entries(_ranks(_sample_losses(batch)) < n_selected, batch)


class CoTeachingPlusSelection(SmallLossSampleSelection):
    """After the ramp, selects small-loss samples only where the peers disagree (Yu et al. 2019)."""

    def select_clean(self, batch: PeerOutputs) -> Tensor:
        if self.ramp < 1:
            return super().select_clean(batch)
        disagree = _disagreement_mask(batch)
        losses = torch.where(disagree, _sample_losses(batch), torch.inf)
        n_selected = ((1 - self.forget_rate) * disagree.sum()).round()
        return _expand_to_entries(_ranks(losses) < n_selected, batch)


class DecouplingSelection(SelectionRule):
    """After the ramp, selects where the peers disagree (Malach and Shalev-Shwartz 2017)."""

    def select(self, batch: PeerOutputs) -> Tensor:
        return _expand_to_entries(_disagreement_mask(batch) | (self.ramp < 1), batch)


def _sample_losses(batch: PeerOutputs) -> Tensor:
    """Return each sample's loss per checked entry, times L, as (n_peers, B).

    For a fully checked sample this is exactly its summed loss. With no checked entry it is
    infinite. A plain sum would favour samples with unchecked entries, which have no loss.
    """
    checked_fraction = (~batch.targets.isnan()).sum(dim=1) / batch.targets.shape[1]
    return torch.where(checked_fraction > 0, batch.losses.sum(dim=2) / checked_fraction, torch.inf)


def _disagreement_mask(batch: PeerOutputs) -> Tensor:
    """Return a (B,) mask of the samples with a checked entry that the peers predict differently."""
    first, second = batch.logits >= 0
    return ((first != second) & ~batch.targets.isnan()).any(dim=1)


def _expand_to_entries(sample_mask: Tensor, batch: PeerOutputs) -> Tensor:
    return sample_mask[..., None].expand_as(batch.losses)


def _ranks(values: Tensor) -> Tensor:
    """Rank the values from 0 along the last axis, smallest first. Ties keep their order."""
    return values.argsort(dim=-1, stable=True).argsort(dim=-1)
