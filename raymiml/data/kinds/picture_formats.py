"""Open a picture's file within the limits, and read the bands that Pillow would narrow or drop.

Such bands have more than 8 bits, or are no colours. A learned range scales them to three colours.
"""

import colorsys
import io
import logging
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import PREFIXES, TILELENGTH, TILEWIDTH
from tifffile import COMPRESSION, PHOTOMETRIC

from raymiml.core import limits
from raymiml.core.errors import InputError, counted, listing
from raymiml.core.executor import batch_slices

# Only these formats can have more than 8 bits.
_DEEP = {
    "PNG": (".png", ".apng"),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    "JPEG2000": (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
}
_JPEG = ".jpg", ".jpeg", ".jfif", ".jpe", ".jif", ".pjpeg", ".pjp", ".mpo"
# A TGA file has no signature, so it comes last.
_OTHERS = "BMP", "GIF", "WEBP", "AVIF", "QOI", "DIB", "PCX", "TGA"
# Pillow would otherwise also try formats such as EPS, which it hands to another program.
_FORMATS = "JPEG", *_DEEP, *_OTHERS
SHALLOW_ENDINGS = (*_JPEG, *(f".{name.lower()}" for name in _OTHERS))
ENDINGS = (*SHALLOW_ENDINGS, *chain(*_DEEP.values()))

# The memory that decoding takes at its peak. The other formats stay within the default.
_BYTES_PER_PIXEL, _DEFAULT_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 10, "JPEG2000": 24}, 8
_BYTES_PER_DEEP_PIXEL = 24
# The first is what Pillow allows the pictures that it opens.
_MAX_PIXELS, _MAX_BANDS = 178_956_970, 1024
_JPEG_START_OF_SCAN, _JPEG2000_SIZES = b"\xff\xda", b"\xff\x4f\xff\x51"
_N_COLOURS = dict.fromkeys([PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB], 3)
_N_COLOURS |= {PHOTOMETRIC.SEPARATED: 4}
_ALPHA = tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA
# These unpack to the size that the header gives. A JPEG within a TIFF could declare any other.
_BOUNDED_COMPRESSIONS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA")
# By a TIFF's orientation: the quarter turns that make it upright, and whether to mirror it then.
_TURNS = {2: (0, True), 3: (2, False), 4: (2, True), 5: (3, True), 6: (3, False), 7: (1, True)}
_TURNS |= {8: (1, False)}

# Its notes are about tags that are not used here.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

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


class PictureSize(NamedTuple):
    """A picture's pixels, and the bytes of memory that decoding them may take."""

    n_pixels: int
    n_bytes: int


# A picture whose header has been read: Pillow's, or else the function that reads its bands.
OpenPicture = tuple[PictureSize, Image.Image | Callable[[], Bands]]


@contextmanager
def open_picture(content: bytes, path: str, with_bands: bool = True) -> Iterator[OpenPicture]:
    """Open a picture and check its header. An error within the block is blamed on the file.

    Without `with_bands`, it is whatever Pillow makes of the file.
    """
    try:
        is_tiff = with_bands and content.startswith(tuple(PREFIXES))
        size, source = _open_tiff(content, path) if is_tiff else _open(content, path, with_bands)
        limits.require_picture(size.n_bytes, len(content), path)
        yield size, source
    except InputError:
        raise
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: this is not a picture in a known format.") from error
    except Exception as error:  # Each decoder has its own kinds of error.
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise MemoryError(
                f"{path}: there is not enough memory to decode this picture, which takes 4 to 24 "
                "bytes a pixel. Scale it down, or use a machine with more memory."
            ) from error
        raise InputError(f"{path}: this picture cannot be decoded ({error}).") from error


def _open(content: bytes, path: str, with_bands: bool, page: int = 0) -> OpenPicture:
    picture = Image.open(io.BytesIO(content), formats=_FORMATS)
    if page:
        picture.seek(page)
    if picture.info.get("progressive"):
        # Each scan is a pass over all pixels, and takes only a few bytes.
        n_scans = content.count(_JPEG_START_OF_SCAN)
        limits.require_within(n_scans, limits.MAX_JPEG_SCANS, "scans in a JPEG", path)
    # A TIFF is decoded in whole tiles, which may be larger than the picture.
    tags = getattr(picture, "tag_v2", {})
    n_pixels = max(picture.width * picture.height, tags.get(TILEWIDTH, 0) * tags.get(TILELENGTH, 0))
    per_pixel = _BYTES_PER_PIXEL.get(picture.format or "", _DEFAULT_BYTES_PER_PIXEL)
    if not (with_bands and (decode := _deep_decoder(picture, content))):
        return PictureSize(n_pixels, per_pixel * n_pixels), picture

    def read() -> Bands:
        planes = list(np.moveaxis(np.atleast_3d(decode()), 2, 0))
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
        return _upright(planes, len(planes) in (2, 4), orientation)

    per_pixel = per_pixel if picture.mode == "I;16" else _BYTES_PER_DEEP_PIXEL
    return PictureSize(n_pixels, per_pixel * n_pixels), read


