"""The blend: the peers' logits, mixed with those of a network that learned by cross-entropy.

Selection helps where errors are random, and harms where they are systematic. So both are trained,
and the validation data chooses the share w in

    logits = (1 - w) * peers + w * cross-entropy

`fit_blend` has the steps in their order. It leaves running each training to its caller.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raymiml.coasl.config import EpochWeights, LabeledSamples, TrainingInputs, TrainingResult
from raymiml.coasl.inference import InferenceNetwork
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
_ROUNDING = 1e-9

# Runs a training, which has a name for its progress and its checkpoint.
Train = Callable[[TrainingInputs, str], TrainingResult]


class Member(NamedTuple):
    """A network whose logits are blended with the peers', and its share of the blend.

    held_out_weight: its share in the blend of the networks that did not see the validation data.
    """

    network: InferenceNetwork
    weight: float
    held_out_weight: float


class Blend(NamedTuple):
    """The peers, and the networks that join them. The peers have the share that those leave."""

    peers: InferenceNetwork
    others: tuple[Member, ...] = ()

    @property
    def cross_entropy_share(self) -> float:
        """Before the refit, the cross-entropy network is the only other one."""
        return sum(member.held_out_weight for member in self.others)

    @property
    def is_refitted(self) -> bool:
        return not all(member.held_out_weight for member in self.others)

    def before_refit(self) -> "Blend":
        """Give the blend of the networks that did not train on the validation data."""
        held_out = (member._replace(weight=member.held_out_weight) for member in self.others)
        return Blend(self.peers, tuple(member for member in held_out if member.weight))

    def weighted(self) -> list[tuple[float, InferenceNetwork]]:
        pairs = [(member.weight, member.network) for member in self.others]
        pairs = [(1 - sum(weight for weight, _ in pairs), self.peers), *pairs]
        return [(weight, network) for weight, network in pairs if weight > _ROUNDING]

    def scores(self, outputs: Callable[[InferenceNetwork], np.ndarray]) -> np.ndarray:
        """Blend the (n_peers, n, L) logits that `outputs` computes with each network."""
        parts = [w * outputs(net).mean(axis=0, dtype=np.float64) for w, net in self.weighted()]
        return np.sum(parts, axis=0)

    def explain(self, bags: list[np.ndarray], may_use_gpu: bool) -> list[np.ndarray]:
        """Blend the networks' scores of each bag's instances."""
        weights, networks = zip(*self.weighted(), strict=True)
        by_bag = zip(*(net.placed(may_use_gpu).explain(bags) for net in networks), strict=True)
        return [np.tensordot(weights, scores, axes=1).clip(0, 1) for scores in by_bag]


class BlendPart(NamedTuple):
    """A training that left the validation data out, with its kept epoch and share of the blend."""

    name: str
    inputs: TrainingInputs
    kept: EpochWeights
    share: float

    @property
    def network(self) -> InferenceNetwork:
        return InferenceNetwork(self.inputs.config.architecture, self.kept.weights)

    def trained_on(
        self,
        samples: LabeledSamples,
        train: Train,
        name: str,
        initial: Arrays | None,
        **changes: Any,
    ) -> InferenceNetwork:
        """Train on other samples, and keep the end of a whole cycle of the schedule."""
        config = replace(self.inputs.config, **changes)
        inputs = self.inputs._replace(
            config=config, train=samples, validation=None, initial=initial
        )
        result = train(inputs, f"{name} {self.name}")
        return InferenceNetwork(config.architecture, result.last.weights)


def fit_blend(
    peers: BlendPart, forget_rate: float, keep: str, refit: bool, train: Train
) -> tuple[Blend, list[BlendPart]]:
    """Blend trained peers with cross-entropy. Also gives the blend's parts before any refit.

    forget_rate: the share of the given labels that the peers' last epoch dropped.
    refit: the validation samples may be trained on too.
    """
    inputs, validation = _with_cross_entropy(peers.inputs), peers.inputs.validation
    assert validation
    kept = _kept_epoch(train(inputs, "Cross-entropy"), keep)
    weight = choose_weight(peers.kept.scores, kept.scores, validation.probabilities, forget_rate)
    plain = BlendPart("cross-entropy", inputs, kept, weight)
    parts = [peers._replace(share=1 - weight), *([plain] if weight else [])]

    others = [Member(plain.network, 0 if refit else weight, weight)] if weight else []
    if refit:
        everything = LabeledSamples.concatenate(inputs.train, validation)
        others += [_refitted(part, everything, forget_rate, train) for part in parts]
    return Blend(peers.network, tuple(others)), parts


def _refitted(part: BlendPart, samples: LabeledSamples, forget_rate: float, train: Train) -> Member:
    """Go on from a part's kept weights for a few epochs, and give the result that part's share."""
    config = part.inputs.config
    network = part.trained_on(
        samples,
        train,
        "Refitting",
        part.kept.weights,
        n_epochs=math.ceil(_REFIT_SHARE * config.n_epochs),
        seed=config.seed_for("refit"),
        # The peers could not estimate the noise again, on samples that they have seen.
        forget_rate=forget_rate,
        ramp_epochs=0,
    )
    return Member(network, part.share, 0)


def _with_cross_entropy(inputs: TrainingInputs) -> TrainingInputs:
    config = replace(
        inputs.config,
        architecture=replace(inputs.config.architecture, n_peers=1),
        seed=inputs.config.seed_for("cross-entropy"),
        selection="none",
        gamma_pos=0,
        gamma_neg=0,
        margin=0,
    )
    return inputs._replace(config=config)


def _kept_epoch(result: TrainingResult, keep: str) -> EpochWeights:
    """Keep the last epoch unless the best has a clear lead, since a slight one is luck."""
    maps = [record.get("map") or 0 for record in result.history]
    return result.best if keep == "best" and max(maps) > maps[-1] + _LEAD else result.last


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


def score_fold(
    parts: list[BlendPart],
    refit: bool,
    train: Train,
    may_use_gpu: bool,
    fold: int,
    is_in_fold: np.ndarray,
) -> np.ndarray:
    """Train each part of the blend without a fold of its samples, and score that fold."""
    samples, validation, scores = parts[0].inputs.train, parts[0].inputs.validation, []
    rest, held_out = (samples.take(np.flatnonzero(rows)) for rows in (~is_in_fold, is_in_fold))
    rest = LabeledSamples.concatenate(rest, validation) if refit and validation else rest
    for part in parts:
        # The cycle is shortened if the best epoch of the first training lay in its first half.
        first, name = part.inputs.config, f"Fold {fold + 1} for"
        n_epochs, seed = min(2 * part.kept.epoch, first.n_epochs), first.seed_for(f"fold {fold}")
        initial = part.inputs.initial
        network = part.trained_on(rest, train, name, initial, n_epochs=n_epochs, seed=seed)
        logits = network.placed(may_use_gpu).outputs(held_out.X)
        scores.append(part.share * logits.mean(axis=0, dtype=np.float64))
    return np.sum(scores, axis=0)
