"""Read a job's files, and split them into training, validation and test data.

The parts that the files give are kept as they are, and the others are drawn from what is left.
"""

import logging
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.config.job import Job, SplitSection
from raymiml.core.errors import InputError, counted, listing, quoted, warn_of_data
from raymiml.core.executor import Executor
from raymiml.data.align import Schema, align
from raymiml.data.copies import has_copy_among, with_copy_keys
from raymiml.data.dataset import LabeledData, concatenate, fingerprint, kind_of, require_loadable
from raymiml.data.gaps import filled_from_first
from raymiml.data.groups import (
    NO_GROUP,
    PERSON,
    SITE,
    SPLIT,
    SPLIT_NAMES,
    has_same,
    part_named,
    without_groups,
)
from raymiml.data.kinds.base import digest, load_samples
from raymiml.data.kinds.pictures import Pictures
from raymiml.data.readers.labels.trusted import SampleNames
from raymiml.data.readers.options import running_command
from raymiml.data.targets import Targets
from raymiml.data.trusted import append_unmarked
from raymiml.estimators.coasl_predictor import EarlierModel
from raymiml.estimators.context import FitContext
from raymiml.estimators.inputs import require_labels
from raymiml.evaluation.splits import split_groups, stratified_split
from raymiml.labels.noise_rates import with_noise
from raymiml.runs.inputs.trusted_files import apply_trusted, by_file, log_trusted, may_teach

log = logging.getLogger(__name__)

# Each use of the seed has a random stream of its own.
_NOISE_STREAM, _SUBSAMPLE_STREAM = 1, 2
_FOLDED_TASKS = ("compare", "audit")

ByName = dict[str, LabeledData]


class DataFiles(NamedTuple):
    """What a job's files hold, aligned to the training file and with their trusted marks.

    by_name: the training file, and those for validation and test if there are any.
    fingerprints: a digest of each file, and one of the training file's `samples` alone.
    added: the samples that only trusted files have.
    entry_ids: of an audit, the name that a trusted file has for each sample of each file.
    """

    by_name: ByName
    fingerprints: dict[str, str]
    added: LabeledData | None
    entry_ids: dict[str, np.ndarray]


def read_files(job: Job) -> DataFiles:
    """Read the data files and the trusted files, and keep the samples that the job asks for."""
    if job.data.train is None:
        raise InputError("There is no data to train on. Name a file, or set data.train in the job.")
    require_labels(whole := job.data.read(job.data.train))
    # A comparison's folds take the place of a test part that the file names.
    named = whole.origin.other_parts | ({"test": ""} if _has_test_folds(job) else {})
    paths = {name: getattr(job.data, name) or named.get(name) for name in SPLIT_NAMES[1:]}
    # A held-out file is not split, so it may lack the group column.
    optional = whole.origin.inferred_options | ({"group": job.data.group} if job.data.group else {})
    read = replace(job.data, group=None).read_like
    given = {name: read(path, whole, optional) for name, path in paths.items() if path}
    files, added = {"train": whole, **given}, None
    fingerprints = {name: fingerprint(data) for name, data in files.items()}
    fingerprints["samples"] = kind_of(whole).fingerprint(whole.X)
    # A trusted file may name any sample, also one that the job leaves out.
    kept = {name: _rows_with_min_labels(data, job.data.min_labels) for name, data in files.items()}
    order = np.random.default_rng([job.seed, _SUBSAMPLE_STREAM]).permutation(kept["train"])
    kept["train"] = np.sort(order[: max(1, round(job.data.subsample * len(order)))])
    files |= {name: align(data, Schema.of(whole)) for name, data in given.items()}
    entry_ids = {}
    if job.task == "audit":
        # By the samples' places in the whole files, which no job setting changes.
        names = by_file(np.array(SampleNames(files).names, object), files)
        entry_ids = {name: names[name][rows] for name, rows in kept.items()}
    if job.data.trusted_paths:
        files, added = apply_trusted(job, files)
        marks = [data.trusted for data in files.values()]
        fingerprints["trusted"] = digest(marks, added and fingerprint(added))
    files = {name: _take(data, kept[name]) for name, data in files.items()}
    if len({type(kind_of(data)) for data in filter(None, [*files.values(), added])}) > 1:
        files, added = {n: _in_memory(d) for n, d in files.items()}, added and _in_memory(added)
    if repeated := [name for name, count in Counter(files["train"].ids).items() if count > 1]:
        rule = "" if whole.groups else " Samples with one id stay in one part of the split."
        warn_of_data(f"{whole.origin.source} repeats the ids {quoted(repeated, 5)}.{rule}")
    return DataFiles(files, fingerprints, added, entry_ids)


