"""Which entries each peer vouches for. Every worker decides alike, from the global batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from raymiml.coasl.plan import Plan, Record


class Evidence(NamedTuple):
    """A global batch of B: (B,) sample numbers, (B, L) targets, (peers, B, L) logits and losses."""

    rows: Tensor
    targets: Tensor
    logits: Tensor
    losses: Tensor


class Rule:
    """No selection: plain ASL."""

    def __init__(self, plan: Plan, Y: Tensor) -> None:
        self.plan = plan
        self.ramp = 0.0

    def begin_epoch(self, epoch: int) -> Record:
        """Epochs count from 0. Returns what the history should say of the rule."""
        self.ramp = min(1.0, epoch / self.plan.ramp_epochs) if self.plan.ramp_epochs else 1.0
        return {"forget_rate": self.forget_rate}

    @property
    def forget_rate(self) -> float:
        return 0.0

    def choose(self, batch: Evidence) -> Tensor:
        """A (peers, B, L) mask of each peer's own choice."""
        return torch.ones_like(batch.losses, dtype=torch.bool)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if name.startswith("kept_")}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            getattr(self, name).copy_(value)


class SmallLossSamples(Rule):
    """Lines 5 to 7 of the paper's Algorithm 1. The share that is kept falls as epochs pass."""

    @property
    def forget_rate(self) -> float:
        return self.ramp * self.plan.forget_rate

    def choose(self, batch: Evidence) -> Tensor:
        n_kept = max(1, round((1 - self.forget_rate) * len(batch.rows)))
        return (ranks(batch.losses.sum(dim=2)) < n_kept)[..., None].expand_as(batch.losses)


def ranks(values: Tensor) -> Tensor:
    """Each value's place from 0 along the last axis, smallest first. Ties keep their order."""
    return values.argsort(dim=-1, stable=True).argsort(dim=-1)


def swapped(choices: Tensor) -> Tensor:
    """Lines 8 to 11: each peer learns from what the other chose."""
    return choices.flip(0)


RULES: dict[str, type[Rule]] = {"none": Rule, "sample": SmallLossSamples}
