"""Use a saved model on a file: `raymiml evaluate` and `raymiml predict`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import pyarrow as pa

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.core.errors import DataWarning, InputError
from raymiml.core.progress import silenced, stage
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.data.readers.streaming import (
    ScatteredError,
    read_lazily,
    read_samples,
    whole_in_pieces,
    without_spare_rows,
)
from raymiml.data.readers.tables.number_cells import UnclearMarkError
from raymiml.estimators.base import Estimator
from raymiml.estimators.evaluation import Assessment, assess
from raymiml.estimators.registry import load_model
from raymiml.runs.directory import RunDirectory
from raymiml.runs.prediction_tables import prediction_tables
from raymiml.storage.location import Location
from raymiml.storage.tables import check_table_name, table_writer

log = logging.getLogger(__name__)


def evaluate_file(model_path: str, data_path: str, reader: DataSection) -> Assessment:
    model = load_model(model_path)
    data = _read(data_path, reader, model)
    assessment = assess(model, data)
    _warn_if_trained_on(model_path, data)
    return assessment


def predict_file(
    model_path: str, data_path: str, reader: DataSection, output: str, explain: bool, ray: str
) -> tuple[int, list[Location]]:
    """The number of samples, and the files that were written."""
    targets = [Location.of(output)]
    check_table_name(targets[0])
    refuse_temporary(targets[0])
    if explain:
        stem, _, ending = targets[0].name.rpartition(".")
        targets.append(targets[0].parent / f"{stem}.explained.{ending}")
    for target in targets:
        if target.is_same(Location.of(data_path)):
            raise InputError(f"{target}: this is the data itself. Name another file to write.")
    model = load_model(model_path)
    if explain:
        model._require_instances()
    with connect(ray, start_local=False, quiet=True) as on_ray:
        read = partial(reader.read, data_path, model._reading, model._schema)
        try:
            return _write(model, read(read_lazily), targets, on_ray), targets
        except (ScatteredError, UnclearMarkError):
            log.info("%s cannot be taken in pieces, so it is read whole.", data_path)
            return _write(model, read(read_samples), targets, on_ray), targets


def _write(
    model: Estimator,
    data: LabeledData | Iterator[LabeledData],
    targets: list[Location],
    on_ray: bool,
) -> int:
    resources, total = Resources(None), None
    if isinstance(data, LabeledData):
        if data.kind == model._schema.kind == "pictures":
            require_loadable([data])
            if on_ray:
                from raymiml.cluster import capacity, shared_files

                resources = capacity.with_gpu(resources)
                shared_files.require_shared(kind_of(data).for_workers(data.X), resources)
        total = len(data)
        data = whole_in_pieces(data)
    pieces = (without_spare_rows(model._samples(piece)) for piece in data)
    shared = model, len(targets) > 1
    results: Iterator[list[pa.Table]] = (_predicted(shared, piece) for piece in pieces)
    if on_ray:
        from raymiml.cluster.stream import stream_on_ray

        results = stream_on_ray(_predicted, shared, pieces, resources)
    with stage("Predictions", total=total) as progress, ExitStack() as files:
        writers = [files.enter_context(table_writer(target)) for target in targets]
        for tables in results:
            for write, table in zip(writers, tables, strict=True):
                write(table)
            progress.advance(len(tables[0]))
    return progress.done


def _predicted(shared: tuple[Estimator, bool], piece: LabeledData) -> list[pa.Table]:
    with silenced() as context:
        return context.run(prediction_tables, shared[0], piece, shared[1])


def _read(path: str, reader: DataSection, model: Estimator) -> LabeledData:
    data: LabeledData = reader.read(path, model._reading, model._schema)
    if data.kind == model._schema.kind == "pictures":
        require_loadable([data])
    return data


def _warn_if_trained_on(model_path: str, data: LabeledData) -> None:
    directory = RunDirectory(model_path)
    record = directory.record() if directory.location.is_dir() else None
    if record and record.get("data_fingerprint", {}).get("samples") == kind_of(data).fingerprint(
        data.X
    ):
        warnings.warn(
            f"The model was trained on {data.origin.source}, so these scores flatter it. Its scores on "
            f"held-out samples are in {directory / 'metrics.json'}.",
            DataWarning,
            stacklevel=2,
        )
