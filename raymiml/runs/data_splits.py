"""A job's data as its training, validation and test parts."""

import hashlib
import logging
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations, starmap

import numpy as np
import pyarrow as pa

from raymiml.config.job import Job, SplitSection
from raymiml.config.job_paths import PARTS
from raymiml.core.errors import DataWarning, InputError
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.align import Schema, align
from raymiml.data.dataset import LabeledData, fingerprint, kind_of
from raymiml.estimators.inputs import require_labels
from raymiml.evaluation.splits import stratified_split
from raymiml.labels.noise_injection import with_noise

log = logging.getLogger(__name__)

# Each use of the seed has a random stream of its own.
_NOISE, _SUBSAMPLE = 1, 2


@dataclass(frozen=True)
class DataSplits:
    """`fingerprints` has a digest for each file, and one of the training file's `samples` alone.
    `cautions` say which files overlap."""

    train: LabeledData
    validation: LabeledData | None
    test: LabeledData | None
    fingerprints: dict[str, str]
    cautions: list[str]

    def present(self) -> dict[str, LabeledData]:
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    def held_out(self) -> dict[str, LabeledData]:
        return {name: data for name, data in self.present().items() if name != "train"}

    def table(self) -> pa.Table:
        """For split.parquet. If files reuse ids, a later part's get its name in front."""
        ids: list[str] = []
        names: list[str] = []
        for part, data in self.present().items():
            prefix = "" if set(ids).isdisjoint(data.ids) else f"{part}:"
            ids += [prefix + name for name in data.ids]
            names += [part] * len(data)
        return pa.table({"id": ids, "split": names})


def load_splits(job: Job) -> DataSplits:
    """Read the job's files, and split from the training file the parts that it has no file for."""
    files = _read_files(job)
    whole, given = files.train, files.held_out()
    rng = np.random.default_rng(job.seed)
    part_of = stratified_split(whole.Y, split_shares(job.split, given), rng, units_of(whole))
    parts = {name: whole[part_of == i] for i, name in enumerate(PARTS) if (part_of == i).any()}
    for number, name in enumerate(PARTS[:2]):
        if name in parts:
            parts[name] = with_job_noise(parts[name], job, number)
    parts |= given
    held_out = parts.get("validation"), parts.get("test")
    return _announced(DataSplits(parts["train"], *held_out, files.fingerprints, files.cautions))


def load_files(job: Job) -> DataSplits:
    """The job's files as they are, for a run that makes its own splits."""
    return _announced(_read_files(job))


def split_shares(split: SplitSection, given: Collection[str]) -> list[float]:
    """Of the training file, for each part. A part whose file is `given` takes none."""
    shares = [0 if name in given else getattr(split, name) for name in PARTS[1:]]
    if sum(shares) >= 1:
        raise InputError(
            f"split.validation and split.test add up to {sum(shares):g}, which leaves nothing to "
            "train on. Keep their sum below 1."
        )
    return [1 - sum(shares), *shares]


def with_job_noise(data: LabeledData, job: Job, part: int) -> LabeledData:
    rng = np.random.default_rng([job.seed, _NOISE, part])
    return with_noise(data, job.noise.kind, job.noise.rate, rng) if job.noise.rate else data


def units_of(data: LabeledData) -> list[str] | None:
    """What a split must keep together: the groups, or else samples that share an id."""
    return data.groups or (data.ids if len(set(data.ids)) < len(data) else None)


def _read_files(job: Job) -> DataSplits:
    if job.data.train is None:
        raise InputError("There is no data to train on. Name a file, or set data.train in the job.")
    whole = job.data.read(job.data.train)
    require_labels(whole)
    files = {n: getattr(job.data, n) or whole.origin.other_parts.get(n) for n in PARTS[1:]}
    given = {name: _read_held_out(job, path, whole) for name, path in files.items() if path}
    fingerprints = {name: fingerprint(data) for name, data in {"train": whole, **given}.items()}
    fingerprints["samples"] = kind_of(whole).fingerprint(whole.X)
    whole = _subsampled(_with_enough_labels(whole, job.data.min_labels), job)
    _warn_of_repeats(whole)
    for name, data in given.items():
        given[name] = align(_with_enough_labels(data, job.data.min_labels), Schema.of(whole))
    cautions = [*filter(None, starmap(_overlap, combinations([whole, *given.values()], 2)))]
    for caution in cautions:
        warnings.warn(caution, DataWarning, stacklevel=2)
    return DataSplits(whole, given.get("validation"), given.get("test"), fingerprints, cautions)


def _announced(parts: DataSplits) -> DataSplits:
    for name, data in parts.present().items():
        if np.isnan(data.Y).all():
            raise InputError(f"{data.origin.source}: no label of the {name} samples was checked.")
    sizes = listing(f"{len(data):,} {name}" for name, data in parts.present().items())
    labels = counted(parts.train.Y.shape[1], "label")
    log.info("Read %s with %s: %s.", parts.train.kind, labels, sizes)
    return parts


def _with_enough_labels(data: LabeledData, least: int) -> LabeledData:
    if not least or data.Y is None:
        return data
    enough = (data.Y == 1).sum(axis=1) >= least
    if not enough.any():
        raise InputError(
            f"{data.origin.source}: no sample has {counted(least, 'label')}. Lower data.min_labels."
        )
    log.info(
        "%s: %d of %d samples have enough labels.", data.origin.source, enough.sum(), len(data)
    )
    return data[enough]


def _subsampled(data: LabeledData, job: Job) -> LabeledData:
    if job.data.subsample == 1:
        return data
    order = np.random.default_rng([job.seed, _SUBSAMPLE]).permutation(len(data))
    return data[np.sort(order[: max(1, round(job.data.subsample * len(data)))])]


def _read_held_out(job: Job, path: str, train: LabeledData) -> LabeledData:
    """A file that is not split has no need of the group column."""
    optional = {"group": job.data.group} if job.data.group else None
    return replace(job.data, group=None).read(path, optional, Schema.of(train))


def _warn_of_repeats(data: LabeledData) -> None:
    repeated = [name for name, count in Counter(data.ids).items() if count > 1]
    if repeated:
        kept = "" if data.groups else " Samples with one id stay in one part of the split."
        message = f"{data.origin.source} repeats the ids {quoted(repeated, 5)}.{kept}"
        warnings.warn(message, DataWarning, stacklevel=2)


def _overlap(train: LabeledData, held_out: LabeledData) -> str | None:
    if shared := sorted(set(train.groups or ()) & set(held_out.groups or ())):
        overlap = f"the groups {quoted(shared)}"
    elif n_copies := len(_samples(train) & _samples(held_out)):
        overlap = counted(n_copies, "identical sample")
    else:
        return None
    return (
        f"{held_out.origin.source} shares {overlap} with {train.origin.source}, so its scores may flatter the "
        "model."
    )


def _samples(data: LabeledData) -> set[object]:
    if data.kind == "pictures":
        return set(data.X)
    return {hashlib.sha256(sample.tobytes()).digest() for sample in data.X if sample.size}
