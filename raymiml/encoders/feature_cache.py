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
from raymiml.data.pictures import file_stamps
from raymiml.encoders.config import BackboneConfig
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays, checksum

log = logging.getLogger(__name__)


def cached_features(
    backbone: BackboneConfig,
    weights: Arrays,
    paths: Sequence[str],
    compute: Callable[[list[str]], np.ndarray],
) -> np.ndarray:
    """Return the pictures' (n, n_features) features, from the cache where it has them.

    `compute` gets only the pictures that are new or have changed, and its result is cached.
    """
    root = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raymiml/features"
    folder = root / checksum(backbone.to_dict() | {"version": VERSION}, weights)[:24]
    stamps = file_stamps(paths)
    cached = _read_features(folder, set(stamps))
    if missing := {s: path for s, path in zip(stamps, paths, strict=True) if s not in cached}:
        computed = compute(list(missing.values()))
        cached |= zip(missing, computed, strict=True)
        _write_features(folder, list(missing), computed)
    return np.stack([cached[stamp] for stamp in stamps])


def _read_features(folder: Location, wanted: set[str]) -> dict[str, np.ndarray]:
    """Read the cached features of the `wanted` file stamps, skipping damaged files."""
    cached: dict[str, np.ndarray] = {}
    for name in folder.names() if folder.is_dir() else ():
        try:
            file = pq.ParquetFile((folder / name).path, page_checksum_verification=True)
            stamps = file.read(["stamp"])["stamp"].to_pylist()
            if not wanted.isdisjoint(stamps):
                values = file.read(["features"])["features"].combine_chunks().flatten().to_numpy()
                rows = zip(stamps, values.reshape(len(stamps), -1), strict=True)
                cached |= {stamp: row for stamp, row in rows if stamp in wanted}
        except (pa.ArrowException, OSError, KeyError, ValueError):
            log.info("%s is damaged, so its features are computed again.", folder / name)
    return cached


def _write_features(folder: Location, stamps: list[str], features: np.ndarray) -> None:
    """Add one Parquet file to the cache. A failure to write it is only logged."""
    column = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    content = io.BytesIO()
    table = pa.table({"stamp": stamps, "features": column})
    pq.write_table(table, content, use_dictionary=False, write_page_checksum=True)
    name = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:24]
    try:
        (folder / f"{name}.parquet").write(content.getvalue())
    except (OSError, ValueError) as error:
        log.info("The features are not cached: %s", error)
