"""What the encoders of recordings and of texts have in common. This imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from raymiml.storage.model_file import Arrays, checksum

# The estimators' settings that an encoder depends on, for each kind of sample.
SETTINGS = {"recordings": ("encoder", "pretrained", "window", "hop", "band"), "texts": ("encoder",)}
DEFAULT_BAND = (20.0, 16_000.0)


class EncodedBag(NamedTuple):
    """A sample's (n, D) float32 features, and each instance's (n, 2) start and end in it."""

    features: np.ndarray
    spans: np.ndarray


@dataclass(frozen=True, eq=False)
class BagEncoder(ABC):
    """A frozen network that turns a sample into a bag. It pickles as its config and its weights.

    config: what the model file's header holds of it. `n_features` is the width of an instance.
    device: the torch device, or None for a GPU if there is one.
    """

    config: dict[str, Any]
    weights: Arrays
    device: str | None = "cpu"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def encode(self, samples: Sequence[str]) -> list[EncodedBag]: ...

    @abstractmethod
    def check_size(self) -> None:
        """Raise a ValueError if a model file declares more than its weights account for."""

    @cached_property
    def key(self) -> str:
        """A digest of all that the features depend on."""
        return checksum(self.config, self.weights)

    def placed(self, may_use_gpu: bool) -> Self:
        """Give this encoder for the CPU or for any device. Each builds its network only once."""
        return self._on_any_device if may_use_gpu else self

    @cached_property
    def _on_any_device(self) -> Self:
        return replace(self, device=None)

    @cached_property
    def torch_device(self) -> Any:
        import torch

        return torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def encoder_class(kind: str) -> Any:
    if kind == "recordings":
        from raymiml.encoders.recording_encoder import RecordingEncoder

        return RecordingEncoder
    from raymiml.encoders.text_encoder import TextEncoder

    return TextEncoder


def open_encoder(kind: str, settings: Mapping[str, Any]) -> BagEncoder:
    """Open the encoder that an estimator's settings describe, which may download its weights."""
    encoder: BagEncoder = encoder_class(kind).open(
        **{name: settings[name] for name in SETTINGS[kind]}
    )
    return encoder
