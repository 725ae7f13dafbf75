"""Train Co-ASL's networks: the peers, the cross-entropy network, and each again on a new set."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from raymiml.cluster import gpus
from raymiml.coasl.config import EpochWeights, LabeledSamples, TrainingInputs, TrainingResult
from raymiml.core.progress import stage
from raymiml.estimators.callbacks import CheckpointCallback
from raymiml.estimators.coasl_predictor import BlendedNetwork
from raymiml.estimators.context import FitContext
from raymiml.evaluation.metrics import expected_map

log = logging.getLogger(__name__)

# The peers always keep a share, so that the gammas and the margin always have an effect.
_WEIGHTS, _MAX_WEIGHT = np.linspace(0, 1, 21).round(2), 0.95
# The mAP by which a blend with more of the peers has to lead. Noisy labels hardly show the harm
# that they do where errors are systematic. The lead falls to 0 at this share of random errors.
_LEAD, _FORGET_RATE_WITHOUT_LEAD = 0.003, 0.2
# With no more than this share of the blend, a second training would change little.
_MAX_WEIGHT_WITHOUT_REFIT = 0.25
_REFITTED_SHARE = 2 / 3


class BlendPart(NamedTuple):
    """A training that left the validation data out, with its kept epoch and share of the blend."""

    name: str
    inputs: TrainingInputs
    kept: EpochWeights
    share: float


def train_peers(
    inputs: TrainingInputs, context: FitContext, name: str | None = None
) -> TrainingResult:
    """Run the training loop, in this process or on Ray Train, from any checkpoint there is.

    name: of a further training in the same fit. Only the first one's epochs are the fit's history.
    """
    config, resources = inputs.config, context.resources
    n_steps = config.n_steps(len(inputs.train.Y))
    with stage(name or "Training", total=n_steps, n_epochs=config.n_epochs) as training:
        callback = CheckpointCallback(training, config.n_epochs, context, name)
        checkpoint = callback.read_checkpoint()
        if resources is not None:
            from raymiml.cluster.capacity import for_backbone
            from raymiml.cluster.train import train_on_ray

            if config.architecture.backbone:
                resources = for_backbone(resources, config.batch_size)
                if not resources.gpus_per_worker and not name:
                    log.info("The backbone trains on CPUs. For GPUs set resources.gpus_per_worker.")
            return train_on_ray(
                inputs, resources, callback, checkpoint, bool(context.checkpoint_dir)
            )

        from raymiml.coasl import devices, loop

        gpus.hide_unreserved_gpus()
        own = devices.default_device(context.may_use_gpu)
        device = devices.WorkerDevice.for_single_process(own)
        training.details["device"] = device.device.type
        return loop.train(inputs, device, callback, checkpoint, context.checkpoint_dir is not None)


def train_blend(
    inputs: TrainingInputs, result: TrainingResult, keep: str, refit: bool, context: FitContext
) -> tuple[tuple[BlendedNetwork, ...], list[BlendPart]]:
    """Train a network with cross-entropy, and blend it with the peers as the validation data says.

    Returns the networks that join the peers, and the parts of the blend before any refit.

    refit: then train each of the two again on the validation samples too, if it has much of a
        share. The second training counts twice as much as the first.
    """
    from raymiml.coasl.inference import InferenceNetwork

    assert inputs.validation
    peers, plain_inputs = getattr(result, keep), _with_cross_entropy(inputs)
    plain = _kept_epoch(train_peers(plain_inputs, context, "Cross-entropy"), keep)
    forget_rate = result.history[-1]["forget_rate"]
    weight = choose_weight(peers.scores, plain.scores, inputs.validation.probabilities, forget_rate)
    parts = [BlendPart("the peers", inputs, peers, 1 - weight)]
    parts += [BlendPart("cross-entropy", plain_inputs, plain, weight)] if weight else []
    networks = []
    for name, own, kept, share in parts:
        network = partial(InferenceNetwork, own.config.architecture)
        refitted_share = (
            share * _REFITTED_SHARE if refit and share > _MAX_WEIGHT_WITHOUT_REFIT else 0
        )
        if kept is plain:
            networks.append(BlendedNetwork(network(kept.weights), share - refitted_share, share))
        if refitted_share:
            everything = LabeledSamples.concatenate(inputs.train, inputs.validation)
            again = _on_other_samples(own, kept.epoch, "refit", everything)
            last = train_peers(again, context, f"Refitting {name}").last
            networks.append(BlendedNetwork(network(last.weights), refitted_share, 0))
    return tuple(networks), parts


def score_fold(
    parts: list[BlendPart], refit: bool, context: FitContext, fold: int, is_in_fold: np.ndarray
) -> np.ndarray:
    """Train each part of the blend without a fold of its samples, and score that fold.

    refit: the validation samples may be trained on too.
    """
    from raymiml.coasl.inference import InferenceNetwork

    samples, validation, scores = parts[0].inputs.train, parts[0].inputs.validation, []
    rest, held_out = (samples.take(np.flatnonzero(rows)) for rows in (~is_in_fold, is_in_fold))
    rest = LabeledSamples.concatenate(rest, validation) if refit and validation else rest
    for name, inputs, kept, share in parts:
        again = _on_other_samples(inputs, kept.epoch, f"fold {fold}", rest)
        last = train_peers(again, context, f"Fold {fold + 1} for {name}").last
        network = InferenceNetwork(inputs.config.architecture, last.weights, context.may_use_gpu)
        scores.append(share * network.outputs(held_out.X).mean(axis=0, dtype=np.float64))
    return np.sum(scores, axis=0)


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


def _kept_epoch(result: TrainingResult, keep: str) -> EpochWeights:
    """Keep the last epoch unless the best has a clear lead, since a slight one is luck."""
    maps = [record.get("map") or 0 for record in result.history]
    return result.best if keep == "best" and max(maps) > maps[-1] + _LEAD else result.last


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


def _on_other_samples(
    inputs: TrainingInputs, kept_epoch: int, purpose: str, train: LabeledSamples
) -> TrainingInputs:
    """Give the inputs of another training, which keeps the end of a whole cycle of the schedule.

    That is shortened if `kept_epoch`, the best of the first training, lay in its first half.
    """
    n_epochs = min(2 * kept_epoch, inputs.config.n_epochs)
    config = replace(inputs.config, n_epochs=n_epochs, seed=inputs.config.seed_for(purpose))
    return inputs._replace(config=config, train=train, validation=None)
