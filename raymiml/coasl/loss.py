"""The asymmetric loss of Ben-Baruch et al. (2021)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def asymmetric_loss(
    logits: Tensor, targets: Tensor, gamma_pos: float, gamma_neg: float, margin: float
) -> Tensor:
    """Compute the asymmetric loss of each entry, in float32: l_ASL in the paper's section 3.2.

    With p the probability and p_m = max(p - margin, 0) the shifted probability:

        a positive costs  L+ = -(1 - p)^gamma_pos log(p)
        a negative costs  L- = -p_m^gamma_neg log(1 - p_m)

    The paper omits the minus signs. An unchecked entry, whose target is NaN, costs nothing. As in
    the ASL authors' training, no gradient flows through the two powers. `pt` is the probability
    of the given target, as in the focal loss.
    """
    logits = logits.float()
    log_p, log_not_p = logsigmoid(logits), logsigmoid(-logits)
    if margin > 0:  # 1 - p_m = min(1 - p + margin, 1)
        log_margin = logits.new_full((), math.log(margin))
        log_not_p = torch.logaddexp(log_not_p, log_margin).clamp(max=0)
    positive = targets == 1
    log_pt = torch.where(positive, log_p, log_not_p)
    one_minus_pt = -torch.expm1(log_pt.detach())
    focal_weight = torch.where(positive, one_minus_pt**gamma_pos, one_minus_pt**gamma_neg)
    return -log_pt * (focal_weight * ~targets.isnan())


def expected_loss(logits: Tensor, targets: Tensor, weights: Tensor, *settings: float) -> Tensor:
    """Compute the mean `asymmetric_loss` of marks that are right with chance (1 + weight) / 2."""
    if_right, if_wrong = (asymmetric_loss(logits, y, *settings) for y in (targets, 1 - targets))
    return if_right + (if_wrong - if_right) * ((1 - weights) / 2)
