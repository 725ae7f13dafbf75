"""`raymiml embed`: write pictures, recordings or texts as Parquet shards of their features."""

import json
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.config.job import Job
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.encoders.bag_encoder import DEFAULT_BAND
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoded_bags import cached_encoding, load_encoder, with_bags
from raymiml.estimators.spec import MethodSpec
from raymiml.storage.location import Location, PathLike

log = logging.getLogger(__name__)

_SAMPLES_PER_SHARD = {"pictures": 8192, "recordings": 512, "texts": 2048}
_TEXTS = pa.list_(pa.string())


def embed(job: Job, output: PathLike) -> tuple[int, int]:
    """Encode the job's training file, and give the numbers of samples and of shards."""
    folder = Location.of(output)
    refuse_temporary(folder)
    if folder.is_file() or folder.names():
        raise InputError(f"{folder}: this is no empty folder. Name a new one.")
    if job.data.train is None:
        raise InputError("There is no data to encode. Name a file, or set data.train in the job.")
    data = job.data.read(job.data.train)
    if data.kind not in _SAMPLES_PER_SHARD:
        raise InputError(f"{data.origin.source} holds {data.kind}, which are features already.")
    if data.weights is not None:
        log.info("The shards get the votes' consensus, without how sure each mark is.")
    spec = job.resolve(data.kind).spec
    spec.check_kind(data)
    if spec.settings["band"] == "auto":
        # Not by the sample rates, or the shards of two commands could differ unnoticed.
        spec = spec.with_settings({"band": DEFAULT_BAND})
    digests = require_loadable([data])
    parts = batch_slices(len(data), _SAMPLES_PER_SHARD[data.kind])
    gains = (
        spec.gains_from_ray(data, False)
        if data.kind == "pictures"
        else spec.encoding_gains_from_ray(data)
    )
    with connect(job.ray, job.asks_for_ray or gains) as on_ray:
        context = FitContext(job.resources if on_ray else None, digests=digests)
        MethodSpec.check_resources(spec, [data], context.resources)
        with stage("Writing shards", total=len(parts)) as progress:
            for number, rows in enumerate(progress.track(parts)):
                # By these names, a reader notices if the folder is not complete.
                with (folder / f"part-{number:05}-of-{len(parts):05}.parquet").writing() as stream:
                    table = native_table(_encode(spec, data[rows], context))
                    pq.write_table(table, stream, use_dictionary=False)
    return len(data), len(parts)


def _encode(spec: MethodSpec, data: LabeledData, context: FitContext) -> LabeledData:
    if not kind_of(data).is_encoded_as_bags:
        return spec.encode_for_correction(data, context)
    encoder = load_encoder(data, spec.settings, context)
    return with_bags(encoder, data, cached_encoding(encoder, data, context))


def native_table(data: LabeledData) -> pa.Table:
    """Put bags or vectors in the native layout, with a list for each carried column."""
    values = pa.FixedSizeListArray.from_arrays(np.vstack(data.X).ravel(), data.n_features)
    columns: dict[str, Any] = {"id": data.ids}
    if kind_of(data).has_instances:
        offsets = np.cumsum([0, *map(len, data.X)], dtype=np.int32)
        columns["instances"] = pa.ListArray.from_arrays(offsets, values)
        for name in data.origin.carried.column_names if data.origin.carried is not None else ():
            columns[name] = pa.ListArray.from_arrays(
                offsets, data.origin.carried[name].combine_chunks()
            )
    else:
        columns["features"] = values
    columns |= {"group": data.groups} if data.groups else {}
    if data.Y is None:
        return pa.table(columns)

    def names(mask: np.ndarray) -> Iterator[list[str]]:
        return ([data.label_names[label] for label in np.flatnonzero(row)] for row in mask)

    columns["labels"] = pa.array(names(data.Y == 1), _TEXTS)
    columns["unknown"] = pa.array(names(np.isnan(data.Y)), _TEXTS)
    return pa.table(columns, metadata={"label_names": json.dumps(data.label_names)})
