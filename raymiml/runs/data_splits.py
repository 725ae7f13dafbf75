"""Read a job's files, and split them into training, validation and test data."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, combinations, starmap

import numpy as np
import pyarrow as pa

from raymiml.config.job import Job, SplitSection
from raymiml.config.job_paths import SPLIT_NAMES
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.align import Schema, align
from raymiml.data.dataset import (
    LabeledData,
    concatenate,
    fingerprint,
    is_on_storage,
    kind_of,
    require_loadable,
)
from raymiml.data.kinds.base import digest
from raymiml.data.readers.sample_names import SampleNames
from raymiml.data.targets import Targets
from raymiml.data.trusted import append_unmarked
from raymiml.estimators.inputs import require_labels
from raymiml.evaluation.splits import split_groups, stratified_split
from raymiml.labels.noise_injection import with_noise
from raymiml.runs.trusted_files import apply_trusted, log_trusted, may_teach

log = logging.getLogger(__name__)

# Each use of the seed has a random stream of its own.
_NOISE_STREAM, _SUBSAMPLE_STREAM = 1, 2


@dataclass(frozen=True)
class DataSplits:
    """A run's training, validation and test data.

    fingerprints: a digest of each file, and one of the training file's `samples` alone.
    overlaps: a warning for each pair of files that share groups or samples.
    n_added: how many samples at the end of `train` come from trusted files.
    entry_ids: of an audit, the name that a trusted file has for each sample of all parts.
    """

    train: LabeledData
    validation: LabeledData | None
    test: LabeledData | None
    fingerprints: dict[str, str]
    overlaps: list[str]
    n_added: int = 0
    entry_ids: list[str] = field(default_factory=list)

    @cached_property
    def given_train(self) -> LabeledData:
        """The training data without the added samples. Splits and folds are drawn from this."""
        return self.train[: -self.n_added] if self.n_added else self.train

    def added_rows(self, held_out: np.ndarray) -> np.ndarray:
        """List the added samples that a fit may learn from, if it holds these rows out.

        Rows are counted through all parts, one after the other.
        """
        rows = np.arange(len(self.train) - self.n_added, len(self.train))
        if not self.n_added:
            return rows
        others = concatenate(list(self.by_name().values()))[held_out]
        return np.asarray(rows[may_teach(self.train[rows], others, self.digests)])

    def by_name(self) -> dict[str, LabeledData]:
        """Give the splits that have samples."""
        return {name: data for name in SPLIT_NAMES if (data := getattr(self, name))}

    def held_out(self) -> dict[str, LabeledData]:
        return {name: data for name, data in self.by_name().items() if name != "train"}

    @property
    def has_split_validation(self) -> bool:
        """Whether the validation data was split from the training file, and is no named file."""
        return bool(self.validation) and "validation" not in self.fingerprints

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digest of each stored sample's content. The first use loads and checks them all."""
        return require_loadable(list(self.by_name().values()))

    def to_table(self) -> pa.Table:
        """Make split.parquet's table. If files reuse ids, a later split's get its name in front."""
        ids: list[str] = []
        names: list[str] = []
        for split, data in self.by_name().items():
            prefix = "" if set(ids).isdisjoint(data.ids) else f"{split}:"
            ids += [prefix + name for name in data.ids]
            names += [split] * len(data)
        return pa.table({"id": ids, "split": names})


def load_splits(job: Job) -> DataSplits:
    """Read the job's files, and split from the training file what they do not give.

    A comparison draws its own splits, so it gets the files as they are.
    """
    files, added = _read_files(job)
    if job.task == "compare":
        return _check_and_log(_with_added(files, added))
    whole, given = files.train, files.held_out()
    rng = np.random.default_rng(job.seed)
    shares, groups = split_shares(job.split, given), split_groups(whole)
    split_of = stratified_split(whole.Y, shares, rng, groups, is_on_storage(whole))
    parts = {SPLIT_NAMES[n]: whole[split_of == n] for n in np.unique(split_of)}
    for number, name in enumerate(SPLIT_NAMES[:2]):
        if name in parts:
            parts[name] = with_job_noise(parts[name], job, number)
    splits = replace(files, **parts)  # type: ignore[arg-type]
    return _check_and_log(_with_added(splits, added))


def split_shares(split: SplitSection, given: Collection[str]) -> list[float]:
    """List each split's share of the training file. One whose file is `given` takes none."""
    shares = [0 if name in given else getattr(split, name) for name in SPLIT_NAMES[1:]]
    if sum(shares) >= 1:
        raise InputError(
            f"split.validation and split.test add up to {sum(shares):g}, which leaves nothing to "
            "train on. Keep their sum below 1."
        )
    return [1 - sum(shares), *shares]


