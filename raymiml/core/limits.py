"""What a file may claim or expand to. Each limit lies well above real use."""

from raymiml.core.errors import InputError

MAX_NUMBERS = 10**9
MAX_UNPACKED_BYTES = 2**28
MAX_EXPANSION = 200
MAX_NESTING = 50
MAX_YAML_VALUES = 200_000
MAX_HEADER_BYTES = 2**25
MAX_IMAGE_SIZE = 4096


def require_within(amount: int, limit: int, what: str, source: object) -> None:
    if amount > limit:
        raise InputError(f"{source}: this is past the limit of {limit:,} {what}.")


def require_numbers(n_numbers: int, source: object, n_bytes: int = 0) -> None:
    """Before an array is made from a size that a file of `n_bytes` declares."""
    what = f"numbers in one array, with {n_numbers:,}"
    require_within(n_numbers, max(MAX_NUMBERS, 8 * n_bytes), what, source)


def require_unpacked(n_unpacked: int, n_packed: int, source: object) -> None:
    limit = max(MAX_UNPACKED_BYTES, MAX_EXPANSION * n_packed)
    require_within(n_unpacked, limit, "bytes that it may unpack to", source)
