"""The rules by which a peer selects the samples, or the single entries, that the other learns.

Rules see the global batch, so every worker makes the same selection. Selecting per label between
two networks is prior art (CLS, AAAI 2025).
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor, nn

from raymiml.coasl.config import CoASLConfig, EpochRecord
from raymiml.labels.noise_rates import estimate_noise_rates

_LOGIT_EMA_DECAY = 0.8
_HOLDOUT_FRACTION = 0.15

N_PROTECTED_POSITIVES = 3
_MAX_DROP_FRACTION = 0.85


class PeerOutputs(NamedTuple):
    """The peers' logits and losses on one global batch.

    `indices` is (B,), into the training set. `targets` is (B, L). `logits` and `losses` are
    (n_peers, B, L).
    """

    indices: Tensor
    targets: Tensor
    logits: Tensor
    losses: Tensor


def exchange_selections(selected: Tensor) -> Tensor:
    """Give each peer the other's selection to train on, in lines 8 to 11 of Algorithm 1.

    Both masks are (n_peers, B, L). A single network gets its own selection back.
    """
    return selected.flip(0)


class SelectionRule(nn.Module):
    """Decides which entries of a batch each peer selects. This base selects all: plain ASL.

    `ramp` rises linearly from 0 to 1 over the first `ramp_epochs` epochs. A rule's buffers go into
    checkpoints.
    """

    def __init__(self, config: CoASLConfig, Y: Tensor) -> None:
        super().__init__()
        self.config, self.Y = config, Y
        self.epoch, self.ramp = 0, 0.0

    def begin_epoch(self, epoch: int) -> EpochRecord:
        """Prepare for an epoch, counted from 0, and return the rule's rates for the history."""
        self.epoch = epoch
        self.ramp = min(1.0, epoch / self.config.ramp_epochs) if self.config.ramp_epochs else 1.0
        return {"forget_rate": 0.0}

    def select(self, batch: PeerOutputs) -> Tensor:
        """Return an (n_peers, B, L) mask of the entries that each peer selects."""
        return torch.ones_like(batch.losses, dtype=torch.bool)


class ForgetRateSelectionRule(SelectionRule):
    """The base of rules that drop a fraction of each batch: co-teaching's forget rate.

    `forget_rate` ramps up to its setting or, if that is "auto", to the estimated fraction of
    positives that are false. `missing_rate` ramps up to the estimated fraction of negatives that
    are missing labels, and is 0 without "auto". Both stay on the host.

    While the rates are estimated, which is until the ramp ends, each peer has samples of its own
    held out from its training. Its `ema_logits` on them, a moving average over the epochs, show
    the noise of the training labels themselves, whether or not the validation labels have any.
    Afterwards those samples are trained on too.
    """

    def __init__(self, config: CoASLConfig, Y: Tensor) -> None:
        super().__init__(config, Y)
        self.ema_logits = nn.Buffer(Y.new_zeros((2, *Y.shape)))
        self.forget_rate = self.missing_rate = 0.0
        is_auto = config.forget_rate == "auto"
        rates = [0 if is_auto else config.forget_rate, 0]
        self.noise_rates = nn.Buffer(torch.tensor(rates, dtype=torch.float64))
        self._n_holdout_epochs = max(config.ramp_epochs, 1) if is_auto else 0
        order = np.random.default_rng(config.seed_for("probes")).permutation(len(Y))
        folds = order // max(1, round(_HOLDOUT_FRACTION * len(Y)))
        self._held_out = torch.tensor(np.stack([folds == 0, folds == 1]), device=Y.device)

    def begin_epoch(self, epoch: int) -> EpochRecord:
        """Estimate the noise again if samples were held out, and set this epoch's rates."""
        super().begin_epoch(epoch)
        if 0 < epoch <= self._n_holdout_epochs:
            logits = self.ema_logits[self._held_out].cpu().numpy()
            Y = self.Y.expand_as(self.ema_logits)[self._held_out].cpu().numpy()
            self.noise_rates.numpy()[:] = estimate_noise_rates(logits, Y).shares(Y)
        self.forget_rate, self.missing_rate = (self.ramp * self.noise_rates).tolist()
        return {"forget_rate": self.forget_rate}

    def select(self, batch: PeerOutputs) -> Tensor:
        """Update `ema_logits`, and return `select_clean` without the held-out samples.

        Their mask is swapped in advance, so that after the exchange no peer trains on its own.
        """
        # Adam's bias correction, so that the zeros at the start have no weight.
        weight = (1 - _LOGIT_EMA_DECAY) / (1 - _LOGIT_EMA_DECAY ** (self.epoch + 1))
        previous = self.ema_logits[:, batch.indices]
        self.ema_logits[:, batch.indices] = previous.lerp(batch.logits, weight)
        selected = self.select_clean(batch)
        if self.epoch < self._n_holdout_epochs:
            return selected & ~exchange_selections(self._held_out)[:, batch.indices, None]
        return selected

    def select_clean(self, batch: PeerOutputs) -> Tensor:
        """Return an (n_peers, B, L) mask of the entries that each peer takes to be clean."""
        raise NotImplementedError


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


