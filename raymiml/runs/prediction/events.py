"""Join neighbouring instances into timed detections, and find where a label scores highest."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raymiml.data.dataset import LabeledData
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction.places import instance_spans

_SCHEMA = pa.schema(
    {"id": "str", "label": "str"} | dict.fromkeys(("start", "end", "score"), "f8") | {"row": "i8"}
)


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
    return pa.Table.from_pylist([dict(zip(_SCHEMA.names, r, strict=True)) for r in rows], _SCHEMA)


def best_spans(model: FittedModel, samples: LabeledData) -> np.ndarray:
    """Give the (n_samples, n_labels, 2) starts and ends of the best instances, or 0 for none."""
    bags = model.encode(samples)
    scores = model.score_instances(bags).probabilities
    found = np.zeros((len(bags), len(model.schema.label_names), 2))
    for row, (spans, own) in enumerate(zip(instance_spans(bags), scores, strict=True)):
        if len(own):
            found[row] = spans[own.argmax(axis=0)]
    return found
