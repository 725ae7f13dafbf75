"""`raymiml predict`: use a saved model on a file."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.config.job_paths import named_paths
from raymiml.config.reading import reading_with
from raymiml.core.errors import GapError, InputError
from raymiml.core.messages import counted, did_you_mean
from raymiml.core.version import VERSION
from raymiml.data.dataset import LabeledData
from raymiml.data.encoding import embedding_hint
from raymiml.data.readers import streaming
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.data.readers.tables.feature_cells import AmbiguousDecimalSeparatorError
from raymiml.data.trusted import find_label
from raymiml.estimators.base import fitted_model
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.registry import load_model
from raymiml.runs.inputs.answers import options_cell
from raymiml.runs.prediction import clock_times, geojson, raven
from raymiml.runs.prediction.chunks import Samples, map_chunks, require_any_readable
from raymiml.runs.prediction.prediction_tables import Wanted, prediction_tables, with_problems
from raymiml.runs.prediction.saved_chunks import SavedChunks, Tables
from raymiml.storage.location import Location
from raymiml.storage.outputs import Output, refuse_replacing
from raymiml.storage.tables import check_table_name, table_writer

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Written(NamedTuple):
    """The files that `predict` wrote, its number of samples, and why some could not be read."""

    files: list[Location]
    n_samples: int
    problems: list[str]


def open_model(path: str, threshold: str | None = None) -> FittedModel:
    """Load a model, with the aim of `--threshold`: a name, a number, or such as "recall=0.9"."""
    estimator = load_model(path)
    if threshold is None:
        return fitted_model(estimator)
    pair = re.fullmatch(r"[{\s\"']*(\w+)[\"']?\s*[=: ]\s*(.*?)[}\s]*", threshold)
    aim: Any = {pair[1]: pair[2]} if pair else threshold
    model = fitted_model(estimator.with_threshold(aim))
    if not model.rule.exclusive:
        chances = model.rule.threshold_probabilities
        span = dict.fromkeys(f"{chance:.2f}" for chance in (chances.min(), chances.max()))
        log.info("A label is now predicted from a probability of %s.", " to ".join(span))
    if false_alarms := model.describe_false_alarms():
        log.info("%s", false_alarms)
    return model


def label_columns(model: FittedModel, names: Sequence[str]) -> list[int]:
    """Give the columns of the labels that `--label` names, or of all if it names none."""
    known = model.schema.label_names
    columns = {name: find_label(name, known) for name in names}
    for name in (name for name, column in columns.items() if column is None):
        raise InputError(f'The model has no label "{name}". {did_you_mean(name, known)}')
    return [column for column in range(len(known)) if not names or column in columns.values()]


def predict_file(
    model_path: str,
    data_path: str,
    reader: DataSection,
    output: str,
    explain: bool = False,
    ray: str = "auto",
    threshold: str | None = None,
    label: Sequence[str] = (),
    resume: bool = False,
    **others: str | None,
) -> Written:
    """Write a model's predictions for a file. `others` are `instances`, `events` and `summary`."""
    files = _output_files(output, explain, others)
    # Earlier predictions may be an input, and the command could then not be repeated.
    remedy = "Name another file to write."
    refuse_replacing(files.values(), [data_path], "the data itself", remedy)
    refuse_replacing(
        files.values(), named_paths({"data": asdict(reader)}), "the label file", remedy
    )
    targets = {table: Output.checked(file, "predict") for table, file in files.items()}
    model = open_model(model_path, threshold)
    _require_suited(model, files)
    source = absolute_source(data_path), options_cell(reader)
    wanted = Wanted(list(files), label_columns(model, label), *source)
    settings = {
        "model": model.key,
        "thresholds": [model.rule.thresholds.tolist(), model.rule.always_label],
        "data": [Location.of(data_path).path, asdict(reader)],
        "outputs": wanted.tables,
        "labels": wanted.labels,
        "raymiml": VERSION,
    }
    with SavedChunks.beside(files["predictions"], settings, resume) as saved:
        predict = partial(_predict_chunks, model, wanted, saved, targets)
        finished = on_samples(predict, model, data_path, reader, ray)
        require_any_readable(finished.n_samples, finished.problems)
        heard = raven.what_was_heard(model, Location.of(data_path)) if "raven" in files else None
        _write_outputs(finished, saved, targets, heard)
    if "tiles" in files and finished.n_samples > 1:
        files["tiles"] = geojson.file_for(files["tiles"], "ID")
    return Written(list(files.values()), finished.n_samples, finished.problems)


def absolute_source(data_path: str) -> str:
    """Name a data set so that a later command finds it from any folder."""
    return data_path if data_path.startswith(DEMO_PREFIX) else Location.of(data_path).absolute


def on_samples(
    work: Callable[[Samples, bool], Result],
    model: FittedModel,
    path: str,
    reader: DataSection,
    ray: str,
) -> Result:
    """Call `work(samples, on_ray)` with a file's samples: in chunks, if it can be read so."""
    with (
        connect(ray, start_local=False, quiet=True) as on_ray,
        reading_with(Resources(None) if on_ray else None),
    ):
        try:
            return work(read_for(model, path, reader, streaming.read_lazily), on_ray)
        except (streaming.NonContiguousBagError, AmbiguousDecimalSeparatorError, GapError):
            log.info("%s cannot be taken in pieces, so it is read whole.", Location.of(path))
            return work(read_for(model, path, reader, streaming.read_samples), on_ray)


