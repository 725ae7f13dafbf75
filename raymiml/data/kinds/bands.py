"""Pictures with more than 8 bits or with further bands: their range, and their three colours."""

import colorsys
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.messages import counted

# For "integer" and for "float" pictures, the values that become black and white: a pair for each
# band, or one for all.
PixelRange = dict[str, list[list[float]]]

FULL_RANGE: PixelRange = {"integer": [[0, 65535]], "float": [[0, 1]]}
STRIP_PIXELS, MAX_SIDE = 2**20, 2**16

_N_SAMPLED_PIXELS = 8192
_N_NO_DATA_VALUES, _TAIL, _MARGIN = 3, 0.0005, 0.25
_MAX_CLIPPED_SHARE, _MIN_USED_SHARE = 0.1, 1 / 16


class Bands(NamedTuple):
    """A picture's values as its file holds them: a (height, width) array for each band."""

    planes: list[np.ndarray]
    alpha: np.ndarray | None = None

    @property
    def depth(self) -> str | None:
        """Its key in a `PixelRange`, or None if it has 8 bits and so needs no range."""
        common = np.result_type(*{plane.dtype for plane in self.planes})
        return None if common == np.uint8 else "float" if common.kind == "f" else "integer"

    def sample(self) -> np.ndarray:
        """Give the lowest, median and highest value around some pixels, as (bands, 3, pixels).

        A hot or dead pixel stands alone, so it is never the median of its 3 by 3 neighbours.
        """
        (height, width), rng = self.planes[0].shape, np.random.default_rng(0)
        n_pixels = min(height * width, _N_SAMPLED_PIXELS // max(1, len(self.planes) // 3))
        rows, columns = np.divmod(rng.choice(height * width, n_pixels, replace=False), width)
        down, right = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
        around = (rows + down).clip(0, height - 1), (columns + right).clip(0, width - 1)
        return np.stack([np.sort(plane[around], axis=0)[::4] for plane in self.planes])


def learn_range(samples: Iterable[tuple[str, np.ndarray]]) -> PixelRange:
    """Find the range of pictures, from each one's `depth` and `sample`."""
    by_depth: dict[str, list[np.ndarray]] = {}
    for depth, sample in samples:
        by_depth.setdefault(depth, []).append(sample)
    found = {}
    for depth, own in sorted(by_depth.items()):
        have_same_bands = len(set(map(len, own))) == 1
        bands = zip(*own, strict=True) if have_same_bands else [[b for s in own for b in s]]
        found[depth] = [_band_range(np.hstack(band, dtype=float)) for band in bands]
    return found


def _band_range(sample: np.ndarray) -> list[float]:
    """Span the bulk of the values, and a margin as far as the others reach into it.

    The margin keeps what lies just outside the bulk apart from no-data values and hot pixels.
    """
    values, medians = sample[np.isfinite(sample)], sample[1, np.isfinite(sample[1])]
    if not medians.size:
        return [0.0, 1.0]
    # However much of a picture a mark such as -9999 covers, it is one of the outermost values.
    distinct = np.unique(medians)
    n_outer = np.clip(len(distinct) // 2 - 1, 0, _N_NO_DATA_VALUES)
    inner = medians[(distinct[n_outer] <= medians) & (medians <= distinct[-1 - n_outer])]
    bulk = np.quantile(inner, [_TAIL, 1 - _TAIL])
    spans = [(own.min(), own.max()) for own in (bulk, inner, values)]
    for low, high in spans:
        if (margin := _MARGIN * (high - low)) > 0:
            ends = max(low - margin, values.min()), min(high + margin, values.max())
            return [round(float(end), 3 - math.floor(math.log10(margin))) for end in ends]
    return [float(low), float(low + max(1, abs(low)))]


def as_8_bits(bands: Bands, pixel_range: PixelRange | None, path: str) -> Image.Image:
    """Scale each band by its range, and mix the bands into colours."""
    pairs, (height, width) = _pairs_for(bands, pixel_range, path), bands.planes[0].shape
    kept = np.s_[:: math.ceil(height / MAX_SIDE), :: math.ceil(width / MAX_SIDE)]
    planes, colours = [plane[kept] for plane in bands.planes], _colours(len(bands.planes))
    height, width = planes[0].shape
    picture = Image.new("RGB", (width, height))
    for rows in batch_slices(height, STRIP_PIXELS // width):
        mixed = np.zeros((3, *planes[0][rows].shape), np.float32)
        for plane, pair, colour in zip(planes, pairs, colours, strict=True):
            mixed += colour[:, None, None] * _scaled(plane[rows], *pair)
        strip = Image.merge("RGB", [Image.fromarray(own) for own in mixed.round().astype("uint8")])
        picture.paste(strip, (0, rows.start))
    if bands.alpha is not None:
        opacity = _scaled(bands.alpha[kept], 0, opaque_value(bands.alpha))
        picture.putalpha(Image.fromarray(opacity.round().astype("uint8")))
    return picture


def opaque_value(plane: np.ndarray) -> int:
    return np.iinfo(plane.dtype).max if plane.dtype.kind in "iu" else 1


def _scaled(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map a range to 0 to 255. NaN becomes 0."""
    values = plane.astype(np.result_type(plane, np.float32))
    return (np.fmin(np.fmax(values, low), high) - low) * (255 / (high - low))


def _colours(n_bands: int) -> np.ndarray:
    """Space the bands evenly around the circle of hues, so that three are red, green and blue."""
    saturation = float(n_bands > 1)
    hues = np.array([colorsys.hsv_to_rgb(n / n_bands, saturation, 1) for n in range(n_bands)])
    return (hues / hues.sum(axis=0)).astype(np.float32)


def _pairs_for(bands: Bands, pixel_range: PixelRange | None, path: str) -> list[list[float]]:
    """Give each band's range. A picture of another depth than training's has to fit its range."""
    n_bands = len(bands.planes)
    if not (depth := bands.depth):
        return [[0, 255]] * n_bands
    known = pixel_range or {}
    pairs = known.get(depth) or next(iter(known.values()), FULL_RANGE[depth])
    if {len(pairs), n_bands} == {1, 3}:
        pairs = [[min(low for low, _ in pairs), max(high for _, high in pairs)]]
    if len(pairs) not in (1, n_bands):
        raise InputError(
            f"{path} has {counted(n_bands, 'band')}, but the model's pictures have {len(pairs)}. "
            "Give it the same bands, in the same order."
        )
    pairs = pairs * (n_bands // len(pairs))
    if depth not in known:
        # A dark picture in floats from 0 to 1 is as ordinary as one in 8 bits.
        may_be_dark = pixel_range is None or (depth == "float" and not known)
        _require_fit(bands, pairs, path, may_be_dark)
    return pairs


def _require_fit(bands: Bands, pairs: list[list[float]], path: str, may_be_dark: bool) -> None:
    """Refuse a picture of which a range would leave little but black, white or one grey."""
    medians, (low, high) = bands.sample()[:, 1], np.transpose(pairs)[..., None]
    shares = ((medians - low) / (high - low))[is_finite := np.isfinite(medians)]
    if not shares.size:
        return
    is_clipped = np.mean((shares < 0) | (shares > 1)) > _MAX_CLIPPED_SHARE
    if is_clipped or (0 < np.ptp(shares) < _MIN_USED_SHARE and not may_be_dark):
        values = medians[is_finite]
        raise InputError(
            f"{path} has values from {values.min():g} to {values.max():g}, but the model has "
            f"learned from no such {bands.depth} pictures, and takes {low.min():g} for black and "
            f"{high.max():g} for white. Convert it as the training pictures were, or train with "
            "such pictures, or with pixel_range set to their [LOW, HIGH]."
        )
