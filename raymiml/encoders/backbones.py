"""timm networks as picture encoders, with weights by name or from a file."""

import io
import sys
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, did_you_mean, quoted
from raymiml.encoders.config import BackboneConfig
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays


class PictureEncoder(nn.Module):
    """(n, 3, size, size) uint8 pictures to (n, n_features). Building one downloads nothing."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: BackboneConfig) -> None:
        super().__init__()
        self.body = _create(backbone.name, backbone.image_size, pretrained=False)
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(backbone, name)).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.body((pictures - self.mean) / self.std)


def as_arrays(module: nn.Module) -> Arrays:
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_arrays(module: nn.Module, arrays: Arrays) -> None:
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def open_backbone(
    name: str, image_size: int, pretrained: bool | str, seed: int
) -> tuple[BackboneConfig, Arrays]:
    """The description and the first weights of an `PictureEncoder`'s body."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        body = _downloaded(name, image_size) if pretrained is True else _create(name, image_size)
    if isinstance(pretrained, str):
        _load_file(body, name, Location.of(pretrained))
    try:
        with torch.no_grad():
            n_features = body.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise _wrong_size(name, image_size, error) from error
    mean, std = (list(body.pretrained_cfg[key]) for key in ("mean", "std"))
    return BackboneConfig(name, image_size, mean, std, n_features), as_arrays(body)


def activation_bytes(name: str, image_size: int) -> int:
    """What one picture's forward pass keeps for the backward pass."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.grad_fn and tensor.shape[:1] == (2,):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        body = _create(name, image_size)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            body(torch.zeros(2, 3, image_size, image_size))
    return sum(kept.values()) // 2


def _create(name: str, image_size: int, pretrained: bool = False) -> Any:
    # timm would fetch the configuration of a name such as "hf-hub:...", also for a model file.
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture.rpartition("/")[2], timm.list_models())
        raise InputError(f'timm has no backbone called "{name}". {hint}')
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = quoted(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise InputError(f'timm has no weights called "{name}". It has {known}.') from error
    sized: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)
    except AssertionError as error:
        raise _wrong_size(name, image_size, error) from error


def _wrong_size(name: str, image_size: int, error: Exception) -> InputError:
    return InputError(f'"{name}" cannot take an image_size of {image_size} ({error}). Try 224.')


def _downloaded(name: str, image_size: int) -> Any:
    try:
        return _create(name, image_size, pretrained=True)
    except InputError:
        raise
    except Exception as error:  # The hub's client and its HTTP library each have their own kinds.
        raise InputError(
            f'The pretrained weights of "{name}" could not be fetched '
            f"({str(error).splitlines()[0][:200]}). Set pretrained to the path of a weights file, "
            "or to false to start from random weights."
        ) from error


def _load_file(body: nn.Module, name: str, source: Location) -> None:
    content = source.read_bytes()
    weights: Any
    try:
        if source.name.lower().endswith(".safetensors"):
            weights = safetensors.torch.load(content)
        else:
            weights = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        weights = next((weights[key] for key in ("state_dict", "model") if key in weights), weights)
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    except Exception as error:  # Each format fails in several ways of its own.
        raise InputError(
            f"{source}: this is not a .safetensors file, or a torch file that holds only tensors."
        ) from error
    # timm keeps a function beside each family that renames its authors' weights and resizes them.
    adapt = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", lambda w, _: w)
    mismatch = f'{source}: these are not weights of "{name}"'
    try:
        missing = body.load_state_dict(adapt(weights, body), strict=False).missing_keys
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"{mismatch}: {str(error).splitlines()[-1].strip()}") from error
    if missing:
        raise InputError(
            f"{mismatch}: {counted(len(missing), 'tensor')} such as {missing[0]} "
            "are missing. Set backbone to the network that they were made for."
        )
