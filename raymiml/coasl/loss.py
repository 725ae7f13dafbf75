"""The asymmetric loss of Ben-Baruch et al. (2021)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def asymmetric_loss(
    logits: Tensor, targets: Tensor, gamma_pos: float, gamma_neg: float, margin: float
) -> Tensor:
    """Section 3.2's loss for each entry, in float32, with the minus sign that the paper omits.

    With p the probability and p_m = max(p - margin, 0), a present label costs
    -(1 - p)^gamma_pos log p, an absent one -p_m^gamma_neg log(1 - p_m), and a NaN target nothing.
    As in the ASL authors' training, no gradient flows through the two powers.
    """
    logits = logits.float()
    log_present, log_absent = logsigmoid(logits), logsigmoid(-logits)
    if margin > 0:
        log_margin = logits.new_full((), math.log(margin))
        log_absent = torch.logaddexp(log_absent, log_margin).clamp(max=0)
    present = targets == 1
    log_right = torch.where(present, log_present, log_absent)
    wrong = -torch.expm1(log_right.detach())
    focus = torch.where(present, wrong**gamma_pos, wrong**gamma_neg)
    return -log_right * (focus * ~targets.isnan())
