"""Rank a data set's entries by how likely they are wrong, with models that did not see them."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raymiml.cluster.connection import worth_starting
from raymiml.config.job import Job
from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.dataset import LabeledData, concatenate
from raymiml.evaluation.splits import stratified_folds
from raymiml.labels.noise_rates import error_probabilities, top_suspects
from raymiml.runs.cross_validation import CVSplit, Fits
from raymiml.runs.data_splits import units_of
from raymiml.runs.report.write import report_audit
from raymiml.runs.run import Outcome, Run
from raymiml.runs.scoring import Outputs, Scored
from raymiml.storage.location import PathLike
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

_DEFAULT_FOLDS = 5
# suspects.csv lists this many entries at least, and more if the labels given are more.
_MIN_LISTED = 1000


def audit(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    split = replace(job.split, validation=0, test=0, n_folds=job.split.n_folds or _DEFAULT_FOLDS)
    run = Run.open(replace(job.for_task("audit"), split=split), output, resume)
    run.prefer_frozen()
    if not run.directory.is_done(run.job, run.parts):
        data = concatenate(list(run.parts.present().values()))
        rounds = _rounds(run.parts.train, len(data), split.n_folds or 0, job.seed)
        seconds = len(rounds) * run.model._fit_seconds(run.parts.train, False)
        with run.connected(worth_starting(seconds)), run.directory.running(run.job, run.parts):
            fits = Fits([run.model], rounds, run.directory.scratch)
            fits.run(data, run.model.resources, "Folds")
            outputs = _merged(rounds, fits.outputs(), data.Y.shape)
            doubt = error_probabilities(outputs.logits, data.Y)
            _write_suspects(run, data, doubt)
            noise, scored = _noise_by_label(data, doubt), _by_part(run, outputs)
            run.directory.write_json("noise.json", noise)
            run.write_scores({name: each.assessment for name, each in scored.items()})
            report_audit(run, scored["out_of_fold"], data, doubt, noise)
    return run.outcome()


def _rounds(train: LabeledData, n_samples: int, n_folds: int, seed: int) -> list[CVSplit]:
    """Every round also scores the files that were given for validation and test."""
    folds = stratified_folds(train.Y, n_folds, np.random.default_rng(seed), units_of(train))
    labelled = np.unique(folds[(train.Y == 1).any(axis=1)])
    if len(labelled) < 2:
        raise InputError(
            f"{train.origin.source}: too few samples have a label to check any by the rest."
        )
    rows, others = np.split(np.arange(n_samples), [len(train)])
    return [
        CVSplit(rows[folds != n], rows[:0], np.append(rows[folds == n], others), seed)
        for n in np.unique(folds)
    ]


def _merged(rounds: list[CVSplit], results: Iterable[Outputs], shape: tuple[int, ...]) -> Outputs:
    sums, n_models = np.zeros((3, *shape)), np.zeros((shape[0], 1))
    for each, outputs in zip(rounds, results, strict=True):
        sums[:, each.held] += np.array(outputs)
        n_models[each.held] += 1
    scores, logits, predicted = sums / n_models
    return Outputs(scores, logits, predicted >= 0.5)


def _write_suspects(run: Run, data: LabeledData, doubt: np.ndarray) -> None:
    rows, labels = top_suspects(doubt, data.Y, max(_MIN_LISTED, 2 * int((data.Y == 1).sum())))
    given, ids = data.Y[rows, labels].astype(int), run.parts.table()["id"]
    columns = {"id": ids.take(rows), "label": pa.array(data.label_names).take(labels)}
    columns |= {"given": given, "suggested": 1 - given, "score": doubt[rows, labels].round(6)}
    write_table(run.directory / "suspects.csv", pa.table(columns))


def _noise_by_label(data: LabeledData, doubt: np.ndarray) -> dict[str, dict[str, float]]:
    n_given = (data.Y == 1).sum(axis=0)
    n_false, n_missing = (np.where(mark == data.Y, doubt, 0).sum(axis=0) for mark in (1, 0))
    log.info(
        "Of %s given, about %d are false, and about %d more are missing.",
        counted(n_given.sum(), "label"),
        round(n_false.sum()),
        round(n_missing.sum()),
    )
    columns = (counts.round(1).tolist() for counts in (n_given, n_false, n_missing))
    return {
        name: dict(zip(("n_given", "n_false", "n_missing"), row, strict=True))
        for name, *row in zip(data.label_names, *columns, strict=True)
    }


def _by_part(run: Run, outputs: Outputs) -> dict[str, Scored]:
    start, scored = 0, {}
    for name, part in run.parts.present().items():
        own, start = slice(start, start + len(part)), start + len(part)
        scored["out_of_fold" if name == "train" else name] = Scored(part, outputs.taken(own))
    return scored
