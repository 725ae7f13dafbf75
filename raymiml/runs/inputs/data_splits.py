"""Split a job's files into training, validation and test data."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from raymiml.config.job import Job, SplitSection
from raymiml.config.job_paths import SPLIT_NAMES
from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.executor import Executor
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.copies import with_copy_keys
from raymiml.data.dataset import LabeledData, concatenate, require_loadable
from raymiml.data.gaps import filled_from_first
from raymiml.data.targets import Targets
from raymiml.data.trusted import append_unmarked
from raymiml.estimators.context import FitContext
from raymiml.estimators.training_samples import recognise
from raymiml.estimators.warm_start import EarlierModel
from raymiml.evaluation.splits import split_groups, stratified_split
from raymiml.labels.noise_injection import with_noise
from raymiml.runs.inputs.data_files import DataFiles
from raymiml.runs.inputs.given_parts import (
    GivenParts,
    Part,
    given_parts,
    note_shared_sites,
    require_enough_units,
)
from raymiml.runs.inputs.trusted_files import log_trusted, may_teach

log = logging.getLogger(__name__)

# Each use of the seed has a random stream of its own.
_NOISE_STREAM = 1


@dataclass(frozen=True)
class DataSplits:
    """A run's training, validation and test data.

    fingerprints: a digest of each file, and one of the training file's `samples` alone.
    notes: what a reader of the scores should know of the split.
    n_added: how many samples at the end of `train` come from trusted files.
    entry_ids: of an audit, the name that a trusted file has for each sample of all parts.
    shared_rows: of an audit, the training rows that it checks but does not learn from.
    has_split_validation: the validation part was drawn from the training file.
    digests: that of each stored sample's content.
    stored: the split.parquet of a finished run, if these are its parts.
    """

    train: LabeledData
    validation: LabeledData | None
    test: LabeledData | None
    fingerprints: dict[str, str]
    notes: list[str] = field(default_factory=list)
    n_added: int = 0
    entry_ids: list[str] = field(default_factory=list)
    shared_rows: Sequence[int] = ()
    has_split_validation: bool = False
    digests: dict[str, str] = field(default_factory=dict)
    stored: pa.Table | None = None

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

    def follows(self, stored: pa.Table | None) -> bool:
        """Tell whether split.parquet lists these parts. A comparison's divides the first again."""
        if not stored or not stored["id"].equals((table := self.to_table())["id"]):
            return False
        return bool(stored["split"][len(self.train) :].equals(table["split"][len(self.train) :]))

    def to_table(self) -> pa.Table:
        """Make split.parquet's table. If files reuse ids, a later split's get its name in front."""
        ids: list[str] = []
        names: list[str] = []
        for split, data in self.by_name().items():
            prefix = "" if set(ids).isdisjoint(data.ids) else f"{split}:"
            ids += [prefix + name for name in data.ids]
            names += [split] * len(data)
        return pa.table({"id": ids, "split": names})


def split_files(
    job: Job, files: DataFiles, executor: Executor, stored: pa.Table | None = None
) -> DataSplits:
    """Make the parts that the files give, and draw the others from the training file.

    A comparison draws its own splits, so it gets only the former.

    stored: the split.parquet of a finished run, which is followed if it fits the files.
    """
    digests = require_loadable([*files.by_name.values(), *filter(None, [files.added])])
    every = files.by_name | ({"added": files.added} if files.added else {})
    keyed = dict(zip(every, with_copy_keys(list(every.values()), digests, executor), strict=True))
    files = replace(files, added=keyed.pop("added", None), by_name=keyed)
    given = given_parts(job, files.by_name)
    if stored and (splits := _assemble(job, files, given, stored, digests, executor)).follows(
        stored
    ):
        return _check_and_log(replace(splits, stored=stored))
    splits = _assemble(job, files, given, None, digests, executor)
    # Ids that repeat across parts do not tell the rows, but the same draw may.
    return _check_and_log(replace(splits, stored=stored if splits.follows(stored) else None))