class EntrySelection(ForgetRateSelectionRule):
    """Each peer drops the positives that it scores lowest and the negatives that it scores highest.

    The scores are `ema_logits` less a threshold per label. False labels land on absent entries, so
    the thresholds divide the dropped positives among the labels by their numbers of negatives, and
    the other way round for missing labels. Raw logits would drop only from the hard labels.

    Whatever the rate, a label keeps its `N_PROTECTED_POSITIVES` best-scoring positives.
    """

    def __init__(self, config: CoASLConfig, Y: Tensor) -> None:
        super().__init__(config, Y)
        self._n_positives, self._n_negatives = (Y.eq(y).sum(dim=0).cpu().numpy() for y in (1, 0))

    def begin_epoch(self, epoch: int) -> EpochRecord:
        """Set this epoch's rates, protected positives and thresholds."""
        record = super().begin_epoch(epoch) | {"missing_rate": self.missing_rate}
        logits, positive = self.ema_logits, self.Y == 1
        n_protected = min(N_PROTECTED_POSITIVES, len(self.Y))
        top = torch.where(positive, logits, -torch.inf).topk(n_protected, dim=1)
        self._protected = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, top.indices, True)
        if self.forget_rate:
            n_dropped = _allocate_drops(self.forget_rate, self._n_positives, self._n_negatives)
            self._positive_thresholds = _label_thresholds(logits, positive, n_dropped)
        if self.missing_rate:
            n_dropped = _allocate_drops(self.missing_rate, self._n_negatives, self._n_positives)
            self._negative_thresholds = _label_thresholds(-logits, self.Y == 0, n_dropped)
        return record

    def select_clean(self, batch: PeerOutputs) -> Tensor:
        logits = self.ema_logits[:, batch.indices]
        dropped = torch.zeros_like(logits, dtype=torch.bool)
        if self.forget_rate:
            scores = logits - self._positive_thresholds
            dropped |= _mask_lowest(scores, batch.targets == 1, self.forget_rate)
            dropped &= ~self._protected[:, batch.indices]
        if self.missing_rate:
            scores = -logits - self._negative_thresholds
            dropped |= _mask_lowest(scores, batch.targets == 0, self.missing_rate)
        return ~dropped


def _allocate_drops(rate: float, n_entries: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how many entries each label drops, so that the fraction `rate` of all are dropped.

    The numbers are in proportion to `weights`, up to `_MAX_DROP_FRACTION` of a label's entries.
    """
    caps = np.where(weights > 0, _MAX_DROP_FRACTION * n_entries, 0)
    total = rate * n_entries.sum()
    if caps.sum() <= total:
        return caps.astype(int)
    scale = brentq(lambda x: np.minimum(x * weights, caps).sum() - total, 0, n_entries.max())
    return np.asarray(np.minimum(scale * weights, caps).astype(int))


def _label_thresholds(scores: Tensor, mask: Tensor, n_below: np.ndarray) -> Tensor:
    """Return (n_peers, 1, L) thresholds, with `n_below` of a label's entries in `mask` below."""
    ascending = torch.where(mask, scores, torch.inf).sort(dim=1).values
    ranks = torch.tensor(n_below, device=scores.device).expand(len(scores), 1, -1)
    return ascending.gather(1, ranks).nan_to_num(posinf=0)


def _mask_lowest(scores: Tensor, mask: Tensor, fraction: float) -> Tensor:
    """Mark, for each peer, the lowest-scoring `fraction` of the batch's entries in `mask`."""
    flat = torch.where(mask, scores, torch.inf).flatten(1)
    # topk needs its count on the host, so it takes the most that there can be.
    lowest = flat.topk(max(1, round(fraction * flat.shape[1])), dim=1, largest=False).indices
    ranks = torch.arange(lowest.shape[1], device=flat.device)
    is_within = (ranks < (fraction * mask.sum()).round()).expand_as(lowest)
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, lowest, is_within).view_as(scores)


SELECTION_RULES: dict[str, type[SelectionRule]] = {
    "entry": EntrySelection,
    "sample": SmallLossSampleSelection,
    "coteaching_plus": CoTeachingPlusSelection,
    "decoupling": DecouplingSelection,
    "none": SelectionRule,
}
