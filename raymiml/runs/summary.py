"""What `raymiml inspect` says of a data set."""

from typing import Any

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.metrics import imbalance_ratio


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