def _has_test_folds(job: Job) -> bool:
    return job.task == "compare" and bool(job.split.n_folds)


def _take(data: LabeledData, rows: np.ndarray) -> LabeledData:
    """Take rows that are in order, without a copy if they are all."""
    return data if len(rows) == len(data) else data[rows]


def _in_memory(data: LabeledData) -> LabeledData:
    """Load pictures that are files, so that they can be joined with those that are not."""
    if type(kind_of(data)) is not Pictures:
        return data
    return replace(data, X=list(load_samples(data.X, lambda content, _: content)))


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

    def by_name(self) -> ByName:
        """Give the splits that have samples."""
        return {name: data for name in SPLIT_NAMES if (data := getattr(self, name))}

    def held_out(self) -> ByName:
        return {name: data for name, data in self.by_name().items() if name != "train"}

    def follows(self, stored: pa.Table) -> bool:
        """Tell whether split.parquet lists these parts. A comparison's divides the first again."""
        if not stored["id"].equals((table := self.to_table())["id"]):
            return False
        return bool(stored["split"][len(self.train) :].equals(table["split"][len(self.train) :]))

    def to_table(self) -> pa.Table:
        """Make split.parquet's table. If files reuse ids, a later split's get its name in front."""
        ids, names = list[str](), list[str]()
        for split, data in self.by_name().items():
            prefix = "" if set(ids).isdisjoint(data.ids) else f"{split}:"
            ids += [prefix + name for name in data.ids]
            names += [split] * len(data)
        return pa.table({"id": ids, "split": names})


def split_files(
    job: Job, files: DataFiles, executor: Executor, stored: pa.Table | None = None
) -> DataSplits:
    """Make the parts that the files give, and draw the others from the training file.

    A comparison or an audit draws its own splits, so it gets only the former.

    stored: the split.parquet of a finished run, which is followed if it fits the files.
    """
    every = files.by_name | ({"added": files.added} if files.added else {})
    digests = require_loadable(list(every.values()))
    keyed = dict(zip(every, with_copy_keys(list(every.values()), digests, executor), strict=True))
    added = keyed.pop("added", None)
    given = replace(_given_parts(job, files._replace(by_name=keyed)), digests=digests)
    # Ids that repeat across parts do not tell the rows, but the same draw may.
    for followed in [stored, None] if stored else [None]:
        splits = _with_added(_with_drawn_parts(job, given, followed), added)
        if stored and splits.follows(stored):
            splits = replace(splits, stored=stored)
            break
    # Each fit of a comparison or an audit has a training part of its own.
    if job.task not in _FOLDED_TASKS:
        filled = filled_from_first([splits.train, splits.validation, splits.test], executor)
        splits = replace(splits, **dict(zip(SPLIT_NAMES, filled, strict=True)))
    for name, data in splits.by_name().items():
        if np.isnan(Targets.of(data).marks).all():
            raise InputError(f"{data.origin.source}: no label of the {name} samples was checked.")
    sizes = listing(f"{len(data):,} {name}" for name, data in splits.by_name().items())
    labels = counted(splits.train.Y.shape[1], "label")
    for line in (f"Read {splits.train.kind} with {labels}: {sizes}.", *splits.notes):
        log.info("%s", line)
    if splits.train.trusted is not None:
        log_trusted(splits.by_name())
    return splits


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


