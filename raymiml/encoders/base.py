"""`Encoder`: what turns any kind of sample into arrays. This imports no torch."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.base import SampleKind
from raymiml.storage.model_file import Arrays, checksum

_DESCRIBED = (
    *("window", "hop", "band", "sample_rate"),
    *("image_size", "pixel_range", "grid"),
    *("pooling", "prompt", "max_tokens"),
)


@dataclass(frozen=True, eq=False)
class Network:
    """A network as its config and its weights, which is all that is pickled or stored of it.

    may_use_gpu: whether it takes a GPU, if there is one wherever it has been sent.
    """

    config: Any
    weights: Arrays
    may_use_gpu: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def placed(self, may_use_gpu: bool) -> Self:
        """Give this network with that setting. What either builds, it builds only once."""
        return self if may_use_gpu == self.may_use_gpu else self._placed_otherwise

    @cached_property
    def _placed_otherwise(self) -> Self:
        return replace(self, may_use_gpu=not self.may_use_gpu)

    @property
    def gains_from_gpu(self) -> bool:
        """Whether workers with a GPU should take the place of those without."""
        return True

    def check_size(self) -> None:
        """Raise a ValueError if a model file declares more than its weights account for."""


class Encoded(NamedTuple):
    """A sample's (n_instances, n_features) features, as float32 or less. A vector has one row.

    places: where each instance lies in the sample, with a column for each of `place_columns`.
    """

    features: np.ndarray
    places: Any = None


class Encoder(Network, ABC):
    """A frozen network that turns the samples of one kind into vectors or bags.

    Its config is a dict for the model file's header, with at least `n_features`. If the kind
    `has_spans`, an instance whose features are all 0 holds nothing, and is not learned from. With
    a `grid`, a sample is a bag of cells. With a `precision`, it may compute in that type.

    place_columns: what `Encoded.places` holds, such as an instance's start and end.
    uses_all_cores: whether one process keeps the machine busy, so that a local Ray gains nothing.
    """

    place_columns: ClassVar[tuple[str, ...]] = ()
    uses_all_cores: ClassVar[bool] = False

    @classmethod
    def resolve(cls, samples: Sequence[Any], settings: dict[str, Any]) -> dict[str, Any]:
        """Fill in those of the kind's `encoder_settings` that follow from the training samples."""
        return settings

    @classmethod
    @abstractmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        """Open the encoder that resolved settings describe, which may download its weights."""

    def fitted_to(self, samples: Sequence[Any], settings: dict[str, Any]) -> Self:
        """Add to the config what is learned from the content of the training samples."""
        return self

    @property
    def depends_on_samples(self) -> bool:
        """Whether `fitted_to` could give another encoder for a part of the same samples."""
        return False

    @property
    def gains_from_gpu(self) -> bool:
        if "onnx" not in self.config:
            return True
        from raymiml.encoders.onnx_module import has_gpu_runtime

        return has_gpu_runtime()

    @abstractmethod
    def encode(self, samples: Sequence[Any]) -> list[Encoded]: ...

    def backgrounds(self) -> list[Any]:
        """List generated samples without any label, for `encode`. Training adds them."""
        return []

    @classmethod
    def estimate_seconds(cls, samples: Sequence[Any], settings: dict[str, Any]) -> float:
        """Estimate the time to encode the samples on one core."""
        return 0.0

    def require_readable(self, data: LabeledData, is_training: bool) -> None:
        """Refuse samples whose features would say nothing of their content."""

    def warn_if_unsuited(self, samples: Sequence[Any]) -> None:
        """Warn of samples that lack some of what the encoder takes in."""

    @cached_property
    def key(self) -> str:
        """A digest of all that the features depend on."""
        config = {k: v for k, v in self.config.items() if k not in ("name", "backbone")}
        return checksum({"class": type(self).__name__, "name": self._name, **config}, self.weights)

    @property
    def _name(self) -> str:
        """The network's name without its folder, which may move."""
        name = self.config.get("backbone") or self.config.get("name") or type(self).__name__
        return posixpath.basename(name.rstrip("/"))

    @cached_property
    def description(self) -> dict[str, Any]:
        """What the features depend on, as shards record it: see `data.encoding`."""
        config = self.config
        # A tokenizer's JSON may differ between the versions of its library.
        weights = {name: array for name, array in self.weights.items() if name != "tokenizer"}
        return {
            "network": self._name,
            "weights": checksum({key: config.get(key) for key in ("mean", "std")}, weights),
            **{key: config[key] for key in _DESCRIBED if key in config},
        }


def encoder_class(kind: SampleKind) -> type[Encoder]:
    """Import the encoder that a kind of sample names."""
    return resolve_name(str(kind.encoder))
