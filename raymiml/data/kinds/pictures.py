"""Pictures: files or images in memory, decoded as a viewer would where the work runs."""

import hashlib
import io
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps

from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.data.kinds import picture_formats as formats
from raymiml.data.kinds.base import FileKind, as_paths, digest, load_samples
from raymiml.data.kinds.picture_formats import FULL_RANGE, MAX_SIDE, PixelRange, open_picture
from raymiml.storage.location import Location

# The key in a decoded picture's `info` of the width and the height that it had, upright.
FULL_SIZE = "full_size"

_QUALITIES = (85, 60)
_CONTENT = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)
_PNG_MODES, _TIFF_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"), ("CMYK", "F", "I", "I;16B")
_QUARTER_TURNS = (5, 6, 7, 8)
_FILTER = Image.Resampling.BILINEAR
_LARGE_BYTES = 2**28
_N_PICTURES_FOR_RANGE, _N_RANGE_THREADS = 256, 8
# In the header of a TIFF that holds a caller's array, which Pillow may not be able to read.
_ARRAY_MARK, _HEADER_BYTES = "raymiml array", 1024

_decoding_large = threading.Lock()


class Pictures(FileKind):
    """Samples that are picture files. A frozen encoder makes each a bag of cells, or a vector."""

    name, noun, endings = "pictures", "picture", formats.ENDINGS
    encoder = "raymiml.encoders.picture_encoder:PictureEncoder"
    encoder_settings = ("encoder", "image_size", "pretrained", "pixel_range")
    batch_size, shard_size = 64, 1024

    def check(self, X: Any, ids: list[str]) -> Any:
        """Take any list of paths, since a picture is decoded by its content and not its name."""
        return as_paths(X)

    def coerce(self, X: Any) -> Any:
        return as_picture_files(X)

    def check_content(self, content: bytes, reference: str) -> None:
        decode_picture(content, reference, 1)

    def load_thumbnails(
        self, X: Any, side: int, max_bytes: int, settings: Mapping[str, Any]
    ) -> list[bytes]:
        pixel_range = resolve_range(X, settings.get("pixel_range"))
        shrink = partial(_as_thumbnail, side=side, max_bytes=max_bytes, pixel_range=pixel_range)
        return list(load_samples(X, shrink))


class PicturesInMemory(Pictures):
    """Samples that are the bytes of picture files. They travel to whoever does the work."""

    def check(self, X: Any, ids: list[str]) -> Any:
        # Any other array may be a bag, so only a model of pictures takes it for one.
        are_pictures = isinstance(X, list) and any(
            isinstance(item, _CONTENT | Image.Image)
            or (isinstance(item, np.ndarray) and item.ndim == 3)
            for item in X
        )
        return as_picture_files(X) if are_pictures else None

    def fingerprint(self, X: Any) -> str:
        return digest([], [hashlib.sha256(content).hexdigest() for content in X])

    def for_workers(self, X: Any) -> Any:
        return X

    def files(self, X: Any) -> list[str]:
        return []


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
    if not isinstance(item, Image.Image):
        return _array_as_content(np.asarray(item), name)
    if not (item.width and item.height):
        raise InputError(f"{name} has no pixels.")
    picture, content = ImageOps.exif_transpose(item), io.BytesIO()
    if picture.mode in _TIFF_MODES:
        picture.save(content, "TIFF", compression="raw")
    else:
        picture = picture if picture.mode in _PNG_MODES else picture.convert("RGBA")
        picture.save(content, "PNG", compress_level=0)
    return content.getvalue()


