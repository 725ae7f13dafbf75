"""Keep encoded samples on disk, so that no command encodes a sample that another already has.

Each sample is one file, whose time is that of its last use. Any may vanish at any moment, since
other processes share the folder. They keep its size in a tally: a file with a byte for each block
of the cache, to which each appends without a lock.
"""

import hashlib
import io
import logging
import math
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
from raymiml.storage.location import cache_folder

log = logging.getLogger(__name__)

_LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "RAYMIML_CACHE_GB", 20
_BLOCK_BYTES = 4096
_SHARE_AFTER_TRIMMING = 0.9


def cached_encodings(
    encoder: Encoder,
    by_digest: Mapping[str, Any],
    compute: Callable[[list[Any]], Iterable[Encoded]],
    limit: int,
) -> Iterator[tuple[str, Encoded]]:
    """Yield each digest with its sample's features: first those that the cache has.

    A sample is known by the digest of its content, since another file can have the same name, size
    and time. `compute` gets only those that are new. They are stored as they come, so that a killed
    run keeps them. The cache stays within `limit` bytes.
    """
    root, missing = cache_folder() / "features", {}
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


def cache_limit() -> int:
    """Give the bytes that the cache may take. With 0 it is not used."""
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
    n_blocks, tally = math.ceil(content.tell() / _BLOCK_BYTES), root / "tally"
    # Features say much of their samples, so only their owner may read them.
    root.mkdir(0o700, parents=True, exist_ok=True)
    n_used = tally.stat().st_size if tally.exists() else _trim(root, limit // _BLOCK_BYTES)
    # The cache also leaves as much of its disk free as it takes.
    room = n_used * _BLOCK_BYTES + shutil.disk_usage(root).free
    n_allowed = min(limit, room // 2) // _BLOCK_BYTES
    if n_blocks > n_allowed / 2:
        return
    if n_used + n_blocks > n_allowed:
        _trim(root, int(_SHARE_AFTER_TRIMMING * n_allowed) - n_blocks)
    with tally.open("ab") as stream:
        stream.write(bytes(n_blocks))
    file.parent.mkdir(0o700, exist_ok=True)
    file.write_bytes(content.getbuffer())


def _trim(root: Path, n_allowed: int) -> int:
    """Delete the entries that were used longest ago, and tally the blocks that are left."""
    entries = []
    for file in root.glob("*/*"):
        with suppress(OSError):
            status = file.lstat()
            entries.append(
                (status.st_mtime_ns, math.ceil(status.st_size / _BLOCK_BYTES), str(file))
            )
    n_used = sum(n_blocks for _, n_blocks, _ in entries)
    for _, n_blocks, name in sorted(entries):
        if n_used <= n_allowed:
            break
        with suppress(OSError):
            os.remove(name)
        n_used -= n_blocks
    with (root / "tally").open("ab") as stream:
        stream.truncate(n_used)
    return n_used
