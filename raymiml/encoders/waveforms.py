"""Sound models that take a waveform at their own rate: those of transformers, and `.onnx` files.

Their configs have the `sample_rate`, and `own_window`: the seconds that they take, or None for any.
"""

import json
import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor, nn

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.kinds.recordings import as_mono
from raymiml.encoders import hub
from raymiml.encoders.backbones import Backbone
from raymiml.encoders.onnx_module import read_onnx
from raymiml.storage.model_file import Arrays

# The filter grows with the terms of the ratio of two rates. These allow all usual ones exactly.
_MAX_TERM = 2000
# What Perch's own library scales each window to. Loudness then changes no feature.
_PEAK = 0.25
_AST_FRAMES_PER_SECOND = 100
# A feature extractor allocates by these sizes, and has no weights that would account for them.
_EXTRACTOR_LIMITS = {
    **dict.fromkeys(("n_fft", "fft_window_size", "max_length"), 16_384),
    **dict.fromkeys(("feature_size", "num_mel_bins"), 512),
    **dict.fromkeys(("chunk_length", "max_length_s"), limits.MAX_WINDOW_SECONDS),
    "sampling_rate": 400_000,
}


def _resampled(window: np.ndarray, rate: int, config: dict[str, Any]) -> np.ndarray:
    """Give a window of (samples, channels) in mono at the model's rate, around 0, at one peak."""
    wanted, mono = config["sample_rate"], as_mono(window)
    ratio = Fraction(min(rate, wanted), max(rate, wanted)).limit_denominator(_MAX_TERM)
    ratio = max(ratio, Fraction(1, _MAX_TERM))
    up, down = (ratio if wanted < rate else 1 / ratio).as_integer_ratio()
    samples = resample_poly(mono - mono.mean(), up, down)
    samples = np.resize(samples, round(config["window"] * wanted))
    return np.asarray(samples * (_PEAK / (abs(samples).max() or 1)), dtype=np.float32)


class OnnxSoundNetwork(Backbone):
    """A file such as Perch's. Its config has `onnx`, and `has_channel` for a 3-D input."""

    @staticmethod
    def open(name: str, sample_rate: int | str) -> tuple[dict[str, Any], Arrays]:
        description, weights, shape = read_onnx(name)
        if len(shape) not in (2, 3) or shape[1:-1] not in ([], [1]):
            raise InputError(f"{name}: its input has the shape {shape}, and not (batch, samples).")
        if isinstance(sample_rate, str):
            raise InputError(
                f"{name} does not say which rate it hears. Give sample_rate, as with --set "
                "model.sample_rate=32000 for Perch 2, or 48000 for BirdNET 2.4."
            )
        window = shape[-1] and shape[-1] / sample_rate
        own = {"onnx": description, "has_channel": len(shape) == 3}
        return {"sample_rate": sample_rate, "own_window": window, **own}, weights

    def prepare(self, windows: list[np.ndarray], rate: int) -> dict[str, Any]:
        config = self._config
        size = round((config["own_window"] or config["window"]) * config["sample_rate"])
        # A window that is shorter than the model's is repeated, as a short recording is.
        sound = np.stack([np.resize(_resampled(own, rate, config), size) for own in windows])
        return {"sound": torch.from_numpy(sound[:, None] if config["has_channel"] else sound)}

    def forward(self, sound: Tensor) -> Tensor:
        return self.body(sound)


class HubSoundNetwork(Backbone):
    """A model of transformers. Its config has `network`, and its feature `extractor`."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._extractor = _feature_extractor(config["extractor"])

    @staticmethod
    def open(name: str) -> tuple[dict[str, Any], Arrays]:
        values = hub.describe(name, tower="audio_config")
        hub.require_input(name, values, "sound", "input_values", "input_features")
        declared = hub.read_config(name, file := "preprocessor_config.json")
        if not declared:
            declared = hub.read_config(name, "processor_config.json").get("feature_extractor")
        if not declared:
            raise InputError(f'"{name}" lacks the {file} that says what it hears.')
        extractor = json.loads(_feature_extractor(declared).to_json_string())
        window = extractor.get("chunk_length") or extractor.get("max_length_s")
        if values["model_type"] == "audio-spectrogram-transformer":
            window = extractor["max_length"] / _AST_FRAMES_PER_SECOND
        config = {"sample_rate": extractor["sampling_rate"], "own_window": window}
        weights = hub.download_weights(name, values)
        return config | {"network": values, "extractor": extractor}, weights

    def prepare(self, windows: list[np.ndarray], rate: int) -> dict[str, Any]:
        sound = [_resampled(own, rate, self._config) for own in windows]
        name, own_rate = self.body.main_input_name, self._config["sample_rate"]
        extracted = self._extractor(sound, sampling_rate=own_rate, return_tensors="pt")
        inputs = {name: extracted[name].float()}
        if "is_longer" in extracted:
            # CLAP's extractor would mark one window of each batch, at random, as too long.
            inputs["is_longer"] = torch.zeros_like(extracted["is_longer"])
        return inputs

    def forward(self, **inputs: Tensor) -> Tensor:
        """Give the model's own pooled vector, or else the mean over its frames and its layers.

        A speech model's last layer is about words, and says little of other sounds.
        """
        outputs = self.body(**inputs, output_hidden_states=True)
        if (pooled := outputs.get("pooler_output")) is not None:
            return pooled.float()
        share = self._config["window"] / (self._config["own_window"] or self._config["window"])
        layers = (own[:, : math.ceil(share * own.shape[1])] for own in outputs.hidden_states)
        means = [nn.functional.normalize(own.float().mean(dim=1)) for own in layers]
        return torch.stack(means).mean(dim=0)


def _feature_extractor(values: dict[str, Any]) -> Any:
    import transformers

    name = values.get("feature_extractor_type", "Wav2Vec2FeatureExtractor")
    own_class = name.endswith("FeatureExtractor") and getattr(transformers, name, None)
    base = transformers.SequenceFeatureExtractor
    if not (isinstance(own_class, type) and issubclass(own_class, base)):
        raise InputError(f'transformers has no feature extractor for sound called "{name}".')
    for key, limit in _EXTRACTOR_LIMITS.items():
        limits.require_within(values.get(key) or 0, limit, f"for {key}", "The feature extractor")
    with hub.quietly():
        return own_class(**{k: v for k, v in values.items() if not k.startswith("mel_filters")})
