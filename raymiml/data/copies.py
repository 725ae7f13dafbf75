"""Recognise the copies of a sample, whatever file or form they come in.

A sample's key is a number that only its copies share. Models keep digests of these keys, so no
release may change how they are computed.
"""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from raymiml.core.executor import Executor, SerialExecutor, batch_slices
from raymiml.core.progress import run_silently
from raymiml.data import dataset
from raymiml.data.dataset import LabeledData, as_bags, as_read, bag_sizes, kind_of, loaded
from raymiml.data.passes import batch_rows, map_to_rows, sample_instances, sizes_of, stacked, take

_NUMBERS_PER_BLOCK, _N_SAMPLED_INSTANCES = 2**20, 2000
# A larger bag is never taken to equal another by chance.
_MAX_SIZE_BY_CHANCE = 8
# `find_copies` allows this share of each feature's deviation, as after a save as text. Among
# fewer features than `_MIN_FEATURES`, different samples would come that near by chance.
_ROUNDING, _MIN_FEATURES = 1e-3, 3
_FLOAT32_ROUNDING = 2e-7
_N_PROJECTIONS = 8


def with_copy_keys(
    parts: Sequence[LabeledData], digests: Mapping[str, str], executor: Executor
) -> list[LabeledData]:
    """Set `origin.copy_keys` of aligned data sets, the first of which is for training."""
    keys = [content_keys(part, digests, executor) for part in parts]
    if len(by_chance := run_silently(keys_by_chance, parts[0], keys[0], keys[1:])):
        pairs = zip(keys, parts, strict=True)
        keys = [np.where(np.isin(own, by_chance), with_ids(own, part), own) for own, part in pairs]
    return [
        replace(part, origin=replace(part.origin, copy_keys=own))
        for part, own in zip(parts, keys, strict=True)
    ]


def has_copy_among(data: LabeledData, others: Sequence[LabeledData]) -> np.ndarray:
    """Mark the samples that have a copy in `others`. All have been through `with_copy_keys`."""
    keys, theirs = data.origin.copy_keys, [other.origin.copy_keys for other in others]
    return np.asarray(np.isin(keys, np.concatenate(theirs)) & (keys != 0))


def content_keys(data: LabeledData, digests: Mapping[str, str], executor: Executor) -> np.ndarray:
    """Hash each sample's content to 64 bits. An empty sample gets 0, and is no copy of another.

    digests: those of the samples' files, if they are known already.
    """
    if kind_of(data).is_file:
        digests = digests if digests.keys() >= set(data.X) else dataset.require_loadable([data])
        return hashed(digests[reference].encode() for reference in data.X)
    if not data.n_features:
        texts = (unicodedata.normalize("NFC", " ".join(str(text).split())) for text in data.X)
        return hashed(text.encode(errors="replace") for text in texts) * (bag_sizes(data) > 0)
    X = as_read(data)
    if dataset.is_on_storage(data):
        return map_to_rows("Looking for copies", _hash_numbers, None, X, executor)
    return np.concatenate([_hash_numbers(None, take(X, rows)) for rows in batch_rows(X)])


def with_ids(keys: np.ndarray, data: LabeledData) -> np.ndarray:
    """Make keys that are equal only if the ids are too. Row numbers hold within one file."""
    file = hashlib.sha256(keys.tobytes()).digest() if dataset.has_row_numbers(data) else b""
    return keys ^ hashed(file + name.encode(errors="replace") for name in data.ids)


def hashed(contents: Iterable[bytes]) -> np.ndarray:
    """Hash each of these to 64 bits."""
    return np.frombuffer(b"".join(hashlib.sha256(own).digest()[:8] for own in contents), "<u8")


