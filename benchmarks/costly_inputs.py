"""Small files that would be costly to decode, and large ones that users really bring."""

import io
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile
from PIL import Image


def noise(seconds: float, rate: int = 22_050, n_channels: int = 1, seed: int = 0) -> bytes:
    shape = round(seconds * rate), n_channels
    samples = np.random.default_rng(seed).integers(-999, 999, shape, dtype=np.int16)
    soundfile.write(content := io.BytesIO(), samples, rate, format="WAV")
    return content.getvalue()


def silent_flac(seconds: int, rate: int) -> bytes:
    with soundfile.SoundFile(content := io.BytesIO(), "w", rate, 1, format="FLAC") as sound:
        for _ in range(seconds // 60):
            sound.write(np.zeros(60 * rate, np.int16))
    return content.getvalue()


def blank_png(side: int) -> bytes:
    """Write a PNG of one bit a pixel, without holding its pixels."""

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(bytes(side * (1 + -(-side // 8))), 9)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(rows) + chunk(b"IEND")


def picture(side: int, file_format: str, mode: str = "RGB", **options: Any) -> bytes:
    Image.new(mode, (side, side), "grey").save(content := io.BytesIO(), file_format, **options)
    return content.getvalue()


def jpeg_of_scans(side: int, n_scans: int) -> bytes:
    """Repeat the last scan of a progressive JPEG."""
    content = picture(side, "JPEG", progressive=True)
    return content[:-2] + content[content.rindex(b"\xff\xda") : -2] * n_scans + content[-2:]


def bag_request(n_instances: int, instance: bytes = b"[0,1,0,1]") -> bytes:
    return b'{"samples":[[' + b",".join([instance] * n_instances) + b"]]}"


Inputs = dict[str, Callable[[], bytes]]

RECORDINGS: Inputs = {
    "50 MHz.wav": lambda: noise(2e-6, 50_000_000),
    "1,024 channels.wav": lambda: noise(4 / 48_000, 48_000, 1024),
    "48 hours at 1 Hz.wav": lambda: noise(48 * 3600, 1),
    "3 samples of 512 channels at 65 kHz.wav": lambda: noise(3 / 65_000, 65_000, 512),
    "100 samples at 4 MHz.wav": lambda: noise(100 / 4e6, 4_000_000),
    "a silent hour.flac": lambda: silent_flac(3600, 8000),
    "5 s at 768 kHz.wav": lambda: noise(5, 768_000),
    "5 s of 64 channels.wav": lambda: noise(5, 48_000, 64),
}
PICTURES: Inputs = {
    "13,000 x 13,000.png": lambda: blank_png(13_000),
    "13,000 x 13,000.webp": lambda: picture(13_000, "WEBP", lossless=True, method=0),
    "20,000 scans.jpg": lambda: jpeg_of_scans(5000, 20_000),
    "100 megapixels.jpg": lambda: picture(10_000, "JPEG"),
    "100 megapixels.png": lambda: picture(10_000, "PNG", compress_level=1),
}
