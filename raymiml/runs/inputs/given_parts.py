"""The parts of a split that a job's files give, kept apart from what is left to learn from."""

import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from raymiml.config.job import Job
from raymiml.config.job_paths import SPLIT_NAMES
from raymiml.core.errors import InputError
from raymiml.core.messages import counted, listing, quoted
from raymiml.data.copies import has_copy_among
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.groups import NO_GROUP, PERSON, SITE, SPLIT, has_same, part_named, without_groups
from raymiml.data.readers.ambiguity import running_command
from raymiml.evaluation.splits import split_groups

Files = Mapping[str, LabeledData]


class Part(NamedTuple):
    """Some rows of one of a job's files, which the run has drawn or else was given."""

    file: str
    rows: np.ndarray
    is_drawn: bool = False

    def of(self, files: Files) -> LabeledData:
        data = files[self.file]
        return data if len(self.rows) == len(data) else data[self.rows]


class GivenParts(NamedTuple):
    """The held-out parts that are given, and as "train" the rows that are left to draw from.

    files: as they were, unless their sites cannot be the groups.
    shared_rows: of an audit, those of "train" that other tasks would leave out.
    """

    files: dict[str, LabeledData]
    parts: dict[str, Part]
    notes: list[str]
    shared_rows: list[int]


def given_parts(job: Job, files: Files) -> GivenParts:
    """Take the held-out files and the rows that a `split` column holds out."""
    parts, notes = _marked_parts(job, files)
    held_out = [part.of(files) for name, part in parts.items() if name != "train"]
    train = parts["train"].of(files)
    if train.origin.group_role == SITE and any(
        has_same(SITE, train, own).any() for own in held_out
    ):
        # Whoever made these parts asks for a score at the same sites.
        files = {name: without_groups(data) for name, data in files.items()}
    shared_rows = []
    for name, others in ("validation", ["test"]), ("train", ["validation", "test"]):
        others = [other for other in others if other in parts]
        if name not in parts or not others or (job.task, name) == ("audit", "validation"):
            continue
        data = parts[name].of(files)
        is_shared, what = _find_shared(job, data, [parts[other].of(files) for other in others])
        if not is_shared.any():
            continue
        problem = f"{is_shared.sum():,} of the {counted(len(data), f'{name} {kind_of(data).noun}')}"
        problem += f" share {what} with the {' or '.join(others)} data"
        if is_shared.all() and name == "train":
            raise _refusal(
                job, f"{data.origin.source}: {problem}. Nothing is left to train on.", data
            )
        notes.append(f"{problem}, and are left out of {name.replace('train', 'training')}.")
        if job.task == "audit":
            shared_rows = np.flatnonzero(is_shared).tolist()
        else:
            parts[name] = parts[name]._replace(rows=parts[name].rows[~is_shared])
            parts = {name: part for name, part in parts.items() if len(part.rows)}
    return GivenParts(dict(files), parts, notes, shared_rows)


def _marked_parts(job: Job, files: Files) -> tuple[dict[str, Part], list[str]]:
    data, notes = files["train"], list[str]()
    column = data.origin.split_columns.get(SPLIT)
    parts = {name: Part(name, np.arange(len(own))) for name, own in files.items()}
    if not column:
        return parts, notes
    named = {text: part_named(text) or "" for text in set(column.values)}
    marks = np.array([named[text] for text in column.values])
    if (marks == "").all():
        values = quoted(sorted(column.distinct), 3)
        return parts, [f'"{column.name}" holds {values}, and not train or test, so it is not used.']
    for row in np.flatnonzero((marks == "") & (column.values != ""))[:1]:
        raise InputError(
            f'{data.origin.source}: "{column.name}" is "{column.values[row]}" for '
            f'"{data.ids[row]}". Give each sample train, validation or test, or rename the column.'
        )
    is_left = np.ones(len(data), bool)
    for name in SPLIT_NAMES[1:]:
        if not len(rows := np.flatnonzero(marks == name)):
            continue
        marked = f'"{column.name}" marks {counted(len(rows), kind_of(data).noun)} for {name}'
        if name in files:
            notes.append(f"{marked}. They are left out, since there is a {name} file.")
        elif job.task != "audit" and (key := _overriding_key(job, name)):
            notes.append(f"{marked}, but {key} overrides that.")
            continue
        else:
            notes.append(f"{marked}, and they are that part.")
            parts[name] = Part("train", rows)
        is_left[rows] = False
    if not is_left.any():
        raise InputError(f'{data.origin.source}: "{column.name}" marks no sample for training.')
    return parts | {"train": Part("train", np.flatnonzero(is_left))}, notes


def _overriding_key(job: Job, name: str) -> str | None:
    """Name the setting by which a job does without this part, if there is one."""
    if name == "test" and job.task == "compare" and job.split.n_folds:
        return "split.n_folds"
    return None if getattr(job.split, name) else f"split.{name}=0"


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


def note_shared_sites(job: Job, files: Files, parts: Mapping[str, Part]) -> Iterator[str]:
    """Say so if the scores are on sites that the model has learned from."""
    train = parts["train"].of(files)
    site = train.origin.split_columns.get(SITE)
    scored = next((parts[name].of(files) for name in SPLIT_NAMES[:0:-1] if name in parts), None)
    if not site or not (scored or job.task in ("compare", "audit")):
        return
    is_group = train.origin.columns.get("group") in (site.name, [site.name])
    if has_same(SITE, train, scored).any() if scored else site.repeats and not is_group:
        yield (
            f'The scored samples are from the same "{site.name}" as training samples, so the '
            f"scores hold for these sites only: {listing(sorted(site.distinct), 5)}."
        )


def require_enough_units(job: Job, data: LabeledData, given: Mapping[str, Part]) -> None:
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
