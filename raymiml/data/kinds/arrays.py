"""Bags and vectors, which methods learn from as they are: in memory, or as `StoredSamples`."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data import checks
from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.stored_samples import StoredSamples


class Bags(SampleKind):
    """A list of (instances, features) arrays, all with the same features."""

    name, noun, default_method, has_instances = "bags", "bag", "imimlc", True
    hints: ClassVar = {"vectors": "Put a single bag in a list."}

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

    def matrices(self, X: Any) -> list[np.ndarray]:
        return X

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.array([len(bag) for bag in X])


class Vectors(SampleKind):
    """One (samples, features) array."""

    name, noun = "vectors", "vector"

    def check(self, X: Any, ids: list[str]) -> np.ndarray:
        if isinstance(X, list):
            X = checks.as_float_samples(X, ids)
            if any(row.ndim == 0 for row in X):
                raise InputError(f"X holds single values. Reshape your data. {checks.SAMPLE_FORMS}")
            checks.require_same_width(X, ids, "sample")
            X = np.stack(X)
        vectors = checks.as_floats(X, "X")
        if vectors.shape[1] == 0:
            raise InputError("the samples have no features.")
        return vectors

    def matrices(self, X: Any) -> list[np.ndarray]:
        return [X]

    def as_bags(self, X: Any) -> np.ndarray:
        return X[:, None]


class _StoredFeatures(SampleKind):
    """Samples that their reader has checked, and of which it has kept the sizes and hashes."""

    def check(self, X: Any, ids: list[str]) -> StoredSamples | None:
        return X if isinstance(X, StoredSamples) and X.has_instances == self.has_instances else None

    def n_features(self, X: Any) -> int:
        return int(X.n_features)

    def as_bags(self, X: Any) -> Any:
        return replace(X, has_instances=True)

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.asarray(X.sizes)

    def fingerprint(self, X: Any) -> str:
        """Digest the samples' hashes, so that the files can move."""
        return digest([np.ascontiguousarray(X.entries["key"]).view("<u4")], None)

    def files(self, X: Any) -> list[str]:
        return list(X.files)


class StoredBags(_StoredFeatures):
    name, noun, default_method, has_instances = "bags", "bag", "imimlc", True


class StoredVectors(_StoredFeatures):
    name, noun = "vectors", "vector"


def array_kind(X: Any) -> SampleKind:
    """Tell bags from vectors by their form alone, without a look at their numbers."""
    if isinstance(X, StoredSamples):
        return StoredBags() if X.has_instances else StoredVectors()
    return Vectors() if isinstance(X, np.ndarray) else Bags()
