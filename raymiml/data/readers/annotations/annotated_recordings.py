"""Read a folder of recordings, with Raven tables or Audacity tracks as their labels.

A long recording is cut into bags of some seconds, which stay in one group. A bag has the labels of
the annotations that lie in it.
"""

import logging
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.core.messages import counted, quoted
from raymiml.data import recordings
from raymiml.data.dataset import LabeledData, Origin, SplitColumn
from raymiml.data.label_lists import LabelMatrix, from_lists
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.annotations.class_folders import is_part_name
from raymiml.data.readers.assembly import assemble
from raymiml.data.readers.file_kinds import RECORDINGS, is_sample_name
from raymiml.data.readers.labels.label_cells import parse_together
from raymiml.data.readers.labels.label_folder import FILE_COLUMN, read_label_folder, sample_of_file
from raymiml.data.readers.options import MARK_OF, ReadOptions
from raymiml.data.readers.picture_paths import list_files
from raymiml.data.readers.split_columns import read_split_columns
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.number_cells import number_columns
from raymiml.data.readers.tables.reader import read_table
from raymiml.data.readers.tables.roles import ColumnRoles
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
_FOLDER, _LISTS = "folder", (".csv", ".tsv", ".txt", ".json", ".xlsx", ".parquet")
_TIME = re.compile(r"^Selection$|Begin Time|^\d+[.,]\d+(\s|$)")


class _Annotation(NamedTuple):
    """Without labels, it is a sound that nobody has named."""

    start: float
    end: float
    labels: list[str]


def list_recordings(folder: Location, options: ReadOptions) -> list[str]:
    """List a folder's recordings, or none if its samples are something else."""
    if options.features or (options.schema and options.schema.kind != "recordings"):
        return []
    names = list_files(folder)
    if not options.schema and any(map(is_sample_name, names)):
        return []
    return list(filter(recordings.is_recording_name, names))


def read_recording_folder(folder: Location, names: list[str], options: ReadOptions) -> LabeledData:
    """Read these files. Labels come from `labels`, from files beside them, or from subfolders."""
    paths = [(folder / name).absolute for name in names]
    table = None if options.samples_only else _open_annotations(folder, names, options)
    if table and (times := _times(table)):
        found, groups, recording_of_row = _by_recording(table, times, names, options)
        split_columns = read_split_columns(table.columns.values(), recording_of_row, len(names))
        return _cut_into_bags(folder, names, found, groups, split_columns, options)
    if not (options.label_file or table or options.group == _FOLDER):
        options.refuse_columns(folder, "a folder of recordings")
    if table:
        _refuse_unread_times(table)
    columns = {"id": names, "file": paths, _FOLDER: list(map(_subfolder, names))}
    cells = Table.of(pa.table(columns), str(folder), folder)
    roles = ColumnRoles(id="id", path="file", file_kind=RECORDINGS)
    roles.group = _FOLDER if options.group == _FOLDER else None
    if table and not options.label_file:
        options = replace(options, label_file=folder)
    data = read_table(cells, options, roles)
    classes = [name.rpartition("/")[0].partition("/")[0] for name in names]
    if (
        data.Y is None
        and not (options.samples_only or options.group)
        and "" not in classes
        and _are_classes(classes, folder)
    ):
        log.info("%s: each of its %d subfolders is a label.", folder, len(set(classes)))
        labels = from_lists([[name] for name in classes], folder)
        return assemble(paths, labels, Origin(str(folder)), options, ids=names)
    hint = " Recordings take them from a list, or from a Raven table or Audacity track beside each."
    data.origin = replace(data.origin, labels_hint=hint)
    return data


def _subfolder(name: str) -> str:
    return posixpath.dirname(name) or "."


def _refuse_unread_times(table: Table) -> None:
    """Refuse label files that hold times in a form which is not understood, as below a title."""
    for column in table.columns.values():
        if column.name != FILE_COLUMN and (odd := list(filter(_TIME.search, column.distinct))):
            place = table.place(column.factorized[0].tolist().index(column.distinct.index(odd[0])))
            raise InputError(
                f'{place}: "{odd[0]:.40}" looks like a time, but the files are not all Raven '
                "tables or all Audacity tracks. Remove any lines above the first label or header."
            )


def _are_classes(subfolders: list[str], folder: Location) -> bool:
    """Subfolders are as often sites or days, so they count only where nothing else is at hand."""
    others = (posixpath.basename(name).lower() for name in list_files(folder))
    has_lists = any(n.endswith(_LISTS) and not n.startswith(("readme", "licen")) for n in others)
    return len(set(subfolders)) > 1 and not has_lists and not any(map(is_part_name, subfolders))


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


