"""Read a folder of recordings, with Raven tables, Audacity tracks or BirdNET's results as labels.

A long recording is cut into bags of some seconds, which stay in one group. A bag has the labels of
the annotations that lie in it.
"""

import logging
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from raymiml.core.errors import InputError, counted, quoted
from raymiml.data.groups import SPLIT
from raymiml.data.kinds import recordings
from raymiml.data.label_lists import LabelMatrix, from_lists, spelling_key
from raymiml.data.readers.file_search import RECORDINGS, list_files
from raymiml.data.readers.folders import (
    FOLDER,
    name_left_out,
    open_files,
    own_label_files,
    subfolder_column,
)
from raymiml.data.readers.labels.label_cells import parse_together
from raymiml.data.readers.labels.label_file import FILE_COLUMN, read_label_folder
from raymiml.data.readers.options import BLANK_READINGS, MARK_OF, Reading, ReadOptions, ambiguity
from raymiml.data.readers.split_columns import per_sample, role_of
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.feature_cells import number_columns
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Samples, Table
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
# The number of a recording, and a start and an end in seconds from its own start.
Span = tuple[int, float, float]
_Times = tuple[np.ndarray, np.ndarray]

_BEGIN_COLUMNS = ("Begin Path", "Begin File", "File", FILE_COLUMN, "recording")
_END_COLUMNS = ("End Path", "End File")
# Programs disagree by less than this on the length of a file.
_TOLERANCE_SECONDS = 0.1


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
        own = replace(options, label_file=options.label_file or folder, labels=None)
        return replace(open_files(folder, RECORDINGS, names, own), label_file=own.label_file)
    name_left_out(folder, RECORDINGS, names, options)
    files, seconds = _recording_of_row(table, names), _durations(folder, names)
    found = _annotations(table, _spans_of_rows(table, times, files, names, seconds), options)
    checked = {*files.tolist(), *(span[0] for own in found for span in own.spans)}
    lacking = [name for number, name in enumerate(names) if number not in checked]
    if lacking and not options.blank:
        problem = f"there are no annotations, and no empty label file, for {quoted(lacking, 5)}"
        raise ambiguity(f"{folder}: {problem}.", BLANK_READINGS, options)
    samples, labels, file_of_bag = _cut_into_bags(folder, names, seconds, found)
    labels.Y[~np.isin(file_of_bag, list(checked))] = MARK_OF[options.blank or "absent"]
    columns = _recordings_columns(table, names, files, options)
    by_bag = {name: np.asarray(values)[file_of_bag] for name, values in columns.items()}
    return Table.of_samples(folder, samples, labels, by_bag)


def _open_annotations(folder: Location, names: list[str], options: ReadOptions) -> Table | None:
    if (source := options.label_file) and not source.is_dir():
        table = open_table(source, ReadOptions(sheet=options.sheet), names)
        return table if raven.is_selection_table(table) or raven.is_birdnet_results(table) else None
    own = [] if source else own_label_files(list_files(folder), names)
    return read_label_folder(source or folder, None if source else own) if source or own else None


def _times(table: Table) -> _Times | None:
    """Give each row's start and end, if it has any. Times in another form are refused."""
    if raven.is_selection_table(table):
        names = ["Begin Time (s)", "End Time (s)"]
    elif table.has_header:
        plain = {name: unicodedata.normalize("NFKC", name) for name in table.names}
        names = [n for pattern in SPAN for n in plain if is_named(plain[n], pattern)]
    else:
        names = [n for n in ("column1", "column2") if "column3" in table.columns]
    if len(names) == 2 and all(table[n].is_numeric or table[n].is_blank for n in names):
        starts, ends = map(np.asarray, number_columns(table, names))
        return starts, ends
    for column in table.apart_from(FILE_COLUMN):
        if odd := next(filter(_TIME.search, column.distinct), None):
            raise InputError(
                f'{table.place_of(column.name, odd)}: "{odd:.40}" looks like a time, but the files '
                "are not all Raven tables or all Audacity tracks. Remove any lines above the first "
                "label or header."
            )
    return None


def _recordings_columns(
    table: Table, names: list[str], files: np.ndarray, options: ReadOptions
) -> dict[str, Any]:
    """Give each recording's group, person, site and part, as far as the annotations say them."""
    columns: dict[str, Any] = subfolder_column(names, options)
    group = table.require(options.group) if options.group and not columns else None
    for name, column in table.columns.items():
        if (role := role_of(column)) or name == group:
            values = per_sample(column, files, len(names), joins=role == SPLIT)
            if name == group and not values.all():
                raise InputError(
                    f'{table.source}: "{name}" has to give exactly one group to each recording. Or '
                    f"put each group's recordings in a subfolder, and use --group {FOLDER}."
                )
            columns[name] = values
    return columns


