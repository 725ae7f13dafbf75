"""Cache a frozen backbone's features on disk, so that runs and trials compute them once."""

import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.core.version import VERSION
from raymiml.encoders.config import BackboneConfig
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays, checksum

log = logging.getLogger(__name__)


def cached_features(
    backbone: BackboneConfig,
    weights: Arrays,
    paths: Sequence[str],
    digests: Sequence[str],
    compute: Callable[[list[str]], np.ndarray],
) -> np.ndarray:
    """Return the pictures' (n, n_features) features, from the cache where it has them.

    A picture is known by the digest of its content, since another can have the same name, size and
    time. `compute` gets only those that are new, and its result is cached.
    """
    root = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raymiml/features"
    header = backbone.to_dict() | {"version": VERSION, "keyed_by": "digest"}
    folder = root / checksum(header, weights)[:24]
    cached = _read_features(folder, set(digests))
    if missing := {d: path for d, path in zip(digests, paths, strict=True) if d not in cached}:
        computed = compute(list(missing.values()))
        cached |= zip(missing, computed, strict=True)
        _write_features(folder, list(missing), computed)
    return np.stack([cached[digest] for digest in digests])


def _read_features(folder: Location, wanted: set[str]) -> dict[str, np.ndarray]:
    """Read the cached features of the `wanted` digests, skipping damaged files."""
    cached: dict[str, np.ndarray] = {}
    for name in folder.names() if folder.is_dir() else ():
        try:
            file = pq.ParquetFile((folder / name).path, page_checksum_verification=True)
            digests = file.read(["digest"])["digest"].to_pylist()
            if not wanted.isdisjoint(digests):
                values = file.read(["features"])["features"].combine_chunks().flatten().to_numpy()
                rows = zip(digests, values.reshape(len(digests), -1), strict=True)
                cached |= {digest: row for digest, row in rows if digest in wanted}
        except (pa.ArrowException, OSError, KeyError, ValueError):
            log.info("%s is damaged, so its features are computed again.", folder / name)
    return cached


def _write_features(folder: Location, digests: list[str], features: np.ndarray) -> None:
    """Add one Parquet file to the cache. A failure to write it is only logged."""
    column = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    content = io.BytesIO()
    table = pa.table({"digest": digests, "features": column})
    pq.write_table(table, content, use_dictionary=False, write_page_checksum=True)
    name = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:24]
    try:
        (folder / f"{name}.parquet").write(content.getvalue())
    except (OSError, ValueError) as error:
        log.info("The features are not cached: %s", error)
