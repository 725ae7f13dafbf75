"""A model's predictions as tables: a row per sample, and a row per instance behind a label."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

from raymiml.data.dataset import LabeledData, loaded
from raymiml.estimators.fitted import FittedModel

_MAX_INSTANCES = 3
# An instance is listed if it has this share of the top one's score.
_MIN_SHARE_OF_TOP = 0.5
_TEXTS = pa.list_(pa.string())


def prediction_tables(model: FittedModel, data: LabeledData, explain: bool) -> list[pa.Table]:
    """Make the table of predictions, and with `explain` that of their explanations too."""
    data = loaded(data, with_instance_columns=explain)
    predictions, names = model.predict(data), model.schema.label_names
    predicted = predictions.labels
    labels = [[names[label] for label in np.flatnonzero(row)] for row in predicted]
    columns = {"id": data.ids, "labels": pa.array(labels, _TEXTS)}
    explained = []
    if explain:
        keys, table = find_key_instances(model, data, predicted)
        columns["key_instances"] = pa.array(keys, _TEXTS)
        explained = [table]
    probabilities = expit(predictions.logits).round(6)
    columns |= {f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
    return [pa.table(columns), *explained]


def find_key_instances(
    model: FittedModel, data: LabeledData, predicted: np.ndarray
) -> tuple[list[list[str]], pa.Table]:
    """Name each bag's top instance per predicted label, and tabulate those with the runners-up."""
    data = loaded(data, with_instance_columns=True)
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
    if carried := data.origin.carried:
        taken = carried.take(pa.array(file_rows, pa.int64()))
        for name, column in zip(taken.column_names, taken.columns, strict=True):
            table = table.append_column(f"{name} (given)" if name in schema.names else name, column)
    return keys, table
