"""Stratified splits, which give each part its share of every label, and never cut a group."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from raymiml.core.errors import InputError, counted, warn_of_data
from raymiml.core.executor import batch_slices
from raymiml.data.dataset import LabeledData, kind_of

# With few groups, the order of placing them decides the balance, so several orders are tried.
_GROUP_ATTEMPTS = 8
MAX_GREEDY_UNITS = 10_000
_ROWS_PER_BATCH = 8192
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def stratified_split(
    Y: np.ndarray,
    shares: Sequence[float],
    rng: np.random.Generator,
    groups: Sequence[str] | None = None,
) -> np.ndarray:
    """Assign each sample to a part, as an index into `shares`. None with a share stays empty.

    A unit is a group, or a sample when there are none. Units are placed one by one, those with
    rare labels first, where they add least to the chi-square distance between the counts that
    the parts have and the counts that they should have. Past `MAX_GREEDY_UNITS` they are dealt
    out by `_assign_in_turn`, which is quicker.
    """
    wanted = np.flatnonzero(np.asarray(shares) > 0)
    share = np.asarray(shares, dtype=float)[wanted] / sum(shares)
    unit_of = np.arange(len(Y)) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(unit_of)
    if len(sizes) < len(share):
        raise InputError(
            f"{counted(len(sizes), 'sample' if groups is None else 'group')} cannot fill "
            f"{len(share)} parts of a split. Give more data, or set split.validation or "
            "split.test to 0."
        )
    if len(sizes) > MAX_GREEDY_UNITS:
        return np.asarray(wanted[_assign_in_turn(Y, unit_of, sizes, share, rng)][unit_of])
    membership = sparse.csr_array((np.ones(len(Y)), (unit_of, np.arange(len(Y)))))
    counts = (membership @ sparse.csr_array(Y == 1, dtype=float)).tocsr()
    n_attempts = 1 if len(sizes) == len(Y) or len(sizes) > 2000 else _GROUP_ATTEMPTS
    attempts = [_assign_greedily(counts, sizes, share, rng) for _ in range(n_attempts)]
    part_of_unit, _ = min(attempts, key=lambda attempt: attempt[1])
    return np.asarray(wanted[part_of_unit][unit_of])


def _assign_greedily(
    counts: sparse.csr_array, sizes: np.ndarray, share: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Assign all units greedily, and measure the result's distance from perfect balance."""
    totals = np.maximum(counts.sum(axis=0), 1)
    units = [slice(*ends) for ends in zip(counts.indptr[:-1], counts.indptr[1:], strict=True)]
    # The greatest share of any one label, or of all samples, that a unit carries.
    weight = (counts / totals).max(axis=1).toarray().ravel()
    weight = np.maximum(weight, sizes / sizes.sum())
    if sizes.max() > 1:
        weight *= rng.uniform(0.5, 1.5, len(sizes))
    order = np.lexsort((rng.random(len(sizes)), -weight))

    label_counts = np.zeros((len(share), len(totals)))
    filled = np.zeros(len(share))
    room = share * sizes.sum()
    # Size counts as much as all labels together, or rare labels would overfill the largest part.
    size_weight = len(totals) / sizes.sum()
    parts = np.empty(len(sizes), dtype=int)
    for n_left, unit in zip(range(len(order), 0, -1), order, strict=True):
        labels, added = counts.indices[units[unit]], counts.data[units[unit]]
        size = sizes[unit]
        cost = (2 * label_counts[:, labels] + added) @ (added / totals[labels])
        cost = (cost + size_weight * size * (2 * filled + size)) / share
        allowed = filled == 0 if n_left <= (filled == 0).sum() else filled + size / 2 <= room
        if allowed.any():
            cost[~allowed] = np.inf
        best = np.flatnonzero(cost <= cost.min() * (1 + 1e-12))
        parts[unit] = part = best[rng.integers(len(best))]
        label_counts[part, labels] += added
        filled[part] += size
    distance = ((label_counts**2 / totals).sum(axis=1) + size_weight * filled**2) @ (1 / share)
    return parts, float(distance)


def _assign_in_turn(
    Y: np.ndarray,
    unit_of: np.ndarray,
    sizes: np.ndarray,
    share: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sort the units by their rarest label and their size, and deal them to the parts.

    The multiples of the golden ratio fall evenly between 0 and 1, in every stretch of them.
    """
    batches = batch_slices(len(Y), _ROWS_PER_BATCH)
    counts = sum((Y[rows] == 1).sum(axis=0) for rows in batches)
    rarity = (1 + np.argsort(np.argsort(-np.asarray(counts)))).astype(np.int32)
    rarest = np.zeros(len(sizes), dtype=np.int32)
    for rows in batches:
        np.maximum.at(rarest, unit_of[rows], ((Y[rows] == 1) * rarity).max(axis=1))
    order, parts = np.lexsort((rng.random(len(sizes)), sizes, rarest)), np.empty(len(sizes), int)
    points = (rng.random() + np.arange(len(sizes)) * _GOLDEN_RATIO) % 1
    parts[order] = np.searchsorted(np.cumsum(share)[:-1], points)
    return parts


def stratified_folds(
    Y: np.ndarray, n_folds: int, rng: np.random.Generator, groups: Sequence[str] | None
) -> np.ndarray:
    """Assign each sample to a fold. Fewer groups give fewer folds, and a lone sample gets -1."""
    if groups is not None and len(set(groups)) == 1 < len(Y):
        message = "All samples are in one group, so folds have to cut it, and may flatter a model."
        warn_of_data(message)
        groups = None
    n_folds = min(n_folds, len(Y) if groups is None else len(set(groups)))
    if n_folds < 2:
        return np.full(len(Y), -1)
    return stratified_split(Y, [1] * n_folds, rng, groups)


def split_groups(data: LabeledData) -> list[str] | None:
    """Name what a split must keep together, or give None if each sample stands alone.

    That is the groups, or else the samples of one id or file. Copies join theirs.
    """
    files = kind_of(data).groups(data.X)
    groups = data.groups or next((k for k in (files, data.ids) if len(set(k)) < len(k)), None)
    if (keys := data.origin.copy_keys) is None:
        return groups
    order = np.argsort(keys, kind="stable")
    is_copy = (keys[order[1:]] == keys[order[:-1]]) & (keys[order[1:]] != 0)
    if not is_copy.any():
        return groups
    names, group_of = np.unique(groups or data.ids, return_inverse=True)
    pairs = group_of[order[:-1][is_copy]], group_of[order[1:][is_copy]]
    links = sparse.coo_array((np.ones(len(pairs[0])), pairs), shape=(len(names), len(names)))
    unit_of = connected_components(links, directed=False)[1]
    first_of_unit = np.unique(unit_of, return_index=True)[1]
    return list(names[first_of_unit[unit_of]][group_of].tolist())
