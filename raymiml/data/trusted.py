"""Match an expert's marks to a data set's samples and labels, and merge them into `trusted`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raymiml.core.errors import InputError, counted, did_you_mean, quoted, warn_of_data
from raymiml.data import dataset
from raymiml.data.align import Schema, align_features, places_among_unnamed
from raymiml.data.copies import are_identical, find_copies, rows_by_key
from raymiml.data.dataset import IN_MEMORY, LabeledData, Origin, bag_sizes, has_row_numbers
from raymiml.data.label_lists import LabelMatrix, spelling_key
from raymiml.data.targets import Targets


class MatchedMarks(NamedTuple):
    """One source's marks for some rows of a data set.

    marks: (len(rows), n_labels) in the order of the data's labels, with NaN for not checked.
    """

    source: str
    rows: np.ndarray
    marks: np.ndarray

    @classmethod
    def of(cls, source: str, matches: Sequence[list[int]], marks: np.ndarray) -> "MatchedMarks":
        """Repeat each row of `marks` for the rows of the data that it matches."""
        rows = np.array([row for found in matches for row in found], dtype=int)
        return cls(source, rows, np.repeat(marks, [len(found) for found in matches], axis=0))


def add_trusted(data: LabeledData, trusted: LabeledData) -> LabeledData:
    """Copy `data` with the labels of `trusted` as trusted marks, matched by id and label name.

    The samples that only `trusted` has are appended, with no given mark. Where the ids of either
    side are only row numbers, samples are matched by their content.
    """
    if trusted.origin.source == IN_MEMORY:
        trusted = replace(trusted, origin=replace(trusted.origin, source="trusted"))
    data, matched = match_data(data, trusted, has_row_numbers(data))
    return merge_marks(data, [matched])


def match_data(
    data: LabeledData, trusted: LabeledData, is_numbered: bool
) -> tuple[LabeledData, MatchedMarks]:
    """Find the samples of `trusted` in `data`, and append the checked ones that it lacks.

    is_numbered: the ids of `data` are row numbers.
    """
    origin, source = trusted.origin, trusted.origin.source
    if trusted.Y is None:
        raise InputError(f"{source} has no labels, so nothing in it is checked.")
    flags = origin.has_open_labels, origin.has_unnamed_labels, origin.unlisted
    labels = LabelMatrix(Targets.of(trusted).marks, trusted.label_names, *flags)
    marks = align_marks(labels, data, source)
    try:
        samples = align_features(trusted, Schema.of(data))
    except InputError as error:
        matches = _match_ids_alone(data, trusted, str(error))
        return data, MatchedMarks.of(source, matches, marks)
    # Two lists in different folders may well have a file of the same name.
    are_paths = "path" in origin.columns and "id" not in origin.columns
    matches = _match_samples(data, samples, is_numbered or are_paths or has_row_numbers(trusted))
    own = [n for n, found in enumerate(matches) if not found and not np.isnan(marks[n]).all()]
    for position, number in enumerate(own):
        matches[number] = [len(data) + position]
    data = append_unmarked(data, samples[own]) if own else data
    return data, MatchedMarks.of(source, matches, marks)


def align_marks(labels: LabelMatrix, data: LabeledData, source: str) -> np.ndarray:
    """Put an expert's marks in the order of the data's labels.

    A label without a column is not checked, but one that lists of names leave out is absent.
    """
    wanted, names = data.label_names, labels.names
    if labels.is_open and not names:
        # Every sample has an empty list, as rejected false alarms do.
        return np.zeros((len(labels.Y), len(wanted)), dtype=np.float32)
    is_checked = ~np.isnan(labels.Y)
    if not is_checked.any():
        raise InputError(
            f"{source}: nothing is checked. Write 1 where a label is truly present, and 0 where "
            "it is absent."
        )
    columns = [find_label(name, wanted) for name in names]
    is_unrelated = all(column is None for column in columns)
    has_no_names_to_match = is_unrelated and data.origin.has_unnamed_labels and not labels.is_open
    if labels.is_unnamed or has_no_names_to_match:
        if len(names) != len(wanted):
            raise InputError(
                f"{source} has {counted(len(names), 'label')} and the data has {len(wanted):,}, "
                "and they have no names to be matched by. Give the same labels in the same order."
            )
        return labels.Y[:, np.argsort(places_among_unnamed(names, source))]
    if unknown := [n for n, column in zip(names, columns, strict=True) if column is None]:
        if labels.is_open or is_unrelated:
            raise InputError(f"{source}: {unknown_label(unknown[0], wanted)}")
        message = f"{source} has labels that the data does not, and they are left out: "
        warn_of_data(f"{message}{quoted(unknown)}.")
    marks = np.full((len(labels.Y), len(wanted)), np.nan, dtype=np.float32)
    if labels.is_open:
        marks[is_checked.any(axis=1)] = labels.unlisted
    for column, values in zip(columns, labels.Y.T, strict=True):
        if column is not None:
            is_first = columns.count(column) == 1
            marks[:, column] = values if is_first else np.fmax(marks[:, column], values)
    return marks


def find_label(name: str, label_names: list[str]) -> int | None:
    """Give a label's column. Its name may differ in case or spacing, if only one label fits."""
    if name in label_names:
        return label_names.index(name)
    alike = [n for n, label in enumerate(label_names) if spelling_key(label) == spelling_key(name)]
    return alike[0] if len(alike) == 1 else None


