"""`raymiml evaluate`: score a saved model on a labelled file."""

from raymiml.config.data_section import DataSection
from raymiml.core.errors import warn_of_data
from raymiml.core.messages import counted
from raymiml.data.dataset import LabeledData, kind_of, require_loadable
from raymiml.data.readers.dispatch import read_with
from raymiml.estimators.context import FitContext
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.own_gpu import check_own_gpu
from raymiml.runs.baseline_check import log_baseline_cautions
from raymiml.runs.directory import RunDirectory
from raymiml.runs.predict import open_model, read_for


def evaluate_file(
    model_path: str, data_path: str, reader: DataSection, threshold: str | None = None
) -> Evaluation:
    model, digests = open_model(model_path, threshold), {}
    data = read_for(model, data_path, reader, read_with)
    if data.kind == model.schema.kind:
        digests = require_loadable([data])
        if kind_of(data).is_file:
            check_own_gpu()
    evaluation = Evaluation.of(model, data, FitContext(digests=digests))
    _warn_if_trained_on(model_path, data)
    # A model does not keep its training labels, so the commonest are those of this file.
    log_baseline_cautions(evaluation, evaluation.data, counted(len(data), kind_of(data).noun))
    return evaluation


def _warn_if_trained_on(model_path: str, data: LabeledData) -> None:
    directory = RunDirectory(model_path)
    record = directory.read_record() if directory.location.is_dir() else None
    trained_on = record and record.get("data_fingerprint", {}).get("samples")
    if trained_on and trained_on == kind_of(data).fingerprint(data.X):
        warn_of_data(
            f"The model was trained on {data.origin.source}, so these scores flatter it. Its "
            f"scores on held-out samples are in {directory / 'metrics.json'}."
        )