def _deep_decoder(picture: Any, content: bytes) -> Callable[[], np.ndarray] | None:
    """Find what decodes a picture of more than 8 bits. Pillow keeps those only of a grey one."""
    if picture.mode.startswith(("I", "F")):
        return partial(np.asarray, picture)
    if picture.format == "PNG" and content[24] == 16:
        return partial(imagecodecs.png_decode, content)
    if picture.format == "JPEG2000":
        # The limits are checked on Pillow's size, and the code stream declares its own.
        sizes = struct.unpack_from(">8xII24xHB", content, content.index(_JPEG2000_SIZES))
        if sizes[:3] == (*picture.size, len(picture.getbands())) and sizes[3] >= 8:
            return partial(imagecodecs.jpeg2k_decode, content)
    if content.startswith(b"P6") and (tile := picture.tile[0]).codec_name == "ppm":
        shape, (_, white) = (picture.height, picture.width, 3), tile.args
        if white > 255:
            # Pillow stretches a grey one to 65,535 too.
            factor = np.uint16(65535 // white)
            return lambda: np.ndarray(shape, ">u2", content, tile.offset) * factor
    return None


def _upright(planes: list[np.ndarray], has_alpha: bool, orientation: Any) -> Bands:
    n_turns, is_mirrored = _TURNS.get(orientation, (0, False))
    planes = [np.rot90(plane, n_turns)[:, :: -1 if is_mirrored else 1] for plane in planes]
    return Bands(planes[:-1], planes[-1]) if has_alpha else Bands(planes)


def _open_tiff(content: bytes, path: str) -> OpenPicture:
    # These dialects would have all their pages loaded on opening.
    tiff = tifffile.TiffFile(io.BytesIO(content), is_lsm=False, is_ndpi=False, is_scanimage=False)
    pages = _full_pages(tiff, content, path)
    limits.require_within(math.prod(pages[0].shaped[2:4]), _MAX_PIXELS, "pixels", path)
    if len(pages) == 1 and _is_ordinary(pages[0]):
        return _open(content, path, False, pages[0].index)
    n_bands = sum(page.samplesperpixel * page.imagedepth for page in pages)
    limits.require_within(n_bands, _MAX_BANDS, "bands", path)
    n_pixels = n_bytes = 0
    for page in pages:
        own = max(math.prod(page.shaped[1:4]), page.tiledepth * page.tilelength * page.tilewidth)
        n_pixels += own
        # The values are held twice, beside the picture in 8 bits.
        n_bytes += own * (2 * page.samplesperpixel * page.dtype.itemsize + 4)
    limit = _MAX_PIXELS * _DEFAULT_BYTES_PER_PIXEL
    limits.require_within(n_bytes, limit, "bytes of memory for a picture", path)

    def read() -> Bands:
        parts = [_read_page(page, content, path) for page in pages]
        return Bands([plane for part in parts for plane in part.planes], parts[0].alpha)

    return PictureSize(n_pixels, n_bytes), read


def _full_pages(tiff: Any, content: bytes, path: str) -> list[Any]:
    """List a TIFF's pages, apart from masks, thumbnails and the reduced levels of a pyramid."""
    pages = list(islice(tiff.pages, _MAX_BANDS + 1))
    limits.require_within(len(pages), _MAX_BANDS, "pages", path)
    [next_page] = struct.unpack_from(tiff.tiff.offsetformat, content, tiff.pages.next_page_offset)
    if next_page or (tiff.imagej_metadata or {}).get("images", 1) > len(pages):
        raise InputError(f"{path}: this TIFF is cut short or damaged after page {len(pages)}.")
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    largest = max(page.imagewidth * page.imagelength for page in pages)
    pages = [page for page in pages if 2 * page.imagewidth * page.imagelength > largest]
    if len(sizes := {f"{page.imagewidth} x {page.imagelength}" for page in pages}) > 1:
        raise InputError(
            f"{path}: its pages have different sizes ({listing(sorted(sizes))}), so they are no "
            "bands of one picture. Save each page as a file of its own."
        )
    return pages


def _has_alpha(page: Any) -> bool:
    has_extra = page.samplesperpixel > _N_COLOURS.get(page.photometric, 1)
    return has_extra and any(own in _ALPHA for own in page.extrasamples[-1:])


def _is_ordinary(page: Any) -> bool:
    """Tell whether Pillow reads all that a page holds."""
    n_declared = _N_COLOURS.get(page.photometric, 1) + _has_alpha(page)
    has_8_bits = page.dtype in (np.uint8, bool) or page.photometric == PHOTOMETRIC.SEPARATED
    return has_8_bits and page.samplesperpixel == n_declared and page.imagedepth == 1


def _read_page(page: Any, content: bytes, path: str) -> Bands:
    if _is_ordinary(page):
        picture: Any = _open(content, path, False, page.index)[1]
        shown = picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB")
        return Bands([np.asarray(band) for band in shown.split()])
    if (compression := COMPRESSION(page.compression).name) not in _BOUNDED_COMPRESSIONS:
        raise InputError(
            f"{path}: a TIFF with these bands is not read if its compression is {compression}. "
            "Save it with LZW or Deflate."
        )
    pixels = page.asarray(squeeze=False, maxworkers=1)
    planes = [plane for part in pixels for layer in part for plane in np.moveaxis(layer, 2, 0)]
    last, opaque = planes[-1], _opaque_value(planes[-1])
    # Some programs pad RGB, or write an alpha without declaring it.
    if page.photometric == PHOTOMETRIC.RGB and len(planes) == 4 and (last == opaque).all():
        return _upright(planes[:3], False, page.tags.valueof("Orientation"))
    # Others declare any fourth band as alpha. A true one is opaque or clear in most places.
    has_alpha = _has_alpha(page) and last.max() == opaque
    has_alpha = has_alpha and np.mean((last == opaque) | (last == 0)) > 0.5
    return _upright(planes, has_alpha, page.tags.valueof("Orientation"))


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
        opacity = _scaled(bands.alpha[kept], 0, _opaque_value(bands.alpha))
        picture.putalpha(Image.fromarray(opacity.round().astype("uint8")))
    return picture


def _opaque_value(plane: np.ndarray) -> int:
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
