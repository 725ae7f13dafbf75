"""Cache a frozen encoder's features on disk, so that runs and trials compute them once."""

import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.core.version import VERSION
from raymiml.encoders.bag_encoder import BagEncoder, EncodedBag
from raymiml.encoders.config import BackboneConfig
from raymiml.storage.location import Location
from raymiml.storage.model_file import Arrays, checksum

log = logging.getLogger(__name__)

_ENTRIES_PER_FILE = 2048
# A sample's (rows, width) array for each column of the cache.
_Entry = Sequence[np.ndarray]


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
    folder = _folder(checksum(backbone.to_dict() | {"keyed_by": "digest"}, weights))
    width = {"features": backbone.n_features}
    found = _cached(
        folder, paths, digests, width, lambda own: ([row[None]] for row in compute(own))
    )
    return np.concatenate([features for [features] in found])


def cached_bags(
    encoder: BagEncoder,
    samples: Sequence[str],
    digests: Sequence[str],
    compute: Callable[[list[str]], Iterable[EncodedBag]],
) -> list[EncodedBag]:
    """Do as `cached_features` does, for recordings or texts."""
    widths = {"features": encoder.config["n_features"], "spans": 2}
    return [
        EncodedBag(*own) for own in _cached(_folder(encoder.key), samples, digests, widths, compute)
    ]


def _folder(key: str) -> Location:
    root = Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raymiml/features"
    return root / hashlib.sha256(f"{VERSION} {key}".encode()).hexdigest()[:24]


def _cached(
    folder: Location,
    samples: Sequence[str],
    digests: Sequence[str],
    widths: dict[str, int],
    compute: Callable[[list[str]], Iterable[_Entry]],
) -> list[_Entry]:
    """Give each sample's entry. New ones are stored as they come, so a killed run keeps most."""
    cached = _read_entries(folder, set(digests), widths)
    missing = {d: sample for d, sample in zip(digests, samples, strict=True) if d not in cached}
    computed = zip(missing, compute(list(missing.values())) if missing else (), strict=True)
    while part := dict(islice(computed, _ENTRIES_PER_FILE)):
        _write_entries(folder, part, widths)
        cached |= part
    return [cached[digest] for digest in digests]


def _read_entries(folder: Location, wanted: set[str], widths: dict[str, int]) -> dict[str, _Entry]:
    """Read the entries of the `wanted` digests, skipping damaged files."""
    cached: dict[str, _Entry] = {}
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
                entries = zip(digests, zip(*columns, strict=True), strict=True)
                cached |= {digest: entry for digest, entry in entries if digest in wanted}
        except (pa.ArrowException, OSError, KeyError, ValueError):
            log.info("%s is damaged, so its features are computed again.", folder / name)
    return cached


def _write_entries(folder: Location, entries: dict[str, _Entry], widths: dict[str, int]) -> None:
    """Add one Parquet file to the cache. A failure to write it is only logged."""
    columns = {"digest": pa.array(list(entries))}
    for column, arrays in zip(widths, zip(*entries.values(), strict=True), strict=True):
        offsets = np.cumsum([0, *(array.size for array in arrays)])
        columns[column] = pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays).ravel())
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, use_dictionary=False, write_page_checksum=True)
    name = hashlib.sha256(json.dumps(list(entries)).encode()).hexdigest()[:24]
    try:
        (folder / f"{name}.parquet").write(content.getvalue())
    except (OSError, ValueError) as error:
        log.info("The features are not cached: %s", error)
