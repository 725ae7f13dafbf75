"""Pictures: files that are loaded where the work runs, or images that a caller holds."""

import hashlib
import io
import os
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from raymiml.core.errors import InputError
from raymiml.data.kinds.base import LoadCheck, digest
from raymiml.data.kinds.files import FileKind, as_paths, load_samples
from raymiml.data.pictures import ENDINGS, decode_picture
from raymiml.storage.location import Location

_QUALITIES = (85, 60)
_CONTENT = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)
_PNG_MODES, _TIFF_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"), ("CMYK", "F", "I", "I;16B")


class Pictures(FileKind):
    """Samples that are picture files. Each becomes a vector, unless a backbone is fine-tuned."""

    name, noun = "pictures", "picture"
    endings = ENDINGS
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
