"""`raymiml audit`: rank entries by how likely they are wrong, with models that did not see them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raymiml.config.job import Job, SplitSection, as_arguments
from raymiml.core.errors import InputError
from raymiml.core.progress import run_silently
from raymiml.data.dataset import LabeledData, concatenate, is_nonempty, kind_of
from raymiml.data.gaps import filled_from_first
from raymiml.data.targets import Targets
from raymiml.estimators.context import FitContext
from raymiml.estimators.encoding import fit_encoder, training_arrays
from raymiml.estimators.evaluation import Evaluation
from raymiml.evaluation.splits import split_groups, stratified_folds
from raymiml.labels.correction import correct_labels
from raymiml.labels.decision_rule import Predictions
from raymiml.labels.noise_rates import error_probabilities, rank_suspects
from raymiml.labels.questions import draw_entries, drawing_keys, given_label_weights
from raymiml.runs.auditing.findings import (
    SUSPECTS,
    TO_CHECK,
    count_errors,
    describe_errors,
    is_reviewed,
    without_trusted,
)
from raymiml.runs.cross_validation import CVSplit, cross_validate, read_locations, read_predictions
from raymiml.runs.inputs.data_splits import DataSplits
from raymiml.runs.report.review import Entry
from raymiml.runs.report.write import report_audit
from raymiml.runs.run import Run, RunMetrics, execute
from raymiml.storage.location import Location, PathLike
from raymiml.storage.tables import csv_lines

log = logging.getLogger(__name__)

_DEFAULT_FOLDS, _N_TO_CHECK = 5, 1000
# suspects.csv lists this many entries at least, and more if the labels given are more.
_MIN_SUSPECTS = 1000


def audit(job: Job, output: PathLike, resume: bool = False) -> RunMetrics:
    split = SplitSection(validation=0, test=0, n_folds=job.split.n_folds or _DEFAULT_FOLDS)
    folded = replace(job.for_task("audit"), split=split)
    return execute(folded, output, resume, partial(_audit, job))


def _audit(given: Job, run: Run) -> None:
    run.use_defaults_for_many_fits()
    if run.is_done():
        return
    spec, data = run.job.spec, concatenate(list(run.splits.by_name().values()))
    folds = _make_folds(run.job, run.splits, len(data))
    seconds = len(folds) * spec.estimate_seconds(run.splits.train, False)
    with run.connect([spec], seconds) as context, run.running():
        [files] = cross_validate([spec], data, folds, context, "Folds")
        predictions = _average(folds, map(read_predictions, files), data.Y.shape)
        if spec.is_exclusive(data):
            predictions = predictions.with_one_label(is_nonempty(data))
        p_wrong = without_trusted(error_probabilities(predictions.logits, data.Y), data)
        to_check = _entries_to_check(run, data, context)
        _write_lists(run, data, p_wrong, to_check)
        noise = count_errors(data, predictions.logits, p_wrong)
        log.info("%s", describe_errors(noise))
        scored = _evaluate_splits(run, predictions)
        run.directory.write_json("noise.json", noise)
        run.write_metrics(scored)
        locate = partial(_locate, folds, files)
        # An earlier audit's job.yaml holds nothing out, and a model of it would go unscored.
        own = given.split if given.split.validation or given.split.test else SplitSection()
        arguments = as_arguments(replace(given, split=replace(own, n_folds=None)), spec.name)
        report_audit(run, scored["out_of_fold"], p_wrong, to_check, locate, noise, arguments)


def _write_lists(run: Run, data: LabeledData, p_wrong: np.ndarray, to_check: list[Entry]) -> None:
    """Write suspects.csv and to_check.csv, unless they are there and reviewed."""

    def cells(entry: Entry) -> tuple[str, str, int]:
        return run.splits.entry_ids[entry[0]], data.label_names[entry[1]], int(data.Y[entry])

    ranked = rank_suspects(p_wrong, max(_MIN_SUSPECTS, 2 * int((data.Y == 1).sum())))
    suspects = [(*cells(e), 1 - int(data.Y[e]), float(p_wrong[e].round(6))) for e in ranked]
    lists = (SUSPECTS, ("suggested", "score"), suspects), (TO_CHECK, (), map(cells, to_check))
    run.directory.confirm()
    for name, columns, rows in lists:
        if is_reviewed(file := run.directory / name):
            log.info("%s holds a reviewer's answers, and is kept as it is.", file)
        else:
            header = "id", "label", "given", *columns, "checked"
            file.write(csv_lines([header, *((*row, None) for row in rows)]))


def _entries_to_check(run: Run, data: LabeledData, context: FitContext) -> list[Entry]:
    """Draw the entries that teach most, by the labels as the answers so far correct them."""
    spec, seed = run.job.spec, run.job.seed

    def as_arrays(part: LabeledData) -> LabeledData:
        encoder = fit_encoder(spec, part, context)
        return training_arrays(encoder, part, context) if encoder else part

    [filled] = run_silently(filled_from_first, [data], context.executor)
    corrected, _ = run_silently(
        correct_labels, filled, None, as_arrays, seed, True, context.executor
    )
    probabilities = None if corrected is filled else Targets.of(corrected).probabilities
    weights = given_label_weights(data.Y, data.trusted, probabilities)
    # Each round has other trusted entries, and so draws anew.
    rng = np.random.default_rng([seed, int(Targets.of(data).is_trusted.sum())])
    return draw_entries(drawing_keys(weights * is_nonempty(data)[:, None], rng), _N_TO_CHECK)


def _make_folds(job: Job, splits: DataSplits, n_samples: int) -> list[CVSplit]:
    """Fold the training file. Every fold also predicts the validation and test files.

    Samples that trusted files add are only trained on.
    """
    train, seed, n_folds = splits.given_train, job.seed, job.split.n_folds
    assert n_folds
    rng = np.random.default_rng(seed)
    folds = stratified_folds(train.Y, n_folds, rng, split_groups(train))
    if len(np.unique(folds[(train.Y == 1).any(axis=1)])) < 2:
        source = train.origin.source
        raise InputError(f"{source}: too few samples have a label to check any by the rest.")
    rows, _, others = np.split(np.arange(n_samples), [len(train), len(splits.train)])
    tests = {n: np.append(rows[folds == n], others) for n in np.unique(folds)}
    teaches = ~np.isin(rows, splits.shared_rows)
    learned = (np.append(rows[teaches & (folds != n)], splits.added_rows(tests[n])) for n in tests)
    return [
        CVSplit(own, rows[:0], test, seed, finds_locations=bool(kind_of(train).encoder))
        for own, test in zip(learned, tests.values(), strict=True)
    ]


def _average(
    folds: list[CVSplit], by_fold: Iterable[Predictions], shape: tuple[int, ...]
) -> Predictions:
    """Average, for each sample, the predictions of the folds that left it out."""
    sums, n_models = np.zeros((len(Predictions._fields), *shape)), np.zeros((shape[0], 1))
    for fold, predictions in zip(folds, by_fold, strict=True):
        sums[:, fold.test] += np.array(predictions)
        n_models[fold.test] += 1
    means = Predictions(*sums / np.maximum(n_models, 1))
    return means._replace(labels=means.labels >= 0.5)


def _locate(
    folds: list[CVSplit], files: list[Location], entries: Sequence[Entry]
) -> dict[Entry, np.ndarray]:
    """Find where in its sample each entry's label scores highest, by a fit that left it out."""
    found: dict[Entry, np.ndarray] = {}
    for fold, file in zip(folds, files, strict=True):
        if (locations := read_locations(file)) is not None:
            positions = {row: n for n, row in enumerate(fold.test.tolist())}
            own = (entry for entry in entries if entry[0] in positions)
            found |= {(row, label): locations[positions[row], label].copy() for row, label in own}
    return found


def _evaluate_splits(run: Run, predictions: Predictions) -> dict[str, Evaluation]:
    start, scored = 0, {}
    for name, part in run.splits.by_name().items():
        key, own = ("out_of_fold", run.splits.given_train) if name == "train" else (name, part)
        scored[key] = Evaluation(own, predictions.take(slice(start, start + len(own))), run.scorer)
        start += len(part)
    return scored
