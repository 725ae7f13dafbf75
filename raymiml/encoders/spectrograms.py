"""Turn windows of sound into spectrograms of a fixed size, at any sample rate, and encode those."""

from functools import lru_cache
from typing import Any

import numpy as np
import scipy.fft
import torch
from torch import Tensor, nn

from raymiml.core.errors import refusing
from raymiml.encoders import timm_networks
from raymiml.encoders.backbones import Backbone
from raymiml.encoders.torch_network import state_arrays
from raymiml.storage.model_file import Arrays

N_BANDS, N_FRAMES = 192, 128
# The length of a frame of the Fourier transform, as a share of the window.
_FRAME_SHARE = 1 / 40
_ERB_CORNER = 229
_LONG_FRAME_RATIO, _MIN_BAND_WIDTH = 4, 0.6
_DYNAMIC_RANGE, _SILENCE = 90, 1e-20
_NUMBERS_PER_TRANSFORM = 2**22
# The backbone's stage whose cells cover so many pixels, and the ranges of pitch kept apart.
_REDUCTION, _N_PITCH_RANGES = 8, 12
_BACKGROUND_QUANTILE = 0.3
_SHOWN_DECIBELS = (4, 30)
# So that, on one scale, a clear call outweighs what noise does to the backbone's features.
_DECIBELS_PER_UNIT = 3


def band_edges(band: tuple[float, float]) -> np.ndarray:
    """Give the bands' centres in Hz, at even steps on the ERB scale, with one more at each end.

    The mel scale would leave low-pitched calls too few bands.
    """
    low, high = (end + _ERB_CORNER for end in band)
    return np.geomspace(low, high, N_BANDS + 2) - _ERB_CORNER


@lru_cache(maxsize=16)
def _band_filters(
    rate: int, frame_size: int, band: tuple[float, float], n_bands: int, device: torch.device
) -> Tensor:
    """Build (frequencies, n_bands) triangles that each average the power in one of the first bands.

    None is narrower than the transform's resolution. One above what the rate can hold is 0. The
    frequencies end with the last triangle, so that a high rate does not enlarge them.
    """
    edges, frequencies = band_edges(band)[: n_bands + 2], np.fft.rfftfreq(frame_size, 1 / rate)
    centres, widths = edges[1:-1, None], np.maximum(np.diff(edges)[1:, None], rate / frame_size)
    frequencies = frequencies[frequencies <= (centres + widths).max()]
    filters = np.maximum(0, 1 - abs(frequencies - centres) / widths) * (centres < rate / 2)
    filters /= np.maximum(filters.sum(axis=1, keepdims=True), 1e-9)
    return torch.tensor(filters.T, dtype=torch.float32, device=device)


