"""Vectors: one (samples, features) array."""

from typing import Any

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data import checks
from raymiml.data.kinds.base import SampleKind


class Vectors(SampleKind):
    """Samples of one row of features each."""

    name, noun = "vectors", "vector"

    def check(self, X: Any, ids: list[str]) -> np.ndarray:
        if isinstance(X, list):
            X = checks.as_float_samples(X, ids)
            if any(row.ndim == 0 for row in X):
                raise InputError(f"X holds single values. {checks.SAMPLE_FORMS}")
            checks.require_same_width(X, ids, "sample")
            X = np.stack(X)
        vectors = checks.as_floats(X, "X")
        if vectors.shape[1] == 0:
            raise InputError("the samples have no features.")
        return vectors

    def matches(self, X: Any) -> bool:
        return isinstance(X, np.ndarray)

    def matrices(self, X: Any) -> list[np.ndarray]:
        return [X]

    def as_bags(self, X: Any) -> np.ndarray:
        return X[:, None]

    def take(self, X: Any, rows: np.ndarray) -> np.ndarray:
        return X[rows]
