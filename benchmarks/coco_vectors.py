"""Frozen ResNet-18 features of MS-COCO pictures, with noise in the training labels."""

from pathlib import Path

import numpy as np

from raymiml import LabeledData, read_dataset
from raymiml.labels.noise_rates import NoiseKind, with_noise


def load(folder: Path, kind: NoiseKind, rate: float, seed: int) -> tuple[LabeledData, LabeledData]:
    """The noisy training file and the clean test file."""
    train, test = (read_dataset(folder / f"coco_{part}.parquet") for part in ("train", "test"))
    return with_noise(train, kind, rate, np.random.default_rng([seed, 1])), test
