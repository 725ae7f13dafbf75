"""Apply a job's trusted files to its data files, and count what they have checked."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raymiml.config.data_section import DataSection
from raymiml.config.job import Job
from raymiml.core.errors import InputError
from raymiml.core.executor import SerialExecutor
from raymiml.core.messages import counted
from raymiml.data.align import Schema
from raymiml.data.copies import content_keys, find_copies
from raymiml.data.dataset import (
    LabeledData,
    concatenate,
    has_row_numbers,
    kind_of,
    require_loadable,
)
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.dispatch import read_with
from raymiml.data.readers.labels.sample_names import SampleNames
from raymiml.data.readers.labels.trusted import TrustedRows, read_trusted
from raymiml.data.readers.options import ReadOptions, is_label_file
from raymiml.data.readers.streaming import read_samples
from raymiml.data.readers.tables.table import Table
from raymiml.data.targets import Targets
from raymiml.data.trusted import MatchedMarks, match_data, merge_marks
from raymiml.runs.auditing.suspects_file import SUSPECTS, TO_CHECK, is_reviewed
from raymiml.runs.inputs.answers import answered_samples
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# These keywords speak of the data's own columns, which a trusted file need not have.
_OPTIONAL_KEYWORDS = ("labels", "features", "id", "group", "label_columns", "annotator", "text")
_SHARED_KEYWORDS = (
    *("label_columns", "annotator", "sheet"),
    *("separator", "no_label", "minus_one", "blank"),
)


class TrustedCounts(NamedTuple):
    """How many entries are trusted, and how many of those contradict or lack a given mark."""

    n_trusted: int
    n_overridden: int
    n_unmarked: int

    @classmethod
    def of(cls, data: LabeledData) -> "TrustedCounts":
        is_trusted = Targets.of(data).is_trusted
        masks = is_trusted, is_trusted & (data.trusted == 1 - data.Y), is_trusted & np.isnan(data.Y)
        return cls(*(int(mask.sum()) for mask in masks))


def apply_trusted(
    job: Job, files: Mapping[str, LabeledData]
) -> tuple[dict[str, LabeledData], LabeledData | None]:
    """Give the aligned `files` their trusted marks, and collect the trusted files' own samples."""
    train, names = files["train"], SampleNames(files)
    keywords = {key: getattr(job.data, key) for key in _SHARED_KEYWORDS}
    options = ReadOptions(schema=Schema.of(train), is_trusted=True).with_keywords(**keywords)
    sources: list[TrustedRows | LabeledData] = []
    for path in (own for given in job.data.trusted_paths for own in _reviewed_files(given)):
        found = read_trusted(
            path, train, names, options, partial(_read_data, job.data, path, train)
        )
        if isinstance(found, Table):
            found = answered_samples(found, train, partial(_read_samples, job.data, train))
        sources.append(found)
    pool = concatenate(list(files.values()))
    n_given, matched = len(pool), []
    for source in sources:
        if isinstance(source, LabeledData):
            n_before = len(pool)
            pool, marks = match_data(pool, source, has_row_numbers(train))
            matched.append(marks)
            note = "%s: %d of its %d samples are new to the data."
            log.info(note, source.origin.source, len(pool) - n_before, len(source))
            if len(pool) > n_before:
                _require_groups(job, source, train)
    if len(pool) > n_given:
        names = SampleNames({**files, "trusted": pool[n_given:]})
    for source in sources:
        if isinstance(source, TrustedRows):
            matched.append(source.match(names, train.label_names))
            if not source.is_from_audit:
                names.refuse_shared(source.ids, source.source)
            if source.given is not None and not job.noise.rate:
                _require_same_marks(source, matched[-1], pool, names)
    trusted = merge_marks(replace(pool, ids=names.names), matched).trusted
    *own, of_added = np.split(trusted, np.cumsum([len(data) for data in files.values()]))
    marked = {
        name: replace(data, trusted=marks)
        for (name, data), marks in zip(files.items(), own, strict=True)
    }
    return marked, replace(pool[n_given:], trusted=of_added) if len(of_added) else None


