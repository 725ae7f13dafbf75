"""Picture files as uint8 tensors, plain or with the ASL recipe's augmentation."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from raymiml.data.pictures import open_picture

_RAND_AUGMENT = v2.RandAugment(fill=128, interpolation=v2.InterpolationMode.BILINEAR)
_CUTOUT_SIDE = 0.5


def load(path: str, size: int, seed: int | None = None) -> np.ndarray:
    """(size, size, 3), squashed and not cropped, since a label may sit at the edge.

    With a seed it gets Cutout and RandAugment, which depend on that seed alone.
    """
    picture = open_picture(path, size).resize((size, size), Image.Resampling.BILINEAR)
    if seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            _cut_out(picture)
            picture = _RAND_AUGMENT(picture)
    return np.asarray(picture)


def _cut_out(picture: Image.Image) -> None:
    half = int(picture.width * _CUTOUT_SIDE / 2)
    x, y = torch.randint(picture.width, (2,)).tolist()
    picture.paste(
        tuple(torch.randint(256, (3,)).tolist()), (x - half, y - half, x + half, y + half)
    )


def as_batch(pictures: Sequence[np.ndarray]) -> Tensor:
    """(n, 3, size, size), channels-last in memory."""
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def load_batch(paths: Sequence[str], size: int) -> Tensor:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return as_batch(list(pool.map(lambda path: load(path, size), paths)))