def unknown_label(name: str, label_names: list[str]) -> str:
    return f'the data has no label "{name}". {did_you_mean(name, label_names)}'


def merge_marks(data: LabeledData, sources: Sequence[MatchedMarks]) -> LabeledData:
    """Copy `data` with these marks among its trusted ones. Two that disagree are refused."""
    merged = np.full(data.Y.shape, np.nan, dtype=np.float32)
    if data.trusted is not None:
        sources = [MatchedMarks(data.origin.source, np.arange(len(data)), data.trusted), *sources]
    for source in sources:
        np.fmax.at(merged, source.rows, source.marks)
    for source in sources:
        for number, label in np.argwhere(source.marks < merged[source.rows])[:1]:
            row = source.rows[number]
            other = next(s.source for s in sources if (s.marks[s.rows == row, label] == 1).any())
            again = "again " if other == source.source else ""
            raise InputError(
                f'The answers for "{data.label_names[label]}" of "{data.ids[row]}" disagree: '
                f"it is present in {other}, and absent {again}in {source.source}. Correct or "
                "remove one of the two."
            )
    return replace(data, trusted=merged)


def _match_samples(data: LabeledData, trusted: LabeledData, by_content: bool) -> list[list[int]]:
    """List, for each trusted sample, the rows of `data` that hold it."""
    by_id, sizes, all_copies = rows_by_key(data.ids), bag_sizes(data), find_copies(trusted, data)
    matches = []
    for name, size, copies in zip(trusted.ids, bag_sizes(trusted), all_copies, strict=True):
        named = by_id.get(name, [])
        found = [row for row in named if row in copies or size == sizes[row] == 0]
        if named and not found and not by_content:
            raise InputError(
                f'{trusted.origin.source}: "{name}" is another sample than the "{name}" of '
                f"{data.origin.source}. Give a new sample an id of its own, or check a known one "
                "with its features as they are."
            )
        matches.append(found or (copies if by_content else []))
    return matches


def _match_ids_alone(data: LabeledData, trusted: LabeledData, reason: str) -> list[list[int]]:
    """Match samples that cannot be compared with the data's, for this `reason`."""
    source, by_id = trusted.origin.source, rows_by_key(data.ids)
    if has_row_numbers(trusted):
        raise InputError(
            f"{source} has only row numbers for ids, and its samples cannot be compared with the "
            f"data's either. Give it the data's ids. {reason}"
        )
    for name in trusted.ids:
        if name not in by_id:
            raise InputError(
                f'{source}: the data has no sample "{name}", and it cannot be added. {reason}'
            )
        if not are_identical(data, by_id[name]):
            raise InputError(
                f'{source}: {len(by_id[name]):,} samples of the data have the id "{name}". Give '
                "each an id of its own."
            )
    return [by_id[name] for name in trusted.ids]


def append_unmarked(data: LabeledData, samples: LabeledData) -> LabeledData:
    """Append samples without any marks. If the data has one of their ids, all get a prefix."""
    ids, taken = samples.ids, set(data.ids)
    while not taken.isdisjoint(ids):
        ids = [f"trusted:{name}" for name in ids]
    X, Y = samples.X, np.full((len(ids), len(data.label_names)), np.nan, dtype=np.float32)
    if isinstance(X, np.ndarray) and isinstance(data.X, np.ndarray):
        X = X.astype(data.X.dtype)
    names = data.label_names, data.feature_names, ids, samples.instance_ids, samples.groups
    own = samples.origin
    kept = {name: getattr(own, name) for name in ("copy_keys", "whole_keys", "with_gaps")}
    origin = Origin("trusted", clean_Y=Y, **kept)
    joined = dataset.concatenate([data, LabeledData(X, Y, *names, origin=origin)])
    if data.origin.rows:
        rows = [*data.origin.rows, *[np.empty(0, dtype=int)] * len(ids)]
        joined.origin = replace(joined.origin, rows=rows)
    return joined
