"""Picture files: decode them as a viewer would, and find the ones that cannot be decoded."""

import io
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageCms, ImageOps

from raymiml.core.errors import InputError
from raymiml.core.progress import stage
from raymiml.storage.location import Location

_ENDING = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|avif|ppm|pgm)\Z", re.IGNORECASE)
# Pillow would otherwise also try formats such as EPS, which it hands to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def is_picture_name(name: str) -> bool:
    return _ENDING.search(name) is not None


def open_picture(path: str, size: int) -> Image.Image:
    """Decode a picture upright, in RGB and on white.

    A large JPEG is decoded at the least scale that covers `size`.
    """
    try:
        content = Location.of(path).read_bytes()
    except FileNotFoundError as error:
        raise InputError(str(error)) from error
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


def find_unreadable(paths: Sequence[str]) -> list[str]:
    """Decode every picture, and list a message for each that is missing or damaged."""

    def error_of(path: str) -> str | None:
        try:
            open_picture(path, 1)
        except InputError as error:
            return str(error)
        return None

    errors = []
    distinct = list(dict.fromkeys(paths))
    pool = ThreadPoolExecutor(min(32, 2 * (os.cpu_count() or 1)))
    try:
        with stage("Checking pictures", total=len(distinct)) as progress:
            for found in pool.map(error_of, distinct):
                errors += [found] if found else []
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return errors


def file_stamps(paths: Sequence[str]) -> list[str]:
    """Give each file a text that changes when the file does."""

    def stamp(path: str) -> str:
        file = Location.of(path)
        info = file.filesystem.get_file_info(file.path)
        return f"{file.absolute} {info.size} {info.mtime_ns}"

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(stamp, paths))
