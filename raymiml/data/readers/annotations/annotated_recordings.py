"""Read a folder of recordings, with Raven tables, Audacity tracks or BirdNET's results as labels.

A long recording is cut into bags of some seconds, which stay in one group. A bag has the labels of
the annotations that lie in it.
"""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, quoted
from raymiml.data.groups import SPLIT
from raymiml.data.kinds import recordings
from raymiml.data.label_lists import LabelMatrix, from_lists
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.annotations.selection_places import Span, recording_of_row, spans_of_rows
from raymiml.data.readers.file_kinds import RECORDINGS, list_files
from raymiml.data.readers.folders import (
    FOLDER,
    name_left_out,
    open_files,
    own_label_files,
    subfolder_column,
)
from raymiml.data.readers.labels.label_folder import FILE_COLUMN, read_label_folder
from raymiml.data.readers.labels.name_cells import parse_together
from raymiml.data.readers.options import MARK_OF, ReadOptions
from raymiml.data.readers.split_columns import per_sample, role_of
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.feature_cells import number_columns
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import LABEL_NAMES, SPAN, is_named
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# A bag is so many times as long as the median annotation, within these seconds.
_LENGTH_RATIO, _MIN_SECONDS, _MAX_SECONDS = 3, 5, 60
# A bag has a label if this share of the annotation, or of the bag, overlaps. Less is unsure.
_MIN_OVERLAP = 0.4
# An annotation may start this long after its recording's end, for an MP3's inexact length.
_SLACK_SECONDS = 1
_TIME = re.compile(r"(?i)^Selection$|Begin Time|^\d+[.,]\d+(\s|$)")


class _Annotation(NamedTuple):
    """Without labels, it is a sound that nobody has named. `seconds` is its whole length."""

    spans: list[Span]
    seconds: float
    labels: list[str]


def open_recordings(folder: Location, names: list[str], options: ReadOptions) -> Table:
    """Open these files. Labels come from `labels`, from files beside them, or from subfolders."""
    table = None if options.samples_only or not names else _open_annotations(folder, names, options)
    if not table:
        return open_files(folder, RECORDINGS, names, options)
    if not (times := _times(table)):
        _refuse_unread_times(table)
        options = replace(options, label_file=options.label_file or folder, labels=None)
        return replace(
            open_files(folder, RECORDINGS, names, options), label_file=options.label_file
        )
    name_left_out(folder, RECORDINGS, names, options)
    files, seconds = recording_of_row(table, names), _durations(folder, names)
    found = _annotations(table, spans_of_rows(table, times, files, names, seconds), options)
    checked = {*files.tolist(), *(span[0] for own in found for span in own.spans)}
    lacking = [name for number, name in enumerate(names) if number not in checked]
    samples, labels, sizes = _cut_into_bags(folder, names, seconds, found, lacking, options)
    columns = _recordings_columns(table, names, files, options)
    by_bag = {name: np.repeat(values, sizes) for name, values in columns.items()}
    return Table.of_samples(folder, samples, labels, by_bag)


def _refuse_unread_times(table: Table) -> None:
    """Refuse label files that hold times in a form which is not understood, as below a title."""
    for column in table.columns.values():
        if column.name != FILE_COLUMN and (odd := list(filter(_TIME.search, column.distinct))):
            place = table.place(column.factorized[0].tolist().index(column.distinct.index(odd[0])))
            raise InputError(
                f'{place}: "{odd[0]:.40}" looks like a time, but the files are not all Raven '
                "tables or all Audacity tracks. Remove any lines above the first label or header."
            )


def _open_annotations(folder: Location, names: list[str], options: ReadOptions) -> Table | None:
    if (source := options.label_file) and not source.is_dir():
        table = open_table(source, ReadOptions(sheet=options.sheet), names)
        return table if raven.is_selection_table(table) or raven.is_birdnet_results(table) else None
    own = [] if source else own_label_files(list_files(folder), names)
    return read_label_folder(source or folder, None if source else own) if source or own else None


