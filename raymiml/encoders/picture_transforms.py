"""Load picture files as uint8 tensors, plain or with the ASL recipe's augmentation."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from raymiml.data.kinds.files import load_samples
from raymiml.data.pictures import decode_picture

_RAND_AUGMENT = v2.RandAugment(fill=128, interpolation=v2.InterpolationMode.BILINEAR)
_CUTOUT_SIDE_FRACTION = 0.5


def load_pictures(
    paths: Sequence[str], size: int, seeds: Sequence[int] | None = None, n_threads: int = 1
) -> Tensor:
    """Load a batch as one (n, 3, size, size) tensor, channels-last in memory.

    Pictures are squashed and not cropped, since a label may sit at the edge. With `seeds`, one for
    each picture, they are augmented.
    """
    pictures = load_samples(paths, partial(decode_picture, size=size), n_threads)
    if seeds is not None:
        # This stays on the calling thread, since all threads share torch's generator.
        pictures = map(_augment, pictures, seeds)
    return torch.from_numpy(np.stack(list(map(np.asarray, pictures)))).permute(0, 3, 1, 2)


def _augment(picture: Image.Image, seed: int) -> Image.Image:
    """Apply Cutout and RandAugment, which depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        _apply_cutout(picture)
        return _RAND_AUGMENT(picture)


def _apply_cutout(picture: Image.Image) -> None:
    """Paint a square of a random colour at a random place, in place."""
    half = int(picture.width * _CUTOUT_SIDE_FRACTION / 2)
    x, y = torch.randint(picture.width, (2,)).tolist()
    colour = tuple(torch.randint(256, (3,)).tolist())
    picture.paste(colour, (x - half, y - half, x + half, y + half))
