"""The rule `selection="entry"`, which selects single entries instead of whole samples.

Selecting per label between two networks is prior art (CLS, AAAI 2025).
"""

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from raymiml.coasl.config import CoASLConfig, EpochRecord
from raymiml.coasl.selection import ForgetRateSelectionRule, PeerOutputs

N_PROTECTED_POSITIVES = 3
_MAX_DROP_FRACTION = 0.85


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
