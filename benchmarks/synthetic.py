"""Long-tailed bags of known structure: each label of a bag is shown by one of its instances."""

from typing import NamedTuple

import numpy as np

from raymiml import LabeledData

_LATENT = 24


class Shape(NamedTuple):
    """n_background: instances without a label, per bag. density: the share of positive entries."""

    n_features: int
    n_labels: int
    density: float
    n_background: float


# As the IMIMLC paper's largest set: at 11,946 bags it has about 59,000 instances.
IGD = Shape(254, 94, 0.008, 4.19)
WIDE = Shape(64, 50, 0.04, 3.0)


def long_tailed(shape: Shape, n_bags: int, seed: int) -> LabeledData:
    """A label has two overlapping clusters, the same at every seed. Frequencies go by 1 / rank."""
    world, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    centres = world.normal(size=(shape.n_labels + 20, 2, _LATENT))
    mixing = world.normal(size=(_LATENT, shape.n_features)) / np.sqrt(_LATENT)
    frequency = 1 / (np.arange(shape.n_labels) + 3)
    Y = rng.random((n_bags, shape.n_labels)) < frequency * shape.density / frequency.mean()
    owners, kinds = np.nonzero(Y)
    others = np.repeat(np.arange(n_bags), 1 + rng.poisson(shape.n_background - 1, n_bags))
    owners = np.append(owners, others)
    kinds = np.append(kinds, shape.n_labels + rng.integers(20, size=len(others)))
    kinds = kinds[np.argsort(owners, kind="stable")]
    latent = centres[kinds, rng.integers(2, size=len(kinds))]
    X = (latent + 1.1 * rng.normal(size=latent.shape)) @ mixing
    for start in range(0, len(X), 10_000):
        X[start : start + 10_000] += 0.3 * rng.normal(size=X[start : start + 10_000].shape)
    return LabeledData(np.split(X, np.cumsum(np.bincount(owners))[:-1]), Y)
