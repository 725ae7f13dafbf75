"""Bags and vectors, which methods learn from as they are: in memory, or as `StoredSamples`."""

from statistics import mode
from typing import Any, ClassVar

import numpy as np

from raymiml.core.errors import InputError, counted
from raymiml.data import checks
from raymiml.data.kinds.base import SampleKind, digest
from raymiml.data.passes import StoredSamples, sizes_of


def _as_floats(X: list[Any], ids: list[str]) -> list[np.ndarray]:
    return [checks.as_floats(own, f'sample "{name}"') for own, name in zip(X, ids, strict=True)]


def _require_same_width(samples: list[np.ndarray], ids: list[str], noun: str) -> None:
    """Refuse the first sample whose number of features is not the commonest one."""
    widths = [sample.shape[-1] for sample in samples]
    usual = mode(widths or [0])
    for width, name in zip(widths, ids, strict=True):
        if width != usual:
            raise InputError(
                f'{noun} "{name}" has {counted(width, "feature")}, but {noun} '
                f'"{ids[widths.index(usual)]}" has {usual}. All must have the same features.'
            )


class Bags(SampleKind):
    """A list of (instances, features) arrays, all with the same features."""

    name, noun, default_method, has_instances = "bags", "bag", "imimlc", True
    hints: ClassVar = {"vectors": "Put a single bag in a list."}

    def check(self, X: Any, ids: list[str]) -> list[np.ndarray] | None:
        if not isinstance(X, list):
            return None
        bags = _as_floats(X, ids)
        nonempty = [place for place, bag in enumerate(bags) if bag.size]
        if nonempty and all(bag.ndim < 2 for bag in bags):
            return None
        for bag, name in zip(bags, ids, strict=True):
            if bag.size and bag.ndim != 2:
                raise InputError(
                    f'bag "{name}" has the shape {bag.shape}. A bag is (instances, features), '
                    "also when it has one instance."
                )
        _require_same_width([bags[n] for n in nonempty], [ids[n] for n in nonempty], "bag")
        width = bags[nonempty[0]].shape[1] if nonempty else max(bag.shape[-1] for bag in bags)
        return [bag if bag.size else np.empty((0, width)) for bag in bags]

    def matrices(self, X: Any) -> list[np.ndarray]:
        return X

    def bag_sizes(self, X: Any) -> np.ndarray:
        return sizes_of(X)


class Vectors(SampleKind):
    """One (samples, features) array."""

    name, noun = "vectors", "vector"

    def check(self, X: Any, ids: list[str]) -> np.ndarray:
        if isinstance(X, list):
            X = _as_floats(X, ids)
            if any(row.ndim == 0 for row in X):
                raise InputError(f"X holds single values. Reshape your data. {checks.SAMPLE_FORMS}")
            _require_same_width(X, ids, "sample")
            X = np.stack(X)
        vectors = checks.as_floats(X, "X")
        if vectors.shape[1] == 0:
            raise InputError("the samples have no features.")
        return vectors

    def matrices(self, X: Any) -> list[np.ndarray]:
        return [X]


class _StoredFeatures(SampleKind):
    """Samples that their reader has checked, and of which it has kept the sizes and hashes."""

    def n_features(self, X: Any) -> int:
        return int(X.n_features)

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
