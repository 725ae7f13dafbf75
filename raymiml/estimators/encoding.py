"""Turn samples into the arrays that methods learn from: here or on Ray, and through the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raymiml.cluster.connection import is_connected
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.progress import stage
from raymiml.data.copies import content_keys
from raymiml.data.dataset import Checked, LabeledData, kind_of, require_loadable
from raymiml.data.stored_samples import split_rows
from raymiml.encoders.base import Encoded, Encoder, Network, encoder_class
from raymiml.encoders.feature_cache import cached_encodings
from raymiml.estimators.context import FitContext
from raymiml.estimators.inputs import drop_unchecked

if TYPE_CHECKING:
    from raymiml.estimators.spec import MethodSpec

# Features that differ by less than this share of their largest differ by rounding alone.
_ROUNDING = 1e-5


def open_encoder(spec: "MethodSpec", train: LabeledData, context: FitContext) -> Encoder | None:
    """Open the encoder for this training data, once for all that share the context."""
    if not (kind := kind_of(train)).encoder:
        return None
    own = encoder_class(kind)
    settings = own.resolve(train.X, {name: spec.settings[name] for name in kind.encoder_settings})
    if (key := repr([kind.name, settings])) not in context.encoders:
        context.encoders[key] = own.open(settings, spec.seed)
    return context.encoders[key]


def fit_encoder(spec: "MethodSpec", train: LabeledData, context: FitContext) -> Encoder | None:
    """Give the opened encoder with what it learns from these samples, whose files were checked."""
    if not (opened := open_encoder(spec, train, context)):
        return None
    kind = kind_of(train)
    settings = {name: spec.settings[name] for name in kind.encoder_settings}
    if (key := repr([settings, kind.fingerprint(train.X)])) not in context.encoders:
        context.encoders[key] = opened.fitted_to(train.X, settings)
    return context.encoders[key]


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
    is_corrected = any(
        p and (p.weights is not None or p.trusted is not None) for p in (train, validation)
    )
    if not (kind.has_instances or is_corrected):
        train = drop_unchecked(train)
    arrays = training_arrays(encoder, train, context)
    require_distinct(train, arrays.X, context)
    return arrays, validation and training_arrays(encoder, validation, context), encoder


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
    """Encode samples to learn from: through the cache, and without silent instances."""
    arrays = encode(encoder, data, context, use_cache=True, is_training=True)
    return without_silence(arrays) if kind_of(data).has_spans else arrays


def encode(
    encoder: Encoder,
    data: LabeledData,
    context: FitContext,
    use_cache: bool,
    is_training: bool = False,
) -> LabeledData:
    """Put vectors or bags in the place of the samples. Bags carry their instances' places."""
    kind = kind_of(data)
    if use_cache:
        known = context.encoded.setdefault(encoder.key, {})
        if missing := [row for row, sample in enumerate(data.X) if sample not in known]:
            encoder.require_readable(part := data[missing], is_training)
            known.update(zip(part.X, _through_cache(encoder, part, context), strict=True))
        encoded = [known[sample] for sample in data.X]
    else:
        encoder.require_readable(data, is_training)
        encoded = list(_run_encoder(encoder, kind.for_workers(data.X), context))
    X, origin = [own.features for own in encoded], replace(data.origin, encoder_key=encoder.key)
    if not kind.has_instances:
        return replace(data, X=Checked(np.concatenate(X)), origin=origin)
    carried, sizes = None, np.array([len(bag) for bag in X])
    if encoder.place_columns:
        places = np.concatenate([own.places for own in encoded])
        carried = pa.table(dict(zip(encoder.place_columns, places.T, strict=True)))
    rows = split_rows(np.arange(sizes.sum()) + 1, sizes)
    return replace(data, X=Checked(X), origin=replace(origin, carried=carried, rows=rows))


def _through_cache(encoder: Encoder, data: LabeledData, context: FitContext) -> list[Encoded]:
    if (kind := kind_of(data)).is_file:
        known = context.digests if context.has_checked(data.X) else require_loadable([data])
        digests = [known[reference] for reference in data.X]
    else:
        digests = [kind.fingerprint([sample]) for sample in data.X]
    samples = kind.for_workers(data.X)
    return cached_encodings(
        encoder, samples, digests, lambda new: _run_encoder(encoder, new, context)
    )


def _run_encoder(
    encoder: Encoder, samples: Sequence[Any], context: FitContext
) -> Iterator[Encoded]:
    for encoded in run_network(type(encoder).encode, encoder, samples, "Encoding", context):
        yield from encoded


def run_network(
    function: Callable[[Any, Any], Any],
    network: Network,
    samples: Sequence[Any],
    stage_name: str,
    context: FitContext,
) -> Iterator[Any]:
    """Yield `function(network, some_samples)` in order. On Ray that takes GPUs if there are any."""
    tasks = [samples[rows] for rows in batch_slices(len(samples), network.task_size)]
    results: Iterator[Any]
    if context.resources is None or not is_connected():
        results = (function(network.placed(context.may_use_gpu), task) for task in tasks)
    else:
        from raymiml.cluster.capacity import with_gpu
        from raymiml.cluster.stream import stream_on_ray

        resources = with_gpu(context.resources)
        network = network.placed(resources.gpus_per_worker > 0)
        results = stream_on_ray(function, network, iter(tasks), resources)
    with stage(stage_name, total=len(samples)) as progress:
        for task, result in zip(tasks, results, strict=True):
            progress.advance(len(task))
            yield result


def without_silence(bags: LabeledData) -> LabeledData:
    """Leave out the instances whose features are all 0, as those of digital silence are."""
    masks = [bag.any(axis=1) for bag in bags.X]

    def audible(per_bag: Any) -> Any:
        pairs = zip(per_bag or (), masks, strict=False)
        return [own if mask.all() else own[mask] for own, mask in pairs] or None

    X, origin = audible(bags.X), replace(bags.origin, rows=audible(bags.origin.rows))
    return replace(bags, X=Checked(X), instance_ids=None, instance_labels=None, origin=origin)
