"""`TorchNetwork`: a `Network` whose torch module is built on first use."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from raymiml.encoders.base import Network
from raymiml.encoders.devices import default_device, has_bfloat16
from raymiml.storage.model_file import Arrays

# A header could otherwise have millions of empty layers built.
_MAX_MODULES = 10_000


class TorchNetwork(Network):
    """A subclass says how to `build` its module. Building leaves torch's random state alone."""

    @abstractmethod
    def build(self) -> nn.Module:
        """Build the module that the config describes, with any weights. It downloads nothing."""

    def load_weights(self, module: Any) -> None:
        load_state_arrays(module, self.weights)

    @cached_property
    def device(self) -> torch.device:
        return default_device(self.may_use_gpu)

    @cached_property
    def module(self) -> Any:
        """The module with its weights, on its device and in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            self.load_weights(module := self.build())
        return to_device(module, self.device).eval()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Compute without gradients: in bfloat16 if the config says so and the device has it."""
        is_mixed = self.config.get("precision") == "bfloat16" and has_bfloat16(self.device)
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, is_mixed):
            yield

    def check_size(self) -> None:
        """Count the declared parameters on the meta device, which allocates nothing."""
        n_modules = count(1)

        def count_module(*_: Any) -> None:
            if next(n_modules) > _MAX_MODULES:
                raise ValueError(f"its network is past the limit of {_MAX_MODULES:,} modules")

        try:
            counting = register_module_module_registration_hook(count_module)
            with counting, torch.random.fork_rng(devices=[]), torch.device("meta"):
                n_declared: float = sum(own.numel() for own in self.build().parameters())
        except RuntimeError:  # A size overflows.
            n_declared = math.inf
        if n_declared > sum(array.size for array in self.weights.values()):
            raise ValueError("its header declares a larger network than it has weights for")


def to_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Move `module` to `device`, in the channels-last layout that batches of pictures have."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def state_arrays(module: nn.Module) -> Arrays:
    """Copy the module's state_dict to NumPy arrays."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_state_arrays(module: nn.Module, arrays: Arrays) -> None:
    """Load NumPy arrays as the module's state_dict."""
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
