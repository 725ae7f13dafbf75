"""The IMIMLC paper's protocol: its five public sets, its k and d, and random 60/20/20 splits."""

from pathlib import Path

import numpy as np

from raymiml import LabeledData, read_dataset

# File name without its ending: (k, d).
SETS = {
    "scene": (3, 10),
    "reuters": (4, 21),
    "hja_birdsong": (4, 52),
    "msrc": (4, 69),
    "letter_carroll": (3, 104),
}


def load(folder: Path, name: str) -> LabeledData:
    return read_dataset(folder / f"{name}.parquet")


def random_split(data: LabeledData, seed: int) -> tuple[LabeledData, LabeledData, LabeledData]:
    """Training, validation and test bags. As in the paper, the split is not stratified."""
    order = np.random.default_rng(seed).permutation(len(data))
    train, validation, test = np.split(order, [round(0.6 * len(data)), round(0.8 * len(data))])
    return data[train], data[validation], data[test]


def fit_and_test(data: LabeledData, seed: int, share: float) -> tuple[LabeledData, LabeledData]:
    """The first `share` of the bags, and the same test bags as `random_split` gives."""
    order = np.random.default_rng(seed).permutation(len(data))
    return data[order[: round(share * len(data))]], data[order[round(0.8 * len(data)) :]]