def _annotations(table: Table, spans: list[list[Span]], options: ReadOptions) -> list[_Annotation]:
    """List the rows that name labels, and those that say that a sound was not checked."""
    usual = table.find(*LABEL_NAMES, raven.COMMON_NAME)
    columns = table.matching(options.labels or options.label_columns or ())
    columns = columns or table.known_as("labels") or [*filter(None, [usual])]
    if not columns:
        texts = [column.name for column in table.apart_from(FILE_COLUMN) if column.is_text]
        readings = [Reading(f'the names in "{name}"', {"label_columns": [name]}) for name in texts]
        problem = f"{table.source}: no column is known to hold the labels."
        raise ambiguity(problem, readings, options)
    # A detector names one label in a row, so its spaces and commas separate nothing.
    is_detected = raven.is_birdnet_results(table) or table.names[-2:] == ["Label", "Score"]
    separator = options.separator or (";" if is_detected else None)
    codes, lists = parse_together(table, columns, replace(options, separator=separator))
    found, has_label = [], np.any([table[name].map(bool) for name in columns], axis=0)
    has_cells = np.any([column.map(bool) for column in table.apart_from(FILE_COLUMN)], axis=0)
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
                Reading("its segment as not checked", {"blank": "unchecked"}),
            ]
            problem = f"{table.place(row)}: this annotation has no label in {quoted(columns)}."
            raise ambiguity(problem, readings, options)
        if labels or (labels is None and (has_label[row] or options.blank == "unchecked")):
            found.append(_Annotation(spans[row], end - start, labels or []))
    return found


def _cut_into_bags(
    folder: Location, names: list[str], durations: list[float], found: list[_Annotation]
) -> tuple[Samples, LabelMatrix, np.ndarray]:
    """Give the bags, their labels, and the number of each one's recording."""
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
    if is_cut := len(parts) > len(names):
        counts = counted(len(names), "recording"), counted(len(parts), "bag")
        log.info("%s: %s are cut into %s of about %g s.", folder, *counts, round(length, 1))
    X = [part._replace(file=(folder / part.file).absolute).reference for part in parts]
    groups = [part.file for part in parts] if is_cut else None
    samples = Samples(X, ids=[part.reference for part in parts], groups=groups)
    file_of_bag = np.repeat(range(len(names)), list(map(len, marks)))
    return samples, LabelMatrix(np.concatenate(marks), label_names, True), file_of_bag


def _durations(folder: Location, names: list[str]) -> list[float]:
    seconds, errors = [], []
    for name in names:
        try:
            seconds.append(recordings.duration((folder / name).absolute))
        except InputError as error:
            errors.append(str(error))
    if errors:
        count = f"{len(errors):,} of {counted(len(names), 'recording')}"
        raise InputError("\n  ".join([f"{count} cannot be read. Replace or remove them:", *errors]))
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


def _recording_of_row(
    table: Table, names: list[str], columns: Sequence[str] = _BEGIN_COLUMNS
) -> np.ndarray:
    """Find the recording that each row names in these columns, or -1 if it names none.

    A name may lack its ending. Among equal names, the folders of the path tell which is meant,
    though they are another computer's, and then those of the label file.
    """
    paths = [_parts(name) for name in names]
    known = defaultdict(list)
    for number, parts in enumerate(paths):
        for key in {parts[-1], parts[-1].rpartition(".")[0]}:
            known[key].append(number)

    def likeness(number: int, cells: Sequence[str]) -> list[int]:
        *folders, _ = paths[number]
        spellings = {names[number], names[number].rpartition(".")[0]}
        found, is_whole = [], False
        for cell in cells:
            *own, _ = _parts(cell)
            n_last = len(posixpath.commonprefix([folders[::-1], own[::-1]]))
            found += [n_last, len({*folders} & {*own})]
            is_whole |= bool(own) and n_last == len(folders)
        return [*found, cells[-1] in spellings, is_whole]

    @cache
    def best(cells: tuple[str, ...], label_file: str) -> list[int]:
        numbers = next(filter(None, (known.get(_parts(cell)[-1]) for cell in cells)), [])
        scores = [likeness(number, [*cells, label_file]) for number in numbers]
        highest = max(scores, default=None)
        return [n for n, score in zip(numbers, scores, strict=True) if score == highest]

    found = np.full(table.cells.num_rows, -1)
    rows = zip(*(_texts(table, name) for name in (FILE_COLUMN, *columns)), strict=True)
    for row, (label_file, *cells) in enumerate(rows):
        named = tuple(filter(None, cells))
        if len(matches := best(named, label_file)) == 1:
            found[row] = matches[0]
        elif columns == _BEGIN_COLUMNS:
            mend = f"It could be {quoted((names[n] for n in matches), 4)}. Add Begin Path."
            raise InputError(
                f"{table.place(row)}: {quoted(named[:1]) or 'this row'} is not the name of exactly "
                "one of the recordings. "
                + (mend if matches else "Rename the file, or move its labels elsewhere.")
            )
    return found


