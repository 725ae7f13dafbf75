"""Encode each window of a recording: a picture backbone on its spectrogram, and its bands' levels.

A window's features depend on nothing outside it, so they are the same in a clip and in an hour.
Those of digital silence are all 0.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from statistics import median_low
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from raymiml.core import limits
from raymiml.core.errors import InputError, warn_of_data
from raymiml.data.kinds.recordings import (
    DEFAULT_BAND,
    Part,
    duration,
    iter_windows,
    sampled_rates,
    without_dropouts,
)
from raymiml.encoders.backbones import create_backbone, initial_backbone
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.spectrograms import N_BANDS, N_FRAMES, log_spectrogram
from raymiml.encoders.torch_network import TorchNetwork, state_arrays

DEFAULT_BACKBONE = "resnet18.a1_in1k"
# The backbone's stage whose cells cover so many pixels, and the ranges of pitch kept apart.
_REDUCTION, _N_PITCH_RANGES = 8, 12
_BACKGROUND_QUANTILE = 0.3
_SHOWN_DECIBELS = (4, 30)
# So that, on one scale, a clear call outweighs what noise does to the backbone's features.
_DECIBELS_PER_UNIT = 3
_WINDOWS_PER_BATCH = 8
# Of the sample rate. Above it, recorders and codecs filter the sound away.
_USABLE_SHARE = 0.45
# On one core, with the default backbone.
_SECONDS_PER_WINDOW, _N_TIMED_RECORDINGS = 0.025, 20


class RecordingEncoder(TorchNetwork, Encoder):
    """Its config has `backbone`, `stage`, `mean`, `std`, `window`, `hop`, `band`, `n_features`."""

    place_columns = ("start", "end")

    @classmethod
    def resolve(cls, samples: Sequence[Any], settings: dict[str, Any]) -> dict[str, Any]:
        """End an "auto" band where the usual sample rate does."""
        if settings["band"] != "auto":
            return settings
        rate, (low, high) = median_low(sampled_rates(samples).values() or [np.inf]), DEFAULT_BAND
        high = min(high, _USABLE_SHARE * rate)
        return settings | {"band": [min(low, high / 50), high]}

    @classmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        name = DEFAULT_BACKBONE if settings["encoder"] == "auto" else settings["encoder"]
        window, band = settings["window"], list(settings["band"])
        config = {"backbone": name, "window": window, "hop": _hop(settings), "band": band}
        _check_windows(config)
        body = initial_backbone(name, N_BANDS, settings["pretrained"], seed=0).eval()
        config |= {key: list(body.pretrained_cfg[key]) for key in ("mean", "std")}
        try:
            stages = [stage["reduction"] for stage in body.feature_info]
            config["stage"] = max(n for n, each in enumerate(stages) if each <= _REDUCTION)
            body.prune_intermediate_layers([config["stage"]])
            with torch.no_grad():
                features = _features(body, config, torch.zeros(1, N_BANDS, N_FRAMES))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f'"{name}" cannot encode spectrograms ({error}). Set encoder to a convolutional '
                'network of timm, such as "resnet34".'
            ) from error
        return cls(config | {"n_features": features.shape[1]}, state_arrays(body))

    @classmethod
    def estimate_seconds(cls, samples: Sequence[Any], settings: dict[str, Any]) -> float:
        """Go by the lengths of a few recordings."""
        lengths = []
        for part in map(Part.of, samples[:: 1 + len(samples) // _N_TIMED_RECORDINGS]):
            # The check of all files names those that cannot be read.
            with suppress(InputError):
                lengths.append((part.end or duration(part.file)) - part.start)
        return _SECONDS_PER_WINDOW * len(samples) * float(np.mean(lengths or [0])) / _hop(settings)

    def warn_if_unsuited(self, samples: Sequence[Any]) -> None:
        high, rates = self.config["band"][1], sampled_rates(samples)
        if rates and (rate := rates[file := min(rates, key=rates.__getitem__)]) < 2 * high:
            warn_of_data(
                f"{file} is sampled at {rate:,} Hz, so it is silent in part of the model's band, "
                f"which reaches {high:,.0f} Hz. Its labels may be wrong. Train with a band that "
                f"ends by {rate // 2:,} Hz."
            )

    def build(self) -> Any:
        body = create_backbone(self.config["backbone"], N_BANDS)
        body.prune_intermediate_layers([self.config["stage"]])
        return body

    def check_size(self) -> None:
        _check_windows(self.config)
        super().check_size()

    @torch.no_grad()
    def encode(self, samples: Sequence[str]) -> list[Encoded]:
        return [self._encode(reference) for reference in samples]

    def _encode(self, reference: str) -> Encoded:
        """Encode the audible windows. One window's sound is held at a time."""
        config, audible = self.config, []
        spans: list[tuple[float, float]] = []
        outputs: list[np.ndarray] = []

        def iter_spectrograms() -> Iterator[Tensor]:
            for window in iter_windows(reference, config["window"], config["hop"]):
                if (samples := without_dropouts(window.samples)).any():
                    audible.append(len(spans))
                    yield log_spectrogram(samples, window.rate, tuple(config["band"]))
                spans.append((window.start, window.end))

        spectrograms = iter_spectrograms()
        while batch := list(islice(spectrograms, _WINDOWS_PER_BATCH)):
            decibels = torch.stack(batch).to(self.device)
            outputs.extend(_features(self.module, config, decibels).cpu().numpy())
        features = np.zeros((len(spans), config["n_features"]), np.float32)
        for number, output in zip(audible, outputs, strict=True):
            features[number] = output
        return Encoded(features, np.array(spans))


