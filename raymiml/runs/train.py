"""Train one model as a job describes, and score it."""

import logging
from collections.abc import Sequence

from raymiml.config.job import Job
from raymiml.core.progress import stage
from raymiml.runs.report.page import Section
from raymiml.runs.report.write import report_model
from raymiml.runs.run import Outcome, Run
from raymiml.runs.scoring import Outputs, Scored
from raymiml.storage.location import PathLike
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)


def train(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    run = Run.open(job.for_task("train"), output, resume)
    if not run.directory.is_done(run.job, run.parts):
        gains = run.model._gains_from_ray(run.parts.train, bool(run.parts.validation))
        with run.connected(gains), run.directory.running(run.job, run.parts):
            fit_and_score(run)
    return run.outcome()


def fit_and_score(run: Run, sections: Sequence[Section] = ()) -> None:
    """`sections` are what the report should say of how the settings were found."""
    model, parts, directory = run.model, run.parts, run.directory
    model._scratch = directory.scratch
    model.fit(parts.train, validation=parts.validation)
    model.save((directory / FILE_NAME).absolute)
    with stage("Scoring"):
        scored = {name: Scored(d, Outputs.of(model, d)) for name, d in parts.held_out().items()}
        run.write_scores({name: each.assessment for name, each in scored.items()})
    if "test" in scored and (undefined := scored["test"].assessment.undefined):
        log.info("Test: %s", undefined)
    report_model(run, scored, sections)