def _times(table: Table) -> tuple[np.ndarray, np.ndarray] | None:
    """Give each row's start and end, if the table has times."""
    if raven.is_selection_table(table):
        names = ["Begin Time (s)", "End Time (s)"]
    elif table.has_header:
        plain = {name: unicodedata.normalize("NFKC", name) for name in table.names}
        names = [n for pattern in SPAN for n in plain if is_named(plain[n], pattern)]
    else:
        names = [n for n in ("column1", "column2") if "column3" in table.columns]
    if len(names) != 2 or not all(table[n].is_numeric or table[n].is_blank for n in names):
        return None
    starts, ends = map(np.asarray, number_columns(table, names))
    return starts, ends


def _recordings_columns(
    table: Table, names: list[str], files: np.ndarray, options: ReadOptions
) -> dict[str, Any]:
    """Give each recording's group, person, site and part, as far as the annotations say them."""
    columns: dict[str, Any] = subfolder_column(names, options)
    group = table.require(options.group) if options.group and not columns else None
    for name, column in table.columns.items():
        if (role := role_of(column)) or name == group:
            values = per_sample(column, files, len(names), joins=role == SPLIT)
            if name == group and (values is None or not values.all()):
                raise InputError(
                    f'{table.source}: "{name}" has to give exactly one group to each recording. Or '
                    f"put each group's recordings in a subfolder, and use --group {FOLDER}."
                )
            columns |= {} if values is None else {name: values}
    return columns


def _annotations(table: Table, spans: list[list[Span]], options: ReadOptions) -> list[_Annotation]:
    """List the rows that name labels, and those that say that a sound was not checked."""
    usual = table.find(*LABEL_NAMES, raven.COMMON_NAME)
    columns = table.matching(options.labels or options.label_columns or ())
    columns = columns or table.known_as("labels") or [*filter(None, [usual])]
    if not columns:
        texts = [
            name for name, column in table.columns.items() if column.is_text and name != FILE_COLUMN
        ]
        readings = [Reading(f'the names in "{name}"', {"label_columns": [name]}) for name in texts]
        raise ambiguity(
            f"{table.source}: no column is known to hold the labels.", readings, options
        )
    # A detector names one label in a row, so its spaces and commas separate nothing.
    is_detected = raven.is_birdnet_results(table) or table.names[-2:] == ["Label", "Score"]
    separator = options.separator or (";" if is_detected else None)
    codes, lists = parse_together(table, columns, replace(options, separator=separator))
    found = []
    has_label = _is_filled(table, columns)
    has_cells = _is_filled(table, [name for name in table.names if name != FILE_COLUMN])
    for row in np.flatnonzero(has_cells).tolist():
        (_, start, end), labels = spans[row][0], lists[codes[row]]
        if not 0 <= start <= end:
            raise InputError(
                f"{table.place(row)}: this row has no start and end in seconds, in the columns "
                "that the other rows have them in. Give all label files one form."
            )
        if not (has_label[row] or options.blank):
            readings = [
                Reading("such a sound as none of the labels", {"blank": "absent"}),
                Reading("its stretch as not checked", {"blank": "unchecked"}),
            ]
            problem = f"{table.place(row)}: this annotation has no label in {quoted(columns)}."
            raise ambiguity(problem, readings, options)
        if labels or (labels is None and (has_label[row] or options.blank == "unchecked")):
            found.append(_Annotation(spans[row], end - start, labels or []))
    return found


def _is_filled(table: Table, names: Sequence[str]) -> np.ndarray:
    """Mark the rows that have text in any of these columns."""
    factorized = (table[name].factorized for name in names)
    return np.any([np.array(list(map(bool, texts)))[codes] for codes, texts in factorized], axis=0)


