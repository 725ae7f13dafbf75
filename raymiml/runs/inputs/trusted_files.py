"""Apply a job's trusted files to its data files, and count what they have checked.

Such a file may hold `Answers`: a to_check.csv of `suggest`, or an events table with `checked`. Each
row then names a label of a sample that the training data need not have, and says where that is.
"""

import json
import logging
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from raymiml.config.data_section import DataSection
from raymiml.config.job import Job
from raymiml.core.errors import InputError, counted
from raymiml.core.executor import SerialExecutor
from raymiml.data.align import Schema, align_features
from raymiml.data.copies import content_keys, find_copies, rows_by_key
from raymiml.data.dataset import (
    Checked,
    LabeledData,
    Origin,
    concatenate,
    has_row_numbers,
    kind_of,
    loaded,
    require_loadable,
)
from raymiml.data.kinds.recordings import Part
from raymiml.data.kinds.texts import Text
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.dispatch import read_samples, read_with
from raymiml.data.readers.file_search import PICTURES, RECORDINGS, FileSearch, is_sample_name
from raymiml.data.readers.labels.trusted import (
    SampleNames,
    TrustedRows,
    cell_key,
    checked_rows,
    entry_columns,
    label_columns,
    read_trusted,
)
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.data.readers.tables.cells import is_number
from raymiml.data.readers.tables.table import Table
from raymiml.data.targets import Targets
from raymiml.data.trusted import MatchedMarks, match_data, merge_marks
from raymiml.runs.auditing.findings import SUSPECTS, TO_CHECK, is_reviewed
from raymiml.runs.prediction.places import instance_spans
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# These keywords speak of the data's own columns, which a trusted file need not have.
_OPTIONAL_KEYWORDS = ("labels", "features", "id", "group", "label_columns", "annotator", "text")
_CELL_KEYWORDS = ("separator", "no_label", "minus_one", "blank")
_SHARED_KEYWORDS = ("label_columns", "annotator", "sheet", *_CELL_KEYWORDS)

Span = tuple[float, float]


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
    is_scored = job.split.validation or job.split.test or job.split.n_folds or job.data.test
    pool = concatenate(list(files.values()))
    n_given, matched, by_ids = len(pool), [], []
    for path in (own for given in job.data.trusted_paths for own in _reviewed_files(given)):
        read_data = partial(_read_data, job.data, path, train)
        found = read_trusted(path, train, names, options, read_data)
        if isinstance(found, TrustedRows):
            by_ids.append(found)
            continue
        data = _answered_samples(found, train, job.data) if isinstance(found, Table) else found
        n_before, source = len(pool), data.origin.source
        pool, marks = match_data(pool, data, has_row_numbers(train))
        matched.append(marks)
        n_new = len(pool) - n_before
        log.info("%s: %d of its %d samples are new to the data.", source, n_new, len(data))
        if n_new and is_scored and "group" in train.origin.columns and not data.groups:
            raise InputError(
                f"{source} has no groups, so its own samples could teach the model a group that is "
                "held out. Give it the data's column of groups. Or hold nothing out, with --set "
                "split.validation=0 --set split.test=0. Or say --group none."
            )
    if len(pool) > n_given:
        names = SampleNames({**files, "trusted": pool[n_given:]})
    for rows in by_ids:
        matched.append(rows.match(names, train.label_names))
        if not rows.is_from_audit:
            names.refuse_shared(rows.ids, rows.source)
        if rows.given is not None and not job.noise.rate:
            _require_same_marks(rows, matched[-1], pool, names)
    trusted = merge_marks(replace(pool, ids=names.names), matched).trusted
    marked = {name: replace(files[name], trusted=m) for name, m in by_file(trusted, files).items()}
    added = replace(pool[n_given:], trusted=trusted[n_given:]) if len(pool) > n_given else None
    return marked, added


def by_file(values: np.ndarray, files: Mapping[str, LabeledData]) -> dict[str, np.ndarray]:
    """Divide the values of all files' samples, and leave out any that come after those."""
    ends = np.cumsum([len(data) for data in files.values()])
    return dict(zip(files, np.split(values, ends)[:-1], strict=True))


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
    lines = (
        f"{c.n_trusted:,} in {name} ({c.n_overridden:,} changed)" for name, c in counts.items()
    )
    log.info("Trusted labels: %s.", ", ".join(lines))


def _reviewed_files(path: str) -> list[str]:
    """Give the files that were filled in, if this is the folder of an audit or of `suggest`."""
    if path.startswith(DEMO_PREFIX) or not (folder := Location.of(path)).is_dir():
        return [path]
    files = [folder / name for name in (SUSPECTS, TO_CHECK) if name in folder.names()]
    return [file.shown for file in [*filter(is_reviewed, files)] or files[:1]] or [path]


