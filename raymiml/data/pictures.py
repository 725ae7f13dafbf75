"""Decode picture files as a viewer would."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices

ENDINGS = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
# Pillow would otherwise also try formats such as EPS, which it hands to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_FILTER = Image.Resampling.BILINEAR
_STRIP_PIXELS = 2**20
_LARGE_PIXELS = 2**25
_MAX_SIDE = 2**16
# The memory that decoding takes at its peak. The other formats stay within the default.
_BYTES_PER_PIXEL, _DEFAULT_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 10}, 8
_JPEG_START_OF_SCAN = b"\xff\xda"

_decoding_large = threading.Lock()


class PictureSize(NamedTuple):
    """A picture's pixels, and the bytes of memory that decoding them may take."""

    n_pixels: int
    n_bytes: int


def is_picture_name(name: str) -> bool:
    return name.lower().endswith(ENDINGS)


def decode_picture(content: bytes, path: str, size: int, keep_shape: bool = False) -> Image.Image:
    """Decode a picture upright, in RGB and on white, and squash it to `size` by `size`.

    With `keep_shape` it only shrinks until it fits. A large JPEG is decoded at the least scale that
    covers `size`. Only the decoded picture is ever held at full size, and one large one at a time.
    """
    with _opened_within_limits(content, path) as picture:
        picture.draft("RGB", (size, size))
        is_large = picture.width * picture.height > _LARGE_PIXELS
        with _decoding_large if is_large else nullcontext(), closing(picture):
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            scale = min(1, size / max(picture.size))
            fitted = [max(1, round(scale * side)) for side in picture.size]
            return _resize_as_rgb(picture, *(fitted if keep_shape else (size, size)))


def measure_picture(content: bytes, path: str) -> PictureSize:
    """Give a picture's size by its header."""
    with _opened_within_limits(content, path) as picture:
        return _size_of(picture)


def _size_of(picture: Image.Image) -> PictureSize:
    # A TIFF is decoded in whole tiles, which may be larger than the picture.
    tags = getattr(picture, "tag_v2", {})
    n_pixels = max(picture.width * picture.height, tags.get(TILEWIDTH, 0) * tags.get(TILELENGTH, 0))
    per_pixel = _BYTES_PER_PIXEL.get(picture.format or "", _DEFAULT_BYTES_PER_PIXEL)
    return PictureSize(n_pixels, per_pixel * n_pixels)


@contextmanager
def _opened_within_limits(content: bytes, path: str) -> Iterator[Image.Image]:
    """Open a picture and check its header. An error within the block is blamed on the file."""
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        limits.require_picture(_size_of(picture).n_bytes, len(content), path)
        if picture.info.get("progressive"):
            # Each scan is a pass over all pixels, and takes only a few bytes.
            n_scans = content.count(_JPEG_START_OF_SCAN)
            limits.require_within(n_scans, limits.MAX_JPEG_SCANS, "scans in a JPEG", path)
        yield picture
    except InputError:
        raise
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: this is not a picture in a known format.") from error
    except Exception as error:  # Each of Pillow's decoders has its own kinds of error.
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise MemoryError(
                f"{path}: there is not enough memory to decode this picture, which takes 4 to 16 "
                "bytes a pixel. Scale it down, or use a machine with more memory."
            ) from error
        raise InputError(f"{path}: this picture cannot be decoded ({error}).") from error


def _resize_as_rgb(picture: Image.Image, width: int, height: int) -> Image.Image:
    """Convert and resize a picture, a strip at a time, since converting takes several copies.

    Pillow also resizes the rows first and then the columns, so strips give the same pixels.
    """
    if max(picture.size) > _MAX_SIDE:
        # The filter's table and the narrowed picture would grow with the side.
        capped = min(picture.width, _MAX_SIDE), min(picture.height, _MAX_SIDE)
        picture = picture.resize(capped, Image.Resampling.NEAREST)
    n_rows = _STRIP_PIXELS // picture.width
    if picture.height <= n_rows:
        return _as_rgb(picture).resize((width, height), _FILTER)
    narrowed = Image.new("RGB", (width, picture.height))
    for rows in batch_slices(picture.height, n_rows):
        strip = _as_rgb(picture.crop((0, rows.start, picture.width, rows.stop)))
        narrowed.paste(strip.resize((width, strip.height), _FILTER), (0, rows.start))
    return narrowed.resize((width, height), _FILTER)


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion would cut 16-bit values off at 255, and floats at whole numbers.
        white = 1 if picture.mode == "F" else 65535
        grey = np.nan_to_num(np.asarray(picture, dtype=np.float32)) * (255 / white)
        picture = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    elif picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        shown = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
        picture = shown or picture
    elif picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