def _hop(settings: dict[str, Any]) -> float:
    return settings["window"] / 2 if settings["hop"] == "auto" else settings["hop"]


def _check_windows(config: dict[str, Any]) -> None:
    window, hop, (low, high) = config["window"], config["hop"], config["band"]
    if not limits.MIN_WINDOW_SECONDS <= window <= limits.MAX_WINDOW_SECONDS:
        span = f"{limits.MIN_WINDOW_SECONDS} to {limits.MAX_WINDOW_SECONDS}"
        raise InputError(f"window is {window:g}. Give {span} seconds.")
    if not window / limits.MAX_WINDOW_OVERLAP <= hop <= window:
        raise InputError(
            f"hop is {hop:g}. Give from {window / limits.MAX_WINDOW_OVERLAP:g} seconds to the "
            f"window's {window:g}."
        )
    if not 0 <= low < high:
        raise InputError(f"band is {low:g} to {high:g} Hz. Give the lower frequency first.")


def _features(body: Any, config: dict[str, Any], decibels: Tensor) -> Tensor:
    """Compute the features of (n, N_BANDS, N_FRAMES) spectrograms. Loudness changes none of them.

    The backbone sees each band's level above its background. Its cells are averaged over time, but
    not over all pitch, which tells species apart. A steady sound shows only in the levels.
    """
    background = decibels.quantile(_BACKGROUND_QUANTILE, dim=2, keepdim=True)
    above, (low, high) = decibels - background, _SHOWN_DECIBELS
    mean, std = (decibels.new_tensor(config[key]).view(1, 3, 1, 1) for key in ("mean", "std"))
    pictures = (((above - low) / (high - low)).clamp(0, 1).flip(1)[:, None] - mean) / std
    [cells] = body.forward_intermediates(
        pictures.contiguous(memory_format=torch.channels_last),
        indices=[config["stage"]],
        stop_early=True,
        intermediates_only=True,
    )
    means = nn.functional.adaptive_avg_pool2d(cells, (_N_PITCH_RANGES, 1))
    spectrum = background[..., 0] - background.mean(dim=(1, 2))[:, None]
    changes = above.diff(dim=2).abs().mean(dim=2)
    levels = [above.mean(dim=2), above.amax(dim=2), above.std(dim=2), changes, spectrum]
    return torch.cat([means.flatten(1), torch.cat(levels, dim=1) / _DECIBELS_PER_UNIT], dim=1)
