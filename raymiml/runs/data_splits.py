"""Read a job's files, and split them into training, validation and test data."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, starmap

import numpy as np
import pyarrow as pa

from raymiml.config.job import Job, SplitSection
from raymiml.config.job_paths import SPLIT_NAMES
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.align import Schema, align
from raymiml.data.dataset import LabeledData, fingerprint, kind_of, require_loadable
from raymiml.estimators.inputs import require_labels
from raymiml.evaluation.splits import split_groups, stratified_split
from raymiml.labels.noise_injection import with_noise

log = logging.getLogger(__name__)

# Each use of the seed has a random stream of its own.
_NOISE_STREAM, _SUBSAMPLE_STREAM = 1, 2


@dataclass(frozen=True)
class DataSplits:
    """A run's training, validation and test data.

    fingerprints: a digest of each file, and one of the training file's `samples` alone.
    overlaps: a warning for each pair of files that share groups or samples.
    """

    train: LabeledData
    validation: LabeledData | None
    test: LabeledData | None
    fingerprints: dict[str, str]
    overlaps: list[str]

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
    files = _read_files(job)
    if job.task == "compare":
        return _check_and_log(files)
    whole, given = files.train, files.held_out()
    rng = np.random.default_rng(job.seed)
    split_of = stratified_split(whole.Y, split_shares(job.split, given), rng, split_groups(whole))
    parts = {SPLIT_NAMES[n]: whole[split_of == n] for n in np.unique(split_of)}
    for number, name in enumerate(SPLIT_NAMES[:2]):
        if name in parts:
            parts[name] = with_job_noise(parts[name], job, number)
    return _check_and_log(replace(files, **parts))  # type: ignore[arg-type]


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


def _read_files(job: Job) -> DataSplits:
    if job.data.train is None:
        raise InputError("There is no data to train on. Name a file, or set data.train in the job.")
    whole = job.data.read(job.data.train)
    require_labels(whole)
    paths = {n: getattr(job.data, n) or whole.origin.other_parts.get(n) for n in SPLIT_NAMES[1:]}
    given = {name: _read_held_out(job, path, whole) for name, path in paths.items() if path}
    fingerprints = {name: fingerprint(data) for name, data in {"train": whole, **given}.items()}
    fingerprints["samples"] = kind_of(whole).fingerprint(whole.X)
    whole = _subsample(_keep_min_labels(whole, job.data.min_labels), job)
    _warn_of_repeated_ids(whole)
    for name, data in given.items():
        given[name] = align(_keep_min_labels(data, job.data.min_labels), Schema.of(whole))
    pairs = combinations([whole, *given.values()], 2)
    overlaps = [*filter(None, starmap(_describe_overlap, pairs))]
    for overlap in overlaps:
        warn_of_data(overlap)
    return DataSplits(whole, given.get("validation"), given.get("test"), fingerprints, overlaps)


def _check_and_log(splits: DataSplits) -> DataSplits:
    for name, data in splits.by_name().items():
        if np.isnan(data.Y).all():
            raise InputError(f"{data.origin.source}: no label of the {name} samples was checked.")
    sizes = listing(f"{len(data):,} {name}" for name, data in splits.by_name().items())
    labels = counted(splits.train.Y.shape[1], "label")
    log.info("Read %s with %s: %s.", splits.train.kind, labels, sizes)
    return splits


def _keep_min_labels(data: LabeledData, min_labels: int) -> LabeledData:
    """Keep the samples that have at least `min_labels` labels."""
    if not min_labels or data.Y is None:
        return data
    enough, source = (data.Y == 1).sum(axis=1) >= min_labels, data.origin.source
    if not enough.any():
        raise InputError(
            f"{source}: no sample has {counted(min_labels, 'label')}. Lower data.min_labels."
        )
    log.info("%s: %d of %d samples have enough labels.", source, enough.sum(), len(data))
    return data[enough]


def _subsample(data: LabeledData, job: Job) -> LabeledData:
    if job.data.subsample == 1:
        return data
    order = np.random.default_rng([job.seed, _SUBSAMPLE_STREAM]).permutation(len(data))
    return data[np.sort(order[: max(1, round(job.data.subsample * len(data)))])]


def _read_held_out(job: Job, path: str, train: LabeledData) -> LabeledData:
    """Read a validation or test file. It is not split, so it may lack the group column."""
    optional = train.origin.inferred_options | ({"group": job.data.group} if job.data.group else {})

    def medians() -> np.ndarray:
        return np.asarray(np.median(np.concatenate(kind_of(train).matrices(train.X)), axis=0))

    return replace(job.data, group=None).read(
        path, optional, Schema.of(train), training_medians=medians
    )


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
