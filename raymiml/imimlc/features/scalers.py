"""Scale instances before distances are taken, in ways among which the training data picks."""

from dataclasses import dataclass

import numpy as np

from raymiml.imimlc.codebook import GROUP_SIZE
from raymiml.imimlc.fisher import MIN_RANGE

SCALERS = ("standard", "half_white", "white", "root", "rank", "common")

_N_QUANTILES = 65
_MIN_VARIANCE = 0.01
_MAX_FEATURES_TO_WHITEN = 2048


@dataclass(frozen=True)
class Scaler:
    """A scaling of instances: an optional square-root or rank transform, then an affine map.

    root: square roots, then unit length, which suits counts and histograms. quantiles: (Q, D) to
    replace each value by its rank, or empty. rotation: (D, D) to whiten, or empty.
    """

    root: bool
    quantiles: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    rotation: np.ndarray

    def __call__(self, instances: np.ndarray) -> np.ndarray:
        mapped = _nonlinear_map(instances, self.root, self.quantiles)
        scaled = (mapped - self.center) / self.scale
        return np.asarray(scaled @ self.rotation if self.rotation.size else scaled)


def _nonlinear_map(instances: np.ndarray, root: bool, quantiles: np.ndarray) -> np.ndarray:
    """Apply the square-root or the rank transform, if either is asked for.

    Ranks are interpolated from below and from above, so that tied values get their middle rank.
    """
    if root:
        roots = np.sqrt(np.maximum(instances, 0))
        norms = np.linalg.norm(roots, axis=1, keepdims=True)
        return np.asarray(roots / np.where(norms > 0, norms, 1))
    if not quantiles.size:
        return instances
    levels = np.linspace(0, 1, len(quantiles))
    ranks = np.empty(instances.shape[::-1])
    for own, values, steps in zip(ranks, instances.T.copy(), quantiles.T, strict=True):
        own[:] = np.interp(values, steps, levels)
        if (steps[1:] == steps[:-1]).any():
            own[:] = (own - np.interp(-values, -steps[::-1], -levels[::-1])) / 2
    return ranks.T


def _quantiles(instances: np.ndarray) -> np.ndarray:
    """Compute each feature's quantiles among the means of runs of its sorted values.

    The plain minima or maxima would spell out an instance that is extreme in every feature.
    """
    runs = np.array_split(np.sort(instances, axis=0), max(1, len(instances) // GROUP_SIZE))
    # As offsets from the first value, so that tied values stay exactly tied.
    means = [run[0] + (run - run[0]).mean(axis=0) for run in runs]
    return np.asarray(np.quantile(means, np.linspace(0, 1, _N_QUANTILES), axis=0))


def fit_scaler(name: str, instances: np.ndarray) -> Scaler | None:
    """Fit the scaler of `SCALERS` called `name`, or return None if it does not suit the data.

    With `_MIN_VARIANCE` added, whitening stretches no direction by more than 10. "root" is not
    standardised, which would give rare words the weight of common ones. "common" gives all features
    one scale. It takes whitening's place among very many, where standardising lets the many that
    hold noise drown the few that vary.
    """
    power = {"half_white": 0.25, "white": 0.5}.get(name)
    n_features, empty = instances.shape[1], np.empty((0, 0))
    if name == "root" and (instances.min() < 0 or n_features < 2):
        return None
    if power and not 1 < n_features <= _MAX_FEATURES_TO_WHITEN:
        return None
    if name == "common" and n_features <= _MAX_FEATURES_TO_WHITEN:
        return None
    quantiles = _quantiles(instances) if name == "rank" else empty
    mapped = _nonlinear_map(instances, name == "root", quantiles)
    center = mapped.mean(axis=0)
    scale = np.where(np.ptp(mapped, axis=0) < MIN_RANGE, 1, mapped.std(axis=0))
    rotation = empty
    if power:
        scaled = (mapped - center) / scale
        variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        rotation = axes / (np.maximum(variances, 0) + _MIN_VARIANCE) ** power
    if name == "root":
        scale = np.ones(n_features)
    if name == "common":
        scale = np.full(n_features, np.sqrt(mapped.var(axis=0).mean()) or 1)
    return Scaler(name == "root", quantiles, center, scale, rotation)
