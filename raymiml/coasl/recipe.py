"""All the trainings of one fit, in their order. Every worker runs them, as one process does.

Selection helps where errors are random, and harms where they are systematic. So the peers are
blended with a network that learns by cross-entropy, and the validation data chooses the share w in

    logits = (1 - w) * peers + w * cross-entropy
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raymiml.coasl import loop
from raymiml.coasl.config import (
    CHECKPOINT_NAMES,
    EpochRecord,
    EpochWeights,
    LabeledSamples,
    Recipe,
    TrainingInputs,
    TrainingResult,
)
from raymiml.coasl.inference import Blend, InferenceNetwork, Member
from raymiml.coasl.loaders import WorkerDevice
from raymiml.evaluation.metrics import expected_map
from raymiml.storage.model_file import Arrays

log = logging.getLogger(__name__)

# The peers always keep a share, so that the gammas and the margin always have an effect.
_WEIGHTS, _MAX_WEIGHT = np.linspace(0, 1, 21).round(2), 0.95
# The mAP by which a blend with more of the peers has to lead. Noisy labels hardly show the harm
# that they do where errors are systematic. The lead falls to 0 at this share of random errors.
_LEAD, _FORGET_RATE_WITHOUT_LEAD = 0.003, 0.2
# The refit goes on for this share of the epochs.
_REFIT_SHARE = 0.1

# Runs a training, which has a name for its progress and its checkpoint.
Train = Callable[[TrainingInputs, str], TrainingResult]


class Trained(NamedTuple):
    """A fit's networks, and their scores of samples that they did not learn from.

    epoch, history: the peers' kept epoch, and the records of all theirs.
    """

    blend: Blend
    epoch: int
    history: list[EpochRecord]
    validation_scores: np.ndarray
    fold_scores: Sequence[np.ndarray]


class _Part(NamedTuple):
    """A training that left the validation data out, with its kept epoch and share of the blend."""

    name: str
    inputs: TrainingInputs
    kept: EpochWeights
    share: float = 1.0

    @property
    def network(self) -> InferenceNetwork:
        return InferenceNetwork(self.inputs.config.architecture, self.kept.weights)

    def trained_on(
        self, samples: LabeledSamples, train: Train, name: str, start: Arrays | None, **changes: Any
    ) -> InferenceNetwork:
        """Train on other samples, and keep the end of a whole cycle of the schedule."""
        config = replace(self.inputs.config, **changes)
        inputs = self.inputs._replace(config=config, train=samples, validation=None, initial=start)
        result = train(inputs, f"{name} {self.name}")
        return InferenceNetwork(config.architecture, result.last.weights)


def train_recipe(
    recipe: Recipe,
    device: WorkerDevice,
    callback: loop.Callback,
    read_checkpoint: Callable[[str], bytes | None] | None,
) -> Trained:
    """Train the peers, blend them, and score the folds.

    read_checkpoint: gives the latest with that file name, if there is one. Without it none is made.
    """

    def train(inputs: TrainingInputs, name: str) -> TrainingResult:
        saved = read_checkpoint and read_checkpoint(checkpoint_name(name))
        return loop.train(inputs, device, callback, saved, bool(read_checkpoint), name)

    result, validation = train(recipe.inputs, loop.FIRST_TRAINING), recipe.inputs.validation
    peers = _Part("the peers", recipe.inputs, getattr(result, recipe.keep))
    parts, others = [peers], []
    if validation and recipe.blends:
        plain, forget_rate = _train_cross_entropy(recipe, train), result.history[-1]["forget_rate"]
        truth = validation.probabilities
        weight = choose_weight(peers.kept.scores, plain.kept.scores, truth, forget_rate)
        if weight:
            parts = [peers._replace(share=1 - weight), plain._replace(share=weight)]
            others.append(Member(plain.network, 0 if recipe.refits else weight, weight))
        if recipe.refits:
            everything = recipe.inputs.train.followed_by(validation)
            others += [_refitted(part, everything, forget_rate, train) for part in parts]
    scores = np.sum([part.share * part.kept.scores for part in parts if validation], axis=0)
    on_gpu = device.device.type == "cuda"
    folds = [_score_fold(recipe, parts, train, on_gpu, *fold) for fold in recipe.folds]
    blend = Blend(peers.network, tuple(others))
    return Trained(blend, peers.kept.epoch, result.history, scores, folds)


def checkpoint_name(training: str) -> str:
    suffix = "" if training == loop.FIRST_TRAINING else f"-{training.lower().replace(' ', '-')}"
    return CHECKPOINT_NAMES.replace("*", suffix)


def _train_cross_entropy(recipe: Recipe, train: Train) -> _Part:
    """Train one network. It keeps its last epoch unless the best leads by more than luck would."""
    config = recipe.inputs.config
    alone, seed = replace(config.architecture, n_peers=1), config.seed_for("cross-entropy")
    config = replace(config, selection="none", gamma_pos=0, gamma_neg=0, margin=0)
    inputs = recipe.inputs._replace(config=replace(config, architecture=alone, seed=seed))
    result = train(inputs, "Cross-entropy")
    maps = [record.get("map") or 0 for record in result.history]
    keeps_best = recipe.keep == "best" and max(maps) > maps[-1] + _LEAD
    return _Part("cross-entropy", inputs, result.best if keeps_best else result.last)


def choose_weight(
    peers: np.ndarray, plain: np.ndarray, probabilities: np.ndarray, forget_rate: float
) -> float:
    """Choose the largest share of the `plain` logits whose validation mAP is near the best.

    The mAPs are uneven, so a parabola is fitted through them.
    """
    scores = [expected_map(probabilities, (1 - w) * peers + w * plain) or 0 for w in _WEIGHTS]
    weights = _WEIGHTS[_WEIGHTS <= _MAX_WEIGHT]
    smoothed = np.polyval(np.polyfit(_WEIGHTS, scores, 2), weights)
    lead = _LEAD * max(0, 1 - forget_rate / _FORGET_RATE_WITHOUT_LEAD)
    weight = float(weights[smoothed >= smoothed.max() - lead - 1e-9].max())
    log.info(
        "Validation mAP is %.1f for the peers and %.1f for plain cross-entropy. The model is "
        "%.0f%% peers and %.0f%% cross-entropy; blend=false switches this off.",
        *(100 * value for value in (scores[0], scores[-1], 1 - weight, weight)),
    )
    return weight


def _refitted(part: _Part, samples: LabeledSamples, forget_rate: float, train: Train) -> Member:
    """Go on from a part's kept weights for a few epochs, and give the result that part's share."""
    first = part.inputs.config
    cycle = {"n_epochs": math.ceil(_REFIT_SHARE * first.n_epochs), "seed": first.seed_for("refit")}
    # The peers could not estimate the noise again, on samples that they have seen.
    rates = {"forget_rate": forget_rate, "ramp_epochs": 0}
    network = part.trained_on(samples, train, "Refitting", part.kept.weights, **cycle, **rates)
    return Member(network, part.share, 0)


def _score_fold(
    recipe: Recipe, parts: list[_Part], train: Train, on_gpu: bool, fold: int, mask: np.ndarray
) -> np.ndarray:
    """Train each part of the blend without a fold of its samples, and score that fold."""
    inputs, name, scores = recipe.inputs, f"Fold {fold + 1} for", []
    rest, held_out = (inputs.train.take(np.flatnonzero(rows)) for rows in (~mask, mask))
    rest = rest.followed_by(inputs.validation) if recipe.refits and inputs.validation else rest
    for part in parts:
        # The cycle is shortened if the best epoch of the first training lay in its first half.
        first = part.inputs.config
        n_epochs, seed = min(2 * part.kept.epoch, first.n_epochs), first.seed_for(f"fold {fold}")
        network = part.trained_on(rest, train, name, inputs.initial, n_epochs=n_epochs, seed=seed)
        logits = network.placed(on_gpu).outputs(held_out.X)
        scores.append(part.share * logits.mean(axis=0, dtype=np.float64))
    return np.sum(scores, axis=0)
