"""An epoch's running totals. They stay on the device until they are asked for."""

import torch
from torch import Tensor

from raymiml.coasl.config import EpochRecord
from raymiml.coasl.selection import PeerOutputs


class EpochMetrics:
    """`true_Y`, if noise was injected, holds the labels from before it."""

    def __init__(self, true_Y: Tensor | None, device: torch.device) -> None:
        self._true_Y = true_Y
        self._loss = torch.zeros((), dtype=torch.float64, device=device)
        self._n_samples = 0
        # Rows: used and dropped. Columns: right entries and all entries.
        self._purity = torch.zeros((2, 2), dtype=torch.int64, device=device)

    def add(self, batch: PeerOutputs, used: Tensor) -> None:
        # Times 0, an infinite logit that the loss forgave still leaves a NaN.
        self._loss += batch.losses.sum() / len(used) + batch.logits.mul(0).sum()
        self._n_samples += len(batch.rows)
        if self._true_Y is not None:
            # The many rightly absent entries would put every purity near 1.
            given, true = batch.targets == 1, self._true_Y[batch.rows] == 1
            kinds = torch.stack([given & true, given | true])
            self._purity += (torch.stack([used, ~used])[:, None] & kinds[:, None]).sum((2, 3, 4))

    def is_finite(self) -> bool:
        """The same on all workers, since each has seen the global batches."""
        return bool(self._loss.isfinite())

    def record(self) -> EpochRecord:
        record: EpochRecord = {"loss": float(self._loss) / self._n_samples}
        if self._true_Y is not None:
            shares = (right / total if total else None for right, total in self._purity.tolist())
            record |= zip(("purity", "purity_dropped"), shares, strict=True)
        return record