def may_teach(
    added: LabeledData, held_out: LabeledData, digests: Mapping[str, str] | None = None
) -> np.ndarray:
    """Mark the added samples that share no group or content with `held_out`, even in part."""
    groups, copies = set(held_out.groups or ()), find_copies(added, held_out, digests)
    pairs = zip(added.groups or [None] * len(added), copies, strict=True)
    is_apart = np.array([group not in groups and not rows for group, rows in pairs])
    if (kind := kind_of(added)).is_timed:
        known = digests or require_loadable([added, held_out])
        own, others = (kind.groups([known[x] for x in part.X]) for part in (added, held_out))
        is_apart &= ~np.isin(own, others)
    if (wholes := added.origin.whole_keys) is not None:
        is_apart &= ~np.isin(wholes, content_keys(held_out, {}, SerialExecutor())) | (wholes == 0)
    return is_apart


def log_trusted(parts: Mapping[str, LabeledData]) -> None:
    counts = {name: TrustedCounts.of(data) for name, data in parts.items()}
    lines = (f"{c.n_trusted:,} {name} ({c.n_overridden:,})" for name, c in counts.items())
    log.info("Trusted entries, and how many override the given mark: %s.", ", ".join(lines))


def _reviewed_files(path: str) -> list[str]:
    """Give the files that were filled in, if this is the folder of an audit or of `suggest`."""
    if path.startswith(DEMO_PREFIX) or not (folder := Location.of(path)).is_dir():
        return [path]
    files = [folder / name for name in (SUSPECTS, TO_CHECK) if name in folder.names()]
    return [file.shown for file in [*filter(is_reviewed, files)] or files[:1]] or [path]


def _read_samples(
    section: DataSection, train: LabeledData, path: str, reader: DataSection
) -> LabeledData:
    """Read a data set that answers point into, as `predict` would with the model of `train`."""
    return reader.read_like(path, train, section.lasting_options(train.origin), read_samples)


def _read_data(section: DataSection, path: str, train: LabeledData) -> LabeledData:
    """Read a trusted file as a data file that holds its own labels."""
    keywords = {key: getattr(section, key) for key in _OPTIONAL_KEYWORDS}
    if is_label_file(section.labels):
        del keywords["labels"]
    optional = train.origin.inferred_options | {k: v for k, v in keywords.items() if v}
    cleared: dict[str, Any] = dict.fromkeys(_OPTIONAL_KEYWORDS)

    def reader(file: str, options: ReadOptions) -> LabeledData:
        return read_with(file, replace(options, is_trusted=True))

    return replace(section, **cleared).read_like(path, train, optional, reader)


def _require_groups(job: Job, source: LabeledData, train: LabeledData) -> None:
    """Refuse a trusted file's own samples if they may be of a held-out group."""
    name = source.origin.source
    is_scored = job.split.validation or job.split.test or job.split.n_folds or job.data.test
    if is_scored and "group" in train.origin.columns and not source.groups:
        raise InputError(
            f"{name} has no groups, so its own samples could teach the model a group that is held "
            "out. Give it the data's column of groups. Or hold nothing out, with --set "
            "split.validation=0 --set split.test=0. Or say --group none."
        )


def _require_same_marks(
    source: TrustedRows, checked: MatchedMarks, data: LabeledData, names: SampleNames
) -> None:
    """Refuse if the reviewer saw other marks than the data's, as when its rows have moved.

    Data that has since been corrected as the file says is fine, since nothing is overridden.
    """
    assert source.given is not None
    seen, Y = source._replace(marks=source.given).match(names, []), data.Y[checked.rows]
    if len(differing := np.argwhere(seen.marks == 1 - Y)) and (checked.marks == 1 - Y).any():
        number, label = differing[0]
        raise InputError(
            f'{seen.source}: "given" is not the data\'s mark in {counted(len(differing), "row")}, '
            f'such as "{data.label_names[label]}" of "{names.names[seen.rows[number]]}", so the '
            "data has changed since that audit. If the ids still name the same samples, remove "
            'the column "given". If not, use the data that was audited.'
        )
