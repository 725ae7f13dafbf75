"""Find the samples of one data set in another, by their content."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from scipy.spatial import KDTree

from raymiml.data.dataset import LabeledData, as_bags, is_nonempty, is_on_storage, kind_of, loaded
from raymiml.data.passes import batch_rows, take

# Copies may differ by this share of each feature's deviation, as after a save as text. Among
# fewer features than `_MIN_FEATURES`, different samples would come that near by chance.
_ROUNDING, _MIN_FEATURES = 1e-3, 3
_FLOAT32_ROUNDING = 2e-7
_N_PROJECTIONS = 8


def rows_by_key(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """List the rows that have each key."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return dict(rows)


def are_identical(data: LabeledData, rows: list[int]) -> bool:
    """Tell whether these rows all hold the same sample."""
    kind = kind_of(data)
    return len(rows) < 2 or len(set(kind.duplicate_keys(take(data.X, np.array(rows))))) == 1


def find_copies(
    samples: LabeledData, data: LabeledData, digests: Mapping[str, str] | None = None
) -> list[list[int]]:
    """List, for each sample, the rows of `data` that hold a copy of it. An empty bag has none.

    digests: those of stored samples' contents, by reference, if they are known already.
    """
    if kind_of(data).is_file:
        return _find_files(samples, data, digests)
    if kind_of(data).encoder:
        by_text = rows_by_key(kind_of(data).duplicate_keys(data.X))
        return [
            by_text.get(key, []) if key else [] for key in kind_of(data).duplicate_keys(samples.X)
        ]
    samples = loaded(samples)
    if is_on_storage(data):
        found: list[list[int]] = [[] for _ in samples.ids]
        for rows in batch_rows(data.X):
            for own, copies in zip(found, find_copies(samples, loaded(data[rows])), strict=True):
                own += rows[copies].tolist()
        return list(map(sorted, found))
    bags, filled = as_bags(data), np.flatnonzero(is_nonempty(data))
    if not len(filled):
        return [[] for _ in samples.ids]
    values = np.concatenate(kind_of(data).matrices(data.X))
    share = _ROUNDING if data.n_features >= _MIN_FEATURES else 0
    tolerance = share * values.std(axis=0, dtype=float) + _FLOAT32_ROUNDING * abs(values).max(
        axis=0
    )
    # The weights of a projection add up to 1, so in it two copies are at most 1 apart.
    weights = np.random.default_rng(0).normal(size=(data.n_features, _N_PROJECTIONS))
    weights /= abs(weights).sum(axis=0) * np.where(tolerance, tolerance, 1)[:, None]
    tree = KDTree([bags[row].mean(axis=0, dtype=float) @ weights for row in filled])

    def copies_of(bag: np.ndarray) -> list[int]:
        near = tree.query_ball_point(bag.mean(axis=0, dtype=float) @ weights, 1, p=np.inf)
        alike = (row for row in sorted(filled[near].tolist()) if bags[row].shape == bag.shape)
        return [row for row in alike if (abs(bags[row] - bag) <= tolerance).all()]

    return [copies_of(bag) if len(bag) else [] for bag in as_bags(samples)]


def _find_files(
    samples: LabeledData, data: LabeledData, digests: Mapping[str, str] | None
) -> list[list[int]]:
    """Compare files by their paths and, unless that finds them all, by their contents."""
    kind = kind_of(data)
    wanted, keys = kind.for_workers(samples.X), kind.for_workers(data.X)
    if not set(keys).issuperset(wanted):
        known = digests or kind.check_loading([*samples.X, *data.X]).digests
        wanted = [known.get(*pair) for pair in zip(samples.X, wanted, strict=True)]
        keys = [known.get(*pair) for pair in zip(data.X, keys, strict=True)]
    rows = rows_by_key(keys)
    return [rows.get(key, []) for key in wanted]