def with_job_noise(data: LabeledData, job: Job, split_number: int) -> LabeledData:
    """Inject the label noise that the job asks for, if any."""
    rng = np.random.default_rng([job.seed, _NOISE_STREAM, split_number])
    return with_noise(data, job.noise.kind, job.noise.rate, rng) if job.noise.rate else data


def _read_files(job: Job) -> tuple[DataSplits, LabeledData | None]:
    """Read the data files with their trusted marks, and the trusted files' own samples."""
    if job.data.train is None:
        raise InputError("There is no data to train on. Name a file, or set data.train in the job.")
    whole = job.data.read(job.data.train)
    require_labels(whole)
    paths = {n: getattr(job.data, n) or whole.origin.other_parts.get(n) for n in SPLIT_NAMES[1:]}
    given = {name: _read_held_out(job, path, whole) for name, path in paths.items() if path}
    fingerprints = {name: fingerprint(data) for name, data in {"train": whole, **given}.items()}
    fingerprints["samples"] = kind_of(whole).fingerprint(whole.X)
    # A trusted file may name any sample, also one that the job leaves out.
    files = {"train": whole, **given}
    kept = {name: _rows_with_min_labels(data, job.data.min_labels) for name, data in files.items()}
    kept["train"] = _subsample(kept["train"], job)
    files |= {name: align(data, Schema.of(whole)) for name, data in given.items()}
    entry_ids = _entry_ids(files, kept) if job.task == "audit" else []
    added = None
    if job.data.trusted_paths:
        files, added = apply_trusted(job, files)
        marks = [data.trusted for data in files.values()]
        fingerprints["trusted"] = digest(marks, added and fingerprint(added))
    files = {n: data if len(kept[n]) == len(data) else data[kept[n]] for n, data in files.items()}
    _warn_of_repeated_ids(files["train"])
    overlaps = [*filter(None, starmap(_describe_overlap, combinations(files.values(), 2)))]
    for overlap in overlaps:
        warn_of_data(overlap)
    parts = files["train"], files.get("validation"), files.get("test")
    return DataSplits(*parts, fingerprints, overlaps, entry_ids=entry_ids), added


def _entry_ids(files: dict[str, LabeledData], kept: dict[str, np.ndarray]) -> list[str]:
    """Name the kept samples by their places in the whole files, which no job setting changes."""
    names, starts = SampleNames(files).names, accumulate(map(len, files.values()), initial=0)
    return [names[start + row] for start, n in zip(starts, files, strict=False) for row in kept[n]]


def _with_added(splits: DataSplits, added: LabeledData | None) -> DataSplits:
    """Append the trusted files' own samples to the training data, unless they are held out."""
    if added and (held_out := list(splits.held_out().values())):
        teaches = np.logical_and.reduce([may_teach(added, part) for part in held_out])
        if left_out := [added.ids[row] for row in np.flatnonzero(~teaches)]:
            warn_of_data(
                f"Training leaves out {counted(len(left_out), 'trusted sample')} with the group or "
                f"the content of held-out samples: {quoted(left_out, 5)}."
            )
        added = added[teaches] if teaches.any() else None
    if not added:
        return splits
    n_given, ids = len(splits.train), splits.entry_ids
    train = append_unmarked(splits.train, added)
    train.trusted[n_given:] = added.trusted
    entry_ids = ids and [*ids[:n_given], *added.ids, *ids[n_given:]]
    return replace(splits, train=train, n_added=len(added), entry_ids=entry_ids)


def _check_and_log(splits: DataSplits) -> DataSplits:
    for name, data in splits.by_name().items():
        if np.isnan(Targets.of(data).marks).all():
            raise InputError(f"{data.origin.source}: no label of the {name} samples was checked.")
    sizes = listing(f"{len(data):,} {name}" for name, data in splits.by_name().items())
    labels = counted(splits.train.Y.shape[1], "label")
    log.info("Read %s with %s: %s.", splits.train.kind, labels, sizes)
    if splits.train.trusted is not None:
        log_trusted(splits.by_name())
    return splits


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


def _describe_overlap(train: LabeledData, held_out: LabeledData) -> str | None:
    """Say which groups or how many identical samples two files share, if any."""
    keys = (set(kind_of(data).duplicate_keys(data.X)) for data in (train, held_out))
    if shared := sorted(set(train.groups or ()) & set(held_out.groups or ())):
        overlap = f"the groups {quoted(shared)}"
    elif n_copies := len(set.intersection(*keys) - {None}):
        overlap = counted(n_copies, "identical sample")
    else:
        return None
    return (
        f"{held_out.origin.source} shares {overlap} with {train.origin.source}, so its scores may "
        "flatter the model."
    )