def read_for(
    model: FittedModel, path: str, reader: DataSection, read_file: Callable[..., Any]
) -> Any:
    """Read a file as the model's own was read. Its medians fill gaps, if it has stored them."""
    known = model.medians
    medians = None if known is None else lambda: known
    try:
        return reader.read(path, model.reader_options, model.schema, read_file, medians)
    except InputError as error:
        if model.schema.encoding and not parquet_files(Location.of(path)):
            hint = embedding_hint(model.schema.encoding, model.source_kind.name)
            raise InputError(f"{error}{hint}") from None
        raise


def _output_files(
    output: str, explain: bool, others: Mapping[str, str | None]
) -> dict[str, Location]:
    """Give the files to write by the names of their tables, after checking the files' names."""
    files = {"predictions": Location.of(output)}
    if explain:
        stem, _, ending = files["predictions"].name.rpartition(".")
        files["explanations"] = files["predictions"].parent / f"{stem}.explained.{ending}"
    for table, file in ((table, Location.of(path)) for table, path in others.items() if path):
        is_tiles = table == "instances" and geojson.is_geojson_name(file)
        is_raven = table == "events" and raven.is_raven_name(file)
        files["tiles" if is_tiles else "raven" if is_raven else table] = file
    for number, (table, file) in enumerate(files.items()):
        if table not in ("tiles", "raven"):
            check_table_name(file)
        refuse_temporary(file)
        if any(map(file.is_same, list(files.values())[:number])):
            raise InputError(f"{file}: two outputs have this name. Give each its own.")
    return files


def _require_suited(model: FittedModel, files: Mapping[str, Location]) -> None:
    if len(files) > 1:
        model.require_explanations()
    if model.n_cells and files.keys() & {"events", "raven", "summary"}:
        raise InputError("Pictures have no events. --instances gives each cell's box and scores.")
    if "raven" in files and model.source_kind.name == "texts":
        raise InputError(
            f"{files['raven']}: Raven's tables are for sound. Name a .csv or .parquet file."
        )
    if "summary" in files and not model.source_kind.is_timed:
        raise InputError(
            "--summary counts the events of recordings, which this model does not take."
        )


class _Finished:
    """The chunks that are saved: their keys in order, and what their tables hold."""

    def __init__(self) -> None:
        self.keys: list[str] = []
        self.widest: dict[str, pa.Schema] = {}
        self.n_samples, self.problems = 0, list[str]()

    def count(self, tables: Tables) -> None:
        self.n_samples += len(tables["predictions"])
        self.problems += tables["predictions"]["problem"].drop_null().to_pylist()
        for name, table in tables.items():
            self.widest[name] = max(self.widest.get(name, ()), table.schema, key=len)

    def widened(self, name: str, table: pa.Table) -> pa.Table:
        """Add the columns that only other chunks have, such as dates, or any probabilities."""
        own, schema = set(table.column_names), self.widest[name]
        columns = [table[f.name] if f.name in own else pa.nulls(len(table), f.type) for f in schema]
        return pa.table(columns, names=schema.names)


def _predict_chunks(
    model: FittedModel,
    wanted: Wanted,
    saved: SavedChunks,
    targets: Mapping[str, Location],
    data: Samples,
    on_ray: bool,
) -> _Finished:
    """Save the tables of each chunk, unless an earlier attempt has."""
    finished, n_reused = _Finished(), 0

    def key_if_due(samples: LabeledData) -> str | None:
        nonlocal n_reused
        finished.keys.append(key := saved.key(samples))
        for name in samples.ids if "tiles" in targets else ():
            Output.checked(geojson.file_for(targets["tiles"], name), "predict")
        if not (tables := saved.find(key)):
            return key
        finished.count(tables)
        n_reused += len(samples)
        return None

    outcomes = map_chunks(partial(prediction_tables, wanted), model, data, on_ray, key_if_due)
    with closing(outcomes):
        for key, ids, tables, problems in outcomes:
            saved.write(key, tables := with_problems(tables or {}, ids, problems))
            finished.count(tables)
    if n_reused:
        log.info("%s had been predicted before.", counted(n_reused, "sample"))
    return finished


def _write_outputs(
    finished: _Finished,
    saved: SavedChunks,
    targets: Mapping[str, Location],
    heard: raven.Heard | None,
) -> None:
    with ExitStack() as files:
        writers = {
            name: files.enter_context(_writer(name, target, heard, finished.n_samples))
            for name, target in targets.items()
        }
        for key in finished.keys:
            for name, table in saved.read(key).items():
                writers[name](finished.widened(name, table))


@contextmanager
def _writer(
    name: str, target: Location, heard: raven.Heard | None, n_samples: int
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that takes each chunk's table of this name."""
    if name == "tiles":
        yield partial(geojson.write_tiles, target, is_only_sample=n_samples == 1)
        return
    with (
        raven.raven_writer(target, heard)
        if heard and name == "raven"
        else table_writer(target) as write
    ):
        counts: list[pa.Table] = []
        yield counts.append if name == "summary" else write
        if counts:
            write(clock_times.added_up(counts))
