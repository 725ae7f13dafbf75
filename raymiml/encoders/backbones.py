"""Networks for pictures: those of timm, those of transformers, and a user's `.onnx` file.

A backbone's config has its `name`, its `image_size`, and the `mean` and `std` of each colour, for
values from 0 to 1. `network` describes one of transformers, `onnx` a file, and `timm` a timm
network from the hub. Any other is the one that timm has under that name.
"""

import inspect
import logging
import math
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from raymiml.core.errors import InputError
from raymiml.encoders import hub, timm_networks
from raymiml.encoders.names import is_onnx
from raymiml.encoders.onnx_module import OnnxModule, read_onnx
from raymiml.encoders.torch_network import load_state_arrays, state_arrays
from raymiml.storage.model_file import Arrays, add_prefix

log = logging.getLogger(__name__)

_USUAL_SIZE, _USUAL_FLOPS = 224, 10**10
_PROCESSING = "preprocessor_config.json"


class Backbone(nn.Module):
    """Holds the network that a config describes as its `body`. Building it downloads nothing."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self._config = config
        self.body: Any
        if "network" in config:
            self.body = hub.build(config["network"])
        elif "onnx" in config:
            self.body = OnnxModule(config["onnx"])
        else:
            self.body = timm_networks.build(config["name"], config["image_size"], config)

    def load_body(self, weights: Arrays) -> None:
        """Load weights as an encoder keeps them."""
        values = self._config.get("network")
        load_state_arrays(self.body, hub.from_published(values, weights) if values else weights)


class NormalizedBackbone(Backbone):
    """Normalizes (n, 3, size, size) uint8 pictures, and encodes them as (n, n_features)."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        for name in ("mean", "std"):
            values = 255 * torch.tensor(config[name]).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def forward(self, pictures: Tensor) -> Tensor:
        if "network" in self._config:
            return self.with_patches(pictures)[0]
        inputs = (pictures - self.mean) / self.std
        is_last = self._config.get("has_channels_last")
        return self.body(inputs.permute(0, 2, 3, 1) if is_last else inputs)

    def with_patches(self, pictures: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also give the (n, n_patches, width) tokens, row by row, if the network has any."""
        inputs = (pictures - self.mean) / self.std
        if "network" in self._config:
            return self._run_transformers(inputs)
        if not hasattr(self.body, "num_prefix_tokens"):
            return self(pictures), None
        tokens = self.body.forward_features(inputs)
        patches = tokens[:, self.body.num_prefix_tokens :] if tokens.ndim == 3 else None
        return self.body.forward_head(tokens), patches

    def _run_transformers(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        size, values = self._config["image_size"], self._config["network"]
        is_resized = size != values.get("image_size")
        option = "interpolate_pos_encoding"
        can_resize = option in inspect.signature(self.body.forward).parameters
        outputs = self.body(pixel_values=inputs, **({option: is_resized} if can_resize else {}))
        tokens, patches, n_prefix = outputs.last_hidden_state, None, 0
        if tokens.ndim == 4:
            tokens = tokens.flatten(2).mT
        elif isinstance(patch_size := values.get("patch_size"), int):
            n_prefix = max(0, tokens.shape[1] - (size // patch_size) ** 2)
            is_whole_grid = tokens.shape[1] - n_prefix == (size // patch_size) ** 2
            patches = tokens[:, n_prefix:] if is_whole_grid else None
        if (pooled := outputs.get("pooler_output")) is None:
            pooled = tokens[:, 0] if n_prefix else tokens.mean(dim=1)
        return pooled.flatten(1), patches


def describe_backbone(name: str, image_size: int | str) -> dict[str, Any]:
    """Give a named backbone's config. An `image_size` of "auto" is the network's own."""
    size = None if isinstance(image_size, str) else image_size
    if is_onnx(name):
        return _describe_onnx(name, size)
    if found := timm_networks.describe(name):
        own_size = found.pop("input_size")[-1]
        return {"name": name, "image_size": size or own_size} | found
    values = hub.describe(name, tower="vision_config")
    hub.require_input(name, values, "pictures", "pixel_values")
    processing = hub.read_config(name, _PROCESSING)
    size = size or _declared_size(processing) or values.get("image_size") or _USUAL_SIZE
    if isinstance(patch_size := values.get("patch_size"), int):
        # The network would drop what is left over at the right and at the bottom.
        size = patch_size * math.ceil(size / patch_size)
    return {"name": name, "image_size": size, **_colours(name, processing), "network": values}


def _declared_size(processing: dict[str, Any]) -> int | None:
    """Give the side of the pictures that an image processor of transformers makes."""
    is_cropped = processing.get("do_center_crop", True) and processing.get("crop_size")
    size = processing["crop_size"] if is_cropped else processing.get("size")
    return size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size


def _colours(name: str, processing: dict[str, Any]) -> dict[str, list[float]]:
    """Give an image processor's scaling as a mean and a deviation for values from 0 to 1."""
    mean, std = processing.get("image_mean"), processing.get("image_std")
    if processing.get("do_normalize") is False:
        mean, std = 0, 1
    elif mean is None or std is None:
        log.info("%s does not say how it takes colours, so they are scaled as for ImageNet.", name)
        mean, std = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    factor = processing.get("rescale_factor", 1 / 255) if processing.get("do_rescale", True) else 1
    white = 255 * factor
    scaled = (torch.tensor(own, dtype=torch.float64).expand(3) / white for own in (mean, std))
    return dict(zip(("mean", "std"), (own.tolist() for own in scaled), strict=True))


def _describe_onnx(name: str, size: int | None) -> dict[str, Any]:
    description, _, shape = read_onnx(name)
    is_last = shape[1:2] != [3] and shape[3:] == [3]
    sides = shape[1:3] if is_last else shape[2:]
    if len(shape) != 4 or shape[3 if is_last else 1] not in (3, None) or sides[0] != sides[1]:
        raise InputError(f"{name}: its input has the shape {shape}, and no square colour pictures.")
    if sides[0] and size not in (None, sides[0]):
        raise InputError(f"{name} takes pictures of {sides[0]} pixels. Leave image_size out.")
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(name)))
    processing = hub.read_config(folder, _PROCESSING) if os.path.isdir(folder) else {}
    size = size or sides[0] or _declared_size(processing) or _USUAL_SIZE
    own = {"onnx": description, "has_channels_last": is_last}
    return {"name": name, "image_size": size, **_colours(name, processing), **own}