def _drawn_parts(job: Job, given: GivenParts, stored: pa.Table | None) -> dict[str, Part]:
    """Divide the rows that are left of the training file: at random, or as a run has stored."""
    rows, data = given.parts["train"].rows, given.parts["train"].of(given.files)
    if not stored:
        require_enough_units(job, data, given.parts)
    if job.task == "compare":
        return {}
    shares = split_shares(job.split, given.parts)
    if stored:
        pairs = zip(stored["id"].to_pylist(), stored["split"].to_pylist(), strict=True)
        number_of = {name: SPLIT_NAMES.index(part) for name, part in pairs}
        split_of = np.array([number_of.get(name, 0) for name in data.ids])
    else:
        rng = np.random.default_rng(job.seed)
        split_of = stratified_split(data.Y, shares, rng, split_groups(data))
    return {SPLIT_NAMES[n]: Part("train", rows[split_of == n], True) for n in np.unique(split_of)}


def _assemble(
    job: Job,
    files: DataFiles,
    given: GivenParts,
    stored: pa.Table | None,
    digests: dict[str, str],
    executor: Executor,
) -> DataSplits:
    """Take each part's samples, with the job's noise, the trusted samples and filled gaps."""
    parts = given.parts | _drawn_parts(job, given, stored)
    parts = {name: parts[name] for name in SPLIT_NAMES if name in parts}
    parts = _unseen_by_earlier_model(job, parts, given.files, FitContext(digests=digests))
    data = {name: part.of(given.files) for name, part in parts.items()}
    drawn = [name for name, part in parts.items() if part.is_drawn]
    for number, name in enumerate(SPLIT_NAMES[:2]):
        if name in drawn:
            data[name] = with_job_noise(data[name], job, number)
    entry_ids = [
        files.entry_ids[part.file][row]
        for part in (parts.values() if files.entry_ids else ())
        for row in part.rows
    ]
    splits = DataSplits(
        data["train"],
        data.get("validation"),
        data.get("test"),
        files.fingerprints,
        [*given.notes, *note_shared_sites(job, given.files, parts)],
        entry_ids=entry_ids,
        shared_rows=given.shared_rows,
        has_split_validation="validation" in drawn,
        digests=digests,
    )
    splits = _with_added(splits, files.added)
    if job.task in ("compare", "audit"):
        # Each of their fits has a training part of its own.
        return splits
    filled = filled_from_first([splits.train, splits.validation, splits.test], executor)
    return replace(splits, **dict(zip(SPLIT_NAMES, filled, strict=True)))


def _unseen_by_earlier_model(
    job: Job, parts: dict[str, Part], files: dict[str, LabeledData], context: FitContext
) -> dict[str, Part]:
    """Keep what a `pretrained` model has learned out of the parts that are scored."""
    earlier = EarlierModel.named_by(job.model.get("pretrained"))
    if not earlier or (known := earlier.model.trained_on) is None:
        return parts
    parts, is_all_scored = dict(parts), job.task in ("compare", "audit")
    for name, part in parts.items():
        if name == "train" and not is_all_scored:
            continue
        is_seen = recognise(part.of(files), known, context)
        problem = f"{earlier.source} was trained on {is_seen.sum():,} of the {name} samples"
        if is_seen.any() and (is_all_scored or (is_seen.all() and name == "test")):
            raise InputError(f"{problem}, so their scores would be too high. Give other data.")
        if is_seen.all():
            warn_of_data(f"{problem}, which is all. Its scores and thresholds are too hopeful.")
        elif is_seen.any():
            warn_of_data(f"{problem}. Those are left out.")
            parts[name] = part._replace(rows=part.rows[~is_seen])
    return parts


def split_shares(split: SplitSection, given: Collection[str]) -> list[float]:
    """List each split's share of the training file. One that is `given` takes none."""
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


def _with_added(splits: DataSplits, added: LabeledData | None) -> DataSplits:
    """Append the trusted files' own samples to the training data, unless they are held out."""
    if added and (held_out := list(splits.held_out().values())):
        teaches = np.logical_and.reduce([may_teach(added, p, splits.digests) for p in held_out])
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
    for note in splits.notes:
        log.info("%s", note)
    if splits.train.trusted is not None:
        log_trusted(splits.by_name())
    return splits