def _given_parts(job: Job, files: DataFiles) -> DataSplits:
    """Take the held-out files and the rows that a `split` column holds out. The rest trains."""
    marked, notes = _marked_rows(job, files.by_name)
    parts = files.by_name | {n: _take(files.by_name["train"], rows) for n, rows in marked.items()}
    if ids := files.entry_ids:
        ids = ids | {name: ids["train"][rows] for name, rows in marked.items()}
    train, *held_out = parts.values()
    if train.origin.group_role == SITE and any(has_same(SITE, train, p).any() for p in held_out):
        # Whoever made these parts asks for a score at the same sites.
        parts = {name: without_groups(data) for name, data in parts.items()}
    shared_rows = []
    for name, others in ("validation", ["test"]), ("train", ["validation", "test"]):
        others = [other for other in others if other in parts]
        if name not in parts or not others or (job.task, name) == ("audit", "validation"):
            continue
        is_shared, what = _find_shared(job, data := parts[name], [parts[n] for n in others])
        if not is_shared.any():
            continue
        problem = f"{is_shared.sum():,} of the {counted(len(data), f'{name} {kind_of(data).noun}')}"
        problem += f" share {what} with the {' or '.join(others)} data"
        if is_shared.all() and name == "train":
            problem = f"{data.origin.source}: {problem}. Nothing is left to train on."
            raise _refusal(job, problem, data)
        notes.append(f"{problem}, and are left out of {name.replace('train', 'training')}.")
        if job.task == "audit":
            shared_rows = np.flatnonzero(is_shared).tolist()
        elif is_shared.all():
            del parts[name]
        else:
            parts[name] = data[~is_shared]
    train, validation, test = parts["train"], parts.get("validation"), parts.get("test")
    splits = DataSplits(train, validation, test, files.fingerprints, notes)
    entry_ids = [own for name in SPLIT_NAMES for own in ids.get(name, ())]
    return replace(splits, entry_ids=entry_ids, shared_rows=shared_rows)


def _marked_rows(job: Job, files: ByName) -> tuple[dict[str, np.ndarray], list[str]]:
    """Give each part's rows of the training file by its `split` column, and notes on that."""
    data, by_part, notes = files["train"], {}, []
    if not (column := data.origin.split_columns.get(SPLIT)):
        return {}, []
    named = {text: part_named(text) or "" for text in set(column.values)}
    marks = np.array([named[text] for text in column.values])
    if (marks == "").all():
        values = quoted(sorted(column.distinct), 3)
        return {}, [f'"{column.name}" holds {values}, and not train or test, so it is not used.']
    for row in np.flatnonzero((marks == "") & (column.values != ""))[:1]:
        raise InputError(
            f'{data.origin.source}: "{column.name}" is "{column.values[row]}" for '
            f'"{data.ids[row]}". Give each sample train, validation or test, or rename the column.'
        )
    is_left = np.ones(len(data), bool)
    for name in SPLIT_NAMES[1:]:
        if not len(rows := np.flatnonzero(marks == name)):
            continue
        marked = f'"{column.name}" assigns {counted(len(rows), kind_of(data).noun)} to {name}'
        is_folded = name == "test" and _has_test_folds(job)
        if name in files:
            notes.append(f"{marked}. They are left out, since there is a {name} file.")
        elif is_folded or not (job.task == "audit" or getattr(job.split, name)):
            key = "n_folds" if is_folded else f"{name}=0"
            notes.append(f"{marked}, but split.{key} overrides that.")
            continue
        else:
            notes.append(f"{marked}, and they are that part.")
            by_part[name] = rows
        is_left[rows] = False
    if not is_left.any():
        raise InputError(f'{data.origin.source}: "{column.name}" assigns no sample to train.')
    return by_part | {"train": np.flatnonzero(is_left)}, notes


def _find_shared(job: Job, data: LabeledData, others: list[LabeledData]) -> tuple[np.ndarray, str]:
    """Mark the samples that have a copy, a group or a person among `others`, and say which."""
    ways = {"their content": has_copy_among(data, others)}
    if data.groups and (job.data.group or "group" in data.origin.columns):
        groups = {group for other in others for group in other.groups or ()}
        ways["a group"] = np.array([group in groups for group in data.groups])
    if person := data.origin.split_columns.get(PERSON):
        if data.origin.group_role == PERSON or person.name == "group":
            ways.pop("a group", None)
        ways[f'a "{person.name}"'] = np.any([has_same(PERSON, data, own) for own in others], axis=0)
    what = " or ".join(way for way, is_shared in ways.items() if is_shared.any())
    return np.any(list(ways.values()), axis=0), what


