"""Rank a data set's entries by how likely they are wrong, with models that did not see them."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raymiml import metrics
from raymiml.cluster.connection import worth_starting
from raymiml.data.dataset import LabeledData, joined
from raymiml.data.splits import fold_numbers
from raymiml.errors import InputError, counted
from raymiml.noise_model import doubts
from raymiml.progress import stage
from raymiml.runs.fits import Outputs, Round, fit_rounds
from raymiml.runs.job import Job
from raymiml.runs.run import Outcome, Run
from raymiml.storage.location import PathLike
from raymiml.storage.tables import write_table

log = logging.getLogger(__name__)

OUT_OF_FOLD = "out_of_fold"
_USUAL_FOLDS = 5
# suspects.csv lists this many entries at least, and more if the labels given are more.
_LEAST_LISTED = 1000


def audit(job: Job, output: PathLike, resume: bool = False) -> Outcome:
    split = replace(job.split, validation=0, test=0, n_folds=job.split.n_folds or _USUAL_FOLDS)
    run = Run.open(replace(job, task="audit", search=None, split=split), output, resume)
    if run.parts.train.kind == "pictures" and "freeze_backbone" not in run.given:
        # Fine-tuning once per fold takes hours, and a frozen backbone minutes.
        run.job = replace(run.job, model=run.job.model | {"freeze_backbone": True})
        run.model.set_params(freeze_backbone=True)
    if not run.directory.is_done(run.job, run.parts):
        data = joined(list(run.parts.present().values()))
        rounds = _rounds(run.parts.train, len(data), split.n_folds or 0, job.seed)
        seconds = len(rounds) * run.model._fit_seconds(run.parts.train, False)
        with run.connected(worth_starting(seconds)), run.directory.running(run.job, run.parts):
            with stage("Folds", total=len(rounds)) as progress:
                results = fit_rounds(run.model, data, rounds, run.directory.scratch, progress)
            _write(run, data, _merged(rounds, results, data.Y.shape))
    return run.outcome()


def _rounds(train: LabeledData, n_samples: int, n_folds: int, seed: int) -> list[Round]:
    """Every round also scores the files that were given for validation and test."""
    units = train.groups or (train.ids if len(set(train.ids)) < len(train) else None)
    folds = fold_numbers(train.Y, n_folds, np.random.default_rng(seed), units)
    labelled = np.unique(folds[(train.Y == 1).any(axis=1)])
    if len(labelled) < 2:
        raise InputError(f"{train._source}: too few samples have a label to check any by the rest.")
    others = np.arange(len(train), n_samples)
    return [
        Round(f"fold{n}", np.flatnonzero(folds != n), np.append(np.flatnonzero(folds == n), others))
        for n in np.unique(folds)
    ]


def _merged(rounds: list[Round], results: list[Outputs], shape: tuple[int, ...]) -> Outputs:
    sums, n_models = np.zeros((3, *shape)), np.zeros((shape[0], 1))
    for each, outputs in zip(rounds, results, strict=True):
        sums[:, each.held] += np.array(outputs)
        n_models[each.held] += 1
    scores, logits, predicted = sums / n_models
    return Outputs(scores, logits, predicted >= 0.5)


def _write(run: Run, data: LabeledData, outputs: Outputs) -> None:
    doubt = doubts(outputs.logits, data.Y)
    ids = run.parts.table()["id"]
    order = np.argsort(-np.nan_to_num(doubt, nan=-1), axis=None, kind="stable")
    n_listed = min(max(_LEAST_LISTED, 2 * (data.Y == 1).sum()), (~np.isnan(data.Y)).sum())
    rows, labels = np.unravel_index(order[:n_listed], doubt.shape)
    given = data.Y[rows, labels].astype(int)
    columns = {"id": ids.take(rows), "label": pa.array(data.label_names).take(labels)}
    columns |= {"given": given, "suggested": 1 - given, "score": doubt[rows, labels].round(6)}
    write_table(run.directory / "suspects.csv", pa.table(columns))

    n_false, n_missing = (np.where(mark == data.Y, doubt, 0).sum(axis=0) for mark in (1, 0))
    noise = {
        name: {"n_given": int(given), "n_false": round(false, 1), "n_missing": round(missing, 1)}
        for name, given, false, missing in zip(
            data.label_names,
            (data.Y == 1).sum(axis=0),
            n_false.tolist(),
            n_missing.tolist(),
            strict=True,
        )
    }
    run.directory.write_json("noise.json", noise)
    log.info(
        "Of %s given, about %d are false, and about %d more are missing.",
        counted((data.Y == 1).sum(), "label"),
        round(n_false.sum()),
        round(n_missing.sum()),
    )
    start, overall, by_label = 0, {}, {}
    for name, part in run.parts.present().items():
        own, start = slice(start, start + len(part)), start + len(part)
        name = OUT_OF_FOLD if name == "train" else name
        scored = part.Y, outputs.scores[own], outputs.predicted[own]
        overall[name] = metrics.overall(*scored)
        by_label[name] = dict(zip(data.label_names, metrics.by_label(*scored), strict=True))
    run.directory.write_json("labels.json", by_label)
    run.directory.write_json("metrics.json", overall)
