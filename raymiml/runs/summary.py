"""What `raymiml inspect` says of a data set."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from raymiml.core.messages import counted, listing, quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.pictures import find_unreadable
from raymiml.evaluation.metrics import imbalance_ratio

# With fewer samples of a class, the usual test part of 20% is likely to get none.
MIN_TO_SCORE = 5


def summarise(data: LabeledData) -> dict[str, Any]:
    sizes = [len(bag) for bag in data.X] if data.kind == "bags" else [1] * len(data)
    summary: dict[str, Any] = {
        "kind": data.kind,
        "n_samples": len(data),
        "n_instances": sum(sizes),
        "n_features": data.n_features,
        "n_labels": 0 if data.Y is None else data.Y.shape[1],
        "n_groups": len(set(data.groups or ())),
        "feature_names": data.feature_names,
        "columns": data.origin.columns,
        "warnings": list(_concerns(data)),
    }
    if data.kind == "bags":
        summary["bag_sizes"] = {
            "min": min(sizes),
            "median": float(np.median(sizes)),
            "max": max(sizes),
        }
    if data.Y is not None:
        present = data.Y == 1
        summary |= {
            "labels_per_sample": float(present.sum(axis=1).mean()),
            "n_samples_without_label": int((~present.any(axis=1)).sum()),
            "n_unchecked_entries": int(np.isnan(data.Y).sum()),
            "imbalance_ratio": imbalance_ratio(data.Y),
            "label_counts": dict(zip(data.label_names, present.sum(axis=0).tolist(), strict=True)),
        }
    return summary


def _concerns(data: LabeledData) -> Iterator[str]:
    if data.kind == "pictures":
        if faults := find_unreadable(data.X):
            yield f"{counted(len(faults), 'picture')} cannot be read: {listing(faults, 20)}"
    elif constant := _constant_features(data):
        yield f"{counted(len(constant), 'feature')} with one value throughout: {quoted(constant)}."
    if copies := _copies(data):
        pairs = listing((" = ".join(ids[:3]) for ids in copies), 5)
        n_copies = counted(sum(len(ids) - 1 for ids in copies), f"duplicate {data.kind[:-1]}")
        yield f"{n_copies}: {pairs}. On both sides of a split, they flatter a model."
    if data.Y is not None:
        n_rarer = np.minimum((data.Y == 1).sum(axis=0), (data.Y == 0).sum(axis=0))
        if rare := [data.label_names[n] for n in np.flatnonzero(n_rarer < MIN_TO_SCORE)]:
            yield (
                f"{counted(len(rare), 'label')} too rare to score, being present or absent in "
                f"fewer than {MIN_TO_SCORE} samples: {quoted(rare)}."
            )


def _constant_features(data: LabeledData) -> list[object]:
    varies = np.zeros(data.n_features, dtype=bool)
    bags = [bag for bag in (data.X if data.kind == "bags" else [data.X]) if len(bag)]
    for bag in bags:
        varies |= (bag != bags[0][0]).any(axis=0)
    names = data.feature_names or range(1, data.n_features + 1)
    return [names[column] for column in np.flatnonzero(~varies)] if bags else []


def _copies(data: LabeledData) -> list[list[str]]:
    alike = defaultdict(list)
    for name, sample in zip(data.ids, data.X, strict=True):
        if len(sample):
            key = sample if data.kind == "pictures" else hashlib.sha256(sample.tobytes()).digest()
            alike[key].append(name)
    return [ids for ids in alike.values() if len(ids) > 1]
