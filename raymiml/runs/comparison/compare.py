"""Fit every candidate on every split, and write what tells them apart."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np

from raymiml.config.job import CompareSection, Job
from raymiml.core.messages import counted, listing
from raymiml.data.dataset import LabeledData, concatenate, is_nonempty
from raymiml.data.targets import with_trusted_marks
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation.metrics import METRICS, Scores
from raymiml.evaluation.splits import split_groups
from raymiml.evaluation.uncertainty import bootstrap_rows
from raymiml.labels.decision_rule import Predictions
from raymiml.runs.baseline_check import describe_scored, log_intervals, size_caution
from raymiml.runs.comparison.candidates import default_baselines, make_candidates
from raymiml.runs.comparison.cv_splits import draw_splits, split_table
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.cross_validation import CVSplit, cross_validate, read_predictions
from raymiml.runs.inputs.data_splits import with_job_noise
from raymiml.runs.report.write import report_comparison
from raymiml.runs.run import Run, RunMetrics, execute
from raymiml.storage.location import Location, PathLike
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

_DEFAULT_SPLITS = 10


def compare(job: Job, output: PathLike, resume: bool = False) -> RunMetrics:
    return execute(job.for_task("compare"), output, resume, _compare)


def _compare(run: Run) -> None:
    run.use_defaults_for_many_fits()
    section, train = _resolve_job(run), run.splits.train
    candidates = make_candidates(run.job, train, section)
    splits = draw_splits(run.job, run.splits, section.n_repeats or 1)
    if run.is_done():
        return
    specs = [each for each in candidates.values() if isinstance(each, MethodSpec)]
    seconds = sum(spec.estimate_seconds(train[splits[0].train], True) for spec in specs)
    with run.connect(specs, len(splits) * seconds) as context, run.running():
        log.info("Comparing %s on %s.", listing(candidates), counted(len(splits), "split"))
        write_table(run.directory / "split.parquet", split_table(run.splits, splits))
        # Models learn from the injected noise, and are scored against the labels without it.
        held_out, given = run.splits.held_out().values(), run.splits.given_train
        added = [train[len(given) :]] if run.splits.n_added else []
        noisy = concatenate([with_job_noise(given, run.job, 0), *added, *held_out])
        files = cross_validate(list(candidates.values()), noisy, splits, context, "Fits")
        by_name = dict(zip(candidates, files, strict=True))
        _write_results(run, with_trusted_marks(concatenate([train, *held_out])), splits, by_name)


def _resolve_job(run: Run) -> CompareSection:
    """Fill in the job's `compare` section, and cross-validate if the data has groups.

    Balanced random splits of groups would test the same few again and again.
    """
    split, given = run.job.split, run.job.compare or CompareSection()
    if (
        _n_groups(run.splits.given_train) > 1
        and split.test
        and not (split.n_folds or run.splits.test)
    ):
        split = replace(split, n_folds=max(2, round(1 / split.test)))
    rivals = default_baselines(run.job, run.splits.train) if given.rivals is None else given.rivals
    n_repeats = given.n_repeats or max(1, _DEFAULT_SPLITS // (split.n_folds or 1))
    section = replace(given, rivals=rivals, n_repeats=n_repeats)
    run.job = replace(run.job, split=split, compare=section)
    return section


def _n_groups(data: LabeledData) -> int:
    return len(set(data.groups or ()))


def _write_results(
    run: Run, data: LabeledData, splits: list[CVSplit], files: dict[str, list[Location]]
) -> None:
    """Score each candidate's predictions, and write the tables, the metrics and the report."""

    def read(name: str) -> Iterator[Predictions]:
        for file, split in zip(files[name], splits, strict=True):
            found = read_predictions(file)
            yield found.with_one_label(has_content[split.test]) if is_exclusive else found

    is_exclusive, has_content = run.job.spec.is_exclusive(data), is_nonempty(data)
    truths = [data.Y[split.test] for split in splits]
    scores = {
        name: [found.metrics(Y) for found, Y in zip(read(name), truths, strict=True)]
        for name in files
    }
    tested = np.concatenate([split.test for split in splits])
    by_field = zip(*read(next(iter(files))), strict=True)
    predictions = Predictions(*map(np.concatenate, by_field))
    pooled = Evaluation(data[tested], predictions, run.scorer, tested)
    if run.splits.test:
        units = pooled.jackknife.units[: len(truths[0])]
        draws = {name: _bootstrap(truths[0], units, read(name)) for name in files}
        results = ComparisonResults(scores, pooled.jackknife.n_units, draws=draws)
    else:
        n_test, train = np.mean([len(s.test) for s in splits]), run.splits.given_train
        # Folds have to cut a lone group.
        n_units = n if (n := len(set(split_groups(train) or ()))) > 1 else len(train)
        results = ComparisonResults(scores, n_units, float(n_test / (len(data) - n_test)))
    run.directory.confirm()
    results.write(run.directory.location)

    means = pooled.overall | {metric: results.rows_for(metric)[0].mean for metric in METRICS}
    run.directory.write_json("metrics.json", {"test": means})
    names = [f"test_{n}" if n > 1 else "test" for n, s in enumerate(splits, 1) for _ in s.test]
    run.write_predictions({"test": pooled}, pooled.data.ids, names)
    report_comparison(run, results, pooled)
    lead = f"{results.reference}, on {describe_scored(pooled)}"
    log_intervals(lead, means, results.intervals(pooled), run.scorer)
    if caution := size_caution(pooled):
        log.warning("Warning: %s", caution)


def _bootstrap(Y: np.ndarray, units: np.ndarray, fits: Iterable[Predictions]) -> list[Scores]:
    """Score bootstrap draws of the test file.

    Each draw takes the next split's fit, so that the luck of training counts too.
    """
    pairs = zip(cycle(fits), bootstrap_rows(units, Y.shape[1]))
    return [predictions.take(rows).metrics(Y[rows]) for predictions, rows in pairs]
