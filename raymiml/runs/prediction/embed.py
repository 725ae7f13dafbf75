"""`raymiml embed`: write pictures, recordings or texts as Parquet shards of their features."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.config.job import Job
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError, counted
from raymiml.core.executor import batch_slices
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, fingerprint, kind_of, loaded, require_loadable
from raymiml.data.encoding import Encoding, as_metadata, describe_difference, read_encoding
from raymiml.data.kinds.base import digest
from raymiml.data.kinds.recordings import DEFAULT_BAND, duration
from raymiml.data.readers.shards.reader import BACKGROUNDS_FILE, write_backgrounds
from raymiml.encoders.base import Encoder
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import encode_backgrounds, fit_encoder, training_arrays
from raymiml.estimators.spec import MethodSpec, require_kind
from raymiml.runs.duration import estimate_work
from raymiml.runs.outputs.lock import LOCK_NAME, Confirm, hold_folder
from raymiml.storage.documents import open_parquet
from raymiml.storage.location import Location, PathLike
from raymiml.storage.tables import table_without_credentials

log = logging.getLogger(__name__)

_SHARD_NAME = re.compile(r"part-\d+-of-\d+\.parquet")
# Holds a digest of the data and the settings, by which a rerun knows its own shards.
_JOB_KEY = b"raymiml.job"
_NO_SHARDS = {LOCK_NAME, BACKGROUNDS_FILE}


def embed(job: Job, output: PathLike) -> tuple[int, int]:
    """Encode the job's training file, and give the numbers of samples and of shards.

    No shard is ever replaced. Those that the same job has left in the folder are kept.
    """
    folder = Location.of(output)
    refuse_temporary(folder)
    if folder.is_file() or not all(map(_SHARD_NAME.fullmatch, {*folder.names()} - _NO_SHARDS)):
        raise InputError(f"{folder}: this is no empty folder. Name a new one.")
    if job.data.train is None:
        raise InputError("There is no data to encode. Name a file, or set data.train in the job.")
    with hold_folder(folder) as confirm:
        data = job.data.read(job.data.train)
        return len(data), _write_shards(job, data, folder, confirm)


def _write_shards(job: Job, data: LabeledData, folder: Location, confirm: Confirm) -> int:
    spec, digests = _checked_spec(job, data), require_loadable([data])
    parts = batch_slices(len(data), kind_of(data).shard_size)
    # By these names, a reader notices if the folder is not complete.
    shards = {f"part-{n:05}-of-{len(parts):05}.parquet": rows for n, rows in enumerate(parts)}
    samples = fingerprint(data), [*digests.values()], _split_columns(data)
    job_digest = digest([], [samples, values_without_credentials(spec.settings), job.seed, *shards])
    kept = _earlier_shards(folder, job_digest)
    folder.remove_partial_files("part-")
    gains = estimate_work(spec, [data], 0, spreads=False).gains_from_ray
    missing = [name for name in shards if name not in kept]
    with connect(job.ray if missing else "off", job.asks_for_ray or gains) as on_ray:
        context = FitContext(job.resources if on_ray else None, digests=digests)
        MethodSpec.check_resources(spec, [data], context.resources)
        encoder = fit_encoder(spec, data, context)
        assert encoder
        encoding = {"kind": data.kind} | encoder.description
        for own in kept.values():
            if difference := describe_difference(own, encoding):
                raise InputError(f"{folder}: its shards have {difference}. Name a new folder.")
        if missing and (bags := encode_backgrounds(encoder, context)):
            write_backgrounds(folder, bags, encoding)
        with stage("Writing shards", total=len(missing)) as progress:
            for name in progress.track(missing):
                table = _shard_table(encoder, data[shards[name]], context)
                metadata = (table.schema.metadata or {}) | as_metadata(encoding)
                table = table.replace_schema_metadata(metadata | {_JOB_KEY: job_digest})
                confirm()
                with (folder / name).writing() as sink:
                    pq.write_table(table_without_credentials(table), sink, use_dictionary=False)
    return len(shards)


def _checked_spec(job: Job, data: LabeledData) -> MethodSpec:
    if not kind_of(data).encoder:
        raise InputError(f"{data.origin.source} holds {data.kind}, which are features already.")
    if data.weights is not None:
        log.info("The shards get the votes' consensus, without how sure each label is.")
    spec = job.resolve(data.kind).spec
    require_kind(spec, data)
    if spec.trains_backbone(data):
        spec = spec.with_settings(spec.encoder_settings(data) | {"freeze_backbone": True})
    # Not by the sample rates, so that the shards of two commands go together.
    return spec.with_settings({"band": DEFAULT_BAND}) if spec.settings["band"] == "auto" else spec


def _earlier_shards(folder: Location, job_digest: str) -> dict[str, Encoding]:
    """Give the encoding of each shard that this job has written, and refuse any other file."""
    found = {}
    for name in folder.names():
        if name in _NO_SHARDS or not (folder / name).size():
            continue
        schema = pa.schema([])
        with suppress(InputError), open_parquet(folder / name) as file:
            schema = file.schema_arrow
        encoding = read_encoding(schema, folder / name)
        if not encoding or schema.metadata.get(_JOB_KEY) != job_digest.encode():
            raise InputError(
                f"{folder}: this is no empty folder, and its {name} was not embedded from this "
                "data with these settings. Name a new one."
            )
        found[name] = encoding
    if found:
        log.info("Keeping %s from an earlier attempt.", counted(len(found), "shard"))
    return found


def _shard_table(encoder: Encoder, samples: LabeledData, context: FitContext) -> pa.Table:
    """Encode some samples into the native layout, with a list for each carried column."""
    # The context would otherwise come to hold the features of all shards.
    arrays = training_arrays(encoder, samples, replace(context, encoded={}))
    data, kind = loaded(arrays, with_instance_columns=True), kind_of(samples)
    values = pa.FixedSizeListArray.from_arrays(np.vstack(data.X).ravel(), data.n_features)
    columns: dict[str, Any] = {"id": data.ids}
    if kind_of(data).has_instances:
        offsets = np.cumsum([0, *map(len, data.X)], dtype=np.int32)
        columns["instances"] = pa.ListArray.from_arrays(offsets, values)
        if data.origin.carried is not None:
            carried = data.origin.carried.take(np.concatenate(data.origin.rows) - 1)
            for name in carried.column_names:
                columns[name] = pa.ListArray.from_arrays(offsets, carried[name].combine_chunks())
    else:
        columns["features"] = values
    columns |= _split_columns(data)
    metadata = None if data.Y is None else {"label_names": json.dumps(data.label_names)}
    for name, mask in [("labels", data.Y == 1), ("unknown", np.isnan(data.Y))] if metadata else ():
        lists = ([data.label_names[label] for label in np.flatnonzero(row)] for row in mask)
        columns[name] = pa.array(lists, pa.list_(pa.string()))
    if kind.is_timed:
        # Raven's tables need each recording's file, and that file's length.
        files = kind.groups(kind.for_workers(samples.X))
        columns |= {"path": files, "duration": list(map(cache(duration), files))}
    return pa.table(columns, metadata=metadata)


def _split_columns(data: LabeledData) -> dict[str, list[str]]:
    """Give the columns of groups, people, sites and parts, which a reader then finds again."""
    found = data.origin.split_columns
    columns = {column.name: column.values.tolist() for column in found.values()}
    role = data.origin.group_role
    return columns | ({found[role].name if role else "group": data.groups} if data.groups else {})
