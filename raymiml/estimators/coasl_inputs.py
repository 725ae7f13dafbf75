"""Build the inputs of Co-ASL's training loop from data and settings."""

import logging
from dataclasses import fields

import numpy as np

from raymiml.coasl import defaults
from raymiml.coasl.config import Architecture, CoASLConfig, LabeledSamples, TrainingInputs
from raymiml.coasl.inference import InferenceNetwork
from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, is_on_storage, kind_of
from raymiml.data.outliers import IDENTITY, N_SAMPLED_INSTANCES, OutlierCompressor
from raymiml.data.passes import sample_instances
from raymiml.data.targets import Targets, is_checked
from raymiml.estimators.context import FitContext
from raymiml.estimators.picture_features import frozen_features, load_backbone
from raymiml.estimators.settings import Settings
from raymiml.evaluation.splits import split_groups, stratified_split

log = logging.getLogger(__name__)

# The driver keeps every network's scores of these.
_MAX_HELD_OUT_OF_STORED = 20_000


def held_out_rows(data: LabeledData, share: float, seed: int) -> np.ndarray:
    """Mark `share` of the samples for validation, if there are enough to split.

    The split goes by the given marks, so that trusted ones do not redraw it, unless there are none.
    """
    is_given = ~np.isnan(np.fmax.reduce(data.Y, axis=1))
    rows, is_held_out = is_given if is_given.any() else is_checked(data), np.zeros(len(data), bool)
    if share == 0:
        return is_held_out
    if is_on_storage(data):
        share = min(share, _MAX_HELD_OUT_OF_STORED / max(1, rows.sum()))
    try:
        part, rng = data if rows.all() else data[rows], np.random.default_rng(seed)
        marks, groups = part.Y if is_given.any() else Targets.of(part).marks, split_groups(part)
        is_held_out[rows] = stratified_split(marks, [1 - share, share], rng, groups) == 1
    except InputError:
        log.info("One sample or group is too little to hold any out, so the threshold is 0.5.")
    return is_held_out


def build_inputs(
    data: LabeledData,
    validation: LabeledData | None,
    settings: Settings,
    seed: int,
    context: FitContext,
) -> tuple[TrainingInputs, InferenceNetwork | None, OutlierCompressor]:
    """Build the loop's inputs, with the frozen backbone and the compressor that made them."""
    kind = kind_of(data)
    encoder = load_backbone(settings, seed, context) if kind.is_file else None
    frozen, tuned = (encoder, None) if settings["freeze_backbone"] else (None, encoder)

    def samples(part: LabeledData) -> LabeledSamples:
        X = frozen_features(frozen, part, context) if frozen else kind.for_workers(part.X)
        if part.weights is None and part.trusted is None:
            return LabeledSamples(X, part.Y, part.origin.clean_Y)
        marks, weights, is_trusted = Targets.of(part)
        return LabeledSamples(X, marks, part.origin.clean_Y, weights, is_trusted)

    train, backbone = samples(data), tuned.backbone if tuned else None
    if is_on_storage(data):
        drawn = sample_instances(train.X, N_SAMPLED_INSTANCES, seed, context.executor)
        compressor = OutlierCompressor.of_sample(drawn, train.X)
        sample = compressor.transform(drawn)
    else:
        compressor, sample = IDENTITY if tuned else OutlierCompressor.fit(train.X), None
    train = train._replace(X=compressor.transform(train.X))
    settings = defaults.resolve_settings(settings, data.kind, len(data))
    architecture = Architecture(
        n_peers=1 if settings["selection"] == "none" else 2,
        n_features=encoder.backbone.n_features if encoder and encoder.backbone else data.n_features,
        n_labels=data.Y.shape[1],
        hidden_size=settings["hidden_size"],
        dropout=settings["dropout"],
        backbone=backbone,
        takes_bags=kind.has_instances,
    )
    settings |= {"architecture": architecture, "seed": seed}
    config = CoASLConfig(**{field.name: settings[field.name] for field in fields(CoASLConfig)})
    weights = tuned.weights if tuned and settings["pretrained"] else None
    held_out = samples(validation) if validation else None
    held_out = held_out and held_out._replace(X=compressor.transform(held_out.X))
    return TrainingInputs(config, train, held_out, weights, sample), frozen, compressor
