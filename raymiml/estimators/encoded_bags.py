"""Turn recordings and texts into bags: in this process or on Ray Data, and through the cache."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.cluster.connection import is_connected
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.executor import batch_slices
from raymiml.core.progress import stage
from raymiml.data.dataset import Checked, LabeledData, bag_sizes, kind_of, require_loadable
from raymiml.data.recordings import Part, duration, sampled_rates
from raymiml.data.stored_samples import split_rows
from raymiml.encoders.bag_encoder import (
    DEFAULT_BAND,
    SETTINGS,
    BagEncoder,
    EncodedBag,
    open_encoder,
)
from raymiml.encoders.feature_cache import cached_bags
from raymiml.estimators.context import FitContext
from raymiml.estimators.settings import Settings

_SAMPLES_PER_TASK = 32
# Of the sample rate. Above it, recorders and codecs filter the sound away.
_USABLE_SHARE = 0.45
# On one core, with the default encoders.
_SECONDS_PER_WINDOW, _SECONDS_PER_SENTENCE, _N_TIMED_RECORDINGS = 0.025, 0.015, 20


def load_encoder(data: LabeledData, settings: Settings, context: FitContext) -> BagEncoder:
    """Open the encoder that the settings name, once for all that share the context.

    The first `data` is that of training. An "auto" band ends where its usual sample rate does.
    """
    key = data.kind, *(str(settings[name]) for name in SETTINGS[data.kind])
    if key not in context.precomputed:
        if data.kind == "recordings" and settings["band"] == "auto":
            rate = median_low(sampled_rates(data.X).values() or [np.inf])
            low, high = DEFAULT_BAND
            high = min(high, _USABLE_SHARE * rate)
            settings = settings | {"band": (min(low, high / 50), high)}
        context.precomputed[key] = open_encoder(data.kind, settings)
    encoder: BagEncoder = context.precomputed[key]
    return encoder


def warn_of_low_rates(encoder: BagEncoder, data: LabeledData) -> None:
    if data.kind != "recordings":
        return
    high, rates = encoder.config["band"][1], sampled_rates(data.X)
    if rates and (rate := rates[file := min(rates, key=rates.__getitem__)]) < 2 * high:
        warn_of_data(
            f"{file} is sampled at {rate:,} Hz, so it is silent in part of the model's band, which "
            f"reaches {high:,.0f} Hz. Its labels may be wrong. Train with a band that ends by "
            f"{rate // 2:,} Hz."
        )


def without_silence(bags: LabeledData) -> LabeledData:
    """Leave out the windows of digital silence, whose features are all 0. They show no label."""
    X = [bag if (is_audible := bag.any(axis=1)).all() else bag[is_audible] for bag in bags.X]
    origin = replace(bags.origin, carried=None, rows=None)
    return replace(bags, X=Checked(X), instance_ids=None, instance_labels=None, origin=origin)


def estimate_encoding_seconds(data: LabeledData, settings: Settings) -> float:
    """Estimate the time to encode recordings, from the lengths of a few, or to encode texts."""
    if data.kind != "recordings":
        return _SECONDS_PER_SENTENCE * float(bag_sizes(data).sum()) * (data.kind == "texts")
    lengths = []
    for part in map(Part.of, data.X[:: 1 + len(data) // _N_TIMED_RECORDINGS]):
        # The check of all files names those that cannot be read.
        with suppress(InputError):
            lengths.append((part.end or duration(part.file)) - part.start)
    hop = settings["window"] / 2 if settings["hop"] == "auto" else settings["hop"]
    return _SECONDS_PER_WINDOW * len(data) * float(np.mean(lengths or [0])) / hop


def encode_for_training(encoder: BagEncoder, data: LabeledData, context: FitContext) -> LabeledData:
    """Encode samples through the cache on disk, and keep the bags in the context too.

    A sweep's trials get that context, also on nodes that do not share the cache.
    """
    known = context.precomputed.setdefault(("bags", encoder.key), {})
    if missing := [row for row, sample in enumerate(data.X) if sample not in known]:
        part = data[missing]
        known.update(zip(part.X, cached_encoding(encoder, part, context), strict=True))
    return with_bags(encoder, data, [known[sample] for sample in data.X])


def cached_encoding(
    encoder: BagEncoder, data: LabeledData, context: FitContext
) -> list[EncodedBag]:
    """Give each sample's bag, from the cache on disk where it has them."""
    samples, digests = kind_of(data).for_workers(data.X), _digests(data, context)
    return cached_bags(encoder, samples, digests, lambda own: run_encoder(encoder, own, context))


def encode_for_prediction(
    encoder: BagEncoder, data: LabeledData, context: FitContext
) -> LabeledData:
    """Encode samples. Only scored ones are cached, since a season of sound is too much."""
    if ("bags", encoder.key) in context.precomputed or context.has_checked(data.X):
        return encode_for_training(encoder, data, context)
    return with_bags(
        encoder, data, list(run_encoder(encoder, kind_of(data).for_workers(data.X), context))
    )


def _digests(data: LabeledData, context: FitContext) -> list[str]:
    if not kind_of(data).is_file:
        return [hashlib.sha256(text.encode(errors="replace")).hexdigest() for text in data.X]
    digests = context.digests if context.has_checked(data.X) else require_loadable([data])
    return [digests[reference] for reference in data.X]


def run_encoder(
    encoder: BagEncoder, samples: list[str], context: FitContext
) -> Iterator[EncodedBag]:
    """Yield each sample's bag. On Ray, workers encode them, on GPUs if there are any."""
    chunks = (samples[rows] for rows in batch_slices(len(samples), _SAMPLES_PER_TASK))
    results: Iterator[list[EncodedBag]]
    if context.resources is None or not is_connected():
        results = map(encoder.placed(context.may_use_gpu).encode, chunks)
    else:
        from raymiml.cluster.capacity import with_gpu
        from raymiml.cluster.stream import stream_on_ray

        resources = with_gpu(context.resources)
        results = stream_on_ray(
            _encode, encoder.placed(resources.gpus_per_worker > 0), chunks, resources
        )
    with stage("Encoding", total=len(samples)) as progress:
        for bags in results:
            progress.advance(len(bags))
            yield from bags


def _encode(encoder: BagEncoder, samples: list[str]) -> list[EncodedBag]:
    return encoder.encode(samples)


def with_bags(encoder: BagEncoder, data: LabeledData, bags: list[EncodedBag]) -> LabeledData:
    """Put bags in the place of the samples, and carry each instance's `start` and `end`."""
    X = [bag.features for bag in bags]
    spans: Any = np.concatenate([bag.spans for bag in bags])
    spans = spans.astype(np.int64) if data.kind == "texts" else spans
    carried = pa.table({"start": spans[:, 0], "end": spans[:, 1]})
    rows = split_rows(np.arange(len(spans)) + 1, np.array([len(own) for own in X]))
    return replace(
        data,
        X=Checked(X),
        origin=replace(data.origin, carried=carried, rows=rows, encoder_key=encoder.key),
    )
