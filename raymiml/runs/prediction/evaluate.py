"""`raymiml evaluate`: score a saved model on a labelled file, or on checked detections."""

import logging
from typing import Any

import numpy as np
from scipy.stats import binomtest

from raymiml.config.data_section import DataSection
from raymiml.core.executor import SerialExecutor
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.data.gaps import filled_from_first
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.options import TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from raymiml.data.readers.tables.table import Table
from raymiml.estimators.context import FitContext, check_own_gpu
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.inputs import align_for_scoring, recognise, without_training
from raymiml.runs.auditing.findings import checked_table
from raymiml.runs.baseline_check import log_scores
from raymiml.runs.inputs.trusted_files import Answers
from raymiml.runs.outputs.directory import RunDirectory
from raymiml.runs.prediction.predict import open_model, read_for
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

_THRESHOLDS = (*(np.arange(1, 10) / 10).tolist(), 0.95, 0.99)

Precisions = dict[str, list[dict[str, Any]]]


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


def precision_by_score(table: Table, label_names: list[str]) -> Precisions:
    """Count each label's detections from some thresholds up, and the right ones among them."""
    answers, found = Answers.of(table, label_names), Precisions()
    scores = answers.numbers("score")
    assert scores is not None
    for label in np.unique(answers.labels):
        own, marks = scores[answers.labels == label], answers.marks[answers.labels == label]
        thresholds = [float(np.floor(100 * own.min()) / 100), *_THRESHOLDS]
        # Of thresholds that keep the same detections, only the highest has been tried by them.
        by_count = {int((own >= threshold).sum()): threshold for threshold in sorted(thresholds)}
        rows = found[label_names[label]] = []
        for n, threshold in ((n, threshold) for n, threshold in by_count.items() if n):
            result = binomtest(int(marks[own >= threshold].sum()), n)
            interval = list(map(float, result.proportion_ci(method="wilson")))
            counts = {"threshold": threshold, "n_checked": n, "n_present": result.k}
            rows.append(counts | {"precision": float(result.statistic), "interval": interval})
    return found
