"""The description of an encoder that a model file stores. It imports no torch."""

from dataclasses import astuple, dataclass
from typing import Any, Self

# Stored models have these keys, one for each field in order, whatever the fields are called.
_KEYS = ("name", "image_size", "mean", "std", "n_features")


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

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the model file's header."""
        return dict(zip(_KEYS, astuple(self), strict=True))

    @classmethod
    def from_dict(cls, header: dict[str, Any]) -> Self:
        """Build the config from what `to_dict` returned."""
        return cls(*(header[key] for key in _KEYS))
