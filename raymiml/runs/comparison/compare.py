"""Draw the splits, fit every candidate on each, and write what tells them apart."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np
import pyarrow as pa

from raymiml.config.job import CompareSection, Job
from raymiml.core.errors import InputError, counted, listing
from raymiml.data.dataset import LabeledData, concatenate, is_nonempty
from raymiml.data.groups import SPLIT_NAMES
from raymiml.data.targets import with_trusted_marks
from raymiml.estimators.evaluation import Evaluation
from raymiml.estimators.spec import MethodSpec
from raymiml.evaluation.intervals import bootstrap_rows
from raymiml.evaluation.metrics import METRICS, Scores
from raymiml.evaluation.splits import split_groups, stratified_folds, stratified_split
from raymiml.labels.decision_rule import Predictions
from raymiml.runs.baseline_check import describe_scored, log_intervals, size_caution
from raymiml.runs.comparison.candidates import default_baselines, make_candidates
from raymiml.runs.comparison.results import ComparisonResults
from raymiml.runs.cross_validation import CVSplit, cross_validate, read_predictions
from raymiml.runs.inputs.data_splits import DataSplits, split_shares, with_job_noise
from raymiml.runs.report.write import report_comparison
from raymiml.runs.run import Run, RunMetrics, execute
from raymiml.storage.location import Location, PathLike
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

_DEFAULT_SPLITS = 10
_VALIDATION, _TEST, _UNUSED = 1, 2, 3


def compare(job: Job, output: PathLike, resume: bool = False) -> RunMetrics:
    return execute(job.for_task("compare"), output, resume, _compare)


def _compare(run: Run) -> None:
    run.use_defaults_for_many_fits()
    section, train = _resolve_job(run), run.splits.train
    candidates = make_candidates(run.job, train, section)
    splits = _draw_splits(run.job, run.splits, section.n_repeats or 1)
    if run.is_done():
        return
    specs = [each for each in candidates.values() if isinstance(each, MethodSpec)]
    seconds = sum(spec.estimate_seconds(train[splits[0].train], True) for spec in specs)
    with run.connect(specs, len(splits) * seconds) as context, run.running():
        log.info("Comparing %s on %s.", listing(candidates), counted(len(splits), "split"))
        write_table(run.directory / "split.parquet", _split_table(run.splits, splits))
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
    has_groups = len(set(run.splits.given_train.groups or ())) > 1
    if has_groups and split.test and not (split.n_folds or run.splits.test):
        split = replace(split, n_folds=max(2, round(1 / split.test)))
    rivals = default_baselines(run.job, run.splits.train) if given.rivals is None else given.rivals
    n_repeats = given.n_repeats or max(1, _DEFAULT_SPLITS // (split.n_folds or 1))
    section = replace(given, rivals=rivals, n_repeats=n_repeats)
    run.job = replace(run.job, split=split, compare=section)
    return section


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


def _draw_splits(job: Job, files: DataSplits, n_repeats: int) -> list[CVSplit]:
    """Draw `n_repeats` random splits or cross-validations of the training file.

    Their rows count through all files, one after the other.
    A validation or test file is that part in every split. Without a test file no test part comes
    twice, since it would count as new evidence. Samples that trusted files add are only trained on.
    """
    if files.stored:
        return _stored_splits(files.stored, job.seed, not files.validation)
    if files.test and job.split.n_folds:
        raise InputError("With split.n_folds, the folds are the test parts. Give no test file.")
    if not (files.test or job.split.n_folds or job.split.test):
        raise InputError("A comparison needs test samples. Set split.test above 0, or give --test.")
    given = [np.full(len(data), SPLIT_NAMES.index(name)) for name, data in files.held_out().items()]
    given.insert(0, np.full(files.n_added, _UNUSED))
    # The first split is the one that `train` makes with this seed.
    rng = np.random.default_rng(job.seed)
    splits: list[CVSplit] = []
    for _ in range(n_repeats):
        for part_of in _assign_parts(job, files, rng):
            if not (files.given_train.Y[part_of == 0] == 1).any():
                source = files.train.origin.source
                raise InputError(f"{source}: too few samples have a label to split.")
            of_all_files = np.concatenate([part_of, *given])
            train, validation, test = (np.flatnonzero(of_all_files == part) for part in range(3))
            if files.test or not any(np.array_equal(test, each.test) for each in splits):
                seed = job.seed + len(splits)
                train = np.append(train, files.added_rows(np.append(validation, test)))
                splits.append(CVSplit(train, validation, test, seed, not files.validation))
    if len(splits) < n_repeats * (job.split.n_folds or 1):
        log.info("The data can be split in only %s.", counted(len(splits), "different way"))
    return splits


def _stored_splits(table: pa.Table, seed: int, may_train_on_validation: bool) -> list[CVSplit]:
    """Read what `_split_table` has made."""
    splits = []
    for number, column in enumerate(table.columns[1:]):
        train, validation, test = (np.flatnonzero(column.to_numpy() == n) for n in SPLIT_NAMES)
        splits.append(CVSplit(train, validation, test, seed + number, may_train_on_validation))
    return splits


def _assign_parts(job: Job, files: DataSplits, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield each training sample's part: for one random split, or for each fold."""
    Y, units, n_folds = files.given_train.Y, split_groups(files.given_train), job.split.n_folds
    if not n_folds:
        yield stratified_split(Y, split_shares(job.split, files.held_out()), rng, units)
        return
    folds = stratified_folds(Y, n_folds, rng, units)
    share = 0 if files.validation else job.split.validation
    for fold in np.unique(folds):
        rest, part_of = folds != fold, np.full(len(Y), _TEST)
        rest_units = None if units is None else np.array(units)[rest].tolist()
        # A lone group is all needed for training.
        held = share if len(set(rest_units or np.flatnonzero(rest))) > 1 else 0
        part_of[rest] = stratified_split(Y[rest], [1 - held, held], rng, rest_units)
        yield part_of


def _split_table(files: DataSplits, splits: list[CVSplit]) -> pa.Table:
    """Make split.parquet's table, with a column per split."""
    ids = files.to_table()["id"]
    columns = {"id": ids}
    for number, each in enumerate(splits, start=1):
        part_of = np.full(len(ids), _UNUSED)
        part_of[each.train], part_of[each.validation], part_of[each.test] = 0, _VALIDATION, _TEST
        names = pa.array([*SPLIT_NAMES, None]).take(part_of)
        columns["split" if number == 1 else f"split_{number}"] = names
    return pa.table(columns)
