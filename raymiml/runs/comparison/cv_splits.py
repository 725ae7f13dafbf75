"""Draw the splits of a comparison, as rows of all its files one after the other."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raymiml.config.job import Job
from raymiml.config.job_paths import SPLIT_NAMES
from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.evaluation.splits import split_groups, stratified_folds, stratified_split
from raymiml.runs.cross_validation import CVSplit
from raymiml.runs.inputs.data_splits import DataSplits, split_shares

log = logging.getLogger(__name__)

_VALIDATION, _TEST, _UNUSED = 1, 2, 3


def draw_splits(job: Job, files: DataSplits, n_repeats: int) -> list[CVSplit]:
    """Draw `n_repeats` random splits or cross-validations of the training file.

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
                raise InputError(
                    f"{files.train.origin.source}: too few samples have a label to split."
                )
            train, validation, test = (
                np.flatnonzero(np.concatenate([part_of, *given]) == part) for part in range(3)
            )
            if files.test or not any(np.array_equal(test, each.test) for each in splits):
                seed = job.seed + len(splits)
                train = np.append(train, files.added_rows(np.append(validation, test)))
                splits.append(CVSplit(train, validation, test, seed, not files.validation))
    if len(splits) < n_repeats * (job.split.n_folds or 1):
        log.info("The data can be split in only %s.", counted(len(splits), "different way"))
    return splits


def _stored_splits(table: pa.Table, seed: int, may_train_on_validation: bool) -> list[CVSplit]:
    """Read what `split_table` has made."""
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


def split_table(files: DataSplits, splits: list[CVSplit]) -> pa.Table:
    """Make split.parquet's table, with a column per split."""
    ids = files.to_table()["id"]
    columns = {"id": ids}
    for number, each in enumerate(splits, start=1):
        part_of = np.full(len(ids), _UNUSED)
        part_of[each.train], part_of[each.validation], part_of[each.test] = 0, _VALIDATION, _TEST
        names = pa.array([*SPLIT_NAMES, None]).take(part_of)
        columns["split" if number == 1 else f"split_{number}"] = names
    return pa.table(columns)
