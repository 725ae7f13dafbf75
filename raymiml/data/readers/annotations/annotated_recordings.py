"""Read a folder of recordings, with Raven tables or Audacity tracks as their labels.

A long recording is cut into bags of some seconds, which stay in one group. A bag has the labels of
the annotations that lie in it.
"""

import logging
import posixpath
import re
from collections import defaultdict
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
from raymiml.data.readers.file_kinds import RECORDINGS, list_files
from raymiml.data.readers.folders import FOLDER, open_files, subfolder_column
from raymiml.data.readers.labels.label_folder import FILE_COLUMN, read_label_folder, sample_of_file
from raymiml.data.readers.labels.name_cells import parse_together
from raymiml.data.readers.options import MARK_OF, ReadOptions
from raymiml.data.readers.split_columns import per_sample, role_of
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.feature_cells import number_columns
from raymiml.data.readers.tables.samples import Samples
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import END_TIMES, LABEL_NAMES, START_TIMES, is_named
from raymiml.storage.location import Location

log = logging.getLogger(__name__)

# A bag is so many times as long as the median annotation, within these seconds.
_LENGTH_RATIO, _MIN_SECONDS, _MAX_SECONDS = 3, 5, 60
# A bag has a label if this share of the annotation, or of the bag, overlaps. Less is unsure.
_MIN_OVERLAP = 0.4
# An annotation may start this long after its recording's end, for an MP3's inexact length.
_SLACK_SECONDS = 1
_TIME = re.compile(r"^Selection$|Begin Time|^\d+[.,]\d+(\s|$)")


class _Annotation(NamedTuple):
    """Without labels, it is a sound that nobody has named."""

    start: float
    end: float
    labels: list[str]


def open_recordings(folder: Location, names: list[str], options: ReadOptions) -> Table:
    """Open these files. Labels come from `labels`, from files beside them, or from subfolders."""
    table = None if options.samples_only else _open_annotations(folder, names, options)
    if not table:
        return open_files(folder, RECORDINGS, names, options)
    if not (times := _times(table)):
        _refuse_unread_times(table)
        options = replace(options, label_file=options.label_file or folder, labels=None)
        return replace(
            open_files(folder, RECORDINGS, names, options), label_file=options.label_file
        )
    recording_of_row = _recording_of_row(table, names)
    found = _annotations(table, times, [names[n] for n in recording_of_row], options)
    samples, labels, sizes = _cut_into_bags(folder, names, found, options)
    columns = _recordings_columns(table, names, recording_of_row, options)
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
        return table if raven.is_selection_table(table) else None
    stems = {name.rpartition(".")[0] for name in names} | set(names)
    own = [
        name
        for name in list_files(source or folder)
        if raven.is_table_name(name)
        or (name.lower().endswith(".txt") and sample_of_file(name) in stems)
    ]
    return read_label_folder(source or folder, None if source else own) if source or own else None


def _times(table: Table) -> tuple[np.ndarray, np.ndarray] | None:
    """Give each row's start and end within its own file, if the table has times."""
    if raven.is_selection_table(table):
        names = ["Begin Time (s)", "End Time (s)"]
    elif table.has_header:
        names = [
            n for pattern in (START_TIMES, END_TIMES) for n in table.names if is_named(n, pattern)
        ]
    else:
        names = [n for n in ("column1", "column2") if "column3" in table.columns]
    if len(names) != 2 or not all(table[n].is_numeric or table[n].is_blank for n in names):
        return None
    names += ["File Offset (s)"] * ("File Offset (s)" in table.columns)
    starts, ends, *offsets = (np.asarray(column) for column in number_columns(table, names))
    if offsets:
        shifts = np.nan_to_num(offsets[0] - starts)
        starts, ends = starts + shifts, ends + shifts
    return starts, ends


def _recording_of_row(table: Table, names: list[str]) -> np.ndarray:
    """Find the recording that each row names: by its path or its name, with or without ending."""
    keys = ("Begin File", "Begin Path", FILE_COLUMN, "recording")
    columns = [table[key].factorized for key in keys if key in table.columns]
    known = defaultdict(list)
    for number, name in enumerate(names):
        for spelling in {name, posixpath.basename(name)}:
            for key in (spelling, spelling.rpartition(".")[0]):
                known[key].append(number)
    found = []
    for row in range(table.cells.num_rows):
        cells = [texts[own[row]].replace("\\", "/") for own, texts in columns if texts[own[row]]]
        spellings = [key for cell in cells for key in (cell, posixpath.basename(cell))]
        if not (matches := [known[key][0] for key in spellings if len(known[key]) == 1]):
            raise InputError(
                f"{table.place(row)}: {quoted(cells[:1]) or 'this row'} is not the name of "
                "exactly one of the recordings. Rename the file, or move its labels elsewhere."
            )
        found.append(matches[0])
    return np.array(found, dtype=int)


