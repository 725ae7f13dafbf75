"""What a training run is told, and what it gives back. Plain data that travels to workers."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from raymiml.encoders.config import BackboneConfig
from raymiml.storage.model_file import Arrays

EpochRecord = dict[str, Any]
# Stored models have these keys, one for each field in order, whatever the fields are called.
_KEYS = ("n_peers", "n_features", "n_labels", "hidden_size", "dropout", "backbone", "takes_bags")


@dataclass(frozen=True)
class Architecture:
    """Each peer is `backbone` with a linear head or, without a backbone, an MLP.

    With `takes_bags` the MLP scores instances, and attention pools them.
    """

    n_peers: int
    n_features: int
    n_labels: int
    hidden_size: int
    dropout: float
    backbone: BackboneConfig | None = None
    takes_bags: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the model file's header, the backbone's nested."""
        header = dict(zip(_KEYS, astuple(self), strict=True))
        return header | {"backbone": self.backbone and self.backbone.to_dict()}

    @classmethod
    def from_dict(cls, header: dict[str, Any]) -> Self:
        """Build the architecture from what `to_dict` returned."""
        nested = {"backbone": header["backbone"] and BackboneConfig.from_dict(header["backbone"])}
        return cls(*((header | nested)[key] for key in _KEYS))


@dataclass(frozen=True)
class CoASLConfig:
    architecture: Architecture
    seed: int
    selection: str
    forget_rate: float | Literal["auto"]
    ramp_epochs: int
    gamma_pos: float
    gamma_neg: float
    margin: float
    n_epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    ema_decay: float
    augment: bool
    mixed_precision: bool
    compile: bool
    sync_batch_norm: bool

    def n_steps(self, n_samples: int) -> int:
        return self.n_epochs * math.ceil(n_samples / self.batch_size)

    def seed_for(self, purpose: str, *place: int) -> int:
        """All randomness comes from here, so the epoch's number is the whole random state."""
        entropy = [self.seed, int.from_bytes(purpose.encode()), *place]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class LabeledSamples(NamedTuple):
    """X is an (n, D) array, or a list of bags or picture files. `true_Y`: Y before any noise."""

    X: Any
    Y: np.ndarray
    true_Y: np.ndarray | None = None


class TrainingInputs(NamedTuple):
    """Everything that a worker needs. `pretrained` holds the backbone's first weights."""

    config: CoASLConfig
    train: LabeledSamples
    validation: LabeledSamples | None
    pretrained: Arrays | None = None


class TrainingProgress(NamedTuple):
    """News from the first worker: the steps done, all epochs' records, and maybe a checkpoint."""

    step: int
    history: list[EpochRecord]
    checkpoint: bytes | None = None


ProgressCallback = Callable[[TrainingProgress], None]


class EpochWeights(NamedTuple):
    """The averaged weights after an epoch, and their (peers, n, L) validation logits."""

    epoch: int
    weights: Arrays
    logits: np.ndarray | None


class TrainingResult(NamedTuple):
    """`best` had the highest validation mAP. Without validation data it is `last`."""

    last: EpochWeights
    best: EpochWeights
    history: list[EpochRecord]
