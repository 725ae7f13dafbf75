"""The description of an encoder that a model file stores. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackboneConfig:
    """A timm network without its classifier, and how pictures are prepared for it.

    mean, std: per colour, for values from 0 to 1. n_features: the width of its output.
    """

    name: str
    image_size: int
    mean: list[float]
    std: list[float]
    n_features: int
