"""Train one model as a job describes, and score it."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from raymiml import metrics
from raymiml.cluster.connection import connect
from raymiml.estimators.base import Estimator
from raymiml.estimators.evaluation import assess
from raymiml.progress import stage
from raymiml.runs.directory import RunDirectory
from raymiml.runs.job import Job, load_job
from raymiml.runs.parts import Parts, load_parts
from raymiml.storage.location import PathLike
from raymiml.storage.model_file import FILE_NAME

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """Metrics by part: the model's, and those of always naming the commonest labels."""

    scores: dict[str, metrics.Scores]
    baseline: dict[str, metrics.Scores]


def run(
    job: PathLike | Mapping[str, Any], output: PathLike, resume: bool = False
) -> dict[str, metrics.Scores]:
    """Run a job file or mapping into the run directory `output`, and return its metrics.json."""
    return train(load_job(job), output, resume).scores


def train(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    """Nothing is written until the job, the data and the resources have all been accepted."""
    directory = RunDirectory(output)
    directory.check_free(resume)
    parts = load_parts(job)
    job = job.resolved(parts.train.kind)
    model = job.estimator()
    model._reading = job.data.habits()
    model._check_trainable(parts.train)

    if directory.is_done(job, parts):
        log.info("This run has already finished.")
    else:
        model._check_ready(list(parts.present().values()))
        model._is_ready, model._scratch = True, directory.scratch
        asks_for_ray = (job.resources.n_workers or 1) > 1 or job.resources.gpus_per_worker > 0
        start_local = asks_for_ray or model._gains_from_ray(parts.train, bool(parts.validation))
        with connect(job.ray, start_local) as on_ray:
            if on_ray:
                from raymiml.cluster.capacity import refuse_excess

                refuse_excess(job.resources)
                model.resources = job.resources
            with directory.running(job, parts):
                model.fit(parts.train, validation=parts.validation)
                save_and_score(model, parts, directory)

    baseline = {
        name: metrics.frequency_baseline(parts.train.Y, data.Y)
        for name, data in parts.present().items()
        if name != "train"
    }
    return Outcome(directory.read_json("metrics.json"), baseline)


def save_and_score(model: Estimator, parts: Parts, directory: RunDirectory) -> None:
    model.save((directory / FILE_NAME).absolute)
    with stage("Scoring"):
        held_out = {name: data for name, data in parts.present().items() if name != "train"}
        assessed = {name: assess(model, data) for name, data in held_out.items()}
    if "test" in assessed and assessed["test"].undefined:
        log.info("Test: %s", assessed["test"].undefined)
    directory.write_json("labels.json", {name: a.by_label for name, a in assessed.items()})
    directory.write_json("metrics.json", {name: a.overall for name, a in assessed.items()})
