"""Join neighbouring instances into detections, put those on the calendar, and count them by day."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, time, timedelta
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.kinds.recording_times import start_in_name, start_of
from raymiml.data.kinds.recordings import Part
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction.places import instance_spans

_EVENTS = {"id": "str", "label": "str", "start": "f8", "end": "f8", "score": "f8", "row": "i8"}
_KEYS = {"folder": "str", "date": "str", "label": "str"}
_COUNTS = {"detections": "i8", "recordings": "i8", "seconds": "f8"}

Starts = Sequence[datetime | None]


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
