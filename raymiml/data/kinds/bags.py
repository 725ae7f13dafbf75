"""Bags: a list of (instances, features) arrays."""

from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data import checks
from raymiml.data.kinds.base import SampleKind


class Bags(SampleKind):
    """Samples of any number of instances, all with the same features."""

    name, noun, default_method, has_instances = "bags", "bag", "imimlc", True

    def check(self, X: Any, ids: list[str]) -> list[np.ndarray] | None:
        if not isinstance(X, list):
            return None
        bags = checks.as_float_samples(X, ids)
        nonempty = [place for place, bag in enumerate(bags) if bag.size]
        if nonempty and all(bag.ndim < 2 for bag in bags):
            return None
        for bag, name in zip(bags, ids, strict=True):
            if bag.size and bag.ndim != 2:
                raise InputError(
                    f'bag "{name}" has the shape {bag.shape}. A bag is (instances, features), '
                    "also when it has one instance."
                )
        checks.require_same_width([bags[n] for n in nonempty], [ids[n] for n in nonempty], "bag")
        width = bags[nonempty[0]].shape[1] if nonempty else max(bag.shape[-1] for bag in bags)
        return [bag if bag.size else np.empty((0, width)) for bag in bags]

    def matches(self, X: Any) -> bool:
        return isinstance(X, list) and isinstance(X[0], np.ndarray)

    def matrices(self, X: Any) -> list[np.ndarray]:
        return X

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.array([len(bag) for bag in X])
