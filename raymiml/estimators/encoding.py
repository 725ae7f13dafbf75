"""Turn samples into the arrays that methods learn from: here or on Ray, and through the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raymiml.cluster.connection import is_connected
from raymiml.cluster.resources import Resources
from raymiml.core.errors import InputError
from raymiml.core.progress import stage
from raymiml.data.copies import content_keys
from raymiml.data.dataset import (
    Checked,
    LabeledData,
    Origin,
    concatenate,
    kind_of,
    require_loadable,
)
from raymiml.data.encoding import n_cells
from raymiml.data.kinds.base import SampleKind
from raymiml.data.passes import split_rows
from raymiml.encoders import cells
from raymiml.encoders.base import Encoded, Encoder, Network, encoder_class
from raymiml.encoders.feature_cache import cached_encodings
from raymiml.estimators.context import FitContext
from raymiml.estimators.inputs import drop_unchecked

if TYPE_CHECKING:
    from raymiml.estimators.spec import MethodSpec

# Features that differ by less than this share of their largest differ by rounding alone.
_ROUNDING = 1e-5
# Progress on Ray moves by whole tasks. A GPU needs larger ones, to decode ahead within each.
_SAMPLES_PER_TASK, _SAMPLES_PER_CPU_TASK = 256, 32


def open_encoder(spec: "MethodSpec", train: LabeledData, context: FitContext) -> Encoder | None:
    """Open the encoder for this training data, once for all that share the context."""
    if not (kind := kind_of(train)).encoder:
        return None
    if spec.earlier:
        return spec.earlier.encoder(train)
    own = encoder_class(kind)
    settings = own.resolve(train.X, spec.encoder_settings(train))
    if (key := repr([kind.name, settings])) not in context.encoders:
        context.encoders[key] = own.open(settings, spec.seed)
    return context.encoders[key]


def fit_encoder(spec: "MethodSpec", train: LabeledData, context: FitContext) -> Encoder | None:
    """Give the opened encoder with what it learns from these samples, whose files were checked."""
    if not (opened := open_encoder(spec, train, context)) or spec.earlier:
        return opened
    kind, settings = kind_of(train), spec.encoder_settings(train)
    is_mixed = spec.settings.get("mixed_precision") and not spec.trains_backbone(train)
    if (key := repr([settings, is_mixed, kind.fingerprint(train.X)])) not in context.encoders:
        fitted = opened.fitted_to(train.X, settings)
        if is_mixed:
            from raymiml.encoders.devices import default_device, has_bfloat16

            resources = _ray_resources(fitted, context)
            has_gpus = resources and resources.gpus_per_worker
            if has_gpus or has_bfloat16(default_device(context.may_use_gpu)):
                fitted = replace(fitted, config=fitted.config | {"precision": "bfloat16"})
        context.encoders[key] = fitted
    return context.encoders[key]


def _ray_resources(network: Network, context: FitContext) -> Resources | None:
    """Give the workers that run a network, with GPUs if there are any, or None for this process."""
    if context.resources is None or not is_connected():
        return None
    from raymiml.cluster.capacity import with_gpu

    return with_gpu(context.resources) if network.gains_from_gpu else context.resources


def encode_for_training(
    spec: "MethodSpec", train: LabeledData, validation: LabeledData | None, context: FitContext
) -> tuple[LabeledData, LabeledData | None, Encoder | None]:
    """Give the data as the method learns from it, with the encoder that made it so, if one did.

    Arrays stay as they are, and so do the files on which a backbone is fine-tuned.
    """
    encoder, kind = fit_encoder(spec, train, context), kind_of(train)
    if not encoder:
        return train, validation, None
    if spec.trains_backbone(train):
        require_distinct(train, (encoder.encode([own])[0].features for own in train.X), context)
        return train, validation, None

    # An unchecked sample only counts for the sizes of bags, and in the correction of labels.
    parts = filter(None, (train, validation))
    is_corrected = any(part.weights is not None or part.trusted is not None for part in parts)
    if not (kind.has_instances or is_corrected):
        train = drop_unchecked(train)
    arrays = encode_to_fit(encoder, train, context, spec.takes_backgrounds(train))
    return arrays, validation and training_arrays(encoder, validation, context), encoder


def encode_to_fit(
    encoder: Encoder, data: LabeledData, context: FitContext, takes_backgrounds: bool = True
) -> LabeledData:
    """Encode the samples that a fit learns from, and the backgrounds that it may add."""
    arrays = training_arrays(encoder, data, context)
    require_distinct(data, arrays.X, context)
    backgrounds = encode_backgrounds(encoder, context) if takes_backgrounds else []
    return replace(arrays, origin=replace(arrays.origin, backgrounds=backgrounds))


def encode_backgrounds(encoder: Encoder, context: FitContext) -> list[np.ndarray]:
    known, samples = context.encoded.setdefault(encoder.key, {}), encoder.backgrounds()
    if missing := {repr(sample): sample for sample in samples if sample not in known}:
        compute, limit = encoder.placed(context.may_use_gpu).encode, context.cache_bytes
        with stage("Generating backgrounds"):
            found = dict(cached_encodings(encoder, missing, compute, limit))
        known.update((sample, found[key]) for key, sample in missing.items())
    return [known[sample].features for sample in samples]


def with_backgrounds(data: LabeledData) -> LabeledData:
    """Append the generated backgrounds of encoded samples, as samples without any label."""
    if not (bags := list(data.origin.backgrounds)):
        return data
    Y, zeros = np.zeros((len(bags), data.Y.shape[1]), np.float32), np.zeros(len(bags))
    origin = Origin("generated", clean_Y=Y, copy_keys=zeros.astype(np.uint64), seconds=zeros)
    ids = [f"generated background {number}" for number in range(len(bags))]
    # As groups of their own they would fill whole folds, beside those of a few sites.
    groups = data.groups and list(islice(cycle(dict.fromkeys(data.groups)), len(bags)))
    generated = LabeledData(
        Checked(bags), Y, data.label_names, None, ids, None, groups, origin=origin
    )
    return concatenate([data, generated])


def require_distinct(
    data: LabeledData, features: Iterable[np.ndarray], context: FitContext
) -> None:
    """Refuse different samples that all have the same features, since any model would be constant.

    `features` has each sample's vector or bag. It is read only up to the first that differs.
    """
    rows, first = [], None
    for row, own in enumerate(features):
        if not len(own):
            continue
        mean = np.atleast_2d(own).mean(axis=0, dtype=np.float64)
        first = mean if first is None else first
        if not np.allclose(mean, first, rtol=0, atol=_ROUNDING * abs(first).max()):
            return
        rows.append(row)
    if rows and len(set(content_keys(data[rows], context.digests, context.executor))) > 1:
        raise InputError(
            f"{data.origin.source}: these {len(rows):,} {data.kind} are not all the same, but the "
            "encoder gives them the same features, so nothing can be learned. Check that they "
            "hold what you expect, and that these settings suit them: "
            f"{', '.join(kind_of(data).encoder_settings)}."
        )


def training_arrays(encoder: Encoder, data: LabeledData, context: FitContext) -> LabeledData:
    """Encode samples to learn from, which have no silent instances."""
    arrays = encode(encoder, data, context, is_training=True)
    return without_silence(arrays) if kind_of(data).has_spans else arrays


def encode(
    encoder: Encoder, data: LabeledData, context: FitContext, is_training: bool = False
) -> LabeledData:
    """Put vectors or bags in the place of the samples. Bags carry their instances' places."""
    kind, known = kind_of(data), context.encoded.setdefault(encoder.key, {})
    if missing := [row for row, sample in enumerate(data.X) if sample not in known]:
        encoder.require_readable(part := data[missing], is_training)
        known.update(zip(part.X, _encode_once(encoder, part, context), strict=True))
    encoded, encoding = [known[sample] for sample in data.X], {"kind": kind.name}
    origin = replace(data.origin, encoder_key=encoder.key, encoding=encoding | encoder.description)
    if n_cells(encoder.config):
        origin = replace(origin, carried=None, rows=None)
        return replace(data, X=cells.as_stored_bags(encoder, encoded), origin=origin)
    X = [own.features for own in encoded]
    if not kind.has_instances:
        return replace(data, X=Checked(np.concatenate(X)), origin=origin)
    carried, sizes = None, np.array([len(bag) for bag in X])
    if encoder.place_columns:
        places = np.concatenate([own.places for own in encoded])
        carried = pa.table(dict(zip(encoder.place_columns, places.T, strict=True)))
    if kind.is_timed:
        origin = replace(origin, seconds=np.array([np.ptp(own.places) for own in encoded]))
    rows = split_rows(np.arange(sizes.sum()) + 1, sizes)
    return replace(data, X=Checked(X), origin=replace(origin, carried=carried, rows=rows))