def log_spectrograms(sound: Tensor, rate: int, band: tuple[float, float]) -> Tensor:
    """Compute the (n, N_BANDS, N_FRAMES) power density of (n, channels, samples), in decibels.

    The frames have a fixed length in seconds, so nothing is resampled. Low bands that are far
    narrower than those frames can resolve get fewer and longer ones.
    """
    size = max(1, round(_FRAME_SHARE * sound.shape[2]))
    power = _band_powers(sound, rate, size, N_FRAMES, band, N_BANDS)
    if n_low := int((np.diff(band_edges(band))[1:] < _MIN_BAND_WIDTH * rate / size).sum()):
        size = min(_LONG_FRAME_RATIO * size, sound.shape[2])
        low = _band_powers(sound, rate, size, N_FRAMES // _LONG_FRAME_RATIO, band, n_low)
        power[:, :n_low] = nn.functional.interpolate(low, N_FRAMES, mode="linear")
    decibels = 10 * power.clamp(_SILENCE, 1e30).log10()
    return decibels.maximum(decibels.amax(dim=(1, 2), keepdim=True) - _DYNAMIC_RANGE)


def _band_powers(
    sound: Tensor, rate: int, size: int, n_frames: int, band: tuple[float, float], n_bands: int
) -> Tensor:
    """Compute (n, n_bands, n_frames) powers, the channels' mean: their sum could cancel."""
    device, powers = sound.device, []
    starts = torch.linspace(0, sound.shape[2] - size, n_frames).round().long().to(device)
    filters = _band_filters(rate, size, band, n_bands, device)
    taper = torch.hann_window(size, device=device)
    for some in starts.split(max(1, _NUMBERS_PER_TRANSFORM // (sound[..., 0].numel() * size))):
        frames = sound.unfold(2, size, 1).index_select(2, some)
        frames = frames.sub_(frames.mean(dim=3, keepdim=True)).mul_(taper)
        spectra = _real_fft(frames)[..., : len(filters)]
        powers.append((spectra.real.square() + spectra.imag.square()).mean(dim=1))
    return (torch.cat(powers, dim=1) / (rate * taper.square().sum()) @ filters).mT.contiguous()


def _real_fft(frames: Tensor) -> Tensor:
    """On a CPU SciPy's is twice as quick as torch's, at lengths such as 1,102 for 44.1 kHz."""
    if frames.is_cpu:
        return torch.from_numpy(scipy.fft.rfft(frames.numpy(), workers=torch.get_num_threads()))
    return torch.fft.rfft(frames)


class SpectrogramNetwork(Backbone):
    """An early stage of a timm backbone on each window's spectrogram, and its bands' levels.

    Its config has `backbone`, `stage`, `mean`, `std` and `band`, and `timm` as a backbone's does.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | {"name": config["backbone"], "image_size": N_BANDS})
        self.body.prune_intermediate_layers([config["stage"]])

    @staticmethod
    def open(
        name: str, declared: dict[str, Any], pretrained: bool | str
    ) -> tuple[dict[str, Any], Arrays]:
        """Give the config and the weights of a backbone that `timm_networks` has described."""
        config = {key: value for key, value in declared.items() if key != "input_size"}
        body = timm_networks.initial_network(name, N_BANDS, config, pretrained, seed=0)
        advice = 'Set encoder to a convolutional network of timm, such as "resnet34".'
        with refusing(f'"{name}" cannot encode spectrograms', advice):
            stages = [stage["reduction"] for stage in body.feature_info]
            stage = max(n for n, each in enumerate(stages) if each <= _REDUCTION)
            body.prune_intermediate_layers([stage])
        return config | {"stage": stage}, state_arrays(body)

    @staticmethod
    def prepare(windows: list[np.ndarray], rate: int) -> dict[str, Any]:
        return {"sound": torch.from_numpy(np.stack([own.T for own in windows])), "rate": rate}

    def forward(self, sound: Tensor, rate: int) -> Tensor:
        """Compute the features of (n, channels, samples) sound. Loudness changes none of them.

        The backbone sees each band's level above its background. Its cells are averaged over time,
        but not over all pitch, which tells species apart. A steady sound shows only in the levels.
        """
        config = self._config
        with torch.autocast(sound.device.type, enabled=False):
            decibels = log_spectrograms(sound, rate, tuple(config["band"]))
        background = _quantile(decibels, _BACKGROUND_QUANTILE)
        above, (low, high) = decibels - background, _SHOWN_DECIBELS
        mean, std = (decibels.new_tensor(config[key]).view(1, 3, 1, 1) for key in ("mean", "std"))
        pictures = (((above - low) / (high - low)).clamp(0, 1).flip(1)[:, None] - mean) / std
        [cells] = self.body.forward_intermediates(
            pictures.contiguous(memory_format=torch.channels_last),
            indices=[config["stage"]],
            stop_early=True,
            intermediates_only=True,
        )
        means = nn.functional.adaptive_avg_pool2d(cells.float(), (_N_PITCH_RANGES, 1))
        spectrum = background[..., 0] - background.mean(dim=(1, 2))[:, None]
        changes = above.diff(dim=2).abs().mean(dim=2)
        levels = [above.mean(dim=2), above.amax(dim=2), above.std(dim=2), changes, spectrum]
        return torch.cat([means.flatten(1), torch.cat(levels, dim=1) / _DECIBELS_PER_UNIT], dim=1)


def _quantile(values: Tensor, share: float) -> Tensor:
    """Compute a quantile along the last axis. On a CPU NumPy sorts many times as quickly."""
    ordered = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
    place, weight = divmod(share * (values.shape[-1] - 1), 1)
    return torch.lerp(ordered[..., int(place), None], ordered[..., int(place) + 1, None], weight)