def _by_recording(
    table: Table, times: tuple[np.ndarray, np.ndarray], names: list[str], options: ReadOptions
) -> tuple[dict[str, list[_Annotation]], dict[str, str], np.ndarray]:
    """Sort the annotations by recording, and give the recordings' groups if a keyword names any.

    A recording with an empty label file has an empty list. The last result is each row's recording.
    """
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
    keys = [
        table[key].factorized
        for key in ("Begin File", "Begin Path", FILE_COLUMN, "recording")
        if key in table.columns
    ]
    known: dict[str, list[str]] = {}
    for name in names:
        for spelling in {name, posixpath.basename(name)}:
            for key in (spelling, spelling.rpartition(".")[0]):
                known.setdefault(key, []).append(name)
    found: dict[str, list[_Annotation]] = {}
    groups = {name: _subfolder(name) for name in names if options.group == _FOLDER}
    by_group = table[table.require(options.group)] if options.group and not groups else None
    has_label = _is_filled(table, columns)
    has_cells = _is_filled(table, [name for name in table.names if name != FILE_COLUMN])
    number_of, recording_of_row = {name: number for number, name in enumerate(names)}, []
    for row, (start, end) in enumerate(zip(*times, strict=True)):
        cells = [texts[own[row]].replace("\\", "/") for own, texts in keys if texts[own[row]]]
        spellings = [key for cell in cells for key in (cell, posixpath.basename(cell))]
        matches = next((known[key] for key in spellings if len(known.get(key, ())) == 1), [])
        if not matches:
            raise InputError(
                f"{table.place(row)}: {quoted(cells[:1]) or 'this row'} is not the name of "
                "exactly one of the recordings. Rename the file, or move its labels elsewhere."
            )
        own = found.setdefault(matches[0], [])
        recording_of_row.append(number_of[matches[0]])
        group = by_group.distinct[by_group.factorized[0][row]] if by_group else ""
        if group and groups.setdefault(matches[0], group) != group:
            raise InputError(f'{table.place(row)}: "{options.group}" changes within a recording.')
        if not has_cells[row]:
            continue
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
            own.append(_Annotation(start, end, lists[codes[row]] or []))
    if by_group and (lacking := [name for name in names if name not in groups]):
        raise InputError(
            f'{table.source}: no "{by_group.name}" is given for {quoted(lacking, 5)}. Put each '
            f"group's recordings in a subfolder, and use --group {_FOLDER}."
        )
    return found, groups, np.array(recording_of_row, dtype=int)


def _is_filled(table: Table, names: Sequence[str]) -> np.ndarray:
    """Mark the rows that have text in any of these columns."""
    factorized = (table[name].factorized for name in names)
    return np.any([np.array(list(map(bool, texts)))[codes] for codes, texts in factorized], axis=0)


def _cut_into_bags(
    folder: Location,
    names: list[str],
    found: dict[str, list[_Annotation]],
    group_of: dict[str, str],
    split_columns: dict[str, SplitColumn],
    options: ReadOptions,
) -> LabeledData:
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
    parts, marks, groups = [], [], []
    for name, seconds in zip(names, _durations(folder, names), strict=True):
        if late := [a for a in found.get(name, ()) if a.start > seconds + _SLACK_SECONDS]:
            raise InputError(
                f"{folder / name}: an annotation starts at {late[0].start:g} s, and the recording "
                f"has {seconds:.1f}. Times are in seconds from the start of its own file."
            )
        edges = np.linspace(0, seconds, 1 + max(1, round(seconds / length))).round(3)
        cut = [recordings.Part(name, *ends) for ends in pairwise(edges)]
        parts += cut if len(cut) > 1 else [recordings.Part(name)]
        groups += [group_of.get(name, name)] * len(cut)
        marks.append(_marks(edges, found.get(name, []), label_names))
        if name in lacking:
            marks[-1][:] = MARK_OF[options.blank or "absent"]
    if is_cut := len(parts) > len(names):
        counts = counted(len(names), "recording"), counted(len(parts), "bag")
        log.info("%s: %s are cut into %s of about %g s.", folder, *counts, round(length, 1))
    X = [part._replace(file=(folder / part.file).absolute).reference for part in parts]
    fields = {
        "ids": [part.reference for part in parts],
        "groups": groups if is_cut or group_of else None,
    }
    labels = LabelMatrix(np.concatenate(marks), label_names, True)
    sizes = [len(own) for own in marks]
    by_bag = {role: c._replace(values=c.values.repeat(sizes)) for role, c in split_columns.items()}
    return assemble(X, labels, Origin(str(folder), split_columns=by_bag), options, **fields)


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
