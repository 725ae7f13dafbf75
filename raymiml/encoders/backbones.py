"""Build timm backbones, with weights by name or from a file."""

import io
import sys
from functools import cache
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, did_you_mean, quoted
from raymiml.storage.location import Location

# A user's own head, or one that only helps in training, may go by any of these names.
_CLASSIFIERS = ("fc", "head", "heads", "classifier", "AuxLogits")


class NormalizedBackbone(nn.Module):
    """Normalizes (n, 3, size, size) uint8 pictures, and encodes them as (n, n_features).

    It is built from a `PictureEncoder`'s config, which downloads nothing.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: dict[str, Any]) -> None:
        super().__init__()
        self.body = create_backbone(backbone["name"], backbone["image_size"])
        for name in ("mean", "std"):
            values = 255 * torch.tensor(backbone[name]).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.body((pictures - self.mean) / self.std)


def initial_backbone(name: str, image_size: int, pretrained: bool | str, seed: int) -> Any:
    """Create a timm backbone with its initial weights.

    `pretrained` is True to download the weights, a path to read them from, or False to draw them
    from `seed`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        body = (_download_backbone if pretrained is True else create_backbone)(name, image_size)
    if isinstance(pretrained, str):
        _load_weights_file(body, name, Location.of(pretrained))
    return body


def activation_bytes(name: str, image_size: int) -> int:
    """Measure the bytes that one picture's forward pass saves for the backward pass."""
    saved_bytes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.grad_fn and tensor.shape[:1] == (2,):
            saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        body = create_backbone(name, image_size)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            body(torch.zeros(2, 3, image_size, image_size))
    return sum(saved_bytes.values()) // 2


@cache
def forward_flops(name: str, image_size: int) -> int:
    """Count the floating-point operations of one picture's forward pass."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        body = create_backbone(name, image_size).eval().requires_grad_(False)
        try:
            with FlopCounterMode(display=False) as counter:
                body(torch.zeros(1, 3, image_size, image_size))
        except (AssertionError, RuntimeError) as error:
            raise image_size_error(name, image_size, error) from error
    return counter.get_total_flops()


def create_backbone(name: str, image_size: int, pretrained: bool = False) -> Any:
    """Create a timm network without its classifier.

    Only names in timm's registry are taken. timm would fetch the configuration of a name such as
    "hf-hub:...", also when it comes from a model file.
    """
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = did_you_mean(architecture.rpartition("/")[2], timm.list_models())
        raise InputError(f'timm has no backbone called "{name}". {hint}')
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = quoted(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise InputError(f'timm has no weights called "{name}". It has {known}.') from error
    size_kwargs: Any = {"img_size": image_size} if config and config.fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **size_kwargs)
    except AssertionError as error:
        raise image_size_error(name, image_size, error) from error


def image_size_error(name: str, image_size: int, error: Exception) -> InputError:
    return InputError(f'"{name}" cannot take an image_size of {image_size} ({error}). Try 224.')


def _download_backbone(name: str, image_size: int) -> Any:
    """Create a timm network with its pretrained weights from the hub."""
    try:
        return create_backbone(name, image_size, pretrained=True)
    except InputError:
        raise
    except Exception as error:  # The hub's client and its HTTP library each have their own kinds.
        raise InputError(
            f'The pretrained weights of "{name}" could not be fetched '
            f"({str(error).splitlines()[0][:200]}). Set pretrained to the path of a weights file, "
            "or to false to start from random weights."
        ) from error


def _load_weights_file(body: Any, name: str, source: Location) -> None:
    """Load a .safetensors file, or a torch file of plain tensors, into `body`.

    A classifier in the file is ignored. The weights pass through the `checkpoint_filter_fn` that
    timm keeps beside each family, which renames its authors' weights and resizes them.
    """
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
    family = sys.modules[type(body).__module__]
    filter_fn = getattr(family, "checkpoint_filter_fn", lambda w, _: w)
    mismatch = f'{source}: these are not weights of "{name}"'
    try:
        missing, unexpected = body.load_state_dict(filter_fn(weights, body), strict=False)
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"{mismatch}: {str(error).splitlines()[-1].strip()}") from error
    unused = _outside_classifier(unexpected, body)
    for keys, fault in ((missing, "lack"), (unused, "have a surplus of")):
        if keys:
            raise InputError(
                f"{mismatch}: they {fault} {counted(len(keys), 'tensor')}, such as {keys[0]}. "
                "Set backbone to the network that they were made for."
            )


def _outside_classifier(keys: list[str], body: Any) -> list[str]:
    """Leave out the keys of a classifier, and of buffers that the network computes itself."""
    own = body.pretrained_cfg.get("classifier") or ()
    names = (own,) if isinstance(own, str) else own
    prefixes = tuple(name.partition(".")[0] + "." for name in (*names, *_CLASSIFIERS))
    buffers = dict(body.named_buffers())
    return [key for key in keys if not key.startswith(prefixes) and key not in buffers]