def _parts(path: str) -> list[str]:
    """Split a path. Windows ignores case, and a table holds a name's tabs as spaces."""
    parts = [spelling_key(part) for part in path.replace("\\", "/").split("/") if part != "."]
    return parts or [""]


def _texts(table: Table, name: str) -> Iterable[str]:
    return table[name].map(str, object) if name in table.columns else [""] * len(table.cells)


def _spans_of_rows(
    table: Table, times: _Times, files: np.ndarray, names: list[str], seconds: list[float]
) -> list[list[Span]]:
    """List each row's spans, one for each recording that it lies in.

    Raven opens several files as one sequence. Its times count from the start of the first, and a
    selection may run from one file into the next.
    files: the recording in which each row begins. seconds: each recording's length.
    """
    starts, ends = times
    # The time in its sequence at which each row's file starts.
    origins = np.full(len(files), np.nan)
    if "File Offset (s)" in table.columns:
        origins = starts - np.asarray(number_columns(table, ["File Offset (s)"])[0])
    sequences = defaultdict(list)
    columns = (_texts(table, name) for name in (FILE_COLUMN, "Begin File", "Begin Path"))
    for row, (label_file, *cells) in enumerate(zip(*columns, strict=True)):
        if any(cells) and starts[row] >= 0:
            sequences[label_file].append(row)
    annotated = set(files.tolist())
    for rows in sequences.values():
        if np.isnan(origins[rows]).all():
            origins[rows] = _origins(files[rows], starts[rows], annotated, seconds)
    origins = np.nan_to_num(origins)
    spans = [[span] for span in zip(files.tolist(), starts - origins, ends - origins, strict=True)]
    last_files = _recording_of_row(table, names, _END_COLUMNS).tolist()
    # BirdNET pads the end of a file, and no detection of its runs on.
    for rows in () if raven.is_birdnet_results(table) else sequences.values():
        origin_of = dict(zip(files[rows].tolist(), origins[rows], strict=True))
        for row in rows:
            spans[row] += _run_on(spans[row][0], last_files[row], origin_of, names, seconds)
    return spans


def _origins(
    files: np.ndarray, starts: np.ndarray, annotated: set[int], seconds: list[float]
) -> np.ndarray:
    """Give the time at which each row's file starts, in the first sequence that fits all rows.

    A file without selections may have been open too, unless it is `annotated` in another table.
    If no sequence fits, the times count from the start of each file.
    """
    named = list(dict.fromkeys(files[np.argsort(starts)].tolist()))
    lengths = np.array([seconds[file] for file in files])
    if len(named) > 1 or (starts > lengths).all():
        by_name = [file for file in range(len(seconds)) if file not in annotated or file in named]
        for order in by_name, by_name[by_name.index(named[0]) :], named:
            elapsed = accumulate((seconds[file] for file in order), initial=0.0)
            origin_of = dict(zip(order, elapsed, strict=False))
            origins = np.array([origin_of.get(file, np.nan) for file in files.tolist()])
            if (abs(starts - origins - lengths / 2) <= lengths / 2 + _TOLERANCE_SECONDS).all():
                return np.minimum(origins, starts)
    return np.zeros(len(files))


def _run_on(
    span: Span, last: int, origin_of: dict[int, float], names: list[str], seconds: list[float]
) -> Iterator[Span]:
    """Yield the parts of a selection that lie past its first file. It ends in `last`, if not -1.

    The next file is the one that the table shows to start there, or else the next by name.
    """
    file, _, end = span
    origin, seen = origin_of[file], {file}
    while file != last and end - seconds[file] > _TOLERANCE_SECONDS * (last < 0):
        origin, end = origin + seconds[file], end - seconds[file]
        found = [n for n, own in origin_of.items() if abs(own - origin) <= _TOLERANCE_SECONDS]
        if last >= 0 and end <= seconds[last] + _TOLERANCE_SECONDS:
            found.append(last)
        if file + 1 < len(names) and file + 1 not in origin_of:
            folders = set(map(posixpath.dirname, names[file : file + 2]))
            found += [file + 1] * (len(folders) == 1)
        if (file := next((n for n in found if n not in seen), -1)) < 0:
            return
        seen.add(file)
        yield file, 0.0, end