def _encode_once(encoder: Encoder, data: LabeledData, context: FitContext) -> list[Encoded]:
    """Encode the samples that the cache lacks, and of several with the same content one."""
    kind = kind_of(data)

    def compute(samples: list[Any]) -> Iterator[Encoded]:
        tasks = run_network(type(encoder).encode, encoder, samples, kind, "Encoding", context)
        return chain.from_iterable(tasks)

    samples = kind.for_workers(data.X)
    keys: Sequence[Any]
    entries: Iterable[tuple[Any, Encoded]]
    if context.cache_bytes:
        keys = _content_digests(data, context)
        by_digest = dict(zip(keys, samples, strict=True))
        entries = cached_encodings(encoder, by_digest, compute, context.cache_bytes)
    else:
        keys, entries = range(len(samples)), enumerate(compute(samples))
    by_key = dict(cells.spooled(entries) if n_cells(encoder.config) else entries)
    return [by_key[key] for key in keys]


def _content_digests(data: LabeledData, context: FitContext) -> list[str]:
    if not (kind := kind_of(data)).is_file:
        return [kind.fingerprint([sample]) for sample in data.X]
    known = context.digests if context.digests.keys() >= set(data.X) else require_loadable([data])
    return [known[reference] for reference in data.X]


def run_network(
    function: Callable[[Any, Any], Any],
    network: Network,
    samples: Sequence[Any],
    kind: SampleKind,
    stage_name: str,
    context: FitContext,
) -> Iterator[Any]:
    """Yield `function(network, some_samples)` in order. On Ray that takes GPUs if there are any."""
    resources, amounts = _ray_resources(network, context), kind.amounts(samples)
    may_use_gpu = resources.gpus_per_worker > 0 if resources else context.may_use_gpu
    network = network.placed(may_use_gpu)
    is_on_cpus = resources and not may_use_gpu
    slices = kind.batches(amounts, _SAMPLES_PER_CPU_TASK if is_on_cpus else _SAMPLES_PER_TASK)
    tasks = (samples[rows] for rows in slices)
    results = replace(context, resources=resources).torch_executor.map(function, network, tasks)
    ends = np.cumsum(amounts).tolist()
    with stage(stage_name, total=ends[-1], unit=kind.unit) as progress:
        for rows, result in zip(slices, results, strict=True):
            # In this process the network has already counted much of it.
            progress.advance(ends[rows.stop - 1] - progress.done)
            yield result


def without_silence(bags: LabeledData) -> LabeledData:
    """Leave out the instances whose features are all 0, as those of digital silence are."""
    masks = [bag.any(axis=1) for bag in bags.X]

    def audible(per_bag: Any) -> Any:
        pairs = zip(per_bag or (), masks, strict=False)
        return [own if mask.all() else own[mask] for own, mask in pairs] or None

    X, origin = audible(bags.X), replace(bags.origin, rows=audible(bags.origin.rows))
    return replace(bags, X=Checked(X), instance_ids=None, instance_labels=None, origin=origin)
