"""Train one model as a job describes, and score it."""

import logging
from dataclasses import replace

from raymiml.estimators.evaluation import assess
from raymiml.progress import stage
from raymiml.runs.job import Job
from raymiml.runs.run import Outcome, Run
from raymiml.storage.location import PathLike
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)


def train(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    if job.search:
        log.info("The job's search section is not used. `raymiml tune` would use it.")
    run = Run.open(replace(job, task="train", search=None), output, resume)
    if not run.directory.is_done(run.job, run.parts):
        gains = run.model._gains_from_ray(run.parts.train, bool(run.parts.validation))
        with run.connected(gains), run.directory.running(run.job, run.parts):
            fit_and_score(run)
    return run.outcome()


def fit_and_score(run: Run) -> None:
    model, parts, directory = run.model, run.parts, run.directory
    model._scratch = directory.scratch
    model.fit(parts.train, validation=parts.validation)
    model.save((directory / FILE_NAME).absolute)
    with stage("Scoring"):
        assessed = {name: assess(model, data) for name, data in parts.held_out().items()}
    if "test" in assessed and assessed["test"].undefined:
        log.info("Test: %s", assessed["test"].undefined)
    directory.write_json("labels.json", {name: a.by_label for name, a in assessed.items()})
    directory.write_json("metrics.json", {name: a.overall for name, a in assessed.items()})