def _cut_into_bags(
    folder: Location,
    names: list[str],
    durations: list[float],
    found: list[_Annotation],
    lacking: list[str],
    options: ReadOptions,
) -> tuple[Samples, LabelMatrix, list[int]]:
    """Give the bags, their labels, and the number of bags that each recording is cut into."""
    if lacking and not options.blank:
        readings = [
            Reading("such recordings without labels", {"blank": "absent"}),
            Reading("such recordings as not checked", {"blank": "unchecked"}),
        ]
        problem = f"there are no annotations, and no empty label file, for {quoted(lacking, 5)}"
        raise ambiguity(f"{folder}: {problem}.", readings, options)
    label_names = from_lists([annotation.labels for annotation in found], folder).names
    median = np.median([annotation.seconds for annotation in found] or [0])
    length = float(np.clip(_LENGTH_RATIO * median, _MIN_SECONDS, _MAX_SECONDS))
    by_file: list[list[tuple[float, float, list[str]]]] = [[] for _ in names]
    for annotation in found:
        for file, start, end in annotation.spans:
            by_file[file].append((start, end, annotation.labels))
    parts, marks = [], []
    for name, seconds, own in zip(names, durations, by_file, strict=True):
        if late := [start for start, _, _ in own if start > seconds + _SLACK_SECONDS]:
            raise InputError(
                f"{folder / name}: an annotation starts at {late[0]:g} s, and the recording "
                f"has {seconds:.1f}. Times are in seconds from the start of its own file. If "
                "they count through a sequence of files, add Raven's column File Offset (s)."
            )
        edges = np.linspace(0, seconds, 1 + max(1, round(seconds / length))).round(3)
        cut = [recordings.Part(name, *ends) for ends in pairwise(edges)]
        parts += cut if len(cut) > 1 else [recordings.Part(name)]
        marks.append(_marks(edges, own, label_names))
        if name in lacking:
            marks[-1][:] = MARK_OF[options.blank or "absent"]
    if is_cut := len(parts) > len(names):
        counts = counted(len(names), "recording"), counted(len(parts), "bag")
        log.info("%s: %s are cut into %s of about %g s.", folder, *counts, round(length, 1))
    X = [part._replace(file=(folder / part.file).absolute).reference for part in parts]
    groups = [part.file for part in parts] if is_cut else None
    samples = Samples(X, ids=[part.reference for part in parts], groups=groups)
    return samples, LabelMatrix(np.concatenate(marks), label_names, True), list(map(len, marks))


def _durations(folder: Location, names: list[str]) -> list[float]:
    seconds, errors = [], []
    for name in names:
        try:
            seconds.append(recordings.duration((folder / name).absolute))
        except InputError as error:
            errors.append(str(error))
    if errors:
        count = f"{len(errors):,} of {counted(len(names), 'recording')}"
        raise InputError(
            f"{count} cannot be read. Replace or remove them:\n  " + "\n  ".join(errors)
        )
    return seconds


def _marks(
    edges: np.ndarray, annotations: list[tuple[float, float, list[str]]], names: list[str]
) -> np.ndarray:
    """Mark the labels of the bags between these edges. An annotation marks at least one bag."""
    column = {name: number for number, name in enumerate(names)}
    is_present = np.zeros((len(edges) - 1, len(names)), dtype=bool)
    is_touched = is_present.copy()
    for start, end, labels in annotations:
        overlaps = np.minimum(end, edges[1:]) - np.maximum(start, edges[:-1])
        is_within = overlaps >= _MIN_OVERLAP * np.minimum(end - start, np.diff(edges))
        is_within[overlaps.argmax()] = True
        if not labels:
            is_touched |= (is_within | (overlaps > 0))[:, None]
        for label in labels:
            is_present[:, column[label]] |= is_within
            is_touched[:, column[label]] |= overlaps > 0
    return np.where(is_touched & ~is_present, np.nan, is_present).astype(np.float32)