def initial_weights(config: dict[str, Any], pretrained: bool | str, seed: int) -> Arrays:
    """Fetch a backbone's weights, read them from the file `pretrained`, or draw them if False."""
    name, size, values = config["name"], config["image_size"], config.get("network")
    if not (values or "onnx" in config):
        return state_arrays(timm_networks.initial_network(name, size, config, pretrained, seed))
    require_own_weights(name, pretrained)
    return hub.download_weights(name, values) if values else read_onnx(name)[1]


def require_own_weights(name: str, pretrained: bool | str) -> None:
    if pretrained is not True:
        raise InputError(
            f'"{name}" comes with its own weights. Leave out pretrained, which is for timm.'
        )


def renamed_bodies(
    config: dict[str, Any] | None, state: Arrays, rename: Callable[[dict[str, Any], Arrays], Arrays]
) -> Arrays:
    """Apply `hub.to_published` or `hub.from_published` to each backbone in a state_dict."""
    if not config or "network" not in config:
        return state
    by_body: dict[str, Arrays] = {}
    renamed = {key: array for key, array in state.items() if ".body." not in key}
    for key in state.keys() - renamed.keys():
        prefix, _, rest = key.partition(".body.")
        by_body.setdefault(f"{prefix}.body", {})[rest] = state[key]
    for prefix, own in by_body.items():
        renamed |= add_prefix(prefix, rename(config["network"], own))
    return renamed


def activation_bytes(name: str, image_size: int | str) -> int:
    """Measure the bytes that one picture's forward pass saves for the backward pass."""
    config, saved_bytes = describe_backbone(name, image_size), dict[int, int]()

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.grad_fn and tensor.shape[:1] == (2,):
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        backbone = NormalizedBackbone(config)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            backbone(blank_pictures(config, 2))
    return sum(saved_bytes.values()) // 2


@cache
def forward_flops(name: str, image_size: int | str) -> int:
    """Count the floating-point operations of one picture's forward pass."""
    if is_onnx(name):
        return _USUAL_FLOPS
    config = describe_backbone(name, image_size)
    trying = timm_networks.trying_size(name, config["image_size"])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        backbone = NormalizedBackbone(config).eval().requires_grad_(False)
        with trying, FlopCounterMode(display=False) as counter:
            backbone(blank_pictures(config, 1))
    return counter.get_total_flops()


def blank_pictures(config: dict[str, Any], n_pictures: int) -> Tensor:
    return torch.zeros(n_pictures, 3, config["image_size"], config["image_size"])
