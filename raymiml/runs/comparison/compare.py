"""Fit every model in every round, and write what tells them apart."""

import logging
from dataclasses import replace
from itertools import cycle

import numpy as np

from raymiml.cluster.connection import worth_starting
from raymiml.config.job import CompareSection, Job
from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData, concatenate
from raymiml.estimators.base import Estimator
from raymiml.evaluation.metrics import METRICS, Scores
from raymiml.evaluation.uncertainty import bootstrap_rows
from raymiml.runs.comparison.candidates import contestants, usual_rivals
from raymiml.runs.comparison.cv_splits import draw_rounds, split_table
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.cross_validation import CVSplit, Fits
from raymiml.runs.data_splits import load_files, with_job_noise
from raymiml.runs.report.write import report_comparison
from raymiml.runs.run import Outcome, Run
from raymiml.runs.scoring import Outputs, Scored, drawn_units
from raymiml.storage.location import PathLike
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

_DEFAULT_SPLITS = 10


def compare(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    run = Run.open(job.for_task("compare"), output, resume, load_files)
    run.prefer_frozen()
    _prefer_folds(run)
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
            fits.run(concatenate([noisy, *held]), run.model.resources, "Fits")
            _write(run, concatenate([run.parts.train, *held]), rounds, list(models), fits)
    return Outcome(run.directory.read_json("metrics.json"), {})


def _prefer_folds(run: Run) -> None:
    """Balanced random splits of groups would test the same few again and again."""
    split = run.job.split
    if _n_groups(run.parts.train) > 1 and split.test and not (split.n_folds or run.parts.test):
        run.job = replace(run.job, split=replace(split, n_folds=max(2, round(1 / split.test))))


def _n_groups(data: LabeledData) -> int:
    return len(set(data.groups or ()))


def _resolved_section(run: Run) -> CompareSection:
    given = run.job.compare or CompareSection()
    return replace(
        given,
        rivals=usual_rivals(run) if given.rivals is None else given.rivals,
        n_repeats=given.n_repeats or max(1, _DEFAULT_SPLITS // (run.job.split.n_folds or 1)),
    )


def _write(
    run: Run, data: LabeledData, rounds: list[CVSplit], names: list[str], fits: Fits
) -> None:
    scores = {
        name: [o.overall(data.Y[r.held]) for r, o in zip(rounds, fits.outputs(n), strict=True)]
        for n, name in enumerate(names)
    }
    if test := run.parts.test:
        draws = {name: _draws(test, list(fits.outputs(n))) for n, name in enumerate(names)}
        standings = ComparisonResults(scores, len(set(drawn_units(test))), draws=draws)
    else:
        n_test, n_groups = np.mean([len(r.held) for r in rounds]), _n_groups(run.parts.train)
        n_units = n_groups if n_groups > 1 else len(run.parts.train)
        standings = ComparisonResults(scores, n_units, float(n_test / (len(data) - n_test)))
    standings.write(run.directory.location)

    held = np.concatenate([each.held for each in rounds])
    outputs = Outputs(*map(np.concatenate, zip(*fits.outputs(), strict=True)))
    pooled = Scored(data[held], outputs).assessment
    means = {metric: standings.of(metric)[0].mean for metric in METRICS}
    run.write_scores({"test": pooled._replace(overall=means)})
    report_comparison(run, standings, pooled, data[np.unique(held)])


def _draws(test: LabeledData, by_split: list[Outputs]) -> list[Scores]:
    """Each draw takes the next split's fit, so that the luck of training counts too."""
    return [
        outputs.taken(rows).overall(test.Y[rows])
        for outputs, rows in zip(
            cycle(by_split), bootstrap_rows(drawn_units(test), test.Y.shape[1])
        )
    ]
