"""Use a saved model on a file: `raymiml evaluate` and `raymiml predict`."""

import warnings

from raymiml.cluster.connection import refuse_temporary
from raymiml.data.dataset import LabeledData, sample_digest
from raymiml.data.pictures import require_pictures
from raymiml.errors import DataWarning, InputError
from raymiml.estimators.base import Estimator
from raymiml.estimators.evaluation import Assessment, assess
from raymiml.estimators.loading import load_model
from raymiml.runs.directory import RunDirectory
from raymiml.runs.predictions import prediction_tables
from raymiml.runs.source import DataSection
from raymiml.storage.location import Location
from raymiml.storage.tables import check_table_name, write_table


def evaluate_file(model_path: str, data_path: str, reader: DataSection) -> Assessment:
    model = load_model(model_path)
    data = _read(data_path, reader, model)
    assessment = assess(model, data)
    _warn_if_trained_on(model_path, data)
    return assessment


def predict_file(
    model_path: str, data_path: str, reader: DataSection, output: str, explain: bool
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
    data = _read(data_path, reader, model)
    for target, table in zip(targets, prediction_tables(model, data, explain), strict=True):
        write_table(target, table)
    return len(data), targets


def _read(path: str, reader: DataSection, model: Estimator) -> LabeledData:
    data: LabeledData = reader.read(path, model._reading, model._schema)
    if data.kind == model._schema.kind == "pictures":
        require_pictures(data.X)
    return data


def _warn_if_trained_on(model_path: str, data: LabeledData) -> None:
    directory = RunDirectory(model_path)
    record = directory.record() if directory.location.is_dir() else None
    if record and record.get("data_fingerprint", {}).get("samples") == sample_digest(data):
        warnings.warn(
            f"The model was trained on {data._source}, so these scores flatter it. Its scores on "
            f"held-out samples are in {directory / 'metrics.json'}.",
            DataWarning,
            stacklevel=2,
        )
