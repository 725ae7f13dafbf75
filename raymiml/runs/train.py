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
from raymiml.runs.next_commands import cross_validation_command
from raymiml.runs.report.page import Section
from raymiml.runs.report.write import report_model
from raymiml.runs.run import Run, RunMetrics
from raymiml.storage.location import PathLike
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)


def train(job: Job, output: PathLike, resume: bool = False) -> RunMetrics:
    with Run.open(job.for_task("train"), output, resume) as run:
        return train_run(run)


def train_run(run: Run) -> RunMetrics:
    """Do the work of `train` in a folder that has been claimed."""
    run.freeze_if_slow()
    if not run.is_done():
        splits = run.splits
        spec = replace(run.job.spec, may_train_on_validation=splits.has_split_validation)
        gains = spec.gains_from_ray(splits.train, bool(splits.validation))
        seconds = spec.estimate_seconds(splits.train, bool(splits.validation))
        with run.connect([spec], seconds, gains) as context, run.running():
            fit_and_score(run, spec, context)
    return run.read_metrics()


def fit_and_score(
    run: Run, spec: MethodSpec, context: FitContext, sweep: Sequence[Section] = ()
) -> None:
    """Fit the model, and write it with its metrics and its report.

    sweep: the report's sections on how the settings were found.
    """
    validation, test = run.splits.validation, run.splits.test
    if (model := _stored_model(run, spec)) is None:
        model = spec.fit(run.splits.train, validation, context)
        run.directory.confirm()
        options = run.job.data.lasting_options(run.splits.train.origin)
        replace(model, reader_options=options).save(run.directory / FILE_NAME)
    elif spec.trains_on_validation:
        # Its out-of-fold scores are not stored, and any others would flatter it.
        validation = None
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
        log_scores(held_out, run.splits.train, part, cross_validation_command(run))


def _stored_model(run: Run, spec: MethodSpec) -> FittedModel | None:
    """Load the intact model of a run whose other results are being made again.

    One that has learned from the validation part is fitted again, for its out-of-fold scores,
    unless this version would fit another.
    """
    directory = run.directory
    if FILE_NAME not in directory.intact or (
        spec.trains_on_validation and not directory.is_outdated
    ):
        return None
    log.info("The model is intact, and is not trained again.")
    model = fitted_model(load_model(directory.location.absolute))
    if isinstance(model.predictor, CoASLPredictor):
        return replace(model, predictor=replace(model.predictor, history=directory.read_epochs()))
    return model