def _recordings_columns(
    table: Table, names: list[str], recording_of_row: np.ndarray, options: ReadOptions
) -> dict[str, Any]:
    """Give each recording's group, person, site and part, as far as the annotations say them."""
    columns: dict[str, Any] = subfolder_column(names, options)
    group = table.require(options.group) if options.group and not columns else None
    for name, column in table.columns.items():
        if (role := role_of(column)) or name == group:
            values = per_sample(column, recording_of_row, len(names), joins=role == SPLIT)
            if name == group and (values is None or not values.all()):
                raise InputError(
                    f'{table.source}: "{name}" has to give exactly one group to each recording. Or '
                    f"put each group's recordings in a subfolder, and use --group {FOLDER}."
                )
            columns |= {} if values is None else {name: values}
    return columns


def _annotations(
    table: Table, times: tuple[np.ndarray, np.ndarray], recordings: list[str], options: ReadOptions
) -> dict[str, list[_Annotation]]:
    """Sort the rows by their `recordings`. One with an empty label file gets an empty list."""
    columns = table.matching(options.labels or options.label_columns or ())
    columns = columns or table.known_as("labels") or [*filter(None, [table.find(*LABEL_NAMES)])]
    if not columns:
        texts = [
            name for name, column in table.columns.items() if column.is_text and name != FILE_COLUMN
        ]
        readings = [Reading(f'the names in "{name}"', {"label_columns": [name]}) for name in texts]
        raise ambiguity(
            f"{table.source}: no column is known to hold the labels.", readings, options
        )
    codes, lists = parse_together(table, columns, options)
    found: dict[str, list[_Annotation]] = {name: [] for name in recordings}
    has_label = _is_filled(table, columns)
    has_cells = _is_filled(table, [name for name in table.names if name != FILE_COLUMN])
    for row in np.flatnonzero(has_cells).tolist():
        start, end = times[0][row], times[1][row]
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
        if lists[codes[row]] or (not has_label[row] and options.blank == "unchecked"):
            found[recordings[row]].append(_Annotation(start, end, lists[codes[row]] or []))
    return found


def _is_filled(table: Table, names: Sequence[str]) -> np.ndarray:
    """Mark the rows that have text in any of these columns."""
    factorized = (table[name].factorized for name in names)
    return np.any([np.array(list(map(bool, texts)))[codes] for codes, texts in factorized], axis=0)


def _cut_into_bags(
    folder: Location, names: list[str], found: dict[str, list[_Annotation]], options: ReadOptions
) -> tuple[Samples, LabelMatrix, list[int]]:
    """Give the bags, their labels, and the number of bags that each recording is cut into."""
    if (lacking := [name for name in names if name not in found]) and not options.blank:
        readings = [
            Reading("such recordings without labels", {"blank": "absent"}),
            Reading("such recordings as not checked", {"blank": "unchecked"}),
        ]
        problem = f"there are no annotations, and no empty label file, for {quoted(lacking, 5)}"
        raise ambiguity(f"{folder}: {problem}.", readings, options)
    everything = [annotation for own in found.values() for annotation in own]
    label_names = from_lists([annotation.labels for annotation in everything], folder).names
    median = np.median([a.end - a.start for a in everything] or [0])
    length = float(np.clip(_LENGTH_RATIO * median, _MIN_SECONDS, _MAX_SECONDS))
    parts, marks = [], []
    for name, seconds in zip(names, _durations(folder, names), strict=True):
        if late := [a for a in found.get(name, ()) if a.start > seconds + _SLACK_SECONDS]:
            raise InputError(
                f"{folder / name}: an annotation starts at {late[0].start:g} s, and the recording "
                f"has {seconds:.1f}. Times are in seconds from the start of its own file."
            )
        edges = np.linspace(0, seconds, 1 + max(1, round(seconds / length))).round(3)
        cut = [recordings.Part(name, *ends) for ends in pairwise(edges)]
        parts += cut if len(cut) > 1 else [recordings.Part(name)]
        marks.append(_marks(edges, found.get(name, []), label_names))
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


def _marks(edges: np.ndarray, annotations: list[_Annotation], names: list[str]) -> np.ndarray:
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
