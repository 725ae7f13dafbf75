"""Demo data, composed from the handwritten digits that come with scikit-learn.

The digits are the UCI set of Alpaydin and Kaynak (1998). They are dealt into pools, and a sample
draws from one pool only. The pool is its group, so no scan is on both sides of a split.
"""

import io
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError, did_you_mean
from raymiml.data.label_lists import NameLists, from_lists
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.table import Samples, Table, listed_samples
from raymiml.storage.location import Location
from raymiml.storage.tables import write_table

DEMO_PREFIX = "demo:"
_N_PICTURES = 1500
_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def open_demo(name: str, options: ReadOptions) -> Table:
    """Open `demo:bags`: bags of one to four scans, labelled with the digits that they hold."""
    if name != (known := f"{DEMO_PREFIX}bags"):
        raise InputError(f'There is no demo data called "{name}". {did_you_mean(name, [known])}')
    draws = _sample_scans(2000, max_digits=4, decay=0.7, n_pools=10)
    scans, digits, pools = zip(*draws, strict=True)
    names: NameLists = [[_NAMES[digit] for digit in own] for own in digits]
    bags, pixels = [own.reshape(len(own), -1) for own in scans], [f"pixel{n}" for n in range(1, 65)]
    samples = Samples(bags, pixels, groups=list(pools), instance_labels=names)
    return listed_samples(name, samples, from_lists(names, name, _NAMES), options)


def write_digit_pictures(folder: Location) -> Location:
    """Write pictures with scans in one to three corners, and return the CSV that lists them."""
    from PIL import Image

    rng = np.random.default_rng(1)
    draws = list(_sample_scans(_N_PICTURES, max_digits=3, decay=0.9, n_pools=30))
    names = [f"{number:04}.png" for number in range(1, _N_PICTURES + 1)]
    for name, (scans, _, _) in zip(names, draws, strict=True):
        corners = rng.permutation(np.concatenate([scans, np.zeros((4 - len(scans), 8, 8))]))
        pixels = corners.reshape(2, 2, 8, 8).swapaxes(1, 2).reshape(16, 16)
        content = io.BytesIO()
        Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).save(content, "PNG")
        (folder / name).write(content.getvalue())
    labels = [[_NAMES[digit] for digit in sorted(set(digits))] for _, digits, _ in draws]
    table = pa.table({"path": names, "labels": labels, "group": [pool for _, _, pool in draws]})
    write_table(label_file := folder / "labels.csv", table)
    return label_file


def _sample_scans(
    n_samples: int, max_digits: int, decay: float, n_pools: int
) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Yield each sample's (n_scans, 8, 8) scans, their digits and their pool.

    Each digit is `decay` times as common as the one before.
    """
    from sklearn.datasets import load_digits

    bundled = load_digits()
    rng = np.random.default_rng(0)
    pools = [
        np.array_split(rng.permutation(np.flatnonzero(bundled.target == digit)), n_pools)
        for digit in range(10)
    ]
    frequency = decay ** np.arange(10)
    for sample in range(n_samples):
        pool = sample % n_pools
        digits = rng.choice(10, rng.integers(1, max_digits + 1), p=frequency / frequency.sum())
        scans = bundled.images[[rng.choice(pools[digit][pool]) for digit in digits]]
        yield scans, digits, f"pool{pool + 1}"
