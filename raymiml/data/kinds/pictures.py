"""Pictures: files or images in memory, decoded as a viewer would where the work runs."""

import hashlib
import io
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.data.kinds.base import LoadCheck, digest
from raymiml.data.kinds.files import FileKind, as_paths, load_samples
from raymiml.storage.location import Location

_QUALITIES = (85, 60)
_CONTENT = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)
_PNG_MODES, _TIFF_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"), ("CMYK", "F", "I", "I;16B")
# Pillow would otherwise also try formats such as EPS, which it hands to another program.
_ENDINGS_BY_FORMAT = {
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
_FILTER = Image.Resampling.BILINEAR
_STRIP_PIXELS = 2**20
_LARGE_PIXELS = 2**25
_MAX_SIDE = 2**16
# The memory that decoding takes at its peak. The other formats stay within the default.
_BYTES_PER_PIXEL, _DEFAULT_BYTES_PER_PIXEL = {"WEBP": 16, "AVIF": 10, "JPEG2000": 24}, 8
_JPEG_START_OF_SCAN = b"\xff\xda"

_decoding_large = threading.Lock()


class Pictures(FileKind):
    """Samples that are picture files. Each becomes a vector, unless a backbone is fine-tuned."""

    name, noun = "pictures", "picture"
    endings = tuple(chain.from_iterable(_ENDINGS_BY_FORMAT.values()))
    encoder = "raymiml.encoders.picture_encoder:PictureEncoder"
    encoder_settings = ("backbone", "image_size", "pretrained")

    def check(self, X: Any, ids: list[str]) -> Any:
        """Take any list of paths, since a picture is decoded by its content and not its name."""
        return as_paths(X)

    def coerce(self, X: Any) -> Any:
        return as_picture_files(X)

    def check_content(self, content: bytes, reference: str) -> None:
        decode_picture(content, reference, 1)

    def load_thumbnails(self, X: Any, side: int, max_bytes: int) -> list[bytes]:
        return list(load_samples(X, partial(_as_thumbnail, side=side, max_bytes=max_bytes)))


class PicturesInMemory(Pictures):
    """Samples that are the bytes of picture files. They travel to whoever does the work."""

    def check(self, X: Any, ids: list[str]) -> Any:
        # Any other array may be a bag, so only a model of pictures takes it for one.
        are_pictures = isinstance(X, list) and any(
            isinstance(item, _CONTENT | Image.Image)
            or (isinstance(item, np.ndarray) and item.ndim == 3 and item.dtype == np.uint8)
            for item in X
        )
        return as_picture_files(X) if are_pictures else None

    def fingerprint(self, X: Any) -> str:
        return digest([], [hashlib.sha256(content).hexdigest() for content in X])

    def for_workers(self, X: Any) -> Any:
        return X

    def files(self, X: Any) -> list[str]:
        return []

    def check_loading(self, X: Any) -> LoadCheck:
        found = LoadCheck({}, [])
        for number, content in enumerate(X, start=1):
            try:
                self.check_content(content, f"picture {number}")
                found.digests[content] = hashlib.sha256(content).hexdigest()
            except InputError as error:
                found.errors.append(str(error))
        return found


def as_picture_files(X: Any) -> Any:
    """Encode a list's pictures without loss. A list of paths alone stays as it is."""
    shape = tuple(getattr(X, "shape", ()))
    is_one_array = len(shape) == 2 or (len(shape) == 3 and {shape[0], shape[2]} & {3, 4})
    if isinstance(X, _CONTENT | Image.Image) or is_one_array:
        raise InputError("X looks like a single picture. Put it in a list, or several in one.")
    if isinstance(X, str | os.PathLike) or not hasattr(X, "__iter__"):
        return X
    items = list(X)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return items
    return [_as_content(item, f"picture {number}") for number, item in enumerate(items, start=1)]


def _as_content(item: Any, name: str) -> bytes:
    if isinstance(item, _CONTENT):
        return bytes(item)
    if isinstance(item, str | os.PathLike):
        return Location.of(item).read_bytes()
    picture = item if isinstance(item, Image.Image) else _from_array(np.asarray(item), name)
    if not (picture.width and picture.height):
        raise InputError(f"{name} has no pixels.")
    picture, content = ImageOps.exif_transpose(picture), io.BytesIO()
    if picture.mode in _TIFF_MODES:
        picture.save(content, "TIFF", compression="raw")
    else:
        picture = picture if picture.mode in _PNG_MODES else picture.convert("RGBA")
        picture.save(content, "PNG", compress_level=0)
    return content.getvalue()


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    """Read (height, width) or (height, width, channels), or channels first as torch has them."""
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    has_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not (has_shape and pixels.size and pixels.dtype.kind in "biuf"):
        raise InputError(
            f"{name} is an array of {pixels.dtype} with the shape {pixels.shape}. Give (height, "
            "width, 3) numbers in RGB, a PIL image, a file's bytes, or a path."
        )
    white = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype == np.uint16 else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise InputError(
            f"{name} has values from {pixels.min():g} to {pixels.max():g}. Give floats from 0 to "
            "1, or whole numbers from 0 to 255. The model does its own normalising."
        )
    pixels = (
        pixels if pixels.dtype == np.uint8 else (pixels * (255 / white)).round().astype("uint8")
    )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_thumbnail(content: bytes, reference: str, side: int, max_bytes: int) -> bytes:
    """Encode a picture as JPEG: at a lower quality, and then smaller, until it fits."""
    picture = decode_picture(content, reference, side, keep_shape=True)
    # A picture's own comment and profile have no place in a page that may be passed on.
    picture.info.clear()
    while True:
        for quality in _QUALITIES:
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
            if jpeg.tell() <= max_bytes or max(picture.size) == 1:
                return jpeg.getvalue()
        side = max(1, int(0.9 * max(picture.size) * (max_bytes / jpeg.tell()) ** 0.5))
        picture.thumbnail((side, side))


class PictureSize(NamedTuple):
    """A picture's pixels, and the bytes of memory that decoding them may take."""

    n_pixels: int
    n_bytes: int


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
        picture = Image.open(io.BytesIO(content), formats=list(_ENDINGS_BY_FORMAT))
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
