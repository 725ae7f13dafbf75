"""`raymiml evaluate`: score a saved model on a labelled file."""

import logging

import numpy as np

from raymiml.config.data_section import DataSection
from raymiml.core.executor import SerialExecutor
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.data.gaps import filled_from_first
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.options import TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from raymiml.estimators.context import FitContext, check_own_gpu
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.inputs import align_for_scoring
from raymiml.estimators.training_samples import recognise, without_training
from raymiml.runs.auditing.suspects_file import checked_table
from raymiml.runs.baseline_check import log_scores
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.runs.prediction.checked_precision import Precisions, precision_by_score
from raymiml.runs.prediction.predict import open_model, read_for
from raymiml.storage.location import Location

log = logging.getLogger(__name__)


def evaluate_file(
    model_path: str, path: str, reader: DataSection, threshold: str | None, include_training: bool
) -> Evaluation | Precisions:
    """Score a model on labelled data, or give the precisions of detections that were checked."""
    model, file = open_model(model_path, threshold), Location.of(path)
    is_table = file.name.lower().endswith((*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES))
    if is_table and (checked := checked_table(file)) and checked.find("score"):
        return precision_by_score(checked, model.schema.label_names)
    read = read_for(model, path, reader, read_with)
    data = align_for_scoring(read, model.schema, model.rule.exclusive)
    context = FitContext(digests=require_loadable([data]))
    if kind_of(data).is_file:
        check_own_gpu()
    if not include_training:
        if model.trained_on is None:
            was_trained_on = _find_in_split(RunDirectory(model_path), read)
        else:
            was_trained_on = recognise(data, model.trained_on, context)
        data = without_training(data, was_trained_on, "--include-training")
    evaluation = Evaluation(data, model.predict(data, context), model.scorer)
    # A model does not keep its training labels, so the commonest are those of this file.
    log_scores(evaluation, evaluation.data)
    return evaluation


def _find_in_split(directory: RunDirectory, data: LabeledData) -> np.ndarray:
    """Mark the training samples of a model of format 1 or 2, which only its run's files know."""
    record = directory.record if directory.location.is_dir() else None
    # Such a run filled its gaps with the medians of the whole file.
    X = filled_from_first([data], SerialExecutor())[0].X
    if not record or record["data_fingerprint"].get("samples") != kind_of(data).fingerprint(X):
        log.info("This model is too old to recognise its training samples. All are scored.")
        return np.zeros(len(data), bool)
    split = directory.stored_split
    rows = split.to_pylist() if split else []
    return ~np.isin(data.ids, [row["id"] for row in rows if row["split"] == "test"])
