"""One training step of both peers: forward, exchange, update, average."""

from copy import deepcopy
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from raymiml.coasl.config import TrainingInputs
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.entry_rule import CredibleEntries
from raymiml.coasl.loss import asymmetric_loss
from raymiml.coasl.networks import fresh_peers, on_device
from raymiml.coasl.sample_rules import CoTeachingPlus, Decoupling, SmallLossSamples
from raymiml.coasl.selection import PeerOutputs, SelectionRule, swapped

RULES: dict[str, type[SelectionRule]] = {
    "entry": CredibleEntries,
    "sample": SmallLossSamples,
    "coteaching_plus": CoTeachingPlus,
    "decoupling": Decoupling,
    "none": SelectionRule,
}

_RISING_SHARE = 0.2
# A new head has further to go than pretrained weights.
_HEAD_RATE = 10


def one_cycle(optimiser: torch.optim.Optimizer, n_steps: int, n_done: int = 0) -> OneCycleLR:
    """Schedule each group's learning rate: up from 1/25 of its peak, and then down to 0."""
    return OneCycleLR(
        optimiser,
        max_lr=[group["lr"] for group in optimiser.param_groups],
        total_steps=n_steps + 1,
        pct_start=(_RISING_SHARE * n_steps + 1) / (n_steps + 1),
        div_factor=25,
        final_div_factor=torch.inf,
        cycle_momentum=False,
        last_epoch=n_done - 1,
    )


class TrainState:
    """One worker's copy of all that training changes. `averaged` is what is scored and saved."""

    def __init__(
        self, lesson: TrainingInputs, team: DataParallelGroup, device: torch.device
    ) -> None:
        self.plan = plan = lesson.config
        self._team, self._device = team, device
        on_gpu = device.type == "cuda"
        peers: nn.Module = fresh_peers(lesson)
        if plan.sync_batch_norm and on_gpu:
            peers = convert_sync_batchnorm(peers)
        self.peers = on_device(peers, device)
        self.averaged = deepcopy(self.peers).eval().requires_grad_(False)
        self._pairs = [_float_state(module) for module in (self.averaged, self.peers)]
        parallel = team.parallel(self.peers, device)
        self._forward = torch.compile(parallel) if plan.compile else parallel

        self.Y = torch.tensor(lesson.train.Y, device=device)
        self.rule = RULES[plan.selection](plan, self.Y)
        self._optimiser = torch.optim.AdamW(self._groups(bool(lesson.pretrained)), fused=True)
        self._half: torch.dtype | None = None
        if plan.mixed_precision and on_gpu:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            self._half = torch.bfloat16 if native else torch.float16
        self._scaler = torch.amp.GradScaler(enabled=self._half == torch.float16)
        self._n_steps = plan.n_steps(len(self.Y))
        self._scheduler = one_cycle(self._optimiser, self._n_steps)
        self.n_done = 0

    def _groups(self, is_pretrained: bool) -> list[dict[str, Any]]:
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.peers.named_parameters():
            is_new = is_pretrained and ".encoder." not in name
            peak = self.plan.learning_rate * (_HEAD_RATE if is_new else 1)
            decay = self.plan.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((peak, decay), []).append(parameter)
        return [
            {"params": parameters, "lr": peak, "weight_decay": decay}
            for (peak, decay), parameters in groups.items()
        ]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._half, enabled=self._half is not None)

    def step(self, inputs: Any, rows: Tensor) -> tuple[PeerOutputs, Tensor]:
        """Learn from this worker's slice of the global batch `rows`.

        Returns what the peers saw, and the mask of what each learned from. Nothing here reads a
        value back from the device, and the only collective beside DDP's is the one gather.
        """
        plan, team = self.plan, self._team
        with self.autocast():
            logits = self._forward(inputs)
        targets, length = self.Y[rows], logits.shape[1]
        losses = asymmetric_loss(
            logits, team.own(targets, length), plan.gamma_pos, plan.gamma_neg, plan.margin
        )
        with torch.no_grad():
            batch = PeerOutputs(
                rows, targets, *team.gather(torch.stack([logits, losses]), len(rows))
            )
            used = swapped(self.rule.choose(batch))
            n_samples = used.any(dim=2, keepdim=True).sum(dim=1, keepdim=True).clamp(min=1)
            # DDP averages over the workers, where a sum is wanted.
            weights = team.own(used * (team.size / n_samples), length)
        self._scaler.scale((losses * weights).sum()).backward()
        self._update()
        return batch, used

    @torch.no_grad()
    def _update(self) -> None:
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._scheduler.step()
        self._optimiser.zero_grad()
        # Until the decay reaches its setting, the average spans the last tenth of the steps.
        decay = min(self.plan.ema_decay, self.n_done / (self.n_done + 9))
        get_ema_multi_avg_fn(decay)(*self._pairs, self.n_done)
        self.n_done += 1

    def _parts(self) -> dict[str, Any]:
        return {
            "peers": self.peers,
            "averaged": self.averaged,
            "optimiser": self._optimiser,
            "rule": self.rule,
        }

    def state_dict(self) -> dict[str, Any]:
        """The step's number is the schedule's whole state."""
        state = {name: part.state_dict() for name, part in self._parts().items()}
        return state | {"scaler": self._scaler.state_dict(), "n_done": self.n_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups follow from the config, and not every checkpoint's have the scheduler's keys.
        state["optimiser"]["param_groups"] = self._optimiser.state_dict()["param_groups"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.n_done = state["n_done"]
        self._scheduler = one_cycle(self._optimiser, self._n_steps, self.n_done)
        for parameter, moments in self._optimiser.state.items():
            # The fused optimiser needs its moments laid out in memory as the parameter is.
            for name in ("exp_avg", "exp_avg_sq"):
                moments[name] = torch.empty_like(parameter).copy_(moments[name])


def _float_state(module: nn.Module) -> list[Tensor]:
    return [value for value in module.state_dict().values() if value.is_floating_point()]
