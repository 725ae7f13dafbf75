"""Put the events of recordings on the calendar, and count them by folder, day and label."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta

import numpy as np
import pyarrow as pa

from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.kinds.recording_times import start_in_name, start_of
from raymiml.data.kinds.recordings import Part

_KEYS = ["folder", "date", "label"]
_COUNTS = pa.schema(
    dict.fromkeys(_KEYS, "str") | {"detections": "i8", "recordings": "i8", "seconds": "f8"}
)

Starts = Sequence[datetime | None]


def file_starts(samples: LabeledData) -> Starts:
    """Give the time at which each sample's file began. Of a bag, only the id can tell."""
    if not (files := kind_of(samples).groups(samples.X)):
        return [start_in_name(Part.of(name).file) for name in samples.ids]
    found = {file: start_of(file) for file in set(files)}
    return [found[file] for file in files]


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
    files: list[str], spans: list[np.ndarray], starts: Starts, events: pa.Table, names: list[str]
) -> pa.Table:
    """Count the events of `with_clock_times`, beside the sound in which they were looked for."""
    found = Counter((e["row"], e.get("date"), e["label"]) for e in events.to_pylist())
    rows = [
        (posixpath.dirname(name) or ".", date, label, found[row, date, label], 1, seconds)
        for row, (name, own, began) in enumerate(zip(files, spans, starts, strict=True))
        if len(own)
        for date, seconds in _seconds_by_day(began, float(own.min()), float(own.max()))
        for label in names
    ]
    return added_up(
        [pa.Table.from_pylist([dict(zip(_COUNTS.names, r, strict=True)) for r in rows], _COUNTS)]
    )


def added_up(counts: list[pa.Table]) -> pa.Table:
    """Join tables of `daily_counts`, with one row for each folder, day and label."""
    sums = [(name, "sum") for name in _COUNTS.names[len(_KEYS) :]]
    table = pa.concat_tables(counts).group_by(_KEYS, use_threads=False).aggregate(sums)
    table = table.rename_columns(_COUNTS.names).sort_by([(key, "ascending") for key in _KEYS])
    return table.set_column(len(_COUNTS) - 1, "seconds", [table["seconds"].to_numpy().round(3)])


def _seconds_by_day(
    began: datetime | None, start: float, end: float
) -> Iterator[tuple[str | None, float]]:
    if not began:
        yield None, end - start
        return
    first, last = (began + timedelta(seconds=seconds) for seconds in (start, end))
    while first < last:
        midnight = datetime.combine(first.date() + timedelta(days=1), time())
        yield first.date().isoformat(), (min(midnight, last) - first).total_seconds()
        first = midnight
