"""`raymiml embed`: write pictures, recordings or texts as Parquet shards of their features."""

import json
import logging
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.config.job import Job
from raymiml.core.credentials import values_without_credentials
from raymiml.core.errors import InputError
from raymiml.core.executor import batch_slices
from raymiml.core.messages import counted
from raymiml.core.progress import stage
from raymiml.data.dataset import LabeledData, fingerprint, kind_of, require_loadable
from raymiml.data.encoding import Encoding, as_metadata, describe_difference, read_encoding
from raymiml.data.kinds.base import digest
from raymiml.data.recordings import Part, duration
from raymiml.encoders.bag_encoder import DEFAULT_BAND, EncodedBag
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoded_bags import (
    cached_encoding,
    load_encoder,
    with_bags,
)
from raymiml.estimators.spec import MethodSpec
from raymiml.runs.outputs.lock import LOCK_NAME, Confirm, hold_folder
from raymiml.storage import parquet
from raymiml.storage.location import Location, PathLike
from raymiml.storage.model_file import checksum
from raymiml.storage.tables import table_without_credentials

log = logging.getLogger(__name__)

_SAMPLES_PER_SHARD = {"pictures": 8192, "recordings": 512, "texts": 2048}
_SHARD_NAME = re.compile(r"part-\d+-of-\d+\.parquet")
# Holds a digest of the data and the settings, by which a rerun knows its own shards.
_JOB_KEY = b"raymiml.job"
_TEXTS = pa.list_(pa.string())


def embed(job: Job, output: PathLike) -> tuple[int, int]:
    """Encode the job's training file, and give the numbers of samples and of shards.

    No shard is ever replaced. Those that the same job has left in the folder are kept.
    """
    folder = Location.of(output)
    refuse_temporary(folder)
    if folder.is_file() or not all(map(_SHARD_NAME.fullmatch, {*folder.names()} - {LOCK_NAME})):
        raise InputError(f"{folder}: this is no empty folder. Name a new one.")
    if job.data.train is None:
        raise InputError("There is no data to encode. Name a file, or set data.train in the job.")
    with hold_folder(folder) as confirm:
        data = job.data.read(job.data.train)
        return len(data), _write_shards(job, data, folder, confirm)


def _write_shards(job: Job, data: LabeledData, folder: Location, confirm: Confirm) -> int:
    spec, digests = _checked_spec(job, data), require_loadable([data])
    parts = batch_slices(len(data), _SAMPLES_PER_SHARD[data.kind])
    # By these names, a reader notices if the folder is not complete.
    shards = {f"part-{n:05}-of-{len(parts):05}.parquet": rows for n, rows in enumerate(parts)}
    samples = fingerprint(data), [*digests.values()], _split_columns(data)
    job_digest = digest([], [samples, values_without_credentials(spec.settings), job.seed, *shards])
    kept = _earlier_shards(folder, job_digest)
    folder.remove_partial_files("part-")
    gains = (
        spec.gains_from_ray(data, False)
        if data.kind == "pictures"
        else spec.encoding_gains_from_ray(data)
    )
    missing = [name for name in shards if name not in kept]
    with connect(job.ray if missing else "off", job.asks_for_ray or gains) as on_ray:
        context = FitContext(job.resources if on_ray else None, digests=digests)
        MethodSpec.check_resources(spec, [data], context.resources)
        encoding = _open_encoder(spec, data, context)
        for own in kept.values():
            if difference := describe_difference(own, encoding):
                raise InputError(f"{folder}: its shards have {difference}. Name a new folder.")
        with stage("Writing shards", total=len(missing)) as progress:
            for name in progress.track(missing):
                table = _shard_table(spec, data[shards[name]], context)
                metadata = (table.schema.metadata or {}) | as_metadata(encoding)
                table = table.replace_schema_metadata(metadata | {_JOB_KEY: job_digest})
                confirm()
                with (folder / name).writing() as sink:
                    pq.write_table(table_without_credentials(table), sink, use_dictionary=False)
    return len(shards)


