"""From a Co-ASL model's data and settings to what its workers are told."""

import logging
from dataclasses import fields
from typing import Any

import numpy as np

from raymiml.coasl import defaults
from raymiml.coasl.config import Architecture, CoASLConfig, LabeledSamples, TrainingInputs
from raymiml.coasl.inference import InferenceNetwork
from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.estimators.picture_work import PictureWork
from raymiml.evaluation.splits import stratified_split

log = logging.getLogger(__name__)


def hold_out(data: LabeledData, share: float, seed: int) -> tuple[LabeledData, LabeledData | None]:
    if share == 0:
        return data, None
    try:
        rng = np.random.default_rng(seed)
        held = stratified_split(data.Y, [1 - share, share], rng, data.groups) == 1
    except InputError:
        log.info("One sample or group is too little to hold any out, so the threshold is 0.5.")
        return data, None
    return data[~held], data[held]


def prepare(
    data: LabeledData,
    validation: LabeledData | None,
    chosen: dict[str, Any],
    seed: int,
    work: PictureWork,
) -> tuple[TrainingInputs, InferenceNetwork | None]:
    """The lesson, and the frozen backbone if the peers learn from its features."""
    backbone, weights, frozen = None, None, None
    if data.kind == "pictures":
        backbone, weights = work.backbone(chosen, seed)
        if chosen["freeze_backbone"]:
            frozen, backbone = InferenceNetwork(backbone, weights), None

    def samples(part: LabeledData) -> LabeledSamples:
        X = work.features(frozen, part) if frozen else part.X
        return LabeledSamples(
            kind_of(part).for_workers(part.X) if backbone else X, part.Y, part.origin.clean_Y
        )

    train = samples(data)
    settings = defaults.resolve_settings(chosen, data.kind, len(data))
    architecture = Architecture(
        n_peers=1 if chosen["selection"] == "none" else 2,
        n_features=backbone.n_features if backbone else train.X[0].shape[-1],
        n_labels=data.Y.shape[1],
        hidden_size=settings["hidden_size"],
        dropout=settings["dropout"],
        backbone=backbone,
        takes_bags=data.kind == "bags",
    )
    settings |= {"architecture": architecture, "seed": seed}
    plan = CoASLConfig(**{field.name: settings[field.name] for field in fields(CoASLConfig)})
    pretrained = weights if backbone and chosen["pretrained"] else None
    return TrainingInputs(
        plan, train, samples(validation) if validation else None, pretrained
    ), frozen
