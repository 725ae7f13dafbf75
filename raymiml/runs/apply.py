"""Use a saved model on a file: `raymiml evaluate` and `raymiml predict`."""

import warnings

import numpy as np
import pyarrow as pa

from raymiml.cluster.connection import refuse_temporary
from raymiml.data.dataset import LabeledData, sample_digest
from raymiml.data.pictures import require_pictures
from raymiml.errors import DataWarning, InputError
from raymiml.estimators.base import Estimator
from raymiml.estimators.evaluation import Assessment, assess
from raymiml.estimators.loading import load_model
from raymiml.runs.directory import RunDirectory
from raymiml.runs.source import DataSection
from raymiml.storage.location import Location
from raymiml.storage.tables import check_table_name, write_table


def evaluate_file(model_path: str, data_path: str, reader: DataSection) -> Assessment:
    model = load_model(model_path)
    data = _read(data_path, reader, model)
    assessment = assess(model, data)
    _warn_if_trained_on(model_path, data)
    return assessment


def predict_file(model_path: str, data_path: str, reader: DataSection, output: str) -> int:
    """Write a row per sample: its id, its labels, and each label's probability."""
    target = Location.of(output)
    check_table_name(target)
    refuse_temporary(target)
    if target.is_same(Location.of(data_path)):
        raise InputError(f"{target}: this is the data itself. Name another file to write.")
    model = load_model(model_path)
    data = _read(data_path, reader, model)
    scores, predicted = model._outputs(data)
    names = model.label_names_
    labels = [[names[label] for label in np.flatnonzero(row)] for row in predicted]
    columns = {"id": data.ids, "labels": pa.array(labels, pa.list_(pa.string()))}
    probabilities = model._probabilities(scores).round(6)
    columns |= {f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
    write_table(target, pa.table(columns))
    return len(data)


def _read(path: str, reader: DataSection, model: Estimator) -> LabeledData:
    data = reader.read(path, model._reading)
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
