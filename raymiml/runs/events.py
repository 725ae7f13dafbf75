"""Join neighbouring instances into timed detections, and write those as a table or for Raven."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.tables.number_cells import number_columns
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import END_TIMES, START_TIMES, is_named
from raymiml.data.recordings import Part, duration
from raymiml.estimators.instance_scores import InstanceScores
from raymiml.storage.location import Location
from raymiml.storage.tables import csv_lines, table_writer

COLUMNS = {"id": "str", "label": "str", "start": "float64", "end": "float64", "score": "float64"}
_RAVEN_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Begin File", "Begin Path", "File Offset (s)"),
    *("Label", "Score"),
)


def instance_spans(bags: LabeledData) -> list[np.ndarray]:
    """Give each bag's (n_i, 2) starts and ends, from the columns that it carries."""
    carried, source = bags.origin.carried, bags.origin.source
    names = [] if carried is None else carried.column_names
    found = [[n for n in names if is_named(n, pattern)] for pattern in (START_TIMES, END_TIMES)]
    spans = np.array([np.nan])
    if all(found) and not carried.num_rows:
        spans = np.empty((0, 2))
    elif all(found):
        table = Table.of(carried.select([own[0] for own in found]), source, Location.of("."))
        if all(column.is_numeric for column in table.columns.values()):
            spans = np.column_stack(number_columns(table, table.names))
    if np.isnan(spans).any():
        raise InputError(
            f'{source}: events need a number in "start" and in "end" for each instance. Without '
            "those, --instances gives the scores."
        )
    return [spans[rows - 1] for rows in bags.origin.rows]


def join_instances(
    spans: np.ndarray, is_detected: np.ndarray, scores: np.ndarray, joins_gaps: bool
) -> Iterator[tuple[float, float, float]]:
    """Yield the start, the end and the highest score of each run of detected instances.

    Where two windows overlap, each accounts for its own half. joins_gaps: instances that follow
    each other are neighbours even if something lies between them, as sentences are.
    """
    order = np.argsort(spans[:, 0], kind="stable")
    (starts, ends), is_detected, scores = spans[order].T, is_detected[order], scores[order]
    middles, overlaps = (
        (starts[1:] + ends[:-1]) / 2,
        (starts[1:] < ends[:-1]) & (ends[1:] > ends[:-1]),
    )
    is_joined = is_detected[1:] & is_detected[:-1] & (joins_gaps | (starts[1:] <= ends[:-1] + 1e-6))
    starts = np.append(starts[:1], np.where(overlaps, middles, starts[1:]))
    ends = np.append(np.where(overlaps, middles, ends[:-1]), ends[-1:])
    firsts = np.flatnonzero(is_detected & ~np.append(False, is_joined))
    lasts = np.flatnonzero(is_detected & ~np.append(is_joined, False))
    for first, after in zip(firsts, lasts + 1, strict=True):
        yield starts[first], ends[first:after].max(), scores[first:after].max()


def events_table(
    bags: LabeledData, scored: InstanceScores, names: list[str], are_texts: bool
) -> pa.Table:
    """Tabulate the events of each bag, in the order of their starts."""
    rows = []
    for name, spans, is_detected, scores in zip(
        bags.ids, instance_spans(bags), scored.is_detected, scored.probabilities, strict=True
    ):
        own = [
            (name, names[label], round(start, 4), round(end, 4), round(score, 6))
            for label in np.flatnonzero(is_detected.any(axis=0))
            for start, end, score in join_instances(
                spans, is_detected[:, label], scores[:, label], are_texts
            )
        ]
        rows += sorted(own, key=lambda row: row[2])
    return pa.Table.from_pylist(
        [dict(zip(COLUMNS, r, strict=True)) for r in rows], pa.schema(COLUMNS)
    )


def with_sequence(events: pa.Table, data: LabeledData, bags: LabeledData) -> pa.Table:
    """Add what Raven needs: each event's file, and a row without an id for each file's length."""
    if data.kind == "recordings":
        files = [Part.of(reference).file for reference in data.X]
        lengths = {file: duration(file) for file in dict.fromkeys(files)}
    else:
        files, ends = data.ids, (spans[:, 1].max(initial=0) for spans in instance_spans(bags))
        lengths = dict(zip(files, ends, strict=True))
    file_of = dict(zip(data.ids, files, strict=True))
    rows = [{"file": file, "end": seconds} for file, seconds in lengths.items()]
    rows += [row | {"file": file_of[row["id"]]} for row in events.to_pylist()]
    return pa.Table.from_pylist(rows, pa.schema(COLUMNS | {"file": "str"}))


def refuse_replacing_annotations(target: Location) -> None:
    """Raise if a .txt file is there that is no such table. It may be somebody's work."""
    if target.is_file():
        with target.open() as stream:
            start = stream.read(len(header := csv_lines([_RAVEN_COLUMNS], "\t")))
        if start not in (header, b""):
            raise InputError(
                f"{target}: this file was not written by --events, and would be replaced. Name "
                "another file to write."
            )


def is_raven_name(target: Location) -> bool:
    return target.name.lower().endswith(".txt")


@contextmanager
def events_writer(target: Location, band: Any) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends events: to a Raven selection table if the name ends in .txt.

    Raven opens several files as one sequence, from whose start it counts the times.
    """
    if not is_raven_name(target):
        with table_writer(target) as write:
            yield write
        return
    with target.writing() as stream:
        stream.write(csv_lines([_RAVEN_COLUMNS], "\t"))
        n_written, elapsed, start_of = 0, 0.0, {}

        def write_selections(table: pa.Table) -> None:
            nonlocal n_written, elapsed
            for row in table.to_pylist():
                if row["file"] not in start_of:
                    start_of[row["file"]], elapsed = elapsed, elapsed + row["end"]
                if row["id"] is None:
                    continue
                n_written += 1
                times = (round(start_of[row["file"]] + row[key], 4) for key in ("start", "end"))
                # Raven knows no quoting, so a text keeps no tab or line break.
                file, label = (
                    " ".join(row[key].splitlines()).replace("\t", " ") for key in ("file", "label")
                )
                place = posixpath.basename(file), file, row["start"]
                cells = n_written, "Spectrogram 1", 1, *times, *band, *place, label, row["score"]
                stream.write(csv_lines([cells], "\t"))

        yield write_selections
