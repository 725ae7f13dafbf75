"""Cut recordings into windows, and encode each with a network on its spectrogram or its waveform.

A window's features depend on nothing outside it, so they are the same in a clip and in an hour.
Those of digital silence are all 0. The config of a network on waveforms has its `sample_rate`, and
`own_window`: the seconds that it takes, or None for any.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import groupby, islice
from statistics import median_low
from typing import Any, Self

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor, nn

from raymiml.core import limits, progress
from raymiml.core.errors import InputError, refusing, warn_of_data
from raymiml.data.kinds import recordings
from raymiml.data.kinds.recordings import DEFAULT_BAND, Window, part_duration, sampled_rates
from raymiml.encoders import backgrounds, hub, timm_networks
from raymiml.encoders.backbones import Backbone, require_own_weights
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.names import is_onnx
from raymiml.encoders.onnx_module import read_onnx
from raymiml.encoders.spectrograms import SpectrogramNetwork
from raymiml.encoders.torch_network import TorchNetwork
from raymiml.storage.model_file import Arrays
from raymiml.storage.prefetch import ahead

DEFAULT_BACKBONE = "resnet18.a1_in1k"
_USUAL_WINDOW, _HOP_SHARE = 1.0, 0.75
# A batch has no more windows than this, nor more numbers unless one window has.
_WINDOWS_PER_BATCH = {"cpu": 4, "cuda": 128}
_NUMBERS_PER_BATCH = {"cpu": 2**20, "cuda": 2**24}
# Of the sample rate. Above it, recorders and codecs filter the sound away.
_USABLE_SHARE = 0.45
# On one core: for a window of the default backbone, and for a second of a waveform model.
_SECONDS_PER_WINDOW, _SECONDS_PER_SECOND, _N_TIMED_RECORDINGS = 0.02, 0.2, 20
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


class RecordingEncoder(TorchNetwork, Encoder):
    """Its config has `backbone`, `window`, `hop`, `band`, `n_features`, and its network's keys."""

    place_columns = ("start", "end")

    @classmethod
    def resolve(cls, samples: Sequence[Any], settings: dict[str, Any]) -> dict[str, Any]:
        """End an "auto" band where the usual sample rate does."""
        if settings["band"] != "auto":
            if tuple(settings["band"]) != DEFAULT_BAND and not _timm_network(settings):
                raise InputError(
                    f'"{settings["encoder"]}" hears the band that it was made for. Leave band out.'
                )
            return settings
        rate, (low, high) = median_low(sampled_rates(samples).values() or [np.inf]), DEFAULT_BAND
        high = min(high, _USABLE_SHARE * rate)
        return settings | {"band": [min(low, high / 50), high]}

    @classmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        name, (config, weights) = _name(settings), _open_network(settings)
        rate, own_window = config.get("sample_rate"), config.get("own_window")
        if settings["sample_rate"] not in ("auto", rate):
            heard = f"hears {rate:,} Hz" if rate else "takes any rate"
            raise InputError(f'"{name}" {heard}. Leave out sample_rate, which is for .onnx files.')
        window, (low, high) = _window(settings, own_window), settings["band"]
        if window > (own_window or window):
            raise InputError(f'window is {window:g}, and "{name}" takes at most {own_window:g} s.')
        band = [low, min(high, rate / 2) if rate else high]
        hop = _hop(settings, window)
        config = {"backbone": name, **config, "window": window, "hop": hop, "band": band}
        _check_windows(config)
        opened, rate = cls(config, weights), rate or 8000
        noise = np.random.default_rng(0).random((round(window * rate), 1), np.float32)
        errors = AssertionError, AttributeError, RuntimeError, TypeError
        with refusing(f'"{name}" cannot encode a window of {window:g} s', "", *errors):
            n_features = opened._run(opened.module.prepare([noise], rate)).shape[1]
        return replace(opened, config=config | {"n_features": n_features})

    @classmethod
    def estimate_seconds(cls, samples: Sequence[Any], settings: dict[str, Any]) -> float:
        """Go by the lengths of a few recordings."""
        timed = samples[:: 1 + len(samples) // _N_TIMED_RECORDINGS]
        window = _window(settings)
        each = _SECONDS_PER_WINDOW if _timm_network(settings) else _SECONDS_PER_SECOND * window
        mean_length = float(np.mean([*map(part_duration, timed)]))
        return each * len(samples) * mean_length / _hop(settings, window)

    def warn_if_unsuited(self, samples: Sequence[Any]) -> None:
        high, rates = self.config["band"][1], sampled_rates(samples)
        if rates and (rate := rates[file := min(rates, key=rates.__getitem__)]) < 2 * high:
            remedy = f"with a band that ends by {rate // 2:,} Hz"
            warn_of_data(
                f"{file} is sampled at {rate:,} Hz, so it is silent in part of the model's band, "
                f"which reaches {high:,.0f} Hz. Its labels may be wrong. Train "
                f"{remedy if 'stage' in self.config else 'on recordings of that rate'}."
            )

    def build(self) -> Any:
        if "onnx" in self.config:
            return OnnxSoundNetwork(self.config)
        return (HubSoundNetwork if "network" in self.config else SpectrogramNetwork)(self.config)

    def load_weights(self, module: Any) -> None:
        module.load_body(self.weights)

    def check_size(self) -> None:
        _check_windows(self.config)
        super().check_size()

    def backgrounds(self) -> list[Any]:
        return list(map(backgrounds.Background, range(backgrounds.N_BACKGROUNDS)))

    def encode(self, samples: Sequence[Any]) -> list[Encoded]:
        """Encode the audible windows. A thread decodes one batch ahead, and no more is held."""
        spans: list[tuple[float, float]] = []
        ends: list[int] = []
        outputs, n_seconds = [], 0

        def audible() -> Iterator[tuple[int, np.ndarray, int]]:
            for sample in samples:
                for window in self._windows(sample):
                    spans.append((window.start, window.end))
                    if (sound := recordings.without_dropouts(window.samples)).any():
                        yield len(spans) - 1, sound, window.rate
                ends.append(len(spans))

        for numbers, inputs in ahead(self._batches(self.module, audible())):
            outputs.append((numbers, self._run(inputs)))
            n_before, n_seconds = n_seconds, int(numbers[-1] * self.config["hop"])
            progress.advance_within(n_seconds - n_before)
        features = np.zeros((len(spans), self.config["n_features"]), np.float32)
        while outputs:
            numbers, own = outputs.pop()
            features[numbers] = own
        places = np.split(np.array(spans), ends[:-1])
        return list(map(Encoded, np.split(features, ends[:-1]), places))

    def _batches(
        self, module: Any, windows: Iterable[tuple[int, np.ndarray, int]]
    ) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """Batch numbered windows of one rate and shape, and prepare them for the network."""
        device = self.device.type
        n_resampled = self.config["window"] * self.config.get("sample_rate", 0)
        for (rate, n_frames, n_channels), alike in groupby(windows, lambda w: (w[2], *w[1].shape)):
            n_numbers = max(n_frames * n_channels, n_resampled)
            size = np.clip(_NUMBERS_PER_BATCH[device] // n_numbers, 1, _WINDOWS_PER_BATCH[device])
            while batch := list(islice(alike, int(size))):
                numbers, sounds, _ = zip(*batch, strict=True)
                yield list(numbers), module.prepare(list(sounds), rate)

    def _windows(self, sample: Any) -> Iterable[Window]:
        seconds, high = self.config["window"], self.config["band"][1]
        if not isinstance(sample, backgrounds.Background):
            return recordings.iter_windows(sample, seconds, self.config["hop"])
        rate = min(high / _USABLE_SHARE, limits.MAX_WINDOW_NUMBERS / seconds)
        rate = self.config.get("sample_rate") or math.ceil(rate)
        return sample.windows(seconds, rate, min(high, _USABLE_SHARE * rate))

    def _run(self, inputs: dict[str, Any]) -> np.ndarray:
        placed = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        with self.inference():
            return np.asarray(self.module(**placed).cpu().numpy())


def _name(settings: dict[str, Any]) -> str:
    return str(DEFAULT_BACKBONE if settings["encoder"] == "auto" else settings["encoder"])


def _timm_network(settings: dict[str, Any]) -> dict[str, Any] | None:
    return None if is_onnx(name := _name(settings)) else timm_networks.describe(name)


def _open_network(settings: dict[str, Any]) -> tuple[dict[str, Any], Arrays]:
    name, rate, pretrained = _name(settings), settings["sample_rate"], settings["pretrained"]
    if declared := _timm_network(settings):
        return SpectrogramNetwork.open(name, declared, pretrained)
    require_own_weights(name, pretrained)
    return OnnxSoundNetwork.open(name, rate) if is_onnx(name) else HubSoundNetwork.open(name)


def _window(settings: dict[str, Any], own: float | None = None) -> float:
    return float(own or _USUAL_WINDOW) if settings["window"] == "auto" else settings["window"]


def _hop(settings: dict[str, Any], window: float) -> float:
    return _HOP_SHARE * window if settings["hop"] == "auto" else settings["hop"]


def _check_windows(config: dict[str, Any]) -> None:
    window, hop, (low, high) = config["window"], config["hop"], config["band"]
    shortest, longest = limits.MIN_WINDOW_SECONDS, limits.MAX_WINDOW_SECONDS
    if not shortest <= window <= longest:
        raise InputError(f"window is {window:g}. Give {shortest} to {longest} seconds.")
    if not (least := window / limits.MAX_WINDOW_OVERLAP) <= hop <= window:
        raise InputError(f"hop is {hop:g}. Give from {least:g} seconds to the window's {window:g}.")
    if not 0 <= low < high:
        raise InputError(f"band is {low:g} to {high:g} Hz. Give the lower frequency first.")
    size = (config.get("own_window") or window) * config.get("sample_rate", 0)
    limits.require_within(size, limits.MAX_WINDOW_NUMBERS, "numbers in a window", "The encoder")


def _resampled(window: np.ndarray, rate: int, config: dict[str, Any]) -> np.ndarray:
    """Give a window of (samples, channels) in mono at the model's rate, around 0, at one peak."""
    wanted, mono = config["sample_rate"], recordings.as_mono(window)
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
