"""Networks of transformers, from the Hugging Face hub or from a folder.

A network is described by its config's values, which the model file stores. Only classes that come
with transformers are built from those, and only safetensors are read. So no repository's code and
no pickle runs, and building downloads nothing.

transformers renames the parameters of its classes from time to time, and translates the names
under which a network was published. So weights are stored under those.
"""

import inspect
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import safetensors.numpy
import torch

from raymiml.core.errors import InputError, refusing
from raymiml.core.process import silenced
from raymiml.encoders.torch_network import load_state_arrays, state_arrays
from raymiml.storage.documents import parse_json
from raymiml.storage.model_file import Arrays

_MAX_LAYERS = 128
_LAYER_COUNTS = ("num_hidden_layers", "encoder_layers", "depths")
# These keys of a config, and these kinds of network, have transformers fetch code or weights.
_FETCHING_KEYS = (
    *("_", "auto_map", "attn_implementation", "experts_implementation", "quantization"),
    "transformers_weights",
)
_FETCHING_TYPES = ("mra", "rwkv", "yoso", "timm_backbone", "timm_wrapper")
# These say what a network gives and in which form, which is raymiml's to choose.
_OUTPUT_KEYS = (
    *("id2label", "label2id", "architectures", "dtype", "torch_dtype"),
    *("return_dict", "output_attentions", "output_hidden_states"),
)
_CONFIG_FILES = ["config.json", "*/config.json", "*_config.json", "config_*.json", "modules.json"]
# Towers that `AutoModel` does not build alone: the class, and its weights' prefix in the whole.
_TOWERS = {
    "whisper": ("models.whisper.modeling_whisper.WhisperEncoder", r"(model\.)?encoder"),
    "clap_audio_model": ("ClapAudioModel", "audio_model"),
}
# Parameters that only pretraining uses. A published network may lack them.
_PRETRAINING_ONLY = ("mask_token", "masked_spec_embed")


def opening(name: str) -> AbstractContextManager[None]:
    """Turn any failure to fetch or to read a named network into a message for the user."""
    return refusing(
        f'The encoder "{name}" could not be opened',
        "Check its name on the Hugging Face hub, or name a folder that holds its config.json and "
        "model.safetensors.",
    )


def read_config(name: str, file_name: str = "config.json") -> Any:
    """Read one of a network's JSON files. One that it does not have is empty."""
    is_local = os.path.isdir(own := os.path.expanduser(name))
    if not is_local and (name.startswith((".", "~")) or os.path.isabs(name)):
        raise InputError(f"{name}: there is no such folder.")
    file = Path(own if is_local else _download_configs(name), file_name)
    return parse_json(file.read_bytes(), file) if file.is_file() else {}


@cache
def _download_configs(name: str) -> str:
    from huggingface_hub import snapshot_download

    with opening(name), quietly():
        return snapshot_download(name, allow_patterns=_CONFIG_FILES)


def describe(name: str, tower: str | None = None) -> dict[str, Any]:
    """Give the values that a network is built from, with the defaults of today's transformers.

    tower: the key under which a model with several, such as CLIP, has the wanted one's config.
    """
    import transformers

    if not (values := read_config(name)):
        raise InputError(f'"{name}" has no config.json. If it holds an .onnx file, name that.')
    with opening(name):
        if tower and isinstance(values.get(tower), dict):
            whole = transformers.CONFIG_MAPPING[values["model_type"]]
            values = {"model_type": whole.sub_configs[tower].model_type} | values[tower]
        return _without_fetching(json.loads(checked_config(values).to_json_string(use_diff=False)))


def _without_fetching(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if not k.startswith(_FETCHING_KEYS + _OUTPUT_KEYS)}


def checked_config(values: dict[str, Any]) -> Any:
    """Build the config of a single network that transformers has the code for."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    kind = str(values.get("model_type"))
    known = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401
    is_built_in = known and (kind in _TOWERS or known in MODEL_MAPPING)
    if not (known and is_built_in) or known.sub_configs or kind in _FETCHING_TYPES:
        raise InputError(
            f'A network of the type "{kind}" cannot be an encoder. raymiml builds only single '
            "networks that come with transformers, and never runs a repository's own code."
        )
    with quietly():
        config = known(**_without_fetching(values))
    counts = (getattr(config, key, 0) for key in _LAYER_COUNTS)
    if any((sum(n) if isinstance(n, list | tuple) else n) > _MAX_LAYERS for n in counts):
        raise InputError(f"The encoder is past the limit of {_MAX_LAYERS} layers.")
    return config


def _class_and_options(values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    from transformers import MODEL_MAPPING

    config = checked_config(values)
    tower = _TOWERS.get(config.model_type)
    own: Any = resolve_name(f"transformers.{tower[0]}") if tower else MODEL_MAPPING[type(config)]
    # A pooling layer that is optional is left out, since many networks never trained theirs.
    is_optional = "add_pooling_layer" in inspect.signature(own).parameters
    return own, {"config": config} | ({"add_pooling_layer": False} if is_optional else {})


def require_input(name: str, values: dict[str, Any], noun: str, *input_names: str) -> None:
    """Refuse a network whose main input has none of these names."""
    if _class_and_options(values)[0].main_input_name not in input_names:
        kind = values["model_type"]
        raise InputError(f'"{name}" is a network of the type "{kind}", which takes no {noun}.')


def build(values: dict[str, Any]) -> Any:
    """Build a network with random weights."""
    own_class, options = _class_and_options(values)
    network = own_class(**options)
    for key, parameter in network.named_parameters():
        parameter.requires_grad &= not key.endswith(_PRETRAINING_ONLY)
    return network


def download_weights(name: str, values: dict[str, Any]) -> Arrays:
    """Fetch the weights of the network that `values` describe, to be stored."""
    tower = _TOWERS.get(values["model_type"])
    mapping = {rf"^{tower[1]}\.": ""} if tower else None
    with opening(name):
        source = os.path.expanduser(name)
        network = _from_pretrained(source, values, use_safetensors=True, key_mapping=mapping)
    return to_published(values, state_arrays(network))


def to_published(values: dict[str, Any], state: Arrays) -> Arrays:
    """Rename a network's state_dict for storing."""
    with torch.random.fork_rng(devices=[]), quietly(), tempfile.TemporaryDirectory() as folder:
        load_state_arrays(network := build(values), state)
        network.save_pretrained(folder)
        files = map(Path.read_bytes, Path(folder).glob("*.safetensors"))
        return {k: v for content in files for k, v in safetensors.numpy.load(content).items()}


def from_published(values: dict[str, Any], weights: Arrays) -> Arrays:
    """Turn stored weights into the state_dict of the installed transformers."""
    state = {key: torch.tensor(array) for key, array in weights.items()}
    return state_arrays(_from_pretrained(None, values, state_dict=state))


def _from_pretrained(source: str | None, values: dict[str, Any], **options: Any) -> Any:
    own_class, own_options = _class_and_options(values)
    options |= {"dtype": torch.float32, "output_loading_info": True, **own_options}
    with torch.random.fork_rng(devices=[]), quietly():
        network, report = own_class.from_pretrained(source, **options)
    for key in sorted(report["missing_keys"]):
        if not key.endswith(_PRETRAINING_ONLY):
            raise InputError(f"{source or 'The encoder'}: its weights lack {key}.")
        # It was left uninitialised, and the cache knows an encoder by all its weights.
        network.get_parameter(key).detach().zero_()
    return network


@contextmanager
def quietly() -> Iterator[None]:
    """Hide progress bars, and the reports of weights that only a classifier would need."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    with silenced("transformers"):
        yield
