"""The inputs and results of training, as plain data that can be sent to workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from raymiml.data.passes import join, take
from raymiml.data.targets import presence_probabilities
from raymiml.storage.model_file import Arrays

# Each of a fit's trainings has a checkpoint of its own.
CHECKPOINT_NAMES = "checkpoint*.pt"

EpochRecord = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    """The kind and the sizes of the peer networks.

    Each peer is `backbone` with a linear head or, without a backbone, an MLP. With `takes_bags`
    the MLP scores instances, and attention pools them. `backbone` is a `PictureEncoder`'s config.
    With `n_cells`, each bag is that many cells of a picture, and then its pooled vector.

    The fields' names are keys in stored models.
    """

    n_peers: int
    n_features: int
    n_labels: int
    hidden_size: int
    dropout: float
    backbone: dict[str, Any] | None = None
    takes_bags: bool = False
    n_cells: int = 0


@dataclass(frozen=True)
class CoASLConfig:
    """The settings of one training run, as `CoASL` documents them.

    Every "auto" is resolved, except that of `forget_rate`, which is estimated during training.
    """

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

    @property
    def loss_settings(self) -> tuple[float, float, float]:
        return self.gamma_pos, self.gamma_neg, self.margin

    def n_steps(self, n_samples: int) -> int:
        """Return the number of optimizer steps in the whole run."""
        return self.n_epochs * math.ceil(n_samples / self.batch_size)

    def seed_for(self, purpose: str, *indices: int) -> int:
        """Derive the seed for one purpose and, say, one epoch and rank.

        All randomness comes from here, so the epoch's number is the whole random state. The text
        of `purpose` goes into the seed, so rewording it changes what a seeded fit learns.
        """
        entropy = [self.seed, int.from_bytes(purpose.encode()), *indices]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class LabeledSamples(NamedTuple):
    """Samples with their labels, for training or validation.

    `X` is an (n_samples, n_features) array, a list of bags or of picture files, or `StoredSamples`.
    `true_Y` is `Y` from before noise was injected, if any was. `weights` and `is_trusted` are those
    of `Targets`, or None if all marks are certain and none is trusted.
    """

    X: Any
    Y: np.ndarray
    true_Y: np.ndarray | None = None
    weights: np.ndarray | None = None
    is_trusted: np.ndarray | None = None

    @property
    def probabilities(self) -> np.ndarray:
        """The probability that each entry is present, or NaN if it was not checked."""
        return presence_probabilities(self.Y, self.weights)

    def take(self, rows: np.ndarray) -> "LabeledSamples":
        """Select samples that are in memory, by their numbers."""
        optional = (None if own is None else own[rows] for own in self[2:])
        return LabeledSamples(take(self.X, rows), self.Y[rows], *optional)

    def followed_by(self, other: "LabeledSamples") -> "LabeledSamples":
        """Join two sets of samples. A field that either lacks is left out."""
        return LabeledSamples(*map(join, zip(self, other, strict=True)))


class TrainingInputs(NamedTuple):
    """All that a worker needs to train. `pretrained` holds the backbone's initial weights.

    sample: if the training samples are on storage, some instances by which to standardise them.
        Of pictures' cells, those are whole bags.
    initial: the weights of earlier peers, to start from. A NaN stays at its random value.
    """

    config: CoASLConfig
    train: LabeledSamples
    validation: LabeledSamples | None
    pretrained: Arrays | None = None
    sample: np.ndarray | None = None
    initial: Arrays | None = None


class Recipe(NamedTuple):
    """What one fit trains.

    keep: "best" or "last", the epoch whose weights are kept.
    blends, refits: whether cross-entropy joins the peers, and whether the validation samples may
        be trained on in the end.
    folds: each one's number and its mask, if the training samples are to be scored out of fold.
    """

    inputs: TrainingInputs
    keep: str = "best"
    blends: bool = False
    refits: bool = False
    folds: Sequence[tuple[int, np.ndarray]] = ()


class Update(NamedTuple):
    """A training's name, length, steps so far and records, and on rank 0 maybe a checkpoint."""

    training: str
    n_steps: int
    n_epochs: int
    step: int
    history: list[EpochRecord]
    checkpoint: bytes | None = None


class EpochWeights(NamedTuple):
    """The EMA weights after an epoch (from 1), and their (n_peers, n, L) validation logits."""

    epoch: int
    weights: Arrays
    logits: np.ndarray | None

    @property
    def scores(self) -> np.ndarray:
        """The mean of the peers' validation logits."""
        assert self.logits is not None
        return np.asarray(self.logits.mean(axis=0, dtype=np.float64))


class TrainingResult(NamedTuple):
    """The weights of the last and the best epoch, and a record of every epoch.

    `best` had the highest validation mAP. Without validation data it is `last`.
    """

    last: EpochWeights
    best: EpochWeights
    history: list[EpochRecord]
