"""Open a picture's file within the limits, and read the bands that Pillow would narrow or drop."""

import io
import logging
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import PREFIXES, TILELENGTH, TILEWIDTH
from tifffile import COMPRESSION, PHOTOMETRIC

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.messages import listing
from raymiml.data.kinds.bands import Bands, opaque_value

# Pillow would otherwise also try formats such as EPS, which it hands to another program.
ENDINGS_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jfif", ".jpe", ".jif", ".pjpeg", ".pjp", ".mpo"),
    "PNG": (".png", ".apng"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    "JPEG2000": (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    "QOI": (".qoi",),
    "DIB": (".dib",),
    "PCX": (".pcx",),
    "TGA": (".tga",),
}
DEEP_FORMATS = ("PNG", "TIFF", "PPM", "JPEG2000")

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


class PictureSize(NamedTuple):
    """A picture's pixels, and the bytes of memory that decoding them may take."""

    n_pixels: int
    n_bytes: int


class OpenPicture(NamedTuple):
    """A picture whose header has been read: Pillow's, or else the function that reads its bands."""

    size: PictureSize
    source: Image.Image | Callable[[], Bands]


@contextmanager
def open_picture(content: bytes, path: str, with_bands: bool = True) -> Iterator[OpenPicture]:
    """Open a picture and check its header. An error within the block is blamed on the file.

    Without `with_bands`, it is whatever Pillow makes of the file.
    """
    try:
        is_tiff = with_bands and content.startswith(tuple(PREFIXES))
        opened = _open_tiff(content, path) if is_tiff else _open(content, path, with_bands)
        limits.require_picture(opened.size.n_bytes, len(content), path)
        yield opened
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
    picture = Image.open(io.BytesIO(content), formats=list(ENDINGS_BY_FORMAT))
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
        return OpenPicture(PictureSize(n_pixels, per_pixel * n_pixels), picture)

    def read() -> Bands:
        planes = list(np.moveaxis(np.atleast_3d(decode()), 2, 0))
        orientation = picture.getexif().get(ExifTags.Base.Orientation)
        return _upright(planes, len(planes) in (2, 4), orientation)

    per_pixel = per_pixel if picture.mode == "I;16" else _BYTES_PER_DEEP_PIXEL
    return OpenPicture(PictureSize(n_pixels, per_pixel * n_pixels), read)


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
            return lambda: (
                np.ndarray(shape, ">u2", content, tile.offset) * np.uint16(65535 // white)
            )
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

    return OpenPicture(PictureSize(n_pixels, n_bytes), read)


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
        picture: Any = _open(content, path, False, page.index).source
        shown = picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB")
        return Bands([np.asarray(band) for band in shown.split()])
    if (compression := COMPRESSION(page.compression).name) not in _BOUNDED_COMPRESSIONS:
        raise InputError(
            f"{path}: a TIFF with these bands is not read if its compression is {compression}. "
            "Save it with LZW or Deflate."
        )
    pixels = page.asarray(squeeze=False, maxworkers=1)
    planes = [plane for part in pixels for layer in part for plane in np.moveaxis(layer, 2, 0)]
    last, opaque = planes[-1], opaque_value(planes[-1])
    # Some programs pad RGB, or write an alpha without declaring it.
    if page.photometric == PHOTOMETRIC.RGB and len(planes) == 4 and (last == opaque).all():
        return _upright(planes[:3], False, page.tags.valueof("Orientation"))
    # Others declare any fourth band as alpha. A true one is opaque or clear in most places.
    has_alpha = _has_alpha(page) and last.max() == opaque
    has_alpha = has_alpha and np.mean((last == opaque) | (last == 0)) > 0.5
    return _upright(planes, has_alpha, page.tags.valueof("Orientation"))