def _array_as_content(pixels: np.ndarray, name: str) -> bytes:
    """Read (height, width) or (height, width, channels), or channels first as torch has them."""
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    has_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if not (has_shape and pixels.size and pixels.dtype.kind in "biuf"):
        raise InputError(
            f"{name} is an array of {pixels.dtype} with the shape {pixels.shape}. Give (height, "
            "width, 3) numbers in RGB, a PIL image, a file's bytes, or a path."
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_deep = pixels.dtype.kind == "f" or pixels.dtype == np.uint16
    if not is_deep and 0 <= pixels.min() <= pixels.max() <= 255:
        white = 255 if pixels.dtype == bool else 1
        return _as_content(Image.fromarray(pixels.astype(np.uint8) * white), name)
    tifffile.imwrite(
        content := io.BytesIO(),
        pixels,
        photometric="rgb" if pixels.ndim == 3 else "minisblack",
        extrasamples=["unspecified"] if pixels.shape[2:] == (4,) else None,
        software=_ARRAY_MARK,
    )
    return content.getvalue()


def _as_thumbnail(
    content: bytes, reference: str, side: int, max_bytes: int, pixel_range: PixelRange | None
) -> bytes:
    """Encode a picture as JPEG: at a lower quality, and then smaller, until it fits."""
    picture = decode_picture(content, reference, side, pixel_range, keep_shape=True)
    # A picture's own comment and profile have no place in a page that may be passed on.
    picture.info.clear()
    while True:
        for quality in _QUALITIES:
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
            if jpeg.tell() <= max_bytes or max(picture.size) == 1:
                return jpeg.getvalue()
        side = max(1, int(0.9 * max(picture.size) * (max_bytes / jpeg.tell()) ** 0.5))
        picture.thumbnail((side, side))


def resolve_range(X: Sequence[Any], setting: Any) -> PixelRange | None:
    """Turn the setting `pixel_range` into a `PixelRange`. "auto" is learned from some of `X`."""
    if setting != "auto":
        return {key: [setting] for key in FULL_RANGE} if isinstance(setting, list) else setting
    X = [x for x in X if isinstance(x, bytes) or not x.lower().endswith(formats.SHALLOW_ENDINGS)]
    rows = np.random.default_rng(0).permutation(len(X))[:_N_PICTURES_FOR_RANGE]
    samples = load_samples([X[row] for row in rows], _sample_values, _N_RANGE_THREADS)
    return formats.learn_range(filter(None, samples))


def _sample_values(content: bytes, path: str) -> tuple[str, np.ndarray] | None:
    with open_picture(content, path) as (size, source), _turn_to_decode(size.n_bytes):
        if isinstance(source, Image.Image) or not (depth := (bands := source()).depth):
            return None
        return depth, bands.sample()


def decode_picture(
    content: bytes,
    path: str,
    size: int,
    pixel_range: PixelRange | None = FULL_RANGE,
    keep_shape: bool = False,
) -> Image.Image:
    """Decode a picture upright, in RGB and on white, and squash it to `size` by `size`.

    With `keep_shape` it only shrinks until it fits. A large JPEG is decoded at the least scale that
    covers `size`. Only the decoded picture is ever held at full size, and one large one at a time.

    A `pixel_range` of None is that of a model of format 1 or 2. Such a model has learned from what
    Pillow makes of a file, such as a TIFF's first page, and so it gets that.
    """
    with_bands = pixel_range is not None or _ARRAY_MARK.encode() in content[:_HEADER_BYTES]
    with open_picture(content, path, with_bands) as ((n_pixels, n_bytes), picture):
        stored_size = picture.size if isinstance(picture, Image.Image) else None
        if isinstance(picture, Image.Image) and picture.draft("RGB", (size, size)):
            n_bytes = n_bytes // n_pixels * picture.width * picture.height
        with _turn_to_decode(n_bytes):
            if not isinstance(picture, Image.Image):
                picture = formats.as_8_bits(picture(), pixel_range, path)
            with closing(picture):
                picture.load()
                decoded_size = picture.size
                is_turned = picture.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
                ImageOps.exif_transpose(picture, in_place=True)
                scale = min(1, size / max(picture.size))
                fitted = [max(1, round(scale * side)) for side in picture.size]
                resized = _resize_as_rgb(picture, *(fitted if keep_shape else (size, size)))
                resized.info[FULL_SIZE] = (stored_size or decoded_size)[:: -1 if is_turned else 1]
                return resized


def _turn_to_decode(n_bytes: int) -> AbstractContextManager[Any]:
    return _decoding_large if n_bytes > _LARGE_BYTES else nullcontext()


def measure_picture(content: bytes, path: str) -> formats.PictureSize:
    """Give a picture's size by its header."""
    with open_picture(content, path) as (size, _):
        return size


def _resize_as_rgb(picture: Image.Image, width: int, height: int) -> Image.Image:
    """Convert and resize a picture, a strip at a time, since converting takes several copies.

    Pillow also resizes the rows first and then the columns, so strips give the same pixels.
    """
    if max(picture.size) > MAX_SIDE:
        # The filter's table and the narrowed picture would grow with the side.
        capped = min(picture.width, MAX_SIDE), min(picture.height, MAX_SIDE)
        picture = picture.resize(capped, Image.Resampling.NEAREST)
    n_rows = formats.STRIP_PIXELS // picture.width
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
