"""Encode pictures with a timm backbone. For fine-tuning, load them with ASL's augmentation."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from raymiml.core.executor import batch_slices
from raymiml.core.limits import MAX_IMAGE_SIZE
from raymiml.data.kinds.files import load_samples
from raymiml.data.kinds.pictures import decode_picture, resolve_range
from raymiml.encoders import backbones
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.torch_network import TorchNetwork, state_arrays

log = logging.getLogger(__name__)

_RAND_AUGMENT = v2.RandAugment(fill=128, interpolation=v2.InterpolationMode.BILINEAR)
_CUTOUT_SIDE_FRACTION = 0.5
_PICTURES_PER_BATCH = 32
_FLOPS_PER_CORE, _SECONDS_TO_DECODE = 3e10, 0.005


class PictureEncoder(TorchNetwork, Encoder):
    """A timm network without its classifier.

    Its config has `name`, `image_size`, `n_features`, and the `mean` and `std` of each colour, for
    values from 0 to 1. Training adds `pixel_range`, which models of format 1 or 2 lack.
    """

    task_size, uses_all_cores = 256, True

    @classmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        name, size = settings["backbone"], settings["image_size"]
        body = backbones.initial_backbone(name, size, settings["pretrained"], seed)
        try:
            with torch.no_grad():
                n_features = body.eval()(torch.zeros(1, 3, size, size)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise backbones.image_size_error(name, size, error) from error
        colours = {key: list(body.pretrained_cfg[key]) for key in ("mean", "std")}
        config = {"name": name, "image_size": size, **colours, "n_features": n_features}
        return cls(config, state_arrays(body))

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

    def build(self) -> backbones.NormalizedBackbone:
        return backbones.NormalizedBackbone(self.config)

    def load_weights(self, module: Any) -> None:
        super().load_weights(module.body)

    def check_size(self) -> None:
        check_image_size(self.config)
        super().check_size()

    @torch.no_grad()
    def encode(self, samples: Sequence[Any]) -> list[Encoded]:
        batches = picture_batches(samples, self.config)
        outputs = (self.module(batch.to(self.device)).cpu().numpy() for batch in batches)
        return [Encoded(vector[None]) for vectors in outputs for vector in vectors]


def check_image_size(config: dict[str, Any]) -> None:
    if config["image_size"] > MAX_IMAGE_SIZE:
        raise ValueError(f"its image_size is past the limit of {MAX_IMAGE_SIZE}")


def picture_seconds(settings: dict[str, Any], n_passes: int) -> float:
    """Estimate one core's time to decode a picture, and for so many forward passes."""
    flops = backbones.forward_flops(settings["backbone"], settings["image_size"])
    return n_passes * flops / _FLOPS_PER_CORE + _SECONDS_TO_DECODE


def picture_batches(paths: Sequence[Any], config: dict[str, Any]) -> Iterator[Tensor]:
    """Load pictures for a forward pass, decoding them on all of torch's threads."""
    for rows in batch_slices(len(paths), _PICTURES_PER_BATCH):
        yield load_pictures(paths[rows], config, n_threads=torch.get_num_threads())


def load_pictures(
    paths: Sequence[str],
    config: dict[str, Any],
    seeds: Sequence[int] | None = None,
    n_threads: int = 1,
) -> Tensor:
    """Load a batch as one (n, 3, size, size) tensor, channels-last, by an encoder's config.

    Pictures are squashed and not cropped, since a label may sit at the edge. With `seeds`, one for
    each picture, they are augmented.
    """
    size, pixel_range = config["image_size"], config.get("pixel_range")
    decode = partial(decode_picture, size=size, pixel_range=pixel_range)
    pictures = load_samples(paths, decode, n_threads)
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
