"""The description of an encoder that a model file stores. It imports no torch."""

from dataclasses import astuple, dataclass
from typing import Any, Self

_KEYS = ("name", "image_size", "mean", "std", "n_features")


@dataclass(frozen=True)
class BackboneConfig:
    """Names a timm network without its classifier, and says how pictures are prepared for it.

    `mean` and `std` are per colour, for values from 0 to 1. `n_features` is its output's width.
    """

    name: str
    image_size: int
    mean: list[float]
    std: list[float]
    n_features: int

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the model file's header.

        Stored models have `_KEYS`, one for each field in order, whatever the fields are called.
        """
        return dict(zip(_KEYS, astuple(self), strict=True))

    @classmethod
    def from_dict(cls, header: dict[str, Any]) -> Self:
        """Build the config from what `to_dict` returned."""
        return cls(*(header[key] for key in _KEYS))
