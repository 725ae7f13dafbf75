"""A whole Co-ASL model as one torch module of plain tensor operations, which ONNX can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.coasl.networks import EMPTY_BAG_LOGIT
from raymiml.data.kinds.base import SampleKind
from raymiml.data.outliers import OutlierCompressor
from raymiml.labels.decision_rule import MIN_CLASS_PROBABILITY, DecisionRule


class _Compressor(nn.Module):
    """`OutlierCompressor.transform`, as two ramps beyond each feature's limit."""

    def __init__(self, fitted: OutlierCompressor, dtype: torch.dtype) -> None:
        super().__init__()
        is_bounded = np.isfinite(fitted.radius)
        distances = [fitted.radius, fitted.nearest, fitted.farthest]
        radius, nearest, farthest = np.where(is_bounded, distances, 0)
        limit = np.where(fitted.has_outliers, radius, nearest)
        widths = np.array([nearest - radius, farthest - nearest])
        slopes = np.divide(radius, widths, out=np.zeros_like(widths), where=widths > 0)
        limit = np.where(is_bounded, limit, torch.finfo(torch.float32).max)
        constants = fitted.median, fitted.offset, limit, radius, nearest, farthest, *slopes
        self.constants = nn.ParameterList(torch.tensor(row, dtype=dtype) for row in constants)

    def forward(self, values: Tensor) -> Tensor:
        median, offset, limit, radius, nearest, farthest, first_slope, second_slope = self.constants
        distances = (values - median).abs()
        moved = radius + first_slope * (distances.minimum(nearest) - radius)
        moved = moved + second_slope * (distances.minimum(farthest).maximum(nearest) - nearest)
        mapped = torch.where(distances > limit, median + (values - median).sign() * moved, values)
        return (mapped - offset).float()


class OnnxNetwork(nn.Module):
    """Maps one input to `probabilities` and `decisions`, both (n, L).

    The input is (n, size, size, 3) uint8 pictures, (n, D) vectors, or one bag's (instances, D).

    networks: each `PeerEnsemble` with its share of the blend. frozen: the backbone before them.
    has_cells: the networks take pictures' bags, which all have one size.
    """

    def __init__(
        self,
        networks: Sequence[tuple[float, nn.Module]],
        frozen: nn.Module | None,
        compressor: OutlierCompressor,
        rule: DecisionRule,
        kind: SampleKind,
        has_cells: bool,
    ) -> None:
        super().__init__()
        self.shares, modules = zip(*networks, strict=True)
        self.networks, self.frozen = nn.ModuleList(modules), frozen
        self.rule, self.kind = rule, kind
        self.pools_one_bag = kind.has_instances and not has_cells
        # float32 has too few digits for a feature with a large offset, such as a timestamp.
        needs_double = not kind.is_file and (compressor.offset != 0)[compressor.radius > 0].any()
        self.feature_type = torch.float64 if needs_double else torch.float32
        takes_features = (frozen is not None or not kind.is_file) and not has_cells
        self.compress = _Compressor(compressor, self.feature_type) if takes_features else None
        self.thresholds = nn.Parameter(torch.tensor(rule.thresholds, dtype=torch.float32))
        self.slope, offsets = rule.calibration
        self.offsets = nn.Parameter(torch.tensor(offsets, dtype=torch.float32))
        self.requires_grad_(False).eval()

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind.is_file:
            samples = samples.float().permute(0, 3, 1, 2)
        samples = samples if self.frozen is None else self.frozen(samples).float()
        samples = samples if self.compress is None else self.compress(samples)
        scores = []
        for share, network in zip(self.shares, self.networks, strict=True):
            by_peer = _bag_logits(network, samples) if self.pools_one_bag else network(samples)
            scores.append(share * by_peer.mean(dim=0))
        raw = torch.stack(scores).sum(0)
        logits = self.slope * raw + self.offsets
        if self.rule.exclusive:
            shares = (logits.clamp(max=0) - (-logits.abs()).exp().log1p()).softmax(dim=1)
            odds = shares / (1 - shares).clamp(min=MIN_CLASS_PROBABILITY) * (-self.thresholds).exp()
            probabilities = shares
            decisions = odds.argmax(dim=1, keepdim=True) == torch.arange(odds.shape[1])
        else:
            probabilities, decisions = logits.sigmoid(), raw >= self.thresholds
        if self.pools_one_bag:
            decisions = decisions & _has_instances(samples)
        return probabilities, decisions.long()


def _has_instances(instances: Tensor) -> Tensor:
    return torch.ones_like(instances[:, :1]).sum(dim=0, keepdim=True) > 0


def _bag_logits(ensemble: Any, instances: Tensor) -> Tensor:
    """Compute `attention_pool` for a single bag, as (n_peers, 1, L)."""
    scored = (peer.score_instances(ensemble.prepare(instances)) for peer in ensemble.peers)
    pooled = [(logits * a.softmax(dim=0)).sum(dim=0, keepdim=True) for logits, a in scored]
    return torch.where(_has_instances(instances), torch.stack(pooled), EMPTY_BAG_LOGIT)
