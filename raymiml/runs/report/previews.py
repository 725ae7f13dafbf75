"""Show the part of a picture, a recording or a text where a label scores highest."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.base import EmbeddedMedia
from raymiml.data.kinds.recordings import Part, iter_windows, sound_of

_SPECTROGRAM_SIZE = 512, 144
# A text up to the first length is shown whole. Of a longer one, so much on each side of the mark.
_MAX_WHOLE, _CONTEXT = 1000, 300
# The veil over a cell that scores lowest. It leaves the best cells as they are, to be judged.
_VEIL, _OPACITY, _VEIL_SIDE = (8, 20, 60), 0.5, 160
_OUTLINE, _OUTLINED_SHARE, _MAX_OUTLINED = (255, 220, 0, 255), 0.6, 6


class Excerpt(NamedTuple):
    """A marked sentence between its neighbours and, if that is not all, the `whole` to open."""

    before: str
    marked: str
    after: str
    title: str = ""
    whole: str = ""


def names_given(data: LabeledData, marks: np.ndarray) -> list[str]:
    """Name the labels that are present in one sample's `marks`."""
    return [data.label_names[label] for label in np.flatnonzero(marks == 1)]


def heat_map(scores: np.ndarray, label: str, picture: EmbeddedMedia) -> EmbeddedMedia:
    """Draw the cells' scores as a small veil in the picture's shape. A page lays it over that."""
    side = math.isqrt(len(scores))
    # The root also shows the cells that count for less than the best.
    shares = np.sqrt((scores - scores.min()) / (np.ptp(scores) or 1)).reshape(side, side)
    size = np.array(Image.open(io.BytesIO(picture.content)).size)
    width, height = np.maximum(1, np.round(_VEIL_SIDE * size / size.max())).astype(int).tolist()
    opacity = Image.fromarray((255 * _OPACITY * (1 - shares)).astype(np.uint8))
    veil = Image.new("RGB", (width, height), _VEIL)
    veil.putalpha(opacity.resize(veil.size, Image.Resampling.BILINEAR))
    least = max(_OUTLINED_SHARE, np.sort(shares, axis=None)[-_MAX_OUTLINED:][0])
    best = Image.fromarray(np.uint8(255) * (shares >= least))
    best = best.resize(veil.size, Image.Resampling.NEAREST)
    veil.paste(_OUTLINE, mask=best.filter(ImageFilter.FIND_EDGES))
    veil.save(content := io.BytesIO(), "PNG")
    return EmbeddedMedia(content.getvalue(), "image/png", f"Where {label} scores highest")


def spectrogram_pieces(
    part: Part, config: Mapping[str, Any]
) -> list[tuple[float, float, np.ndarray, float]]:
    """Give each window's start, nominal end, (bands, frames) decibels and true end."""
    from raymiml.encoders.spectrograms import SpectrogramNetwork, log_spectrograms

    # The long windows of other encoders would blur the calls.
    window, band = config["window"] if "stage" in config else 1, tuple(config["band"])
    pieces = []
    for own in iter_windows(part.reference, window, window):
        inputs = SpectrogramNetwork.prepare([own.samples], own.rate)
        decibels = log_spectrograms(**inputs, band=band)[0].numpy()
        pieces.append((own.start, own.start + window, decibels, own.end))
    return pieces


def clip_of(part: Part, config: Mapping[str, Any]) -> tuple[EmbeddedMedia, EmbeddedMedia]:
    """Encode a part of a recording, and draw it with time from left to right."""
    pieces, (width, height) = spectrogram_pieces(part, config), _SPECTROGRAM_SIZE
    decibels = np.hstack([own for _, _, own, _ in pieces])
    times = np.concatenate(
        [np.linspace(a, b, own.shape[1], endpoint=False) for a, b, own, _ in pieces]
    )
    # The last window overlaps the one before it, or repeats a recording that is shorter.
    order = np.argsort(times, kind="stable")
    wanted = np.linspace(part.start, part.end or part.start, 2 * width)
    decibels = decibels[::-1, order[np.searchsorted(times[order], wanted).clip(max=len(order) - 1)]]
    decibels -= np.median(decibels, axis=1, keepdims=True) / 2
    low, high = np.quantile(decibels, [0.5, 0.999])
    shades = 255 * (1 - ((decibels - low) / max(high - low, 15)).clip(0, 1))
    picture = Image.fromarray(shades.astype(np.uint8)).resize((width, height), Image.Resampling.BOX)
    picture.save(content := io.BytesIO(), "JPEG", quality=50)
    description = "A spectrogram from {:,.0f} to {:,.0f} Hz".format(*config["band"])
    return sound_of(part), EmbeddedMedia(content.getvalue(), "image/jpeg", description)


def excerpt_of(text: str, span: Sequence[float], max_characters: int) -> Excerpt:
    """Mark a span among the text around it. Of all the rest, so many characters can be opened."""
    start, end = map(int, span)
    first, last = max(0, start - _CONTEXT), min(len(text), end + _CONTEXT)
    if len(text) <= _MAX_WHOLE or last - first == len(text):
        return Excerpt(text[:start], text[start:end], text[end:])
    before, after = "…" * (first > 0) + text[first:start], text[end:last] + "…" * (last < len(text))
    first = max(0, min(start - max_characters // 2, len(text) - max_characters))
    whole = text[first : first + max_characters]
    title = f"The whole text, of {len(text):,} characters"
    if len(whole) < len(text):
        title = f"Characters {first + 1:,} to {first + len(whole):,} of {len(text):,}"
    return Excerpt(before, text[start:end], after, title, whole)
