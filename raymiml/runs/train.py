"""`raymiml train`: fit one model as a job describes, and score it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from raymiml.config.job import Job
from raymiml.core.progress import stage
from raymiml.estimators.base import fitted_model
from raymiml.estimators.coasl_predictor import CoASLPredictor
from raymiml.estimators.context import FitContext
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.registry import load_model
from raymiml.estimators.spec import MethodSpec
from raymiml.runs.baseline_check import log_scores
from raymiml.runs.outputs.tracking import read_epochs
from raymiml.runs.report.page import Section
from raymiml.runs.report.write import report_model
from raymiml.runs.run import Run, RunMetrics, execute
from raymiml.storage.location import PathLike
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)


def train(job: Job, output: PathLike, resume: bool = False) -> RunMetrics:
    return execute(job.for_task("train"), output, resume, train_run)


def train_run(run: Run) -> None:
    """Do the work of `train` in a folder that has been claimed."""
    run.freeze_if_slow()
    if run.is_done():
        return
    splits = run.splits
    spec = replace(run.job.spec, may_train_on_validation=splits.has_split_validation)
    seconds = spec.estimate_seconds(splits.train, bool(splits.validation))
    with run.connect([spec], seconds) as context, run.running():
        fit_and_score(run, spec, context, keeps_model=run.directory.is_intact(FILE_NAME))


def fit_and_score(
    run: Run,
    spec: MethodSpec,
    context: FitContext,
    keeps_model: bool,
    sweep: Sequence[Section] = (),
) -> None:
    """Fit the model, and write it with its metrics and its report.

    keeps_model: the stored one is intact, and only the other results are being made again.
    sweep: the report's sections on how the settings were found.
    """
    validation, test = run.splits.validation, run.splits.test
    has_learned_validation = validation and spec.trains_on(validation)
    # Out-of-fold scores are not stored, so the model is fitted again if that gives the same one.
    if keeps_model and (run.directory.is_outdated or not has_learned_validation):
        model = _stored_model(run)
        # Any other scores on samples that it has learned from would flatter it.
        validation = None if has_learned_validation else validation
    else:
        model = spec.fit(run.splits.train, validation, context)
        run.directory.confirm()
        options = run.job.data.lasting_options(run.splits.train.origin)
        replace(model, reader_options=options).save(run.directory / FILE_NAME)
    with stage("Scoring"):
        scored = {}
        if validation:
            predictions = spec.predict_validation(model, validation, context)
            scored["validation"] = Evaluation(validation, predictions, model.scorer)
        if test:
            scored["test"] = Evaluation.of(model, test, context)
        run.write_metrics(scored)
    if "test" in scored and (undefined := scored["test"].describe_undefined()):
        log.info("Test: %s", undefined)
    report_model(run, spec, model, scored, sweep)
    for part, held_out in list(scored.items())[-1:]:
        log_scores(held_out, run.splits.train, part, run.cross_validation_command())


def _stored_model(run: Run) -> FittedModel:
    log.info("The model is intact, and is not trained again.")
    model = fitted_model(load_model(run.directory.location.absolute))
    if isinstance(model.predictor, CoASLPredictor):
        predictor = replace(model.predictor, history=read_epochs(run.directory))
        return replace(model, predictor=predictor)
    return model
