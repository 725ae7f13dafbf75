"""`raymiml predict`: use a saved model on a file."""

import logging
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.config.job_paths import named_paths
from raymiml.config.reading import reading_with
from raymiml.core.errors import GapError, InputError
from raymiml.core.progress import run_silently, stage
from raymiml.data.align import align_features
from raymiml.data.dataset import LabeledData, is_on_storage, kind_of, require_loadable
from raymiml.data.readers import streaming
from raymiml.data.readers.tables.number_cells import AmbiguousDecimalSeparatorError
from raymiml.estimators.base import fitted_model
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.own_gpu import check_own_gpu
from raymiml.estimators.registry import load_model
from raymiml.runs.events import events_writer, is_raven_name, refuse_replacing_annotations
from raymiml.runs.held_out_files import keep_held_out
from raymiml.runs.overwrite import refuse_replacing, refuse_run_file, sample_files
from raymiml.runs.prediction_tables import Wanted, prediction_tables
from raymiml.storage.documents import recording_documents
from raymiml.storage.location import Location
from raymiml.storage.model_file import FILE_NAME
from raymiml.storage.tables import check_table_name, table_writer

log = logging.getLogger(__name__)

# The frequencies of a Raven selection, where the model does not know what it heard.
_ANY_BAND = (0, 22_050)


def open_model(path: str, threshold: str | None = None) -> FittedModel:
    """Load a model, with the aim of `--threshold`: a name, a number, or such as "recall=0.9"."""
    estimator = load_model(path)
    if threshold is None:
        return fitted_model(estimator)
    pair = re.fullmatch(r"[{\s\"']*(\w+)[\"']?\s*[=: ]\s*(.*?)[}\s]*", threshold)
    aim: Any = {pair[1]: pair[2]} if pair else threshold
    model = fitted_model(estimator.with_threshold(aim))
    if not model.rule.exclusive:
        chances = model.rule.threshold_probabilities
        span = dict.fromkeys(f"{chance:.2f}" for chance in (chances.min(), chances.max()))
        log.info("A label is now predicted from a probability of %s.", " to ".join(span))
    return model


def predict_file(
    model_path: str,
    data_path: str,
    reader: DataSection,
    output: str,
    explain: bool,
    ray: str,
    instances: str | None = None,
    events: str | None = None,
    threshold: str | None = None,
) -> tuple[int, list[Location]]:
    """Write a model's predictions for a file, and give the number of samples and the new files."""
    targets = [Location.of(output)]
    if explain:
        stem, _, ending = targets[0].name.rpartition(".")
        targets.append(targets[0].parent / f"{stem}.explained.{ending}")
    targets += [Location.of(name) for name in (instances, events) if name]
    wanted = Wanted(
        explain, bool(instances), bool(events), bool(events) and is_raven_name(targets[-1])
    )
    for number, target in enumerate(targets):
        if not (wanted.for_raven and target is targets[-1]):
            check_table_name(target)
        refuse_temporary(target)
        if any(map(target.is_same, targets[:number])):
            raise InputError(f"{target}: two outputs have this name. Give each its own.")
    remedy = "Name another file to write."
    model_files = [Location.of(model_path), Location.of(model_path) / FILE_NAME]
    refuse_replacing(targets, [data_path], "the data itself", remedy)
    refuse_replacing(targets, named_paths({"data": asdict(reader)}), "the label file", remedy)
    refuse_replacing(targets, model_files, "the model", remedy)
    refuse_replacing(targets[1:], targets[:1], "the file of the predictions", remedy)
    for target in targets:
        refuse_run_file(target)
    if wanted.for_raven:
        refuse_replacing_annotations(targets[-1])
    model = open_model(model_path, threshold)
    if any(wanted):
        model.require_explanations()
    if wanted.for_raven and model.schema.kind == "texts":
        raise InputError(f"{events}: Raven's tables are for sound. Name a .csv or .parquet file.")

    def read(read_file: Callable[..., Any]) -> Any:
        with recording_documents() as documents:
            data = read_for(model, data_path, reader, read_file)
        refuse_replacing(targets, [*documents, *sample_files(data)], "a file of the data", remedy)
        return data

    with (
        connect(ray, start_local=False, quiet=True) as on_ray,
        reading_with(Resources(None) if on_ray else None),
    ):
        try:
            return _write_predictions(
                model, read(streaming.read_lazily), wanted, targets, on_ray
            ), targets
        except (streaming.NonContiguousBagError, AmbiguousDecimalSeparatorError, GapError):
            log.info("%s cannot be taken in pieces, so it is read whole.", data_path)
            return _write_predictions(
                model, read(streaming.read_samples), wanted, targets, on_ray
            ), targets


def read_for(
    model: FittedModel, path: str, reader: DataSection, read_file: Callable[..., Any]
) -> Any:
    """Read a file as the model's own was read. Its medians fill gaps, if it has stored them."""
    known = model.medians
    medians = None if known is None else lambda: known
    return reader.read(path, model.reader_options, model.schema, read_file, medians)


def _write_predictions(
    model: FittedModel,
    data: LabeledData | Iterator[LabeledData],
    wanted: Wanted,
    targets: list[Location],
    on_ray: bool,
) -> int:
    """Predict a chunk at a time, here or on Ray, and count the samples."""
    resources, total = Resources(None), None
    if isinstance(data, LabeledData):
        if data.kind == model.schema.kind and (kind := kind_of(data)).is_file:
            require_loadable([data])
            if on_ray:
                from raymiml.cluster import capacity, shared_files

                resources = capacity.with_gpu(resources)
                shared_files.require_shared(kind.files(data.X), resources)
            else:
                check_own_gpu()
        elif on_ray and model.encoder:
            from raymiml.cluster.capacity import with_gpu

            resources = with_gpu(resources)
        elif on_ray and is_on_storage(data):
            from raymiml.cluster.shared_files import require_shared

            require_shared(data.X.files, resources)
        total = len(data)
        data = streaming.split_into_chunks(data)

    def prepare(chunk: LabeledData) -> LabeledData:
        model.warn_if_unlike_training(chunk := align_features(chunk, model.schema))
        return streaming.drop_unused_rows(chunk)

    chunks, shared = map(prepare, data), (model, wanted)
    band = model.encoder.config.get("band") if model.encoder else _ANY_BAND
    results: Generator[list[pa.Table], None, None]
    results = (_predict_chunk(shared, chunk) for chunk in chunks)
    if on_ray:
        from raymiml.cluster.stream import stream_on_ray

        results = stream_on_ray(_predict_chunk, shared, chunks, resources)
    with stage("Predictions", total=total) as progress, closing(results), ExitStack() as files:
        writers = [
            files.enter_context(table_writer(t)) for t in targets[: len(targets) - wanted.events]
        ]
        writers += [files.enter_context(events_writer(targets[-1], band))] if wanted.events else []
        for tables in results:
            for write, table in zip(writers, tables, strict=True):
                write(table)
            progress.advance(len(tables[0]))
        for target in targets:
            keep_held_out(target)
    return progress.done


def _predict_chunk(shared: tuple[FittedModel, Wanted], chunk: LabeledData) -> list[pa.Table]:
    return run_silently(prediction_tables, shared[0], chunk, shared[1])
