"""`raymiml predict`: use a saved model on a file."""

import logging
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import starmap
from typing import Any, NamedTuple

import pyarrow as pa

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.config.job_paths import named_paths
from raymiml.config.reading import reading_with
from raymiml.core.errors import GapError, InputError
from raymiml.core.progress import Stage, run_within, stage
from raymiml.data.align import align_features
from raymiml.data.dataset import LabeledData, kind_of, pieces, require_loadable
from raymiml.data.encoding import embedding_hint
from raymiml.data.readers import streaming
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.data.readers.tables.feature_cells import AmbiguousDecimalSeparatorError
from raymiml.estimators.base import fitted_model
from raymiml.estimators.context import FitContext, check_own_gpu
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.registry import load_model
from raymiml.runs.prediction.prediction_tables import Wanted, prediction_tables
from raymiml.runs.prediction.raven import Heard, is_raven_name, raven_writer, what_was_heard
from raymiml.storage.location import Location
from raymiml.storage.outputs import Output, refuse_replacing
from raymiml.storage.tables import check_table_name, table_writer

log = logging.getLogger(__name__)


class _Chunk(NamedTuple):
    """Some samples, the digests of their files, and how much they count as progress."""

    samples: LabeledData
    digests: dict[str, str]
    amount: int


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
    for_raven = events is not None and is_raven_name(Location.of(events))
    wanted = Wanted(explain, bool(instances), bool(events), for_raven)
    files = _output_files([output, *filter(None, (instances, events))], wanted)
    # Earlier predictions may be an input, and the command could then not be repeated.
    remedy = "Name another file to write."
    refuse_replacing(files, [data_path], "the data itself", remedy)
    refuse_replacing(files, named_paths({"data": asdict(reader)}), "the label file", remedy)
    targets: list[Location] = [Output.checked(file, "predict") for file in files]
    model = open_model(model_path, threshold)
    if any(wanted):
        model.require_explanations()
    if events and model.n_cells:
        raise InputError("Pictures have no events. --instances gives each cell's box and scores.")
    if for_raven and model.source_kind.name == "texts":
        raise InputError(f"{events}: Raven's tables are for sound. Name a .csv or .parquet file.")

    def write(read_file: Callable[..., Any]) -> int:
        data = read_for(model, data_path, reader, read_file)
        heard = what_was_heard(model, Location.of(data_path)) if for_raven else None
        return _write_predictions(model, data, wanted, targets, heard, on_ray)

    with (
        connect(ray, start_local=False, quiet=True) as on_ray,
        reading_with(Resources(None) if on_ray else None),
    ):
        try:
            return write(streaming.read_lazily), targets
        except (streaming.NonContiguousBagError, AmbiguousDecimalSeparatorError, GapError):
            log.info("%s cannot be taken in pieces, so it is read whole.", Location.of(data_path))
            return write(streaming.read_samples), targets


def _output_files(paths: list[str], wanted: Wanted) -> list[Location]:
    """List the files to write in the order of the tables, after checking their names."""
    files = list(map(Location.of, paths))
    if wanted.explanations:
        stem, _, ending = files[0].name.rpartition(".")
        files.insert(1, files[0].parent / f"{stem}.explained.{ending}")
    for number, file in enumerate(files):
        if not (wanted.for_raven and file is files[-1]):
            check_table_name(file)
        refuse_temporary(file)
        if any(map(file.is_same, files[:number])):
            raise InputError(f"{file}: two outputs have this name. Give each its own.")
    return files


def read_for(
    model: FittedModel, path: str, reader: DataSection, read_file: Callable[..., Any]
) -> Any:
    """Read a file as the model's own was read. Its medians fill gaps, if it has stored them."""
    known = model.medians
    medians = None if known is None else lambda: known
    try:
        return reader.read(path, model.reader_options, model.schema, read_file, medians)
    except InputError as error:
        if model.schema.encoding and not parquet_files(Location.of(path)):
            hint = embedding_hint(model.schema.encoding, model.source_kind.name)
            raise InputError(f"{error}{hint}") from None
        raise


def _write_predictions(
    model: FittedModel,
    data: LabeledData | Iterator[LabeledData],
    wanted: Wanted,
    targets: list[Location],
    heard: Heard | None,
    on_ray: bool,
) -> int:
    """Predict a chunk at a time, here or on Ray, and count the samples."""
    resources, total, unit, digests = Resources(None), None, "", dict[str, str]()
    sized: Iterable[tuple[LabeledData, int]]
    if not isinstance(data, LabeledData):
        sized = ((chunk, len(chunk)) for chunk in data)
    else:
        kind = kind_of(data)
        if kind.name == model.schema.kind and kind.is_file:
            digests = require_loadable([data])
            if not on_ray:
                check_own_gpu()
        if on_ray:
            from raymiml.cluster import capacity, shared_files

            if kind.encoder and (not model.encoder or model.encoder.gains_from_gpu):
                resources = capacity.with_gpu(resources)
            if paths := kind.files(data.X):
                shared_files.require_shared(paths, resources)
        amounts = kind.amounts(data.X)
        total, unit = int(amounts.sum()), kind.unit
        sized = ((piece, int(amounts[rows].sum())) for rows, piece in pieces(data, amounts))

    def prepare(samples: LabeledData, amount: int) -> _Chunk:
        model.warn_if_unlike_training(samples := align_features(samples, model.schema))
        own = {file: digests[file] for file in samples.X} if digests else {}
        return _Chunk(streaming.drop_unused_rows(samples), own, amount)

    chunks, shared, n_samples, done = starmap(prepare, sized), (model, wanted, FitContext()), 0, 0
    with stage("Predictions", total, unit) as progress, ExitStack() as files:
        results: Generator[tuple[list[pa.Table], int], None, None]
        results = (_predict_chunk(shared, chunk, progress) for chunk in chunks)
        if on_ray:
            from raymiml.cluster.stream import stream_on_ray

            results = stream_on_ray(_predict_chunk, shared, chunks, resources)
        files.enter_context(closing(results))
        opened = list(map(table_writer, targets))
        if heard:
            opened[-1] = raven_writer(targets[-1], heard)
        writers = list(map(files.enter_context, opened))
        for tables, amount in results:
            for write, table in zip(writers, tables, strict=True):
                write(table)
            n_samples, done = n_samples + len(tables[0]), done + amount
            progress.advance(done - progress.done)
    return n_samples


def _predict_chunk(
    shared: tuple[FittedModel, Wanted, FitContext], chunk: _Chunk, progress: Stage | None = None
) -> tuple[list[pa.Table], int]:
    model, wanted, context = shared
    # The context would otherwise come to hold the features of all chunks.
    arguments = model, chunk.samples, wanted, replace(context, digests=chunk.digests, encoded={})
    return run_within(progress or Stage(""), prediction_tables, *arguments), chunk.amount
