"""Encode pictures with a backbone. For fine-tuning, load them with ASL's augmentation."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from raymiml.core import progress
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.limits import MAX_IMAGE_SIZE
from raymiml.data.kinds.base import load_samples
from raymiml.data.kinds.pictures import FULL_SIZE, decode_picture, resolve_range
from raymiml.encoders import backbones
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.names import picture_network
from raymiml.encoders.timm_networks import trying_size
from raymiml.encoders.torch_network import TorchNetwork
from raymiml.storage.prefetch import ahead

log = logging.getLogger(__name__)

_RAND_AUGMENT = v2.RandAugment(fill=128, interpolation=v2.InterpolationMode.BILINEAR)
_CUTOUT_SIDE_FRACTION = 0.5
# On a CPU, the activations of more pictures would not stay in its caches.
_PICTURES_PER_BATCH = {"cpu": 8, "cuda": 64}
_FLOPS_PER_CORE, _SECONDS_TO_DECODE = 3e10, 0.005
_MAX_GRID = 8


class PictureBatch(NamedTuple):
    """(n, 3, size, size) uint8 pixels, channels-last, and each picture's own width and height."""

    pixels: Tensor
    full_sizes: list[tuple[int, int]]


class FrozenBackbone(backbones.NormalizedBackbone):
    """Gives (n, n_features) vectors or, with a `grid`, (n, grid * grid + 1, n_features) bags.

    A cell is the mean of the patch tokens that it covers. The cells come row by row, and then the
    pooled vector. Bags are rounded to half precision, in which they are kept.
    """

    def forward(self, pictures: Tensor) -> Tensor:
        if not (grid := self._config.get("grid")):
            return super().forward(pictures).float()
        pooled, patches = self.with_patches(pictures)
        assert patches is not None
        shares = _shares_of_cells(grid, math.isqrt(patches.shape[1])).to(patches.device)
        with torch.autocast(patches.device.type, enabled=False):
            bags = torch.cat([shares @ patches.float(), pooled.float()[:, None]], dim=1)
        largest = torch.finfo(torch.float16).max
        return bags.clamp(-largest, largest).half()


def _shares_of_cells(grid: int, n_patches: int) -> Tensor:
    """Give the share of each cell that each patch covers, with `n_patches` along a side."""
    along_side = np.eye(n_patches).repeat(grid, axis=0).reshape(grid, n_patches, -1).mean(axis=1)
    return torch.tensor(np.kron(along_side, along_side), dtype=torch.float32)


class PictureEncoder(TorchNetwork, Encoder):
    """A backbone without its classifier.

    Its config is a backbone's, with `n_features`, and with the `grid` of cells if the network has
    patch tokens. Training adds `pixel_range`, which models of format 1 or 2 lack.
    """

    place_columns = ("left", "top", "right", "bottom")
    uses_all_cores = True

    @classmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        config = backbones.describe_backbone(picture_network(settings), settings["image_size"])
        check_image_size(config)
        opened = cls(config, backbones.initial_weights(config, settings["pretrained"], seed))
        module = opened.module
        with torch.no_grad(), trying_size(config["name"], config["image_size"]):
            pooled, patches = module.with_patches(backbones.blank_pictures(config, 1))
        config = config | {"n_features": pooled.shape[1]}
        if patches is not None and patches.shape[2] == pooled.shape[1]:
            side = math.isqrt(patches.shape[1])
            config |= {"grid": min(_MAX_GRID, side)} if side**2 == patches.shape[1] > 1 else {}
        return replace(opened, config=config)

    def fitted_to(self, samples: Sequence[Any], settings: dict[str, Any]) -> Self:
        if pixel_range := resolve_range(samples, settings["pixel_range"]):
            log.info("For each band, black and white are pixel_range %s.", pixel_range)
        return replace(self, config=self.config | {"pixel_range": pixel_range})

    @property
    def depends_on_samples(self) -> bool:
        return bool(self.config.get("pixel_range"))

    @classmethod
    def estimate_seconds(cls, samples: Sequence[Any], settings: dict[str, Any]) -> float:
        return len(samples) * picture_seconds(settings, n_passes=1)

    def build(self) -> FrozenBackbone:
        return FrozenBackbone(self.config)

    def load_weights(self, module: Any) -> None:
        module.load_body(self.weights)

    def check_size(self) -> None:
        check_image_size(self.config)
        if self.config.get("grid", 0) > _MAX_GRID:
            raise ValueError(f"its grid is past the limit of {_MAX_GRID}")
        super().check_size()

    def encode(self, samples: Sequence[Any]) -> list[Encoded]:
        encoded: list[Encoded] = []
        for pixels, full_sizes in picture_batches(samples, self.config, self.device):
            with self.inference():
                outputs = self.module(pixels.to(self.device)).cpu().numpy()
            if grid := self.config.get("grid"):
                encoded += map(Encoded, outputs, (_boxes(grid, *size) for size in full_sizes))
            else:
                encoded += map(Encoded, outputs[:, None])
        return encoded


