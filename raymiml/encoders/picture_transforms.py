"""Load picture files as uint8 tensors, plain or with the ASL recipe's augmentation."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from raymiml.data.pictures import open_picture

_RAND_AUGMENT = v2.RandAugment(fill=128, interpolation=v2.InterpolationMode.BILINEAR)
_CUTOUT_SIDE_FRACTION = 0.5


def load_picture(path: str, size: int, seed: int | None = None) -> np.ndarray:
    """Decode a picture as a (size, size, 3) array, and augment it if there is a seed.

    It is squashed and not cropped, since a label may sit at the edge. The augmentation is Cutout
    and RandAugment, and depends on the seed alone.
    """
    picture = open_picture(path, size).resize((size, size), Image.Resampling.BILINEAR)
    if seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            _apply_cutout(picture)
            picture = _RAND_AUGMENT(picture)
    return np.asarray(picture)


def _apply_cutout(picture: Image.Image) -> None:
    """Paint a square of a random colour at a random place, in place."""
    half = int(picture.width * _CUTOUT_SIDE_FRACTION / 2)
    x, y = torch.randint(picture.width, (2,)).tolist()
    colour = tuple(torch.randint(256, (3,)).tolist())
    picture.paste(colour, (x - half, y - half, x + half, y + half))


def stack_pictures(pictures: Sequence[np.ndarray]) -> Tensor:
    """Stack pictures as one (n, 3, size, size) tensor, channels-last in memory."""
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def load_pictures(paths: Sequence[str], size: int) -> Tensor:
    """Decode pictures on several threads, without augmentation, and stack them."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return stack_pictures(list(pool.map(lambda path: load_picture(path, size), paths)))
