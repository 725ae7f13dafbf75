"""Cache a frozen encoder's features on disk, so that runs and trials compute them once."""

import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.core.version import VERSION
from raymiml.encoders.base import Encoded, Encoder
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_ENTRIES_PER_FILE = 2048


def cached_encodings(
    encoder: Encoder,
    samples: Sequence[Any],
    digests: Sequence[str],
    compute: Callable[[list[Any]], Iterable[Encoded]],
) -> list[Encoded]:
    """Give each sample's features, from the cache where it has them.

    A sample is known by the digest of its content, since another file can have the same name, size
    and time. `compute` gets only those that are new. They are stored as they come, so that a killed
    run keeps most.
    """
    root = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raymiml/features"
    folder = root / hashlib.sha256(f"{VERSION} {encoder.key}".encode()).hexdigest()[:24]
    widths = {"features": encoder.config["n_features"]}
    widths |= {"places": len(encoder.place_columns)} if encoder.place_columns else {}
    cached = _read_entries(folder, set(digests), widths)
    missing = {d: sample for d, sample in zip(digests, samples, strict=True) if d not in cached}
    computed = zip(missing, compute(list(missing.values())) if missing else (), strict=True)
    while part := dict(islice(computed, _ENTRIES_PER_FILE)):
        _write_entries(folder, part, widths)
        cached |= part
    return [cached[digest] for digest in digests]


def _read_entries(folder: Location, wanted: set[str], widths: dict[str, int]) -> dict[str, Encoded]:
    """Read the entries of the `wanted` digests, skipping damaged files."""
    cached: dict[str, Encoded] = {}
    for name in folder.names() if folder.is_dir() else ():
        try:
            file = pq.ParquetFile((folder / name).path, page_checksum_verification=True)
            digests = file.read(["digest"])["digest"].to_pylist()
            if not wanted.isdisjoint(digests):
                table = file.read(list(widths))
                columns = [
                    [cell.values.to_numpy().reshape(-1, width).copy() for cell in table[column]]
                    for column, width in widths.items()
                ]
                entries = zip(digests, map(Encoded, *columns), strict=True)
                cached |= {digest: entry for digest, entry in entries if digest in wanted}
        except (pa.ArrowException, OSError, KeyError, ValueError):
            log.info("%s is damaged, so its features are computed again.", folder / name)
    return cached


def _write_entries(folder: Location, entries: dict[str, Encoded], widths: dict[str, int]) -> None:
    """Add one Parquet file to the cache. A failure to write it is only logged."""
    columns = {"digest": pa.array(list(entries))}
    for column in widths:
        arrays = [getattr(entry, column) for entry in entries.values()]
        offsets = np.cumsum([0, *(array.size for array in arrays)])
        columns[column] = pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays).ravel())
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, use_dictionary=False, write_page_checksum=True)
    name = hashlib.sha256(json.dumps(list(entries)).encode()).hexdigest()[:24]
    try:
        (folder / f"{name}.parquet").write(content.getvalue())
    except (OSError, ValueError) as error:
        log.info("The features are not cached: %s", error)
