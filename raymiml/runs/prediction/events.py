"""Join neighbouring instances into timed detections."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, is_nonempty
from raymiml.data.readers.tables.number_cells import number_columns
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import END_TIMES, START_TIMES, is_named
from raymiml.estimators.instance_scores import InstanceScores
from raymiml.storage.location import Location

COLUMNS = {"id": "str", "label": "str", "start": "float64", "end": "float64", "score": "float64"}


def instance_spans(bags: LabeledData) -> list[np.ndarray]:
    """Give each bag's (n_i, 2) starts and ends, from the columns that it carries."""
    carried, source = bags.origin.carried, bags.origin.source
    names = [] if carried is None else carried.column_names
    found = [[n for n in names if is_named(n, pattern)] for pattern in (START_TIMES, END_TIMES)]
    if not is_nonempty(bags).any():
        return [np.empty((0, 2))] * len(bags)
    spans = np.array([np.nan])
    if all(found):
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
    bags: LabeledData, scored: InstanceScores, names: list[str], joins_gaps: bool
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
                spans, is_detected[:, label], scores[:, label], joins_gaps
            )
        ]
        rows += sorted(own, key=lambda row: row[2])
    return pa.Table.from_pylist(
        [dict(zip(COLUMNS, r, strict=True)) for r in rows], pa.schema(COLUMNS)
    )
