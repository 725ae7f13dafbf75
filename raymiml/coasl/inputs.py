"""Build the inputs of the training loop from data and settings, with values for "auto"."""

import logging
import math
from dataclasses import fields
from typing import Any

import numpy as np

from raymiml.coasl.config import Architecture, CoASLConfig, LabeledSamples, TrainingInputs
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.executor import Executor
from raymiml.data.dataset import LabeledData, bag_sizes, is_on_storage, kind_of
from raymiml.data.encoding import n_cells
from raymiml.data.outliers import IDENTITY, N_SAMPLED_INSTANCES, OutlierCompressor
from raymiml.data.passes import load_if_stored, sample_instances, take
from raymiml.data.targets import Targets, is_checked
from raymiml.encoders.base import Encoder
from raymiml.evaluation.splits import split_groups, stratified_split

log = logging.getLogger(__name__)

# The driver keeps every network's scores of these.
_MAX_HELD_OUT_OF_STORED = 20_000
_N_SAMPLED_PICTURES = 256
_MAX_BATCH_SIZE, _MAX_BAGS_PER_BATCH = 128, 32
# What a batch may hold beside its largest bag: a gigabyte.
_MAX_NUMBERS_PER_BATCH, _ACTIVATIONS_PER_INSTANCE = 2**28, 1024
_MIN_BATCHES, _MIN_STEPS, _MAX_RAMP_EPOCHS = 8, 500, 10


def resolve_settings(
    requested: dict[str, Any], data: LabeledData, trains_backbone: bool
) -> dict[str, Any]:
    """Replace each "auto" but the forget rate's, from the training data's form and size alone.

    Bags get a higher learning rate and less dropout, since instances are raw measurements more
    often than vectors are, and take more learning. Pictures' cells have the settings of vectors.
    """
    settings, n_samples = dict(requested), len(data)
    takes_bags = kind_of(data).has_instances and not n_cells(data.origin.encoding)

    def resolve(name: str, value: Any) -> Any:
        if settings[name] == "auto":
            settings[name] = value
        return settings[name]

    max_batch_size = _bags_per_batch(data) if takes_bags else _MAX_BATCH_SIZE
    batch_size = resolve("batch_size", min(max_batch_size, max(16, n_samples // _MIN_BATCHES)))
    if trains_backbone:
        n_epochs, lr, dropout = (20, 1e-4, 0.0) if requested["pretrained"] else (80, 1e-3, 0.0)
    else:
        n_epochs = max(30, math.ceil(_MIN_STEPS / math.ceil(n_samples / batch_size)))
        lr, dropout = (5e-3, 0.1) if takes_bags else (1e-3, 0.5)
    resolve("ramp_epochs", min(_MAX_RAMP_EPOCHS, math.ceil(resolve("n_epochs", n_epochs) / 3)))
    resolve("learning_rate", lr)
    resolve("dropout", dropout)
    resolve("hidden_size", 128 if takes_bags else 512)
    return settings


def _bags_per_batch(data: LabeledData) -> int:
    """Count how many bags a batch may hold, even if it draws the largest ones."""
    sizes = np.sort(bag_sizes(data))[-2::-1].astype(np.int64)
    n_numbers = np.cumsum(sizes) * (data.n_features + _ACTIVATIONS_PER_INSTANCE)
    n_fitting = int(np.searchsorted(n_numbers, _MAX_NUMBERS_PER_BATCH, side="right"))
    limit = _MAX_BAGS_PER_BATCH
    return limit if n_fitting == len(sizes) else min(limit, max(2, 1 + n_fitting))


def held_out_rows(
    data: LabeledData, share: float, seed: int, is_learned: np.ndarray | None = None
) -> np.ndarray:
    """Mark `share` of the samples for validation, if there are enough to split.

    The split goes by the given marks, so that trusted ones do not redraw it, unless there are none.

    is_learned: by the model that training starts from. Up to half of the others take their place.
    """
    is_given = ~np.isnan(np.fmax.reduce(data.Y, axis=1))
    rows, is_held_out = is_given if is_given.any() else is_checked(data), np.zeros(len(data), bool)
    if share == 0:
        return is_held_out
    if is_on_storage(data):
        share = min(share, _MAX_HELD_OUT_OF_STORED / max(1, rows.sum()))
    if is_learned is not None and is_learned.any():
        is_new, n_wanted = rows & ~is_learned, max(2, share * rows.sum())
        if is_new.sum() >= n_wanted and len(set(split_groups(new := data[is_new]) or new.ids)) > 1:
            rows, share = is_new, max(share, min(0.5, n_wanted / is_new.sum()))
        else:
            warn_of_data(
                f"The pretrained model was trained on {is_learned.sum():,} of these {len(data):,} "
                "samples, which leaves too few samples or groups to hold out. So the thresholds "
                "and the best epoch rest on samples that it knows. Give new validation data."
            )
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
    settings: dict[str, Any],
    seed: int,
    executor: Executor,
    backbone: Encoder | None = None,
    compressor: OutlierCompressor | None = None,
) -> tuple[TrainingInputs, OutlierCompressor]:
    """Build the loop's inputs, with the compressor that their features went through.

    backbone: the encoder to fine-tune, if the samples are picture files.
    compressor: that of an earlier model, whose weights training starts from.
    """
    kind, sample, cells = kind_of(data), None, n_cells(data.origin.encoding)
    if cells:
        rows = np.random.default_rng(seed).permutation(len(data))[:_N_SAMPLED_PICTURES]
        compressor, sample = IDENTITY, np.concatenate(load_if_stored(take(data.X, np.sort(rows))))
    elif is_on_storage(data):
        drawn = sample_instances(data.X, N_SAMPLED_INSTANCES, seed, executor)
        compressor = compressor or OutlierCompressor.of_sample(drawn, data.X)
        sample = compressor.transform(drawn)
    else:
        compressor = IDENTITY if backbone else compressor or OutlierCompressor.fit(data.X)

    def samples(part: LabeledData) -> LabeledSamples:
        X = compressor.transform(kind.for_workers(part.X))
        if part.weights is None and part.trusted is None:
            return LabeledSamples(X, part.Y, part.origin.clean_Y)
        marks, weights, is_trusted = Targets.of(part)
        return LabeledSamples(X, marks, part.origin.clean_Y, weights, is_trusted)

    settings = resolve_settings(settings, data, trains_backbone=backbone is not None)
    architecture = Architecture(
        n_peers=1 if settings["selection"] == "none" else 2,
        n_features=backbone.config["n_features"] if backbone else data.n_features,
        n_labels=data.Y.shape[1],
        hidden_size=settings["hidden_size"],
        dropout=settings["dropout"],
        backbone=backbone.config if backbone else None,
        takes_bags=kind.has_instances,
        n_cells=cells,
    )
    settings |= {"architecture": architecture, "seed": seed}
    config = CoASLConfig(**{field.name: settings[field.name] for field in fields(CoASLConfig)})
    weights = backbone.weights if backbone and settings["pretrained"] else None
    held_out = samples(validation) if validation else None
    return TrainingInputs(config, samples(data), held_out, weights, sample), compressor
