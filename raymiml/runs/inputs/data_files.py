"""Read a job's data files and trusted files, and keep the samples that it asks for."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from raymiml.config.job import Job
from raymiml.config.job_paths import SPLIT_NAMES
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, quoted
from raymiml.data.align import Schema, align
from raymiml.data.dataset import LabeledData, fingerprint, kind_of
from raymiml.data.kinds.base import digest
from raymiml.data.kinds.files import load_samples
from raymiml.data.kinds.pictures import Pictures
from raymiml.data.readers.labels.sample_names import SampleNames
from raymiml.estimators.inputs import require_labels
from raymiml.runs.inputs.trusted_files import apply_trusted

log = logging.getLogger(__name__)

_SUBSAMPLE_STREAM = 2


@dataclass(frozen=True)
class DataFiles:
    """What a job's files hold, aligned to the training file and with their trusted marks.

    by_name: the training file, and those for validation and test if there are any.
    fingerprints: a digest of each file, and one of the training file's `samples` alone.
    added: the samples that only trusted files have.
    entry_ids: of an audit, the name that a trusted file has for each sample of each file.
    """

    by_name: dict[str, LabeledData]
    fingerprints: dict[str, str]
    added: LabeledData | None
    entry_ids: dict[str, list[str]]


def read_files(job: Job) -> DataFiles:
    if job.data.train is None:
        raise InputError("There is no data to train on. Name a file, or set data.train in the job.")
    whole = job.data.read(job.data.train)
    require_labels(whole)
    # A comparison's folds take the place of a test part that the file names.
    has_folds = job.task == "compare" and job.split.n_folds
    named = whole.origin.other_parts | ({"test": ""} if has_folds else {})
    paths = {name: getattr(job.data, name) or named.get(name) for name in SPLIT_NAMES[1:]}
    given = {name: _read_held_out(job, path, whole) for name, path in paths.items() if path}
    files = {"train": whole, **given}
    fingerprints = {name: fingerprint(data) for name, data in files.items()}
    fingerprints["samples"] = kind_of(whole).fingerprint(whole.X)
    # A trusted file may name any sample, also one that the job leaves out.
    kept = {name: _rows_with_min_labels(data, job.data.min_labels) for name, data in files.items()}
    kept["train"] = _subsample(kept["train"], job)
    files |= {name: align(data, Schema.of(whole)) for name, data in given.items()}
    entry_ids = _entry_ids(files, kept) if job.task == "audit" else {}
    added = None
    if job.data.trusted_paths:
        files, added = apply_trusted(job, files)
        marks = [data.trusted for data in files.values()]
        fingerprints["trusted"] = digest(marks, added and fingerprint(added))
    files = {n: data if len(kept[n]) == len(data) else data[kept[n]] for n, data in files.items()}
    if len({type(kind_of(data)) for data in filter(None, [*files.values(), added])}) > 1:
        files, added = {n: _in_memory(d) for n, d in files.items()}, added and _in_memory(added)
    _warn_of_repeated_ids(files["train"])
    return DataFiles(files, fingerprints, added, entry_ids)


def _in_memory(data: LabeledData) -> LabeledData:
    """Load pictures that are files, so that they can be joined with those that are not."""
    if type(kind_of(data)) is not Pictures:
        return data
    return replace(data, X=list(load_samples(data.X, lambda content, _: content)))


def _entry_ids(files: dict[str, LabeledData], kept: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """Name the kept samples by their places in the whole files, which no job setting changes."""
    names, starts = SampleNames(files).names, accumulate(map(len, files.values()), initial=0)
    return {
        name: [names[start + row] for row in kept[name]]
        for start, name in zip(starts, files, strict=False)
    }


def _rows_with_min_labels(data: LabeledData, min_labels: int) -> np.ndarray:
    """List the samples that are given at least `min_labels` labels."""
    if not min_labels or data.Y is None:
        return np.arange(len(data))
    enough, source = (data.Y == 1).sum(axis=1) >= min_labels, data.origin.source
    if not enough.any():
        raise InputError(
            f"{source}: no sample has {counted(min_labels, 'label')}. Lower data.min_labels."
        )
    log.info("%s: %d of %d samples have enough labels.", source, enough.sum(), len(data))
    return np.flatnonzero(enough)


def _subsample(rows: np.ndarray, job: Job) -> np.ndarray:
    order = np.random.default_rng([job.seed, _SUBSAMPLE_STREAM]).permutation(len(rows))
    return np.asarray(rows[np.sort(order[: max(1, round(job.data.subsample * len(rows)))])])


def _read_held_out(job: Job, path: str, train: LabeledData) -> LabeledData:
    """Read a validation or test file. It is not split, so it may lack the group column."""
    optional = train.origin.inferred_options | ({"group": job.data.group} if job.data.group else {})
    return replace(job.data, group=None).read_like(path, train, optional)


def _warn_of_repeated_ids(data: LabeledData) -> None:
    if repeated := [name for name, count in Counter(data.ids).items() if count > 1]:
        kept = "" if data.groups else " Samples with one id stay in one part of the split."
        warn_of_data(f"{data.origin.source} repeats the ids {quoted(repeated, 5)}.{kept}")