def _checked_spec(job: Job, data: LabeledData) -> MethodSpec:
    if data.kind not in _SAMPLES_PER_SHARD:
        raise InputError(f"{data.origin.source} holds {data.kind}, which are features already.")
    if data.weights is not None:
        log.info("The shards get the votes' consensus, without how sure each mark is.")
    spec = job.resolve(data.kind).spec
    spec.check_kind(data)
    # Not by the sample rates, so that the shards of two commands go together.
    return spec.with_settings({"band": DEFAULT_BAND}) if spec.settings["band"] == "auto" else spec


def _earlier_shards(folder: Location, job_digest: str) -> dict[str, Encoding]:
    """Give the encoding of each shard that this job has written, and refuse any other file."""
    found = {}
    for name in folder.names():
        if name == LOCK_NAME or not (folder / name).size():
            continue
        schema = pa.schema([])
        with suppress(InputError), parquet.opened(folder / name) as file:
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


def _open_encoder(spec: MethodSpec, data: LabeledData, context: FitContext) -> Encoding:
    """Open the encoder once for all shards, and describe what their features depend on."""
    if kind_of(data).has_spans:
        encoder = load_encoder(data, spec.settings, context)
        config, weights = encoder.config, encoder.weights
    else:
        from raymiml.estimators.picture_features import backbone_key, load_backbone

        network = load_backbone(spec.settings, spec.draw_seed(), context)
        context.precomputed[backbone_key(spec.settings)] = network
        assert network.backbone
        config, weights = network.backbone.to_dict(), network.weights
    # A tokenizer's JSON may differ between the versions of its library.
    weights = {name: array for name, array in weights.items() if name != "tokenizer"}
    name = config.get("backbone") or config["name"]
    return {
        "kind": data.kind,
        "network": posixpath.basename(name.rstrip("/")),
        "weights": checksum({key: config.get(key) for key in ("mean", "std")}, weights),
        **{key: config[key] for key in ("window", "hop", "band", "image_size") if key in config},
    }


def _shard_table(spec: MethodSpec, data: LabeledData, context: FitContext) -> pa.Table:
    """Encode some samples. Recordings keep their files and those files' lengths, for Raven."""
    if not kind_of(data).has_spans:
        return native_table(spec.encode_for_correction(data, context))
    encoder = load_encoder(data, spec.settings, context)
    bags = list(map(_without_silence, cached_encoding(encoder, data, context)))
    table = native_table(with_bags(encoder, data, bags))
    if data.kind != "recordings":
        return table
    files = [Part.of(reference).file for reference in kind_of(data).for_workers(data.X)]
    seconds = {file: duration(file) for file in set(files)}
    return table.append_column("path", [files]).append_column(
        "duration", [[seconds[file] for file in files]]
    )


def _without_silence(bag: EncodedBag) -> EncodedBag:
    """Leave out digital silence, which a model of the recordings would not learn from either."""
    is_audible = bag.features.any(axis=1)
    return EncodedBag(bag.features[is_audible], bag.spans[is_audible])


def _split_columns(data: LabeledData) -> dict[str, list[str]]:
    """Give the columns of groups, people, sites and parts, which a reader then finds again."""
    found = data.origin.split_columns
    columns = {column.name: column.values.tolist() for column in found.values()}
    role = data.origin.group_role
    return columns | ({found[role].name if role else "group": data.groups} if data.groups else {})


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
    columns |= _split_columns(data)
    if data.Y is None:
        return pa.table(columns)

    def names(mask: np.ndarray) -> Iterator[list[str]]:
        return ([data.label_names[label] for label in np.flatnonzero(row)] for row in mask)

    columns["labels"] = pa.array(names(data.Y == 1), _TEXTS)
    columns["unknown"] = pa.array(names(np.isnan(data.Y)), _TEXTS)
    return pa.table(columns, metadata={"label_names": json.dumps(data.label_names)})
