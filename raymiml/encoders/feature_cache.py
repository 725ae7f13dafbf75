"""Keep encoded samples on disk, so that no command encodes a sample that another already has.

Each sample is one file, whose time is that of its last use. Any may vanish at any moment, since
other processes share the folder.
"""

import hashlib
import io
import logging
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.version import VERSION
from raymiml.encoders.base import Encoded, Encoder

log = logging.getLogger(__name__)

_LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "RAYMIML_CACHE_GB", 20
_BLOCK_BYTES = 4096
# The share of the limit that trimming leaves free. A process fills half of that between trims.
_HEADROOM = 0.1

# For each cache, the bytes that this process may add before it has to trim again.
_room: dict[tuple[Path, int], float] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raymiml").expanduser()


def cached_encodings(
    encoder: Encoder,
    by_digest: Mapping[str, Any],
    compute: Callable[[list[Any]], Iterable[Encoded]],
) -> Iterator[tuple[str, Encoded]]:
    """Yield each digest with its sample's features: first those that the cache has.

    A sample is known by the digest of its content, since another file can have the same name, size
    and time. `compute` gets only those that are new. They are stored as they come, so that a killed
    run keeps them.
    """
    root, limit, missing = cache_folder() / "features", _limit(), {}
    for digest, sample in by_digest.items():
        name = hashlib.sha256(f"{VERSION} {encoder.key} {digest}".encode()).hexdigest()[:32]
        file = root / name[:2] / f"{name[2:]}.npz"
        if limit and (entry := _read_entry(file)):
            yield digest, entry
        else:
            missing[digest] = sample, file
    computed = compute([sample for sample, _ in missing.values()]) if missing else ()
    for (digest, (_, file)), entry in zip(missing.items(), computed, strict=True):
        try:
            if limit:
                _write_entry(root, file, entry, limit)
        except OSError as error:
            log.info("The features are not cached: %s", error)
            limit = 0
        yield digest, entry


def _limit() -> int:
    given = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GIGABYTES
    with suppress(ValueError, OverflowError):
        if float(given) >= 0:
            return int(float(given) * 1e9)
    raise InputError(f'{_LIMIT_VARIABLE} is "{given}". Give a number of gigabytes, or 0.')


def _read_entry(file: Path) -> Encoded | None:
    """Read an entry, unless it is missing or fails the checksums that a zip file has."""
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            entry = Encoded(arrays["features"], arrays.get("places"))
    except (OSError, EOFError, KeyError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(file)
    return entry


def _write_entry(root: Path, file: Path, entry: Encoded, limit: int) -> None:
    arrays: Any = {key: array for key, array in entry._asdict().items() if array is not None}
    np.savez(content := io.BytesIO(), **arrays)
    size = content.tell() + _BLOCK_BYTES
    # Features say much of their samples, so only their owner may read them.
    root.mkdir(0o700, parents=True, exist_ok=True)
    if _room.get((root, limit), 0) < size:
        _room[root, limit] = _trim(root, limit, size)
    if _room[root, limit] >= size:
        _room[root, limit] -= size
        file.parent.mkdir(0o700, exist_ok=True)
        file.write_bytes(content.getbuffer())


def _trim(root: Path, limit: float, n_wanted: int) -> float:
    """Delete the entries that were used longest ago, and give the bytes that may then be added.

    The cache also leaves as much of its disk free as it takes.
    """
    entries = []
    for file in root.glob("*/*"):
        with suppress(OSError):
            status = file.lstat()
            entries.append((status.st_mtime_ns, status.st_size + _BLOCK_BYTES, str(file)))
    total = sum(size for _, size, _ in entries)
    limit = min(limit, (total + shutil.disk_usage(root).free) / 2)
    if n_wanted > limit / 2:
        return 0
    for _, size, name in sorted(entries):
        if total + n_wanted <= (1 - _HEADROOM) * limit:
            break
        with suppress(OSError):
            os.remove(name)
        total -= size
    return n_wanted + _HEADROOM / 2 * limit