def _hash_numbers(_: None, X: Any) -> np.ndarray:
    """Hash vectors, or bags as the sum of their instances' hashes, which has no order.

    Numbers count as float32, since a copy may have been saved with that precision.
    """
    values, sizes = stacked(X), sizes_of(X)
    factors = np.frombuffer(hashlib.shake_128(b"raymiml").digest(8 * values.shape[1]), "<u8") | 1
    sums = np.zeros(len(values) + 1, np.uint64)
    for rows in batch_slices(len(values), 1 + _NUMBERS_PER_BLOCK // values.shape[1]):
        # Adding zero turns -0.0 into 0.0.
        block = values[rows].astype(np.float32) + np.float32(0)
        block[np.isnan(block)] = np.nan
        sums[1:][rows] = _scrambled(block.view(np.uint32) @ factors + 1)
    ends, sums = np.cumsum(sizes), np.cumsum(sums)
    return np.asarray(sums[ends] - sums[ends - sizes])


def _scrambled(keys: np.ndarray) -> np.ndarray:
    """Spread each bit over all others, or sums of keys would be keys of sums."""
    for _ in range(3):
        keys = (keys ^ (keys >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return keys


def keys_by_chance(data: LabeledData, keys: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
    """List the repeated keys of samples whose values are so common that a twin is to be expected.

    Equal rows of a few ticks or grades are different samples, and new data will repeat them too.

    others: the keys of further data sets.
    """
    distinct, counts = np.unique(np.concatenate([keys, *others]), return_counts=True)
    own, rows = np.unique(keys, return_index=True)
    rows = rows[np.isin(own, distinct[counts > 1]) & (own != 0)]
    if not data.n_features or not len(rows := rows[bag_sizes(data)[rows] <= _MAX_SIZE_BY_CHANCE]):
        return keys[:0]
    X, executor = as_read(data), SerialExecutor()
    common = np.sort(sample_instances(X, _N_SAMPLED_INSTANCES, 0, executor), axis=0)
    common = common.astype(np.float32)
    log_chances = map_to_rows("Copies", _log_chances, common, take(X, rows), executor)
    return np.asarray(keys[rows[log_chances + np.log(len(data)) > 0]])


def _log_chances(common: np.ndarray, X: Any) -> np.ndarray:
    """Give the log of each sample's chance, if values were drawn from these sorted columns."""
    values, sizes = stacked(X), sizes_of(X)
    total = np.zeros(len(values))
    for known, own in zip(common.T, values.T.astype(np.float32), strict=True):
        counts = np.searchsorted(known, own, "right") - np.searchsorted(known, own, "left")
        total += np.log(np.maximum(counts, 1e-9) / len(known))
    return np.asarray(np.add.reduceat(total, np.cumsum(sizes) - sizes))


def rows_by_key(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """List the rows that have each key."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return dict(rows)


def are_identical(data: LabeledData, rows: list[int]) -> bool:
    """Tell whether these rows all hold the very same sample, without loading any."""
    kind, samples = kind_of(data), (take(data.X, np.array([row])) for row in rows)
    keys = (X[0] if kind.is_file else kind.fingerprint(X) for X in samples)
    return len(rows) < 2 or len(set(keys)) == 1


def find_copies(
    samples: LabeledData, data: LabeledData, digests: Mapping[str, str] | None = None
) -> list[list[int]]:
    """List, for each sample, the rows of `data` that hold a copy of it. An empty bag has none.

    Unlike the keys, this also finds numbers that have been rounded.

    digests: those of the samples' files, if they are known already.
    """
    if (kind := kind_of(data)).encoder:
        wanted, keys = kind_of(samples).for_workers(samples.X), kind.for_workers(data.X)
        # Files that are all found by their paths need not be loaded.
        if not (kind.is_file and set(keys).issuperset(wanted)):
            wanted = content_keys(samples, digests or {}, SerialExecutor()).tolist()
            keys = content_keys(data, digests or {}, SerialExecutor()).tolist()
        by_key = rows_by_key(keys)
        return [by_key.get(key, []) if key else [] for key in wanted]
    samples, found = loaded(samples), [list[int]() for _ in samples.ids]
    for rows, piece in dataset.pieces(data):
        for own, copies in zip(found, _find_numbers(samples, loaded(piece)), strict=True):
            own += rows[copies].tolist()
    return list(map(sorted, found))


def _find_numbers(samples: LabeledData, data: LabeledData) -> list[list[int]]:
    bags, filled = as_bags(data), np.flatnonzero(dataset.is_nonempty(data))
    if not len(filled):
        return [[] for _ in samples.ids]
    values = stacked(data.X)
    share = _ROUNDING if data.n_features >= _MIN_FEATURES else 0
    largest = abs(values).max(axis=0)
    tolerance = share * values.std(axis=0, dtype=float) + _FLOAT32_ROUNDING * largest
    # The weights of a projection add up to 1, so in it two copies are at most 1 apart.
    weights = np.random.default_rng(0).normal(size=(data.n_features, _N_PROJECTIONS))
    weights /= abs(weights).sum(axis=0) * np.where(tolerance, tolerance, 1)[:, None]
    tree = KDTree([bags[row].mean(axis=0, dtype=float) @ weights for row in filled])

    def copies_of(bag: np.ndarray) -> list[int]:
        near = tree.query_ball_point(bag.mean(axis=0, dtype=float) @ weights, 1, p=np.inf)
        alike = (row for row in sorted(filled[near].tolist()) if bags[row].shape == bag.shape)
        return [row for row in alike if (abs(bags[row] - bag) <= tolerance).all()]

    return [copies_of(bag) if len(bag) else [] for bag in as_bags(samples)]
