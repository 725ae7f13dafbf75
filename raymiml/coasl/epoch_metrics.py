"""Accumulate an epoch's training loss and label purity."""

import numpy as np
import torch
from torch import Tensor

from raymiml.coasl.config import EpochRecord
from raymiml.coasl.selection import PeerOutputs


class EpochMetrics:
    """An epoch's mean loss and label purity, summed on the device until they are asked for.

    Purity needs `true_Y`, the labels from before noise was injected. It is the fraction of right
    labels among the entries that were trained on, and among those dropped. True negatives do not
    count, since their number would put every purity near 1.
    """

    def __init__(self, true_Y: np.ndarray | None, device: torch.device) -> None:
        self._true_Y = None if true_Y is None else torch.tensor(true_Y, device=device)
        self._loss = torch.zeros((), dtype=torch.float64, device=device)
        self._n_samples = 0
        self._purity_counts = torch.zeros((2, 2), dtype=torch.int64, device=device)

    def update(self, batch: PeerOutputs, train_mask: Tensor) -> None:
        """Add one step. Purity is counted as (trained on, dropped) by (right, all)."""
        # Times 0, an infinite logit whose loss is finite still leaves a NaN.
        self._loss += batch.losses.sum() / len(train_mask) + batch.logits.mul(0).sum()
        self._n_samples += len(batch.indices)
        if self._true_Y is not None:
            given, true = batch.targets == 1, self._true_Y[batch.indices] == 1
            counted = torch.stack([given & true, given | true])[:, None]
            masks = torch.stack([train_mask, ~train_mask])[:, None]
            self._purity_counts += (masks & counted).sum((2, 3, 4))

    def is_finite(self) -> bool:
        """Say whether all losses and logits were finite. All workers give the same answer."""
        return bool(self._loss.isfinite())

    def compute(self) -> EpochRecord:
        record: EpochRecord = {"loss": float(self._loss) / self._n_samples}
        if self._true_Y is not None:
            purities = (n_right / n if n else None for n_right, n in self._purity_counts.tolist())
            record |= zip(("purity", "purity_dropped"), purities, strict=True)
        return record
