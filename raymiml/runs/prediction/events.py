"""Join neighbouring instances into detections, and write those by day or as a Raven table.

Raven opens several files as one sequence, from whose start it counts the times. So the table needs
each sample's file and that file's length, also where nothing was detected.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time, timedelta
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core.credentials import without_credentials
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.encoding import read_encoding
from raymiml.data.kinds.recordings import Part, duration, start_in_name, start_of
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction.places import instance_spans
from raymiml.storage.documents import open_parquet
from raymiml.storage.location import Location, Uri, is_uri
from raymiml.storage.tables import csv_lines

_EVENTS = {"id": "str", "label": "str", "start": "f8", "end": "f8", "score": "f8", "row": "i8"}
_KEYS = {"folder": "str", "date": "str", "label": "str"}
_COUNTS = {"detections": "i8", "recordings": "i8", "seconds": "f8"}

Starts = Sequence[datetime | None]

_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Begin File", "Begin Path", "File Offset (s)"),
    *("Label", "Score"),
)
_CLOCK_COLUMNS = ("Begin Date", "Begin Clock Time")
# The frequencies of a selection, where it is not known what the model heard.
_ANY_BAND = (0, 22_050)
_SHARD_COLUMNS = ["id", "path", "duration"]


def table_of_rows(rows: list[Any], types: dict[str, str]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(types, r, strict=True)) for r in rows], pa.schema(types))


def join_instances(
    spans: np.ndarray, is_detected: np.ndarray, scores: np.ndarray, joins_gaps: bool
) -> Iterator[tuple[float, float, float]]:
    """Yield the start, the end and the highest score of each run of detected instances.

    Where two windows overlap, each accounts for its own half. joins_gaps: instances that follow
    each other are neighbours even if something lies between them, as sentences are.
    """
    order = np.argsort(spans[:, 0], kind="stable")
    (starts, ends), is_detected, scores = spans[order].T, is_detected[order], scores[order]
    middles = (starts[1:] + ends[:-1]) / 2
    overlaps = (starts[1:] < ends[:-1]) & (ends[1:] > ends[:-1])
    is_joined = is_detected[1:] & is_detected[:-1] & (joins_gaps | (starts[1:] <= ends[:-1] + 1e-6))
    starts = np.append(starts[:1], np.where(overlaps, middles, starts[1:]))
    ends = np.append(np.where(overlaps, middles, ends[:-1]), ends[-1:])
    firsts = np.flatnonzero(is_detected & ~np.append(False, is_joined))
    lasts = np.flatnonzero(is_detected & ~np.append(is_joined, False))
    for first, after in zip(firsts, lasts + 1, strict=True):
        yield starts[first], ends[first:after].max(), scores[first:after].max()


def events_table(model: FittedModel, bags: LabeledData, scores: list[np.ndarray]) -> pa.Table:
    """Tabulate each bag's runs of instances that reach the threshold, in the order of their starts.

    `row` is the bag's place among these.
    """
    rows, names, joins_gaps = [], model.schema.label_names, model.source_kind.joins_gaps
    for row, (spans, own) in enumerate(zip(instance_spans(bags), scores, strict=True)):
        is_detected = own >= model.rule.threshold_probabilities
        found = [
            (bags.ids[row], names[label], round(start, 4), round(end, 4), round(score, 6), row)
            for label in np.flatnonzero(is_detected.any(axis=0))
            for start, end, score in join_instances(
                spans, is_detected[:, label], own[:, label], joins_gaps
            )
        ]
        rows += sorted(found, key=lambda event: event[2])
    return table_of_rows(rows, _EVENTS)


def best_spans(model: FittedModel, samples: LabeledData) -> np.ndarray:
    """Give the (n_samples, n_labels, 2) starts and ends of the best instances, or 0 for none."""
    bags = model.encode(samples)
    scores = model.score_instances(bags).probabilities
    found = np.zeros((len(bags), len(model.schema.label_names), 2))
    for row, (spans, own) in enumerate(zip(instance_spans(bags), scores, strict=True)):
        if len(own):
            found[row] = spans[own.argmax(axis=0)]
    return found


def file_starts(samples: LabeledData) -> Starts:
    """Give the time at which each sample's file began. Of a bag, only the id can tell."""
    if not (files := kind_of(samples).groups(samples.X)):
        return [start_in_name(Part.of(name).file) for name in samples.ids]
    return list(map(cache(start_of), files))


def with_clock_times(events: pa.Table, starts: Starts) -> pa.Table:
    """Append each event's `date` and `time`, if any of these recordings has them."""
    if not any(starts):
        return events
    pairs = zip(events["row"].to_pylist(), events["start"].to_pylist(), strict=True)
    moments = [(began := starts[row]) and began + timedelta(seconds=s) for row, s in pairs]
    dates = [moment and moment.date().isoformat() for moment in moments]
    times = [moment and moment.time().isoformat("milliseconds") for moment in moments]
    events = events.append_column("date", pa.array(dates, pa.string()))
    return events.append_column("time", pa.array(times, pa.string()))


