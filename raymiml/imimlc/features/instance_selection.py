"""Reduce a large bag to its likeliest key instances and an even sample of the rest.

Among thousands of instances, ten with a label move no embedding, and give an instance model no
gradient to start from. So each label gets prototypes, found as in Diverse Density (Maron and
Lozano-Perez 1998): of many candidate instances, those whose best match in a bag best tells the
label's bags from the others. As in EM-DD (Zhang and Goldman 2001), each then moves to the mean of
its matches.

A match is a score that is linear in a whitened instance x and in |x|^2. A candidate c is tried both
as a direction, x.c, which has less noise among many features, and as a point, x.c - |x|^2 / 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raymiml.core.executor import Executor, batch_slices, thread_limit
from raymiml.data.passes import map_samples, map_to_rows, sample_instances, sizes_of, take
from raymiml.imimlc import sampling
from raymiml.imimlc.codebook import GROUP_SIZE, round_to_standard_error
from raymiml.imimlc.features.scalers import Scaler, fit_scaler
from raymiml.imimlc.ragged import Bags

MAX_BAG_SIZE = 256
_N_KEY_INSTANCES, _MIN_SAMPLED = 96, 128
_N_BAGS, _N_CANDIDATES, _N_WHITENING_INSTANCES = 512, 2000, 20_000
_PROTOTYPES_PER_LABEL = 2
# A prototype accounts for a bag whose match is better than that of this share of the negatives.
_MATCH_QUANTILE = 0.9
_INSTANCES_PER_BATCH = 1024


@dataclass(frozen=True)
class InstanceSelector:
    """Keeps the instances that best match each of its (P, D + 1) prototypes, and some others."""

    scaler: Scaler
    prototypes: np.ndarray
    n_kept: int

    def reduce(self, bag: np.ndarray) -> np.ndarray:
        """Keep `n_kept` instances, which do not depend on the order of the bag's.

        The others than the best matches lie at even ranks along the data's first principal axis.
        """
        if len(bag) <= self.n_kept:
            return bag
        n_each = max(1, _N_KEY_INSTANCES // len(self.prototypes))
        rows, positions = _best_matches(self.scaler, self.prototypes, bag, n_each)
        is_kept = np.zeros(len(bag), dtype=bool)
        is_kept[rows] = True
        order = np.argsort(positions, kind="stable")
        rest, n_more = order[~is_kept[order]], self.n_kept - int(is_kept.sum())
        is_kept[rest[((np.arange(n_more) + 0.5) * len(rest) / n_more).astype(int)]] = True
        return np.asarray(bag[order[is_kept[order]]])


def n_kept(n_labels: int) -> int:
    """Give the size to which bags are reduced. With many labels it is above `MAX_BAG_SIZE`."""
    n_modelled = min(n_labels, sampling.MAX_MODELLED_LABELS)
    return max(MAX_BAG_SIZE, _PROTOTYPES_PER_LABEL * n_modelled + 1 + _MIN_SAMPLED)


def reduce_bags(selectors: list[InstanceSelector], bags: Bags, folds: np.ndarray) -> Bags:
    """Reduce training bags by the result of `fit_selectors`, each without its own fold."""
    if not selectors:
        return bags
    return [selectors[fold].reduce(bag) for bag, fold in zip(bags, folds, strict=True)]


def load_reduced(
    selectors: list[InstanceSelector], bags: Bags, folds: np.ndarray, executor: Executor
) -> list[np.ndarray]:
    """Bring training bags into memory, reduced where they are loaded."""
    if isinstance(bags, list) and not selectors:
        return bags
    by_row: dict[int, np.ndarray] = {}
    for rows, own in map_samples("Loading bags", reduce_bags, selectors, bags, executor, folds):
        # Copies, since a view would keep its whole shard in memory.
        by_row.update(zip(rows.tolist(), map(np.array, own), strict=True))
    return [by_row[row] for row in range(len(bags))]


def _whitened(scaler: Scaler, instances: np.ndarray) -> np.ndarray:
    """Scale instances, and append their squared norms: (N, D + 1) float32."""
    scaled = scaler(instances)
    return np.column_stack([scaled, np.einsum("nd,nd->n", scaled, scaled)]).astype(np.float32)


def _batches(scaler: Scaler, bag: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for rows in batch_slices(len(bag), _INSTANCES_PER_BATCH):
        yield rows.start, _whitened(scaler, bag[rows])


def _best_matches(
    scaler: Scaler, prototypes: np.ndarray, bag: np.ndarray, n_each: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give the (P, n_each) rows that match best, and each instance's last whitened coordinate."""
    best, rows = np.empty((len(prototypes), 0), np.float32), np.empty((len(prototypes), 0), int)
    positions = []
    for start, X in _batches(scaler, bag):
        best = np.hstack([best, prototypes @ X.T])
        rows = np.hstack([rows, np.broadcast_to(start + np.arange(len(X)), (len(best), len(X)))])
        top = np.argpartition(-best, min(n_each, best.shape[1]) - 1, axis=1)[:, :n_each]
        best, rows = np.take_along_axis(best, top, 1), np.take_along_axis(rows, top, 1)
        positions.append(X[:, -2].copy())
    return rows, np.concatenate(positions)


def _outlier_prototype(scaler: Scaler) -> np.ndarray:
    """Give the prototype whose score is |x|^2, the Mahalanobis distance from the centre."""
    return np.eye(1, len(scaler.center) + 1, len(scaler.center), dtype=np.float32)


