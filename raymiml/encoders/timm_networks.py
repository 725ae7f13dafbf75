"""Networks of timm: by its own names, from the hub or from a folder, with their weights."""

import io
import os
import sys
from contextlib import AbstractContextManager
from difflib import get_close_matches
from typing import Any

import safetensors.torch
import timm
import torch
from huggingface_hub import hf_hub_download
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from raymiml.core.errors import InputError, counted, quoted, refusing
from raymiml.encoders import hub
from raymiml.storage.location import Location

# A user's own head, or one that only helps in training, may go by any of these names.
_CLASSIFIERS = ("fc", "head", "heads", "classifier", "AuxLogits")
_USUAL_INPUT = {
    "input_size": (3, 224, 224),
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
}
# Arguments with which timm would read weights from somewhere.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
# Below this likeness, the nearest of timm's names is that of an unrelated network.
_MIN_LIKENESS = 0.85
_ERRORS_OF_SIZE = AssertionError, RuntimeError, ValueError


def describe(name: str) -> dict[str, Any] | None:
    """Give the `input_size`, `mean` and `std` of a timm network, or None if it is not one.

    One from the hub or a folder also has `timm`: its architecture and that one's arguments.
    """
    own, source = dict[str, Any](), _repository(name)
    if source is None:
        declared = _registered_config(name).to_dict()
    else:
        values = hub.read_config(source)
        if "architecture" not in values:
            return None
        declared = values.get("pretrained_cfg", values)
        arguments = values.get("model_args") or {}
        own["timm"] = {"architecture": values["architecture"], "arguments": arguments}
    return {key: list(declared.get(key) or usual) for key, usual in _USUAL_INPUT.items()} | own


def _repository(name: str) -> str | None:
    """Give the hub's name or the folder that a name stands for. timm's own names have none."""
    source = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    is_folder = os.path.isdir(source) and not timm.is_model(source)
    return source if "/" in source or is_folder else None


def _registered_config(name: str) -> Any:
    """Look a name up in timm's registry. timm itself would fetch some, such as "hf-hub:..."."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture) or ":" in name:
        nearest = get_close_matches(architecture.lower(), timm.list_models(), 1, _MIN_LIKENESS)
        hint = 'A name on the Hugging Face hub has its owner, as in "facebook/dinov2-small".'
        hint = f'Did you mean "{nearest[0]}"?' if nearest else hint
        raise InputError(f'timm has no network called "{name}". {hint}')
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        known = quoted(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise InputError(f'timm has no weights called "{name}". It has {known}.') from error


def build(name: str, image_size: int, config: dict[str, Any], pretrained: bool = False) -> Any:
    """Create a network without its classifier. `config` holds what `describe` gave."""
    own = config.get("timm") or {"architecture": name, "arguments": {}}
    architecture, given = own["architecture"], own["arguments"]
    arguments: Any = {k: v for k, v in given.items() if not k.startswith(_LOADING_ARGUMENTS)}
    if _registered_config(architecture).fixed_input_size:
        arguments["img_size"] = image_size
    with trying_size(name, image_size, (AssertionError,)):
        return timm.create_model(architecture, pretrained, **arguments | {"num_classes": 0})


def trying_size(
    name: str, size: int, errors: tuple[type[Exception], ...] = _ERRORS_OF_SIZE
) -> AbstractContextManager[None]:
    """Blame the size of the pictures for a network's errors."""
    return refusing(f'"{name}" cannot take an image_size of {size}', 'Try "auto".', *errors)


def initial_network(
    name: str, image_size: int, config: dict[str, Any], pretrained: bool | str, seed: int
) -> Any:
    """Create a network with its initial weights.

    `pretrained` is True to download the weights, a path to read them from, or False to draw them
    from `seed`.
    """
    if pretrained is True and (source := _repository(name)):
        pretrained = os.path.join(source, "model.safetensors")
        if not os.path.isdir(os.path.expanduser(source)):
            with hub.opening(source):
                pretrained = str(hf_hub_download(source, "model.safetensors"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        body = (_download if pretrained is True else build)(name, image_size, config)
    if isinstance(pretrained, str):
        _load_weights_file(body, name, Location.of(pretrained))
    return body


def _download(name: str, image_size: int, config: dict[str, Any]) -> Any:
    advice = "Set pretrained to the path of a weights file, or to false for random weights."
    with refusing(f'The pretrained weights of "{name}" could not be fetched', advice):
        return build(name, image_size, config, pretrained=True)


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
