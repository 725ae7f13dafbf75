"""Ways to scale instances before distances are taken. The training data picks among them."""

from dataclasses import dataclass

import numpy as np

from raymiml.imimlc.fisher import NO_SPREAD
from raymiml.storage.model_file import Arrays

VIEWS = ("standard", "half_white", "white", "root", "rank")

_N_QUANTILES = 65
# Whitening stretches no direction by more than 10.
_MIN_VARIANCE = 0.01
_MAX_TO_WHITEN = 2048


@dataclass(frozen=True)
class View:
    """An optional bend of each value, then an affine map.

    root: square roots, then unit length, which suits counts and histograms. quantiles: (Q, D) to
    replace each value by its rank, or empty. rotation: (D, D) to whiten, or empty.
    """

    root: np.ndarray
    quantiles: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    rotation: np.ndarray

    def __call__(self, instances: np.ndarray) -> np.ndarray:
        scaled = (_bent(instances, bool(self.root), self.quantiles) - self.center) / self.scale
        return np.asarray(scaled @ self.rotation if self.rotation.size else scaled)

    def to_arrays(self) -> Arrays:
        return {
            "root": self.root,
            "quantiles": self.quantiles,
            "center": self.center,
            "scale": self.scale,
            "rotation": self.rotation,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "View":
        return cls(
            arrays["root"],
            arrays["quantiles"],
            arrays["center"],
            arrays["scale"],
            arrays["rotation"],
        )


def _bent(instances: np.ndarray, root: bool, quantiles: np.ndarray) -> np.ndarray:
    if root:
        roots = np.sqrt(np.maximum(instances, 0))
        lengths = np.linalg.norm(roots, axis=1, keepdims=True)
        return np.asarray(roots / np.where(lengths > 0, lengths, 1))
    if not quantiles.size:
        return instances
    levels = np.linspace(0, 1, len(quantiles))
    # From below and from above, so that tied values get their middle rank.
    ranks = [
        np.interp(values, steps, levels) - np.interp(-values, -steps[::-1], -levels[::-1])
        for values, steps in zip(instances.T, quantiles.T, strict=True)
    ]
    return np.column_stack(ranks) / 2


def fit_view(name: str, instances: np.ndarray) -> View | None:
    """None if the view does not suit such instances."""
    power = {"half_white": 0.25, "white": 0.5}.get(name)
    n_features, nothing = instances.shape[1], np.empty((0, 0))
    if name == "root" and (instances.min() < 0 or n_features < 2):
        return None
    if power and not 1 < n_features <= _MAX_TO_WHITEN:
        return None
    quantiles = nothing
    if name == "rank":
        quantiles = np.quantile(instances, np.linspace(0, 1, _N_QUANTILES), axis=0)
    bent = _bent(instances, name == "root", quantiles)
    center = bent.mean(axis=0)
    scale = np.where(np.ptp(bent, axis=0) < NO_SPREAD, 1, bent.std(axis=0))
    rotation = nothing
    if power:
        scaled = (bent - center) / scale
        variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        rotation = axes / (np.maximum(variances, 0) + _MIN_VARIANCE) ** power
    if name == "root":
        # Standardising would give rare words the weight of common ones.
        scale = np.ones(n_features)
    return View(np.array(name == "root"), quantiles, center, scale, rotation)
