"""A model's predictions as tables: a row per sample, key instance, instance or event."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData, kind_of, loaded
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction import events
from raymiml.runs.prediction.places import find_spans, instance_boxes

_MAX_INSTANCES = 3
# An instance is listed if it has this share of the top one's score.
_MIN_SHARE_OF_TOP = 0.5
_TEXTS = pa.list_(pa.string())
_KEY_INSTANCES = {"id": "str", "label": "str", "rank": "i8", "instance": "str", "score": "f8"}


class Wanted(NamedTuple):
    """The names of the tables to make, the columns of the labels to keep, and the data's path.

    options: the reader's flags, as `options_cell` writes them.
    """

    tables: list[str]
    labels: list[int]
    source: str
    options: str


def prediction_tables(
    wanted: Wanted, model: FittedModel, samples: LabeledData, context: FitContext
) -> dict[str, pa.Table]:
    """Make the tables that are wanted, by their names."""
    is_timed, asked = model.source_kind.is_timed, set(wanted.tables)
    data = loaded(model.encode(samples, context), with_instance_columns=len(asked) > 1 or is_timed)
    if asked - {"predictions", "explanations"}:
        scores, predictions = model.score_instances(data)
    else:
        predictions = model.predict(data)
    names = [model.schema.label_names[label] for label in wanted.labels]
    predicted, is_kept = predictions.labels, np.isin(model.schema.label_names, names)
    labels = [[names[label] for label in np.flatnonzero(row)] for row in predicted[:, is_kept]]
    columns, tables = {"id": data.ids, "labels": pa.array(labels, _TEXTS)}, {}
    if "explanations" in asked:
        keys, tables["explanations"] = find_key_instances(model, data, predicted & is_kept)
        columns["key_instances"] = pa.array(keys, _TEXTS)
    columns |= probability_columns(expit(predictions.logits[:, is_kept]), names)
    if is_timed and (spans := find_spans(data)):
        columns["seconds"] = np.round([np.ptp(own) if len(own) else 0.0 for own in spans], 3)
    if "instances" in asked:
        tables["instances"] = _instances_table(data, [own[:, is_kept] for own in scores], names)
    if "tiles" in asked:
        kept, thresholds = [own[:, is_kept] for own in scores], model.rule.threshold_probabilities
        tables["tiles"] = _tiles_table(data, kept, names, thresholds[is_kept])
    if asked & {"events", "raven", "summary"}:
        starts = events.file_starts(samples) if is_timed else ()
        found = events.events_table(model, data, [own * is_kept for own in scores])
        found = events.with_clock_times(found, starts)
    if "summary" in asked:
        tables["summary"] = events.daily_counts(samples, data, starts, found, names)
    if "raven" in asked:
        tables["raven"] = events.with_files(found.drop_columns("row"), samples, data)
    if "events" in asked:
        paths = pa.array(sample_paths(samples, wanted.source)).take(found["row"])
        found = found.drop_columns("row").append_column("path", paths)
        if wanted.options and not kind_of(samples).is_file:
            found = found.append_column("options", pa.repeat(wanted.options, len(found)))
        tables["events"] = found
    return {"predictions": pa.table(columns), **tables}


def sample_paths(samples: LabeledData, source: str) -> list[str]:
    """Name where `--trusted` finds each sample again: in its own file, or else in the data set."""
    if not (kind := kind_of(samples)).is_file or isinstance(samples.X[0], bytes):
        return [source] * len(samples)
    return kind.groups(references := kind.for_workers(samples.X)) or list(references)


def with_problems(
    tables: dict[str, pa.Table], ids: list[str], problems: list[str]
) -> dict[str, pa.Table]:
    """Give the predictions a row for each sample. One that has a problem has nothing else."""
    has_problem, table = np.array(problems, dtype=object) != "", pa.table({"id": ids})
    if "predictions" in tables:
        rows = pa.array(np.cumsum(~has_problem) - 1, mask=has_problem)
        table = tables["predictions"].take(rows).set_column(0, "id", [ids])
    column = pa.array(problems, pa.string(), mask=~has_problem)
    return tables | {"predictions": table.append_column("problem", column)}


def probability_columns(scores: np.ndarray, names: list[str], n_digits: int = 6) -> dict[str, Any]:
    return {f"p_{name}": own for name, own in zip(names, scores.round(n_digits).T, strict=True)}


def _instance_owners(bags: LabeledData, scores: list[np.ndarray]) -> pa.Array:
    return pa.array(bags.ids).take(np.repeat(np.arange(len(bags)), list(map(len, scores))))


def _of_scored(by_bag: Any, scores: list[np.ndarray]) -> list[Any]:
    """Leave out a picture's last instance, which is no cell."""
    return [own[: len(scored)] for own, scored in zip(by_bag, scores, strict=True)]


def _instances_table(bags: LabeledData, scores: list[np.ndarray], names: list[str]) -> pa.Table:
    """Tabulate every instance, with the columns that it carries and its probabilities."""
    by_bag = _of_scored(bags.instance_ids or [range(1, len(own) + 1) for own in scores], scores)
    instances = pa.array([str(name) for own in by_bag for name in own], pa.string())
    columns = {"id": _instance_owners(bags, scores), "instance": instances}
    probabilities = probability_columns(np.concatenate(scores), names)
    if bags.origin.carried is not None:
        rows = np.concatenate(_of_scored(bags.origin.rows, scores))
        columns |= _carried_columns(bags, rows, [*columns, *probabilities])
    return pa.table(columns | probabilities)


def _tiles_table(
    bags: LabeledData, scores: list[np.ndarray], names: list[str], thresholds: np.ndarray
) -> pa.Table:
    """Tabulate each instance's box, its probabilities, and its likeliest label if it has any."""
    if (boxes := instance_boxes(bags)) is None:
        raise InputError(
            f'{bags.origin.source}: GeoJSON needs a number in "x" and in "y" for each instance, '
            "or the coordinates in each file. Without those, name a .csv or .parquet file."
        )
    edges, probabilities = np.concatenate(_of_scored(boxes, scores)), np.concatenate(scores)
    reached = probabilities * (probabilities >= thresholds)
    columns = {
        "id": _instance_owners(bags, scores),
        "box": pa.FixedSizeListArray.from_arrays(edges.ravel(), 4),
        "label": pa.array(np.array(names)[reached.argmax(axis=1)], mask=~reached.any(axis=1)),
    }
    return pa.table(columns | probability_columns(probabilities, names, 4))


def _carried_columns(data: LabeledData, rows: Any, taken: Collection[str]) -> dict[str, Any]:
    """Take these rows, counted from 1. A column whose name is taken is marked as given."""
    table = data.origin.carried.take(np.array(rows, np.int64) - 1)
    return {f"{n} (given)" if n in taken else n: table[n] for n in table.column_names}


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
                file_rows += [data.origin.rows[bag][place]] if data.origin.rows else []
                score = round(float(own[place]), 6)
                rows.append((data.ids[bag], model.schema.label_names[label], rank, name, score))
    table = events.table_of_rows(rows, _KEY_INSTANCES)
    if data.origin.carried is not None:
        for name, column in _carried_columns(data, file_rows, _KEY_INSTANCES).items():
            table = table.append_column(name, column)
    return keys, table