def _with_drawn_parts(job: Job, given: DataSplits, stored: pa.Table | None) -> DataSplits:
    """Divide what is left of the training file, at random or as stored, and add the job's noise."""
    data, drawn = given.train, {"train": given.train} if job.task == "audit" else {}
    if not stored:
        _require_enough_units(job, data, given.held_out())
    if job.task not in _FOLDED_TASKS:
        shares, rng = split_shares(job.split, given.held_out()), np.random.default_rng(job.seed)
        if stored:
            name_of = dict(zip(stored["id"].to_pylist(), stored["split"].to_pylist(), strict=True))
            split_of = np.array([SPLIT_NAMES.index(name_of.get(own, "train")) for own in data.ids])
        else:
            split_of = stratified_split(data.Y, shares, rng, split_groups(data))
        for number in np.unique(split_of):
            drawn[SPLIT_NAMES[number]] = _take(data, np.flatnonzero(split_of == number))
    parts: dict[str, Any] = given.by_name() | drawn
    if earlier := EarlierModel.named_by(job.model.get("pretrained")):
        is_all_scored, context = job.task in _FOLDED_TASKS, FitContext(digests=given.digests)
        for name in filter(parts.get, SPLIT_NAMES if is_all_scored else SPLIT_NAMES[1:]):
            parts[name] = earlier.unlearned(parts[name], context, name, is_all_scored)
    for number, name in enumerate(SPLIT_NAMES[:2]):
        if name in drawn:
            parts[name] = with_job_noise(parts[name], job, number)
    notes = [*given.notes, *_note_shared_sites(job, parts)]
    return replace(given, **parts, notes=notes, has_split_validation="validation" in drawn)


def _note_shared_sites(job: Job, parts: ByName) -> Iterator[str]:
    """Say so if the scores are on sites that the model has learned from."""
    train, scored = parts["train"], parts.get("test") or parts.get("validation")
    if not (site := train.origin.split_columns.get(SITE)):
        return
    is_group = train.origin.columns.get("group") in (site.name, [site.name])
    folds_share_sites = job.task in _FOLDED_TASKS and site.repeats and not is_group
    if has_same(SITE, train, scored).any() if scored else folds_share_sites:
        yield (
            f'The scored samples are from the same "{site.name}" as training samples, so the '
            f"scores hold for these sites only: {listing(sorted(site.distinct), 5)}."
        )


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


def _require_enough_units(job: Job, data: LabeledData, given: ByName) -> None:
    """Refuse groups, or copies, that leave too little to draw the other parts from."""
    drawn = [name for name in SPLIT_NAMES[1:] if name not in given and getattr(job.split, name)]
    # These cross-validate over groups, which takes two.
    is_folded = job.task == "audit" or (job.task == "compare" and "test" not in given)
    n_needed = 2 if is_folded else 1 + len(drawn)
    if not (units := split_groups(data)):
        return
    source, n_units, n_groups = data.origin.source, len(set(units)), len(set(data.groups or units))
    if n_units < min(n_needed, n_groups) or (n_needed > 1 and n_units < n_groups / 4):
        problem = (
            f"{source}: samples with the same content tie its {n_groups:,} groups into "
            f"{n_units:,}. `raymiml inspect` lists these copies. Remove them, or split by sample."
        )
        raise _refusal(job, problem, data)
    if n_units < n_needed:
        name = data.origin.columns.get("group")
        owner = quoted([name] if isinstance(name, str) else name) if name else "the data"
        noun = "group" if data.groups else "distinct sample"
        problem = f"{source}: {owner} has {counted(n_units, noun)}, and this run needs {n_needed}."
        raise _refusal(job, problem, data, [] if is_folded else drawn, n_units)


def _refusal(
    job: Job, problem: str, data: LabeledData, drawn: list[str] | None = None, n_units: int = 0
) -> InputError:
    """Follow a problem with the command for each way to go on.

    drawn: the parts that the run could do without, if it has only `n_units` to draw them from.
    """
    choices: list[tuple[str, str | None, list[str]]] = []
    person = data.origin.split_columns.get(PERSON)
    if drawn and person and len(person.distinct) > max(n_units, 2):
        choices.append((f'a score on others of "{person.name}"', person.name, []))
    if drawn and len(drawn) == n_units and job.task != "tune":
        choices.append(("a score on one group, without validation", None, drawn[:1]))
    if data.groups or person:
        choices.append(("a score that holds only for these same people or groups", NO_GROUP, []))
    if drawn and job.task == "train":
        choices.append(("a model of all samples, without a score", None, drawn))
    lines = [problem]
    for description, group, without in choices:
        changes = [f"split.{name}=0" for name in without]
        if command := running_command({"group": group} if group else {}):
            way = " ".join([command, *(shlex.join(["--set", change]) for change in changes)])
        else:
            way = ", ".join([f"data.group={group}"] if group else changes)
        lines += [f"  For {description}:", f"    {way}"]
    return InputError("\n".join(lines))
