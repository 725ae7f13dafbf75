"""Find the recordings, and the seconds within them, that the rows of label files stand for.

Raven opens several files as one sequence. Its times count from the start of the first, and a
selection may run from one file into the next.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.label_lists import spelling_key
from raymiml.data.readers.labels.label_folder import FILE_COLUMN
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.feature_cells import number_columns
from raymiml.data.readers.tables.table import Table

# The number of a recording, and a start and an end in seconds from its own start.
Span = tuple[int, float, float]

_BEGIN_COLUMNS = ("Begin Path", "Begin File", "File", FILE_COLUMN, "recording")
_END_COLUMNS = ("End Path", "End File")
# Programs disagree by less than this on the length of a file.
_TOLERANCE_SECONDS = 0.1


def recording_of_row(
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
    return [spelling_key(part) for part in path.replace("\\", "/").split("/") if part != "."] or [
        ""
    ]


def _texts(table: Table, name: str) -> list[str]:
    if name not in table.columns:
        return [""] * table.cells.num_rows
    codes, texts = table[name].factorized
    return [texts[code] for code in codes.tolist()]


def spans_of_rows(
    table: Table,
    times: tuple[np.ndarray, np.ndarray],
    files: np.ndarray,
    names: list[str],
    seconds: list[float],
) -> list[list[Span]]:
    """List each row's spans, one for each recording that it lies in.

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
    last_files = recording_of_row(table, names, _END_COLUMNS).tolist()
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
