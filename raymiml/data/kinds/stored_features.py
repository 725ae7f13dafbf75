"""Bags and vectors that stay on storage, in shards or in a file each: a `StoredSamples`."""

from dataclasses import replace
from typing import Any

import numpy as np

from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.stored_samples import StoredSamples


class _StoredFeatures(SampleKind):
    """Samples that their reader has checked, and of which it has kept the sizes and hashes."""

    def check(self, X: Any, ids: list[str]) -> StoredSamples | None:
        return X if self.matches(X) else None

    def matches(self, X: Any) -> bool:
        return isinstance(X, StoredSamples) and X.has_instances == self.has_instances

    def n_features(self, X: Any) -> int:
        return int(X.n_features)

    def as_bags(self, X: Any) -> Any:
        return replace(X, has_instances=True)

    def take(self, X: Any, rows: np.ndarray) -> Any:
        return X[rows]

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.asarray(X.sizes)

    def fingerprint(self, X: Any) -> str:
        """Digest the samples' hashes, so that the files can move."""
        return digest([np.ascontiguousarray(X.entries["key"]).view("<u4")], None)

    def duplicate_keys(self, X: Any) -> list[int | None]:
        return [key or None for key in X.entries["key"].tolist()]

    def files(self, X: Any) -> list[str]:
        return list(X.files)


class StoredBags(_StoredFeatures):
    name, noun, default_method, has_instances = "bags", "bag", "imimlc", True


class StoredVectors(_StoredFeatures):
    name, noun = "vectors", "vector"