def daily_counts(
    samples: LabeledData, bags: LabeledData, starts: Starts, events: pa.Table, names: list[str]
) -> pa.Table:
    """Count the events of `with_clock_times`, beside the sound in which they were looked for."""
    found = Counter((e["row"], e.get("date"), e["label"]) for e in events.to_pylist())
    files, rows = kind_of(samples).groups(samples.X) or bags.ids, []
    for row, spans in enumerate(instance_spans(bags)):
        name, file = bags.ids[row], files[row]
        folder = posixpath.dirname(name if file.endswith(Part.of(name).file) else file) or "."
        for date, seconds in _seconds_by_day(starts[row], spans) if len(spans) else ():
            rows += [(folder, date, label, found[row, date, label], 1, seconds) for label in names]
    return added_up([table_of_rows(rows, _KEYS | _COUNTS)])


def added_up(counts: list[pa.Table]) -> pa.Table:
    """Join tables of `daily_counts`, with one row for each folder, day and label."""
    groups = pa.concat_tables(counts).group_by(list(_KEYS), use_threads=False)
    table = groups.aggregate([(name, "sum") for name in _COUNTS]).rename_columns([*_KEYS, *_COUNTS])
    table = table.sort_by([(key, "ascending") for key in _KEYS])
    return table.set_column(table.num_columns - 1, "seconds", [table[-1].to_numpy().round(3)])


def _seconds_by_day(began: datetime | None, spans: np.ndarray) -> Iterator[tuple[Any, float]]:
    start, end = float(spans.min()), float(spans.max())
    if not began:
        yield None, end - start
        return
    first, last = (began + timedelta(seconds=seconds) for seconds in (start, end))
    while first < last:
        midnight = datetime.combine(first.date() + timedelta(days=1), time())
        yield first.date().isoformat(), (min(midnight, last) - first).total_seconds()
        first = midnight


class Heard(NamedTuple):
    """A model's band and, if the data is shards of recordings, each id's file and its seconds."""

    band: Sequence[float]
    files: dict[str, tuple[str, float]]


def what_was_heard(model: FittedModel, source: Location) -> Heard:
    """Ask the model, and the shards at `source` if `embed` wrote them."""
    if model.encoder:
        return Heard(model.encoder.config.get("band", _ANY_BAND), {})
    encoding = model.schema.encoding
    files: dict[str, tuple[str, float]] = {}
    for shard in parquet_files(source):
        with open_parquet(shard) as file:
            own = read_encoding(file.schema_arrow, shard)
            encoding = own or encoding
            if own and set(_SHARD_COLUMNS) <= set(file.schema_arrow.names):
                rows = file.read(_SHARD_COLUMNS).to_pylist()
                files |= {row["id"]: (row["path"], row["duration"]) for row in rows}
    return Heard((encoding or {}).get("band", _ANY_BAND), files)


def with_files(found: pa.Table, data: LabeledData, bags: LabeledData) -> pa.Table:
    """Before the events, put a row without a label for each sample, with its file's length.

    A bag tells only its id, such as `long.wav#t=14,16`, and where its last instance ends.
    """
    if files := kind_of(data).groups(data.X):
        ends = list(map(cache(duration), files))
    else:
        files = [Part.of(name).file for name in data.ids]
        ends = [spans[:, 1].max(initial=0) for spans in instance_spans(bags)]
    samples = pa.table({"id": data.ids, "file": files, "end": pa.array(ends, pa.float64())})
    return pa.concat_tables([samples, found], promote_options="default")


@contextmanager
def raven_writer(target: Location, heard: Heard) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends the events of a table from `with_files`."""
    with target.writing() as sink:
        n_written, elapsed = 0, 0.0
        start_of: dict[str, float] = {}

        def write_selections(table: pa.Table) -> None:
            nonlocal n_written, elapsed
            file_of, has_dates = {}, "date" in table.column_names
            if not sink.tell():
                sink.write(csv_lines([_COLUMNS + _CLOCK_COLUMNS * has_dates], "\t"))
            for row in table.to_pylist():
                if row["label"] is None:
                    file, seconds = heard.files.get(row["id"], (row["file"], row["end"]))
                    elapsed = max(elapsed, start_of.setdefault(file, elapsed) + seconds)
                    file_of[row["id"]] = file
                    continue
                n_written, file = n_written + 1, file_of[row["id"]]
                times = (round(start_of[file] + row[key], 4) for key in ("start", "end"))
                name = posixpath.basename(Uri.parse(file).path if is_uri(file) else file)
                place = _path_cell(name), _path_cell(file), row["start"]
                cells = n_written, "Spectrogram 1", 1, *times, *heard.band, *place
                # Raven would take the quotes or the apostrophe of CSV for part of a file's name.
                sink.write("".join(f"{cell}\t" for cell in cells).encode())
                date = row.get("date")
                clock = (date and date.replace("-", "/"), row["time"]) if has_dates else ()
                sink.write(csv_lines([(_one_cell(row["label"]), row["score"], *clock)], "\t"))

        yield write_selections


def _path_cell(path: str) -> str:
    """Put "./" before a path that a spreadsheet would run or unquote. It names the same file."""
    path = _one_cell(without_credentials(path))
    return f"./{path}" if re.match(r'[\s"=+\-@]', path) else path


def _one_cell(text: str) -> str:
    """Remove tabs and line breaks, since Raven knows no quoting."""
    return " ".join(text.splitlines()).replace("\t", " ")
