"""Which entries each peer vouches for. Every worker decides alike, from the global batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raymiml.coasl.config import CoASLConfig, EpochRecord
from raymiml.labels.noise_rates import estimate_noise_rates

_DECAY = 0.8
_PROBE_SHARE = 0.15


class PeerOutputs(NamedTuple):
    """A global batch of B: (B,) sample numbers, (B, L) targets, (peers, B, L) logits and losses."""

    rows: Tensor
    targets: Tensor
    logits: Tensor
    losses: Tensor


class SelectionRule:
    """No selection: plain ASL. Attributes named `kept_...` go into checkpoints."""

    def __init__(self, plan: CoASLConfig, Y: Tensor) -> None:
        self.plan = plan
        self.ramp = 0.0

    def begin_epoch(self, epoch: int) -> EpochRecord:
        """Epochs count from 0. Returns what the history should say of the rule."""
        self.ramp = min(1.0, epoch / self.plan.ramp_epochs) if self.plan.ramp_epochs else 1.0
        return {"forget_rate": self.forget_rate}

    @property
    def forget_rate(self) -> float:
        return 0.0

    def choose(self, batch: PeerOutputs) -> Tensor:
        """A (peers, B, L) mask of each peer's own choice."""
        return torch.ones_like(batch.losses, dtype=torch.bool)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if name.startswith("kept_")}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            getattr(self, name).copy_(value)


class ForgetRateRule(SelectionRule):
    """A rule with a forget rate. If that is "auto", it is estimated while it ramps up.

    Until the ramp ends, each peer is kept from learning a probe of samples of its own. Its running
    scores on them are thus held out, and show the noise of the training labels themselves,
    whether or not the validation labels have any. Afterwards the probes are learned from too.
    """

    def __init__(self, plan: CoASLConfig, Y: Tensor) -> None:
        super().__init__(plan, Y)
        self.Y = Y
        self.kept_scores = Y.new_zeros((2, *Y.shape))
        # Of ones that are false, and of zeros that are missing labels. These stay on the host.
        self.kept_shares = torch.zeros(2, dtype=torch.float64)
        self._shares = self.kept_shares.numpy()
        self._epoch = self._n_probing = 0
        if plan.forget_rate == "auto":
            self._n_probing = max(plan.ramp_epochs, 1)
        else:
            self._shares[0] = plan.forget_rate
        order = np.random.default_rng(plan.seed_for("probes")).permutation(len(Y))
        probe = order // max(1, round(_PROBE_SHARE * len(Y)))
        self._probes = torch.tensor(np.stack([probe == 0, probe == 1]), device=Y.device)

    @property
    def forget_rate(self) -> float:
        return self.ramp * float(self._shares[0])

    @property
    def missing_rate(self) -> float:
        return self.ramp * float(self._shares[1])

    def begin_epoch(self, epoch: int) -> EpochRecord:
        self._epoch = epoch
        if 0 < epoch <= self._n_probing:
            self._shares[:] = self._estimate()
        return super().begin_epoch(epoch)

    def _estimate(self) -> tuple[float, float]:
        scores = self.kept_scores[self._probes].cpu().numpy()
        Y = self.Y.expand_as(self.kept_scores)[self._probes].cpu().numpy()
        return estimate_noise_rates(scores, Y).shares(Y)

    def choose(self, batch: PeerOutputs) -> Tensor:
        # The weight makes the running score a true mean of the epochs so far.
        weight = (1 - _DECAY) / (1 - _DECAY ** (self._epoch + 1))
        scores = self.kept_scores[:, batch.rows].lerp(batch.logits, weight)
        self.kept_scores[:, batch.rows] = scores
        chosen = self.pick(batch, scores)
        if self._epoch < self._n_probing:
            # A peer's choice is what the other one learns from.
            chosen = chosen & ~self._probes.flip(0)[:, batch.rows, None]
        return chosen

    def pick(self, batch: PeerOutputs, scores: Tensor) -> Tensor:
        """As `choose`, given each peer's (peers, B, L) running scores."""
        raise NotImplementedError


def swapped(choices: Tensor) -> Tensor:
    """Lines 8 to 11 of the paper's Algorithm 1: each peer learns from what the other chose."""
    return choices.flip(0)
