"""Decode picture files as a viewer would."""

import io
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageCms, ImageOps

from raymiml.core.errors import InputError
from raymiml.storage.location import Location

_ENDING = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|avif|ppm|pgm)\Z", re.IGNORECASE)
# Pillow would otherwise also try formats such as EPS, which it hands to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def is_picture_name(name: str) -> bool:
    return _ENDING.search(name) is not None


def decode_picture(content: bytes, path: str, size: int) -> Image.Image:
    """Decode a picture upright, in RGB and on white.

    A large JPEG is decoded at the least scale that covers `size`.
    """
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        picture.draft("RGB", (size, size))
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _as_rgb(picture)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: this is not a picture in a known format.") from error
    except Exception as error:  # Each of Pillow's decoders has its own kinds of error.
        raise InputError(f"{path}: this picture cannot be decoded ({error}).") from error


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


def file_stamps(paths: Sequence[str]) -> list[str]:
    """Give each file a text that changes when the file does."""

    def stamp(path: str) -> str:
        file = Location.of(path)
        info = file.filesystem.get_file_info(file.path)
        return f"{file.absolute} {info.size} {info.mtime_ns}"

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(stamp, paths))
