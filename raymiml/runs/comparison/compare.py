"""Fit every model in every round, and write what tells them apart."""

import logging
from dataclasses import replace

import numpy as np

from raymiml.cluster.connection import worth_starting
from raymiml.data.dataset import LabeledData, joined
from raymiml.estimators.base import Estimator
from raymiml.metrics import METRICS
from raymiml.runs.comparison.contestants import contestants, usual_rivals
from raymiml.runs.comparison.rounds import draw_rounds, split_table
from raymiml.runs.comparison.standings import Standings
from raymiml.runs.fits import Fits, Round
from raymiml.runs.job import CompareSection, Job
from raymiml.runs.parts import load_files, with_job_noise
from raymiml.runs.report.assembly import report_comparison
from raymiml.runs.run import Outcome, Run
from raymiml.runs.scoring import Outputs, Scored
from raymiml.storage.location import PathLike
from raymiml.storage.tables import write_table
from raymiml.wording import counted, listing

log = logging.getLogger(__name__)

_USUAL_SPLITS = 10


def compare(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    run = Run.open(job.for_task("compare"), output, resume, load_files)
    run.prefer_frozen()
    section = _resolved_section(run)
    run.job = replace(run.job, compare=section)
    models = contestants(run, section)
    rounds = draw_rounds(run.job, run.parts, section.n_repeats or 1)
    if not run.directory.is_done(run.job, run.parts):
        ours = [model for model in models.values() if isinstance(model, Estimator)]
        first = run.parts.train[rounds[0].train]
        seconds = len(rounds) * sum(model._fit_seconds(first, True) for model in ours)
        with (
            run.connected(worth_starting(seconds), ours),
            run.directory.running(run.job, run.parts),
        ):
            log.info("Comparing %s on %s.", listing(models), counted(len(rounds), "split"))
            write_table(run.directory / "split.parquet", split_table(run.parts, rounds))
            # Models learn from the injected noise, and are scored against the labels as given.
            noisy, held = with_job_noise(run.parts.train, job, 0), run.parts.held_out().values()
            fits = Fits(list(models.values()), rounds, run.directory.scratch)
            fits.run(joined([noisy, *held]), run.model.resources, "Fits")
            _write(run, joined([run.parts.train, *held]), rounds, list(models), fits)
    return Outcome(run.directory.read_json("metrics.json"), {})


def _resolved_section(run: Run) -> CompareSection:
    given = run.job.compare or CompareSection()
    return replace(
        given,
        rivals=usual_rivals(run) if given.rivals is None else given.rivals,
        n_repeats=given.n_repeats or (1 if run.job.split.n_folds else _USUAL_SPLITS),
    )


def _write(run: Run, data: LabeledData, rounds: list[Round], names: list[str], fits: Fits) -> None:
    scores = {
        name: [o.overall(data.Y[r.held]) for r, o in zip(rounds, fits.outputs(n), strict=True)]
        for n, name in enumerate(names)
    }
    n_test = float(np.mean([len(each.held) for each in rounds]))
    standings = Standings(scores, None if run.parts.test else n_test / (len(data) - n_test))
    write_table(run.directory / "scores.parquet", standings.table())
    write_table(run.directory / "comparison.csv", standings.summary())

    outputs = Outputs(*map(np.concatenate, zip(*fits.outputs(), strict=True)))
    pooled = Scored(data[np.concatenate([each.held for each in rounds])], outputs).assessment
    means = {metric: standings.of(metric)[0].mean for metric in METRICS}
    run.write_scores({"test": pooled._replace(overall=means)})
    report_comparison(run, standings, pooled)
