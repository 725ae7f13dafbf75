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
MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS, MAX_WINDOW_OVERLAP = 0.005, 300, 20
MAX_SHEET_CELLS = 20_000_000
MAX_MERGED_CELLS = 1_000_000


def require_within(amount: int, limit: int, what: str, source: object) -> None:
    """Raise if `amount` is over `limit`. `what` is its unit, for the message."""
    if amount > limit:
        raise InputError(f"{source}: this is past the limit of {limit:,} {what}.")


def require_numbers(n_numbers: int, source: object, n_bytes: int = 0) -> None:
    """Raise if a file of `n_bytes` declares too large an array. Call it before allocating."""
    what = f"numbers in one array, with {n_numbers:,}"
    require_within(n_numbers, max(MAX_NUMBERS, 8 * n_bytes), what, source)


def require_decompressed(n_decompressed: int, n_compressed: int, source: object) -> None:
    """Raise if compressed data expands past the limit."""
    limit = max(MAX_UNPACKED_BYTES, MAX_EXPANSION * n_compressed)
    require_within(n_decompressed, limit, "bytes that it may unpack to", source)
