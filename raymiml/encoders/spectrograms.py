"""Turn a window of sound into a spectrogram of a fixed size, at any sample rate."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

N_BANDS, N_FRAMES = 192, 128
# The length of a frame of the Fourier transform, as a share of the window.
_FRAME_SHARE = 1 / 40
_ERB_CORNER = 229
_LONG_FRAME_RATIO, _MIN_BAND_WIDTH = 4, 0.6
_DYNAMIC_RANGE, _SILENCE = 90, 1e-20
_NUMBERS_PER_TRANSFORM = 2**22


def band_edges(band: tuple[float, float]) -> np.ndarray:
    """Give the bands' centres in Hz, at even steps on the ERB scale, with one more at each end.

    The mel scale would leave low-pitched calls too few bands.
    """
    return np.asarray(
        np.geomspace(band[0] + _ERB_CORNER, band[1] + _ERB_CORNER, N_BANDS + 2) - _ERB_CORNER
    )


@lru_cache(maxsize=16)
def _band_filters(rate: int, frame_size: int, band: tuple[float, float]) -> Tensor:
    """Build (N_BANDS, frequencies) triangles that each average the power in a band.

    None is narrower than the transform's resolution. One above what the rate can hold is 0. The
    frequencies end with the last triangle, so that a high rate does not enlarge them.
    """
    edges, frequencies = band_edges(band), np.fft.rfftfreq(frame_size, 1 / rate)
    centres, widths = edges[1:-1, None], np.maximum(np.diff(edges)[1:, None], rate / frame_size)
    frequencies = frequencies[frequencies <= (centres + widths).max()]
    filters = np.maximum(0, 1 - abs(frequencies - centres) / widths) * (centres < rate / 2)
    filters /= np.maximum(filters.sum(axis=1, keepdims=True), 1e-9)
    return torch.tensor(filters, dtype=torch.float32)


def log_spectrogram(samples: np.ndarray, rate: int, band: tuple[float, float]) -> Tensor:
    """Compute the (N_BANDS, N_FRAMES) power density of (samples, channels), in decibels.

    The frames have a fixed length in seconds, so nothing is resampled. Low bands that are far
    narrower than those frames can resolve get fewer and longer ones.
    """
    sound, size = torch.from_numpy(samples.T.copy()), max(1, round(_FRAME_SHARE * len(samples)))
    power = _band_powers(sound, rate, size, N_FRAMES, band)
    if n_low := int((np.diff(band_edges(band))[1:] < _MIN_BAND_WIDTH * rate / size).sum()):
        size = min(_LONG_FRAME_RATIO * size, len(samples))
        low = _band_powers(sound, rate, size, N_FRAMES // _LONG_FRAME_RATIO, band)[:n_low]
        power[:n_low] = torch.nn.functional.interpolate(low[None], N_FRAMES, mode="linear")[0]
    decibels = 10 * power.clamp(_SILENCE, 1e30).log10()
    return decibels.clamp(min=decibels.max().item() - _DYNAMIC_RANGE)


def _band_powers(
    sound: Tensor, rate: int, size: int, n_frames: int, band: tuple[float, float]
) -> Tensor:
    """Compute (N_BANDS, n_frames) powers, the channels' mean: their sum could cancel."""
    starts = torch.linspace(0, sound.shape[1] - size, n_frames).round().long()
    filters, taper, powers = _band_filters(rate, size, band), torch.hann_window(size), []
    for some in starts.split(max(1, _NUMBERS_PER_TRANSFORM // (len(sound) * size))):
        frames = sound.unfold(1, size, 1)[:, some]
        spectra = torch.fft.rfft((frames - frames.mean(dim=2, keepdim=True)) * taper)
        spectra = spectra[..., : filters.shape[1]]
        powers.append((spectra.real**2 + spectra.imag**2).mean(dim=0))
    return filters @ (torch.cat(powers).T / (rate * taper.square().sum()))
