"""Join neighbouring instances into timed detections, and find where a label scores highest."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, is_nonempty
from raymiml.data.readers.tables.feature_cells import number_columns
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import END_TIMES, START_TIMES, is_named
from raymiml.estimators.encoding import without_silence
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.instance_scores import InstanceScores, score_instances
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


def best_spans(model: FittedModel, samples: LabeledData) -> np.ndarray:
    """Give the (n_samples, n_labels, 2) starts and ends of the best instances, or 0 for none."""
    bags = without_silence(model.encode(samples))
    scores = score_instances(model.predictor, model.rule, bags, model.stretches_of(bags), True)
    found = np.zeros((len(bags), len(model.schema.label_names), 2))
    for row, (spans, own) in enumerate(
        zip(instance_spans(bags), scores.probabilities, strict=True)
    ):
        if len(own):
            found[row] = spans[own.argmax(axis=0)]
    return found