def _boxes(grid: int, width: int, height: int) -> np.ndarray:
    """Give the box of each cell, and then the whole picture's, in pixels of the upright picture."""
    rows, columns = np.divmod(np.arange(grid * grid), grid)
    shares = np.column_stack([columns, rows, columns + 1, rows + 1]) / grid
    boxes = np.vstack([shares, [0, 0, 1, 1]]) * np.tile([width, height], 2)
    return boxes.round().astype(np.int32)


def check_image_size(config: dict[str, Any]) -> None:
    if config["image_size"] > MAX_IMAGE_SIZE:
        raise InputError(f"The encoder's image_size is past the limit of {MAX_IMAGE_SIZE}")


def picture_seconds(settings: dict[str, Any], n_passes: int) -> float:
    """Estimate one core's time to decode a picture, and for so many forward passes."""
    flops = backbones.forward_flops(picture_network(settings), settings["image_size"])
    return n_passes * flops / _FLOPS_PER_CORE + _SECONDS_TO_DECODE


def picture_batches(
    paths: Sequence[Any], config: dict[str, Any], device: torch.device
) -> Iterator[PictureBatch]:
    """Load pictures for forward passes, on all of torch's threads, and count them as progress."""
    slices = batch_slices(len(paths), _PICTURES_PER_BATCH[device.type])
    n_threads = torch.get_num_threads()
    for batch in ahead(load_pictures(paths[rows], config, None, n_threads) for rows in slices):
        yield batch
        progress.advance_within(len(batch.pixels))


def load_pictures(
    paths: Sequence[str],
    config: dict[str, Any],
    seeds: Sequence[int] | None = None,
    n_threads: int = 1,
) -> PictureBatch:
    """Load a batch by an encoder's config.

    Pictures are squashed and not cropped, since a label may sit at the edge. With `seeds`, one for
    each picture, they are augmented.
    """
    size, pixel_range = config["image_size"], config.get("pixel_range")
    decode = partial(decode_picture, size=size, pixel_range=pixel_range)
    pictures = list(load_samples(paths, decode, n_threads))
    full_sizes = [picture.info[FULL_SIZE] for picture in pictures]
    if seeds is not None:
        # This stays on the calling thread, since all threads share torch's generator.
        pictures = list(map(_augment, pictures, seeds))
    pixels = torch.from_numpy(np.stack(list(map(np.asarray, pictures))))
    return PictureBatch(pixels.permute(0, 3, 1, 2), full_sizes)


def _augment(picture: Image.Image, seed: int) -> Image.Image:
    """Apply Cutout, a square of a random colour, and RandAugment. Both depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        half = int(picture.width * _CUTOUT_SIDE_FRACTION / 2)
        x, y = torch.randint(picture.width, (2,)).tolist()
        colour = tuple(torch.randint(256, (3,)).tolist())
        picture.paste(colour, (x - half, y - half, x + half, y + half))
        return _RAND_AUGMENT(picture)
