"""Limits on the sizes that a file may declare or expand to.

Each lies well above real use, and a file may always hold what its own size accounts for.
"""

from raymiml.core.errors import InputError

MAX_NUMBERS = 10**9
MAX_UNPACKED_BYTES = 2**28
MAX_EXPANSION = 200
MAX_NESTING = 50
MAX_YAML_VALUES = 200_000
MAX_HEADER_BYTES = 2**25
MAX_IMAGE_SIZE = 4096
MAX_RECORDING_SECONDS = 48 * 3600
MAX_SAMPLE_RATE, MAX_CHANNELS, MAX_WINDOW_NUMBERS = 4_000_000, 512, 2**25
MAX_JOINED_FILES = 3000
MAX_JPEG_SCANS = 1000
MAX_TEXT_CHARACTERS, MAX_TEXT_SENTENCES = 20_000_000, 200_000
MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS, MAX_WINDOW_OVERLAP = 0.005, 300, 20
MAX_OPEN_REQUESTS = 900
MAX_SHEET_CELLS = 20_000_000
MAX_MERGED_CELLS = 1_000_000


class LimitError(InputError):
    """An input is past a limit on its size."""


def require_within(amount: float, limit: int, what: str, source: object) -> None:
    """Raise if `amount` is over `limit`. `what` is its unit, for the message."""
    if amount > limit:
        raise LimitError(f"{source}: this is past the limit of {limit:,} {what}.")


def require_numbers(n_numbers: int, source: object, n_bytes: int = 0) -> None:
    """Raise if a file of `n_bytes` declares too large an array. Call it before allocating."""
    what = f"numbers in one array, with {n_numbers:,}"
    require_within(n_numbers, max(MAX_NUMBERS, 8 * n_bytes), what, source)


def require_decompressed(n_decompressed: int, n_compressed: int, source: object) -> None:
    """Raise if compressed data expands past the limit."""
    limit = max(MAX_UNPACKED_BYTES, MAX_EXPANSION * n_compressed)
    require_within(n_decompressed, limit, "bytes that it may unpack to", source)


def require_sound(n_frames: int, rate: int, n_channels: int, n_bytes: int, source: object) -> None:
    """Raise if a file of `n_bytes` declares too much sound.

    Digital silence is within both ratios: as FLAC it takes 23 bytes a second at 8 kHz, and a byte
    for up to 2,000 numbers at high rates.
    """
    of_size = f"in a file of {n_bytes:,} bytes"
    require_within(n_frames // rate, MAX_RECORDING_SECONDS, "seconds", source)
    require_within(n_frames // rate, max(600, n_bytes // 10), f"seconds {of_size}", source)
    limit = max(2**27, 4000 * n_bytes)
    require_within(n_frames * n_channels, limit, f"numbers of sound {of_size}", source)


def require_picture(n_decoded: int, n_bytes: int, source: object) -> None:
    """Raise if a file of `n_bytes` takes too many to decode. A blank PNG in grey is within it."""
    what = f"bytes of memory for a picture whose file has {n_bytes:,}"
    require_within(n_decoded, max(MAX_UNPACKED_BYTES, 16_000 * n_bytes), what, source)
