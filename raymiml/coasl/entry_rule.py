"""`selection="entry"`. Selecting per label between two networks is prior art (CLS, AAAI 2025)."""

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from raymiml.coasl.config import CoASLConfig, EpochRecord
from raymiml.coasl.selection import ForgetRateRule, PeerOutputs

# A label keeps this many of its best-scoring positives, whatever the rate.
SAFE_POSITIVES = 3
_MAX_OF_A_LABEL = 0.85


class CredibleEntries(ForgetRateRule):
    """Each peer doubts the ones that it scores lowest, and the zeros that it scores highest.

    Scores are compared after each label's own bar is taken off. False labels land on absent
    entries, so a label's share of the doubted ones goes by its number of zeros, and the other way
    round for missing labels. Raw scores would put all the doubt on the labels that are hard.
    """

    def __init__(self, plan: CoASLConfig, Y: Tensor) -> None:
        super().__init__(plan, Y)
        self._n_ones, self._n_zeros = (Y.eq(mark).sum(dim=0).cpu().numpy() for mark in (1, 0))

    def begin_epoch(self, epoch: int) -> EpochRecord:
        record = super().begin_epoch(epoch) | {"missing_rate": self.missing_rate}
        scores, ones = self.kept_scores, self.Y == 1
        best = torch.where(ones, scores, -torch.inf).topk(min(SAFE_POSITIVES, len(ones)), 1).indices
        self._safe = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)
        if self.forget_rate:
            quotas = _quotas(self.forget_rate, self._n_ones, self._n_zeros)
            self._bars_for_ones = _bars(scores, ones, quotas)
        if self.missing_rate:
            quotas = _quotas(self.missing_rate, self._n_zeros, self._n_ones)
            self._bars_for_zeros = _bars(-scores, self.Y == 0, quotas)
        return record

    def pick(self, batch: PeerOutputs, scores: Tensor) -> Tensor:
        doubted = torch.zeros_like(scores, dtype=torch.bool)
        if self.forget_rate:
            false = _lowest(scores - self._bars_for_ones, batch.targets == 1, self.forget_rate)
            doubted |= false & ~self._safe[:, batch.rows]
        if self.missing_rate:
            margins = -scores - self._bars_for_zeros
            doubted |= _lowest(margins, batch.targets == 0, self.missing_rate)
        return ~doubted


def _quotas(share: float, n_entries: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`share` of all entries, dealt to the labels by weight, with a cap on what each one loses."""
    caps = np.where(weights > 0, _MAX_OF_A_LABEL * n_entries, 0)
    wanted = share * n_entries.sum()
    if caps.sum() <= wanted:
        return caps.astype(int)
    level = brentq(lambda x: np.minimum(x * weights, caps).sum() - wanted, 0, n_entries.max())
    return np.asarray(np.minimum(level * weights, caps).astype(int))


def _bars(scores: Tensor, among: Tensor, quotas: np.ndarray) -> Tensor:
    """(peers, 1, L): the score that a label's quota of its entries lies below."""
    ranked = torch.where(among, scores, torch.inf).sort(dim=1).values
    places = torch.tensor(quotas, device=scores.device).expand(len(scores), 1, -1)
    return ranked.gather(1, places).nan_to_num(posinf=0)


def _lowest(scores: Tensor, among: Tensor, share: float) -> Tensor:
    """That share of the batch's entries in `among`, by each peer's scores."""
    flat = torch.where(among, scores, torch.inf).flatten(1)
    # topk needs its count on the host, so it takes the most that there can be.
    lowest = flat.topk(max(1, round(share * flat.shape[1])), dim=1, largest=False).indices
    places = torch.arange(lowest.shape[1], device=flat.device)
    is_within = (places < (share * among.sum()).round()).expand_as(lowest)
    return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, lowest, is_within).view_as(scores)