def _read_data(section: DataSection, path: str, train: LabeledData) -> LabeledData:
    """Read a trusted file as a data file that holds its own labels."""
    optional = train.origin.inferred_options | section.column_keywords(_OPTIONAL_KEYWORDS)
    cleared: dict[str, Any] = dict.fromkeys(_OPTIONAL_KEYWORDS)

    def reader(file: str, options: ReadOptions) -> LabeledData:
        return read_with(file, replace(options, is_trusted=True))

    return replace(section, **cleared).read_like(path, train, optional, reader)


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
            f'{seen.source}: "given" is not the data\'s label in {counted(len(differing), "row")}, '
            f'such as "{data.label_names[label]}" of "{names.names[seen.rows[number]]}", so the '
            "data has changed since that audit. If the ids still name the same samples, remove "
            'the column "given". If not, use the data that was audited.'
        )


def options_cell(reader: DataSection) -> str:
    """Write the reader's flags that were given, so that `--trusted` reads the data likewise."""
    reader = replace(reader, root=reader.root and Location.of(reader.root).absolute)
    given = TypeAdapter(DataSection).dump_python(reader, exclude_defaults=True)
    return json.dumps(given) if given else ""


def content_name(key: np.ndarray) -> str:
    """Write one of `content_keys` as a cell, so that an answer cannot pass to another row."""
    return f"c{int(key):016x}"


class Answers(NamedTuple):
    """The rows that are filled in, with each one's column among the labels and its 1 or 0."""

    table: Table
    labels: np.ndarray
    marks: np.ndarray

    @classmethod
    def of(cls, table: Table, label_names: list[str]) -> "Answers":
        if not (columns := entry_columns(table, label_names)):
            raise InputError(f'{table.source}: there is no column "checked". Add it, with 1 or 0.')
        table, marks = checked_rows(table, columns[1])
        codes, found = label_columns(table, columns[0], label_names)
        return cls(table, np.array(found)[codes], marks)

    def numbers(self, *names: str) -> np.ndarray | None:
        """Give the first of these columns that the table has."""
        if not (name := self.table.find(*names)):
            return None
        # raymiml writes no thousands separators, so a comma is a decimal mark.
        texts = [text.replace(",", ".") for text in self.table.texts(name)]
        for row in (row for row, text in enumerate(texts) if not is_number(text)):
            raise InputError(f'{self.table.place(row)}: "{name}" is no number.')
        return np.array(texts, float)

    def spans(self) -> list[Span | None]:
        """Give each row's start and end within its own file, if the table has them."""
        starts, ends = self.numbers("start", "Begin Time (s)"), self.numbers("end", "End Time (s)")
        if starts is None or ends is None:
            return [None] * len(self.marks)
        if (offsets := self.numbers("File Offset (s)")) is not None:
            starts, ends = offsets, offsets + ends - starts
        for row in np.flatnonzero((starts < 0) | (ends <= starts))[:1]:
            raise InputError(f"{self.table.place(int(row))}: this ends before it starts.")
        return list(zip(starts.round(3).tolist(), ends.round(3).tolist(), strict=True))

    def texts(self, *names: str) -> list[str]:
        if not (name := self.table.find(*names)):
            raise InputError(
                f'{self.table.source}: there is no column "{names[0]}" to find the samples by. '
                "Keep the columns that raymiml wrote. Of shards, check the events as a CSV file."
            )
        return list(map(cell_key, self.table.texts(name)))


def _answered_samples(table: Table, train: LabeledData, section: DataSection) -> LabeledData:
    """Make a sample of each thing that was judged. Its other labels count as not checked."""
    answers = Answers.of(table, train.label_names)
    if kind_of(train).is_file and not _points_into_parquet(answers.table):
        samples, sample_of_row = _files(answers, train)
    else:
        samples, sample_of_row = _from_data_sets(answers, train, section)
    Y = np.full((len(samples), len(train.label_names)), np.nan, np.float32)
    for row, entry in enumerate(zip(sample_of_row, answers.labels, strict=True)):
        if Y[entry] == 1 - answers.marks[row]:
            raise InputError(
                f"{answers.table.place(row)}: an earlier row says the opposite of this sample and "
                "label. Correct or remove one of the two."
            )
        Y[entry] = answers.marks[row]
    groups = _groups(answers, samples, train, sample_of_row) if train.groups else None
    # With a path and no id, a sample is matched by its content: another data set may reuse the ids.
    origin = replace(samples.origin, source=table.source, columns={"path": "path"})
    return replace(samples, Y=Y, label_names=train.label_names, groups=groups, origin=origin)


def _points_into_parquet(table: Table) -> bool:
    """Tell whether the paths are those of Parquet with embedded pictures, and not of pictures."""
    paths = map(cell_key, table[name].distinct if (name := table.find("path")) else [])
    path = next((path for path in paths if path and not is_sample_name(path)), "")
    return path.lower().endswith(".parquet") or bool(path and parquet_files(Location.of(path)))


