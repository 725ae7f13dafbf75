"""A model's predictions as tables: a row per sample, key instance, instance or event."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit

from raymiml.data.dataset import LabeledData, loaded
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction import events, raven

_MAX_INSTANCES = 3
# An instance is listed if it has this share of the top one's score.
_MIN_SHARE_OF_TOP = 0.5
_TEXTS = pa.list_(pa.string())


class Wanted(NamedTuple):
    """Which tables to make beside the predictions. `for_raven` says what form the events take."""

    explanations: bool = False
    instances: bool = False
    events: bool = False
    for_raven: bool = False


def prediction_tables(
    model: FittedModel, samples: LabeledData, wanted: Wanted, context: FitContext
) -> list[pa.Table]:
    """Make the table of predictions, and then those that are wanted, in the order of its fields."""
    data = loaded(model.encode(samples, context), with_instance_columns=any(wanted))
    if has_scores := wanted.instances or wanted.events:
        scored = model.score_instances(data)
    predictions = scored.predictions if has_scores else model.predict(data)
    names = model.schema.label_names
    predicted = predictions.labels
    labels = [[names[label] for label in np.flatnonzero(row)] for row in predicted]
    columns = {"id": data.ids, "labels": pa.array(labels, _TEXTS)}
    others = []
    if wanted.explanations:
        keys, table = find_key_instances(model, data, predicted)
        columns["key_instances"] = pa.array(keys, _TEXTS)
        others.append(table)
    if wanted.instances:
        others.append(_instances_table(data, scored.probabilities, names))
    if wanted.events:
        table = events.events_table(data, scored, names, model.source_kind.joins_gaps)
        others.append(raven.with_files(table, samples, data) if wanted.for_raven else table)
    return [pa.table(columns | probability_columns(expit(predictions.logits), names)), *others]


def probability_columns(probabilities: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    return {
        f"p_{name}": column for name, column in zip(names, probabilities.round(6).T, strict=True)
    }


def _instances_table(
    data: LabeledData, probabilities: list[np.ndarray], names: list[str]
) -> pa.Table:
    """Tabulate every instance, with the columns that it carries and its probabilities."""
    sizes = list(map(len, probabilities))

    def scored(per_bag: Any) -> list[Any]:
        """Leave out a picture's last instance, which is no cell."""
        return [own[:size] for own, size in zip(per_bag, sizes, strict=True)]

    instances = scored(data.instance_ids or [range(1, size + 1) for size in sizes])
    table = pa.table(
        {
            "id": pa.array(data.ids).take(np.repeat(np.arange(len(data)), sizes)),
            "instance": pa.array([str(name) for own in instances for name in own], pa.string()),
        }
    )
    scores = probability_columns(np.concatenate(probabilities), names)
    if data.origin.carried is not None:
        table = _with_carried(table, data, np.concatenate(scored(data.origin.rows)) - 1, scores)
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | scores)


def _with_carried(
    table: pa.Table, data: LabeledData, rows: Any, later: Collection[str] = ()
) -> pa.Table:
    """Append these rows of the carried columns. One whose name is taken is marked as given."""
    taken, names = (
        data.origin.carried.take(pa.array(rows, pa.int64())),
        {*table.column_names, *later},
    )
    for name, column in zip(taken.column_names, taken.columns, strict=True):
        table = table.append_column(f"{name} (given)" if name in names else name, column)
    return table


def find_key_instances(
    model: FittedModel, data: LabeledData, predicted: np.ndarray
) -> tuple[list[list[str]], pa.Table]:
    """Name each bag's top instance per predicted label, and tabulate those with the runners-up."""
    data = loaded(model.encode(data), with_instance_columns=True)
    keys: list[list[str]] = [[] for _ in predicted]
    rows, file_rows = [], []
    for bag, scores in enumerate(model.explain(data)):
        for label in np.flatnonzero(predicted[bag]):
            own = scores[:, label]
            best = np.argsort(-own, kind="stable")[:_MAX_INSTANCES]
            for rank, place in enumerate(best[own[best] >= _MIN_SHARE_OF_TOP * own.max()], start=1):
                name = str(data.instance_ids[bag][place] if data.instance_ids else place + 1)
                keys[bag] += [name] if rank == 1 else []
                file_rows += [data.origin.rows[bag][place] - 1] if data.origin.rows else []
                score = round(float(own[place]), 6)
                rows.append((data.ids[bag], model.schema.label_names[label], rank, name, score))
    schema = pa.schema(
        {"id": "str", "label": "str", "rank": "int64", "instance": "str", "score": "float64"}
    )
    table = pa.Table.from_pylist([dict(zip(schema.names, r, strict=True)) for r in rows], schema)
    return keys, table if data.origin.carried is None else _with_carried(table, data, file_rows)
