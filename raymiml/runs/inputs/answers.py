"""Read checked detections: a to_check.csv of `suggest`, or an events table with `checked`.

Each row names a label of a sample that the training data need not have, and says where that is.
"""

import json
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from raymiml.config.data_section import DataSection
from raymiml.core.errors import InputError
from raymiml.core.executor import SerialExecutor
from raymiml.data.align import Schema, align_features
from raymiml.data.copies import content_keys, rows_by_key
from raymiml.data.dataset import Checked, LabeledData, Origin, concatenate, kind_of, loaded
from raymiml.data.kinds.recordings import Part
from raymiml.data.kinds.texts import Text
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.file_kinds import PICTURES, RECORDINGS, is_sample_name
from raymiml.data.readers.file_search import FileSearch
from raymiml.data.readers.labels.sample_names import SampleNames, cell_key
from raymiml.data.readers.labels.trusted import checked_rows, entry_columns, label_columns
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.data.readers.tables.table import Table
from raymiml.runs.prediction.places import instance_spans
from raymiml.storage.location import Location

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"

Span = tuple[float, float]
# Reads a data set that a row's `path` names, without its labels, by the row's `options`.
ReadSamples = Callable[[str, DataSection], LabeledData]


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
        self.table.factorize_nonempty(name)
        # raymiml writes no thousands separators, so a comma is a decimal mark.
        texts = [text.replace(",", ".").strip() for text in self.table.texts(name)]
        for row in (row for row, text in enumerate(texts) if not re.fullmatch(_NUMBER, text)):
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


def answered_samples(table: Table, train: LabeledData, read_samples: ReadSamples) -> LabeledData:
    """Make a sample of each thing that was judged. Its other labels count as not checked."""
    answers = Answers.of(table, train.label_names)
    if kind_of(train).is_file and not _points_into_parquet(answers.table):
        samples, sample_of_row = _files(answers, train)
    else:
        samples, sample_of_row = _from_data_sets(answers, Schema.of(train), read_samples)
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
    paths = table[name].distinct if (name := table.find("path")) else []
    others = (path for path in map(cell_key, paths) if path and not is_sample_name(path))
    return any(
        path.lower().endswith(".parquet") or parquet_files(Location.of(path))
        for path in islice(others, 1)
    )


def _files(answers: Answers, train: LabeledData) -> tuple[LabeledData, np.ndarray]:
    """Find pictures or recordings where the table says or, if they have moved, beside it."""
    table, is_timed = answers.table, kind_of(train).is_timed
    names = answers.texts("path", "Begin Path", "Begin File", "recording", "id")
    search = FileSearch(table.folder, ReadOptions(), is_foreign=True)
    files = search.resolve(names, table.source, RECORDINGS if is_timed else PICTURES)
    spans = answers.spans() if is_timed else [None] * len(files)
    references = [
        Part(Part.of(f).file, *s).reference if s else f for f, s in zip(files, spans, strict=True)
    ]
    distinct, sample_of_row = np.unique(references, return_inverse=True)
    ids = [posixpath.basename(reference) for reference in distinct]
    ids = ids if len(set(ids)) == len(ids) else distinct.tolist()
    return LabeledData(distinct.tolist(), ids=ids, origin=Origin(table.source)), sample_of_row


def _from_data_sets(
    answers: Answers, schema: Schema, read_samples: ReadSamples
) -> tuple[LabeledData, np.ndarray]:
    """Take each row's sample, or its part, from the data set that the row names."""
    ids, spans, table = answers.texts("id"), answers.spans(), answers.table
    samples, sample_of_row = list[LabeledData](), np.zeros(len(ids), int)
    contents = answers.texts("content") if table.find("content") else None
    for path, rows in rows_by_key(answers.texts("path")).items():
        data = read_samples(str(path), _reader(table, rows[0]))
        names = SampleNames({"train": data})
        matches = names.find([ids[row] for row in rows], table.source)
        for row in (row for row, found in zip(rows, matches, strict=True) if not found):
            problem = f'{data.origin.source} has no sample "{ids[row]}"'
            raise InputError(f"{table.place(row)}: {problem}. {names.describe_unknown(ids[row])}")
        places = [(found[0], spans[row]) for row, found in zip(rows, matches, strict=True)]
        for row, (own, _) in zip(rows, places, strict=True):
            if data.origin.problems is not None and data.origin.problems[own]:
                raise InputError(f"{table.place(row)}: {data.origin.problems[own]}")
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        sample_of_row[rows] = [len(samples) + numbers[place] for place in places]
        taken = loaded(data[[row for row, _ in numbers]], with_instance_columns=True)
        keys = content_keys(align_features(taken, schema), {}, SerialExecutor())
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