def _files(answers: Answers, train: LabeledData) -> tuple[LabeledData, np.ndarray]:
    """Find pictures or recordings where the table says or, if they have moved, beside it."""
    table, is_timed = answers.table, kind_of(train).is_timed
    names = answers.texts("path", "Begin Path", "Begin File", "recording", "id")
    search = FileSearch(table.folder, ReadOptions(), is_foreign=True)
    files = search.resolve(names, table.source, RECORDINGS if is_timed else PICTURES)
    pairs = zip(files, answers.spans() if is_timed else [None] * len(files), strict=True)
    references = [Part(Part.of(f).file, *span).reference if span else f for f, span in pairs]
    distinct, sample_of_row = np.unique(references, return_inverse=True)
    ids = [posixpath.basename(reference) for reference in distinct]
    ids = ids if len(set(ids)) == len(ids) else distinct.tolist()
    return LabeledData(distinct.tolist(), ids=ids, origin=Origin(table.source)), sample_of_row


def _from_data_sets(
    answers: Answers, train: LabeledData, section: DataSection
) -> tuple[LabeledData, np.ndarray]:
    """Take each row's sample, or its part, from the data set that the row names."""
    ids, spans, table = answers.texts("id"), answers.spans(), answers.table
    samples, sample_of_row = list[LabeledData](), np.zeros(len(ids), int)
    contents = answers.texts("content") if table.find("content") else None
    for path, rows in rows_by_key(answers.texts("path")).items():
        # It is read as `predict` would read it with the model of `train`.
        options = section.lasting_options(train.origin)
        data = _reader(table, rows[0]).read_like(str(path), train, options, read_samples)
        names, places = SampleNames({"train": data}), []
        for row, found in zip(rows, names.find([ids[n] for n in rows], table.source), strict=True):
            if not found:
                problem = f'{table.place(row)}: {data.origin.source} has no sample "{ids[row]}".'
                raise InputError(f"{problem} {names.describe_unknown(ids[row])}")
            if data.origin.problems is not None and data.origin.problems[found[0]]:
                raise InputError(f"{table.place(row)}: {data.origin.problems[found[0]]}")
            places.append((found[0], spans[row]))
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        sample_of_row[rows] = [len(samples) + numbers[place] for place in places]
        taken = loaded(data[[row for row, _ in numbers]], with_instance_columns=True)
        keys = content_keys(align_features(taken, Schema.of(train)), {}, SerialExecutor())
        for row, place in zip(rows, places, strict=True):
            if contents and contents[row] != content_name(keys[numbers[place]]):
                raise InputError(
                    f'{table.place(row)}: "{ids[row]}" of {data.origin.source} is not the sample '
                    "that was asked about, so that file has changed. Put it back as it was. If "
                    'its ids still name the same samples, remove the column "content".'
                )
        samples += [checked_part(taken[n], s, keys[n : n + 1]) for (_, s), n in numbers.items()]
    return concatenate(samples), sample_of_row


def _reader(table: Table, row: int) -> DataSection:
    """Give the reader's flags with which a row's data set was read."""
    options = table.texts(name)[row] if (name := table.find("options")) else None
    try:
        return TypeAdapter(DataSection).validate_json(options or "{}")
    except ValidationError:
        raise InputError(f'{table.place(row)}: "options" is not as raymiml wrote it.') from None


def checked_part(sample: LabeledData, span: Span | None, whole_keys: Any = None) -> LabeledData:
    """Cut an event's characters from a text, or its instances from a bag."""
    if span is None:
        return sample
    [whole], ids = sample.X, [f"{sample.ids[0]}#{span[0]:g},{span[1]:g}"]
    origin = replace(sample.origin, rows=None, with_gaps=None, whole_keys=whole_keys)
    if isinstance(whole, str):
        X: Any = [Text(whole[int(span[0]) : int(span[1])])]
    else:
        middles = instance_spans(sample)[0].mean(axis=1)
        X = Checked([whole[(span[0] <= middles) & (middles <= span[1])]])
    return LabeledData(X, None, None, sample.feature_names, ids, None, sample.groups, origin=origin)


def _groups(
    answers: Answers, samples: LabeledData, train: LabeledData, sample_of_row: np.ndarray
) -> list[str] | None:
    """Give the samples the groups of the table or their data set, or those that folders name."""
    if column := answers.table.find(train.origin.columns.get("group") or "group", "group"):
        group_of = dict(zip(sample_of_row.tolist(), answers.table.texts(column), strict=True))
        return [group_of[number] for number in range(len(samples))]
    if not kind_of(samples).is_file or isinstance(samples.X[0], bytes):
        return samples.groups
    folders = [posixpath.dirname(Part.of(x).file) for x in samples.X]
    known = {spelling_key(group): group for group in train.groups}
    parents = (map(spelling_key, reversed(own.split("/"))) for own in folders)
    named = [next((known[name] for name in own if name in known), None) for own in parents]
    # Where some folders are the data's sites, the others are new sites.
    return [name or own for name, own in zip(named, folders, strict=True)] if any(named) else None
