"""A model's predictions as tables: a row per sample, key instance, instance or event."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit

from raymiml.data.dataset import LabeledData, kind_of, loaded
from raymiml.data.kinds.recordings import Part
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction import clock_times, geojson, raven
from raymiml.runs.prediction.events import events_table
from raymiml.runs.prediction.places import find_spans, instance_spans

_MAX_INSTANCES = 3
# An instance is listed if it has this share of the top one's score.
_MIN_SHARE_OF_TOP = 0.5
_TEXTS = pa.list_(pa.string())
_OF_EVENTS = {"events", "raven", "summary"}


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
        tables["tiles"] = geojson.tiles_table(data, kept, names, thresholds[is_kept])
    if asked & _OF_EVENTS:
        events = events_table(model, data, [own * is_kept for own in scores])
        tables |= _tables_of_events(wanted, events, samples, data, names, is_timed)
    return {"predictions": pa.table(columns), **tables}


def _tables_of_events(
    wanted: Wanted,
    events: pa.Table,
    samples: LabeledData,
    bags: LabeledData,
    names: list[str],
    is_timed: bool,
) -> dict[str, pa.Table]:
    starts, tables = clock_times.file_starts(samples) if is_timed else (), {}
    events = clock_times.with_clock_times(events, starts)
    if "summary" in wanted.tables:
        files = zip(bags.ids, kind_of(samples).groups(samples.X) or bags.ids, strict=True)
        named = [name if file.endswith(Part.of(name).file) else file for name, file in files]
        tables["summary"] = clock_times.daily_counts(
            named, instance_spans(bags), starts, events, names
        )
    if "raven" in wanted.tables:
        tables["raven"] = raven.with_files(events.drop_columns("row"), samples, bags)
    if "events" in wanted.tables:
        paths = pa.array(sample_paths(samples, wanted.source)).take(events["row"])
        tables["events"] = events.drop_columns("row").append_column("path", paths)
        if wanted.options and not kind_of(samples).is_file:
            options = pa.repeat(wanted.options, len(events))
            tables["events"] = tables["events"].append_column("options", options)
    return tables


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
