"""Make labels wrong on purpose, to measure how a method copes."""

from dataclasses import replace
from typing import Literal

import numpy as np

from raymiml.data.dataset import LabeledData

NoiseKind = Literal["weak", "missing", "wrong"]


def noisy_labels(
    Y: np.ndarray, kind: NoiseKind, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Corrupt each present label with probability `rate`. Unchecked entries are left alone.

    weak: it turns on an absent label of its sample, as in the Co-ASL paper. missing: it is turned
    off. wrong: both. A sample that runs out of absent labels gains no more.
    """
    selected = (Y == 1) & (rng.random(Y.shape) < rate)
    noisy = Y.copy()
    if kind != "weak":
        noisy[selected] = 0
    if kind != "missing":
        rank = np.where(Y == 0, rng.random(Y.shape), np.inf).argsort(axis=1).argsort(axis=1)
        noisy[(Y == 0) & (rank < selected.sum(axis=1, keepdims=True))] = 1
    return noisy


def with_noise(
    data: LabeledData, kind: NoiseKind, rate: float, rng: np.random.Generator
) -> LabeledData:
    """Copy `data` with noisy labels, and keep the clean ones in its origin."""
    origin = replace(data.origin, clean_Y=data.Y)
    return replace(data, Y=noisy_labels(data.Y, kind, rate, rng), origin=origin)
