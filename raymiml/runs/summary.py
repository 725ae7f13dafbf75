"""`raymiml inspect`: summarise a data set, and warn of what would harm a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from raymiml.core.errors import counted, listing, quoted
from raymiml.core.executor import SerialExecutor
from raymiml.core.progress import run_silently
from raymiml.data.copies import content_keys, keys_by_chance, rows_by_key
from raymiml.data.dataset import LabeledData, bag_sizes, is_nonempty, is_on_storage, kind_of, loaded
from raymiml.data.outliers import N_SAMPLED_INSTANCES, OutlierCompressor
from raymiml.data.passes import map_samples, stacked
from raymiml.evaluation.metrics import imbalance_ratio

# With fewer samples of a class, the usual test part of 20% is likely to get none.
MIN_SUPPORT = 5


def summarise(data: LabeledData) -> dict[str, Any]:
    sizes = bag_sizes(data).tolist()
    summary: dict[str, Any] = {
        "kind": data.kind,
        "n_samples": len(data),
        "n_instances": sum(sizes),
        "n_features": data.n_features,
        "n_labels": 0 if data.Y is None else data.Y.shape[1],
        "n_groups": len(set(data.groups or ())),
        "feature_names": data.feature_names,
        "columns": data.origin.columns,
        "warnings": list(_find_problems(data)),
    }
    if kind_of(data).has_instances and not kind_of(data).is_file:
        median = float(np.median(sizes))
        summary["bag_sizes"] = {"min": min(sizes), "median": median, "max": max(sizes)}
    if data.Y is not None:
        present = data.Y == 1
        summary |= {
            "labels_per_sample": float(present.sum(axis=1).mean()),
            "n_samples_without_label": int((~present.any(axis=1)).sum()),
            "n_unchecked_entries": int(np.isnan(data.Y).sum()),
            "imbalance_ratio": imbalance_ratio(data.Y),
            "label_counts": dict(zip(data.label_names, present.sum(axis=0).tolist(), strict=True)),
        }
    if annotators := data.origin.annotators:
        summary |= {"n_annotators": len(annotators.names), "n_votes": int(annotators.n_votes.sum())}
    return summary


def _find_problems(data: LabeledData) -> Iterator[str]:
    kind = kind_of(data)
    if errors := (check := kind.check_loading(data.X)).errors:
        yield f"{counted(len(errors), kind.noun)} cannot be read: {listing(errors, 20)}"
    if data.n_features and is_nonempty(data).any():
        if same := _find_constant_features(data):
            yield f"{counted(len(same), 'feature')} with one value throughout: {quoted(same)}."
        yield from _describe_outliers(_loaded_sample(data))
    keys = None if errors else content_keys(data, check.digests, SerialExecutor())
    by_key = {} if keys is None else rows_by_key(keys.tolist())
    if copies := [rows for key, rows in by_key.items() if key and len(rows) > 1]:
        pairs = listing((" = ".join(data.ids[row] for row in rows[:3]) for rows in copies), 5)
        n_copies = counted(sum(len(rows) - 1 for rows in copies), f"duplicate {kind.noun}")
        by_chance = run_silently(keys_by_chance, data, keys, [])
        unless = ", unless equal by chance" if len(by_chance) else ""
        yield f"{n_copies}: {pairs}. A split keeps them on one side{unless}."
    if data.Y is not None:
        n_rarer = np.minimum((data.Y == 1).sum(axis=0), (data.Y == 0).sum(axis=0))
        if rare := [data.label_names[n] for n in np.flatnonzero(n_rarer < MIN_SUPPORT)]:
            yield (
                f"{counted(len(rare), 'label')} too rare to score, being present or absent in "
                f"fewer than {MIN_SUPPORT} samples: {quoted(rare)}."
            )


def _find_constant_features(data: LabeledData) -> list[object]:
    ranges = map_samples("Ranges", _feature_ranges, None, data.X, SerialExecutor())
    lowest, highest = np.array([own for _, own in ranges]).swapaxes(0, 1)
    names = data.feature_names or range(1, data.n_features + 1)
    return [names[n] for n in np.flatnonzero(lowest.min(axis=0) == highest.max(axis=0))]


def _feature_ranges(_: None, X: Any) -> list[np.ndarray]:
    values = stacked(X)
    return [values.min(axis=0, initial=np.inf), values.max(axis=0, initial=-np.inf)]


def _loaded_sample(data: LabeledData) -> LabeledData:
    """Give all of a data set that is in memory, and load random samples of one on storage."""
    if not is_on_storage(data):
        return data
    order = np.random.default_rng(0).permutation(np.flatnonzero(is_nonempty(data)))
    n_samples = 1 + np.searchsorted(np.cumsum(bag_sizes(data)[order]), N_SAMPLED_INSTANCES)
    return loaded(data[np.sort(order[:n_samples])])


def _describe_outliers(data: LabeledData) -> Iterator[str]:
    """Name the values that a fit would compress, and the features that it would shift."""
    fitted, values = OutlierCompressor.fit(data.X), stacked(data.X)
    names = data.feature_names or range(1, data.n_features + 1)
    sample_of = np.repeat(np.arange(len(data)), bag_sizes(data))

    def describe(feature: int) -> str:
        distances = abs(values[:, feature] - fitted.median[feature])
        row, n_more = distances.argmax(), (distances > fitted.radius[feature]).sum() - 1
        place = f'{kind_of(data).noun} "{data.ids[sample_of[row]]}"'
        more = f" (and {n_more:,} more)" if n_more else ""
        return f'"{names[feature]}" is {values[row, feature]:g} in {place}{more}'

    if len(features := np.flatnonzero(fitted.has_outliers)):
        features = features[np.argsort(fitted.radius[features] / fitted.farthest[features])]
        yield (
            f"{counted(len(features), 'feature')} with values far from all others: "
            f"{listing(map(describe, features.tolist()), 5)}. A model moves them closer. If they "
            "stand for missing values, fill them in."
        )
    if len(features := np.flatnonzero((fitted.offset != 0) & (fitted.radius > 0))):
        shifted = (
            f'"{names[n]}" is {fitted.median[n]:g} ± {fitted.radius[n]:.3g}' for n in features
        )
        yield (
            f"{counted(len(features), 'feature')} with a large offset: {listing(shifted, 5)}. A "
            "model subtracts it. A time or a serial number seldom belongs among the features."
        )
