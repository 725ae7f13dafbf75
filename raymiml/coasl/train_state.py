"""One training step of both peers: loss, selection, exchange and update."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from raymiml.coasl.config import TrainingInputs
from raymiml.coasl.distributed import DataParallelGroup
from raymiml.coasl.loss import asymmetric_loss, expected_loss
from raymiml.coasl.networks import init_peers
from raymiml.coasl.selection import SELECTION_RULES, PeerOutputs, exchange_selections
from raymiml.encoders.devices import has_bfloat16
from raymiml.encoders.torch_network import to_device

_WARMUP_FRACTION = 0.2
_HEAD_LR_MULTIPLIER, _CELL_LR_MULTIPLIER = 10, 3


def make_scheduler(optimizer: torch.optim.Optimizer, n_steps: int) -> OneCycleLR:
    """Build the one-cycle schedule of `n_steps` steps.

    Each group's learning rate rises along a half cosine from 1/25 of its peak, and falls along
    another. The cycle is one step longer than the run, so that the last step's rate is above 0.
    """
    return OneCycleLR(
        optimizer,
        max_lr=[group["lr"] for group in optimizer.param_groups],
        total_steps=n_steps + 1,
        pct_start=(_WARMUP_FRACTION * n_steps + 1) / (n_steps + 1),
        div_factor=25,
        final_div_factor=torch.inf,
        cycle_momentum=False,
    )


class TrainState:
    """One worker's copy of all that training changes, with the step that changes it.

    `model` holds the peers. `ema_model`, the exponential moving average of its parameters and
    float buffers, is what is validated and saved.
    """

    def __init__(
        self, inputs: TrainingInputs, group: DataParallelGroup, device: torch.device
    ) -> None:
        self.config = config = inputs.config
        self._group, self._device = group, device
        model: nn.Module = init_peers(inputs)
        if config.sync_batch_norm and device.type == "cuda":
            from timm.layers import convert_sync_batchnorm

            model = convert_sync_batchnorm(model)
        self.model = to_device(model, device)
        self.ema_model = deepcopy(self.model).eval().requires_grad_(False)
        self._ema_tensors, self._model_tensors = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.ema_model, self.model)
        )
        ddp_model = group.wrap_ddp(self.model, device)
        self._forward = torch.compile(ddp_model) if config.compile else ddp_model

        self.Y = torch.tensor(inputs.train.Y, device=device)
        self._entry_weights, self._is_trusted = (
            None if array is None else torch.tensor(array, device=device)
            for array in (inputs.train.weights, inputs.train.is_trusted)
        )
        self.selection_rule = SELECTION_RULES[config.selection](config, self.Y)
        self._optimizer = torch.optim.AdamW(self._param_groups(bool(inputs.pretrained)), fused=True)
        self._scheduler = make_scheduler(self._optimizer, config.n_steps(len(self.Y)))
        self._amp_dtype: torch.dtype | None = None
        if config.mixed_precision and device.type == "cuda":
            self._amp_dtype = torch.bfloat16 if has_bfloat16(device) else torch.float16
        self._scaler = torch.amp.GradScaler(enabled=self._amp_dtype == torch.float16)
        self.global_step = 0

    def _param_groups(self, is_pretrained: bool) -> list[dict[str, Any]]:
        """Group the parameters by peak learning rate and weight decay.

        A new head has further to go than a pretrained backbone, so it gets a higher rate, and so
        does the single layer on cells. Biases and norms get no weight decay.
        """
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.model.named_parameters():
            is_new_head = is_pretrained and ".encoder." not in name
            lr = self.config.learning_rate * (_HEAD_LR_MULTIPLIER if is_new_head else 1)
            lr *= _CELL_LR_MULTIPLIER if ".cell_head." in name else 1
            decay = self.config.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((lr, decay), []).append(parameter)
        return [{"params": p, "lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()]

    def autocast(self) -> torch.autocast:
        """Return the context for a forward pass, which is in mixed precision if that is on."""
        return torch.autocast(self._device.type, self._amp_dtype, self._amp_dtype is not None)

    def step(self, shard: Any, indices: Tensor) -> tuple[PeerOutputs, Tensor]:
        """Train both peers on one batch: lines 5 to 11 of Algorithm 1.

        `indices` are the global batch's, and `shard` holds this worker's samples of it. Each peer
        follows its own gradient, where the paper's line 11 updates g with that of f.

        Returns the peers' outputs, and the (n_peers, B, L) mask of what each trained on. Nothing
        here reads a value back from the device, and the only collective beside DDP's is one gather.
        """
        config, group = self.config, self._group
        with self.autocast():
            logits = self._forward(shard)
        targets, shard_size = self.Y[indices], logits.shape[-2]
        # Each of a peer's heads has a loss of its own. Most peers have one.
        logits = logits.view(len(logits), -1, *logits.shape[-2:])
        own_targets = group.shard_tensor(targets, shard_size)
        if self._entry_weights is None:
            losses = asymmetric_loss(logits, own_targets, *config.loss_settings)
        else:
            own_weights = group.shard_tensor(self._entry_weights[indices], shard_size)
            losses = expected_loss(logits, own_targets, own_weights, *config.loss_settings)
        logits, losses = logits.mean(dim=1), losses.mean(dim=1)
        with torch.no_grad():
            gathered = group.all_gather(torch.stack([logits, losses]), len(indices))
            batch = PeerOutputs(indices, targets, *gathered)
            train_mask = exchange_selections(self.selection_rule.select(batch))
            if self._is_trusted is not None:
                train_mask = train_mask | self._is_trusted[indices]
            n_samples = train_mask.any(dim=2, keepdim=True).sum(dim=1, keepdim=True).clamp(min=1)
            # DDP averages over the workers, where a sum is wanted.
            weights = group.shard_tensor(train_mask * (group.world_size / n_samples), shard_size)
        self._scaler.scale((losses * weights).sum()).backward()
        self._update_weights()
        return batch, train_mask

    def _update_weights(self) -> None:
        """Apply the gradients, and advance the learning rate and the moving average.

        The decay is warmed up: until it reaches its setting, the average spans the last tenth of
        the steps. torch's `AveragedModel` would average the integer buffers along with the float
        ones, and read its step count from the device.
        """
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._scheduler.step()
        self._optimizer.zero_grad()
        decay = min(self.config.ema_decay, self.global_step / (self.global_step + 9))
        get_ema_multi_avg_fn(decay)(self._ema_tensors, self._model_tensors, self.global_step)
        self.global_step += 1

    def _saved_parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "ema_model": self.ema_model,
            "optimizer": self._optimizer,
            "scheduler": self._scheduler,
            "selection_rule": self.selection_rule,
            "scaler": self._scaler,
        }

    def state_dict(self) -> dict[str, Any]:
        state = {key: part.state_dict() for key, part in self._saved_parts().items()}
        return state | {"global_step": self.global_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, part in self._saved_parts().items():
            # A run that began without float16, as on a CPU, has no state for the scaler.
            if key != "scaler" or state[key]:
                part.load_state_dict(state[key])
        self.global_step = state["global_step"]
        for parameter, moments in self._optimizer.state.items():
            # The fused optimizer needs its moments laid out in memory as the parameter is.
            for name in ("exp_avg", "exp_avg_sq"):
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
