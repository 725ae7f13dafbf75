"""Demo data, composed from the handwritten digits that come with scikit-learn.

The digits are the UCI set of Alpaydin and Kaynak (1998). They are dealt into pools, and a sample
draws from one pool only. The pool is its group, so no scan is on both sides of a split.
"""

import io
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import did_you_mean
from raymiml.data.dataset import LabeledData, Origin
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table

DEMO_PREFIX = "demo:"
_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_N_POOLS = 10


def read_demo(name: str) -> LabeledData:
    makers = {f"{DEMO_PREFIX}bags": digit_bags}
    if name not in makers:
        raise InputError(f'There is no demo data called "{name}". {did_you_mean(name, makers)}')
    return makers[name]()


def digit_bags(n_bags: int = 2000) -> LabeledData:
    """Bags of one to four scans, labelled with the digits that they hold."""
    draws = list(_draw(n_bags, most_digits=4, decay=0.7))
    return LabeledData(
        [scans.reshape(len(scans), -1) for scans, _, _ in draws],
        [np.isin(range(10), digits) for _, digits, _ in draws],
        _NAMES,
        [f"pixel{number}" for number in range(1, 65)],
        groups=[pool for _, _, pool in draws],
        instance_labels=[[_NAMES[digit] for digit in digits] for _, digits, _ in draws],
        origin=Origin(f"{DEMO_PREFIX}bags"),
    )


def write_digit_pictures(folder: Location, n_pictures: int = 1500) -> Location:
    """Pictures with one to three scans in their four corners. Returns the CSV that lists them."""
    from PIL import Image

    rng = np.random.default_rng(1)
    draws = list(_draw(n_pictures, most_digits=3, decay=0.9))
    names = [f"{number:04}.png" for number in range(1, n_pictures + 1)]
    for name, (scans, _, _) in zip(names, draws, strict=True):
        corners = rng.permutation(np.concatenate([scans, np.zeros((4 - len(scans), 8, 8))]))
        ink = corners.reshape(2, 2, 8, 8).swapaxes(1, 2).reshape(16, 16)
        content = io.BytesIO()
        Image.fromarray((255 - ink * 255 / 16).astype(np.uint8)).save(content, "PNG")
        (folder / name).write(content.getvalue())
    labels = [[_NAMES[digit] for digit in sorted(set(digits))] for _, digits, _ in draws]
    listed = folder / "labels.csv"
    write_table(listed, pa.table({"path": names, "labels": labels, "group": [d[2] for d in draws]}))
    return listed


def _draw(
    n_samples: int, most_digits: int, decay: float
) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Per sample: (n_i, 8, 8) scans, their digits and their pool. Each digit is `decay` times as
    common as the one before."""
    from sklearn.datasets import load_digits

    bundled = load_digits()
    rng = np.random.default_rng(0)
    pools = [
        np.array_split(rng.permutation(np.flatnonzero(bundled.target == digit)), _N_POOLS)
        for digit in range(10)
    ]
    frequency = decay ** np.arange(10)
    for sample in range(n_samples):
        pool = sample % _N_POOLS
        digits = rng.choice(10, rng.integers(1, most_digits + 1), p=frequency / frequency.sum())
        scans = bundled.images[[rng.choice(pools[digit][pool]) for digit in digits]]
        yield scans, digits, f"pool{pool + 1}"