def _draw_candidates(shared: tuple[Scaler, int], bags: Bags, seeds: np.ndarray) -> np.ndarray:
    """Take each bag's most outlying instances, and as many at random: (n, 2 * n_each, D)."""
    scaler, n_each = shared
    drawn = []
    for bag, seed in zip(bags, seeds, strict=True):
        outlying = _best_matches(scaler, _outlier_prototype(scaler), bag, n_each)[0][0]
        random = np.random.default_rng(seed).integers(len(bag), size=n_each)
        drawn.append(_whitened(scaler, bag[np.append(np.resize(outlying, n_each), random)])[:, :-1])
    return np.array(drawn)


def _match_candidates(shared: tuple[Scaler, np.ndarray], bags: Bags) -> np.ndarray:
    """Score each bag's best match to C candidates as directions, and then as points: (n, 2C)."""
    scaler, candidates = shared
    best = np.full((len(bags), 2, len(candidates)), -np.inf, dtype=np.float32)
    for bag, own in zip(bags, best, strict=True):
        for _, X in _batches(scaler, bag):
            scores = X[:, :-1] @ candidates.T
            np.maximum(own[0], scores.max(axis=0), out=own[0])
            scores -= X[:, -1:] / 2
            np.maximum(own[1], scores.max(axis=0), out=own[1])
    return best.reshape(len(bags), -1)


def _choose_candidates(
    matches: np.ndarray, owners: np.ndarray, Y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the columns of `matches` that become prototypes, and mark the bags that each fits.

    `owners` has each column's own bag, which must have the label and whose match proves nothing.
    A label's second prototype is mostly judged on the bags that its first does not account for.
    Each fits at least `GROUP_SIZE` bags, so that the mean of its matches is no single instance.
    """
    is_used = ~np.isnan(Y).all(axis=1)
    ranks = np.zeros(matches.shape, dtype=np.float32)
    ranks[is_used] = matches[is_used].argsort(axis=0).argsort(axis=0) / max(1, is_used.sum())
    ranks[owners, np.arange(len(owners))] = 0.5
    chosen, members = [], []
    for present, absent in zip((Y == 1).T, (Y == 0).T, strict=True):
        weights, is_eligible = present.astype(np.float32), present[owners]
        of_absent = absent.astype(np.float32) @ ranks / max(1, absent.sum())
        for _ in range(_PROTOTYPES_PER_LABEL):
            gains = weights @ ranks - weights.sum() * of_absent
            column = int(np.where(is_eligible, gains, -np.inf).argmax())
            own = matches[:, column]
            limit = np.quantile(own[absent], _MATCH_QUANTILE) if absent.any() else -np.inf
            fits = present & ((own > limit) | (np.arange(len(Y)) == owners[column]))
            weights[fits] /= 10
            fits[np.lexsort((own, is_used, fits))[-GROUP_SIZE:]] = True
            is_eligible[column] = False
            chosen.append(column)
            members.append(fits)
    return np.array(chosen), np.array(members).T


def _sum_matches(shared: tuple[Scaler, np.ndarray], bags: Bags, members: np.ndarray) -> np.ndarray:
    """Sum each prototype's best matches in the bags that it fits: (P, D)."""
    scaler, prototypes = shared
    sums = np.zeros((len(prototypes), prototypes.shape[1] - 1))
    for bag, own in zip(bags, members, strict=True):
        if own.any():
            sums[own] += scaler(bag[_best_matches(scaler, prototypes[own], bag, 1)[0][:, 0]])
    return sums


def fit_selectors(
    bags: Bags, Y: np.ndarray, folds: np.ndarray, seed: int, executor: Executor
) -> list[InstanceSelector]:
    """Fit a selector without each fold, and last one on all bags. Small bags need none.

    A bag that had helped to choose its own instances would flatter every score that follows.
    """
    size = n_kept(Y.shape[1])
    if sizes_of(bags).max() <= size:
        return []
    rng = np.random.default_rng([seed, 2])
    rows = np.sort(sampling.shuffle_rare_first(Y, rng)[:_N_BAGS])
    n_folds, is_modelled = folds.max() + 1, sampling.commonest_labels(Y)
    bags, Y, folds = take(bags, rows), Y[rows][:, is_modelled], folds[rows]
    sample = sample_instances(bags, _N_WHITENING_INSTANCES, seed, executor).astype(np.float64)
    with thread_limit(1):
        scaler = fit_scaler("white", sample) or fit_scaler("standard", sample)
    assert scaler

    sources = np.flatnonzero((Y == 1).any(axis=1) | ~(Y == 1).any())
    n_each, labelled = -(-_N_CANDIDATES // (2 * len(sources))), take(bags, sources)
    seeds = rng.integers(2**31, size=len(sources))
    drawn = map_to_rows("Candidates", _draw_candidates, (scaler, n_each), labelled, executor, seeds)
    candidates, owners = np.concatenate(drawn), np.tile(np.repeat(sources, drawn.shape[1]), 2)
    matches = map_to_rows("Matches", _match_candidates, (scaler, candidates), bags, executor)

    marks = [*(np.where((folds == fold)[:, None], np.nan, Y) for fold in range(n_folds)), Y]
    with thread_limit(1):
        chosen = [_choose_candidates(matches, owners, y) for y in marks]
    columns, fits = map(np.hstack, zip(*chosen, strict=True))
    is_point, numbers = np.divmod(columns, len(candidates))
    prototypes = np.column_stack([candidates[numbers], -is_point / 2]).astype(np.float32)
    sums = map_samples("Prototypes", _sum_matches, (scaler, prototypes), bags, executor, fits)
    counts = fits.sum(axis=0)[:, None]
    means = sum(own for _, own in sums) / counts
    prototypes[:, :-1] = round_to_standard_error(means, 1 / np.sqrt(counts))
    return [
        InstanceSelector(scaler, np.vstack([own, _outlier_prototype(scaler)]), size)
        for own in np.split(prototypes, len(marks))
    ]
