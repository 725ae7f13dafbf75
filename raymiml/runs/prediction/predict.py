"""`raymiml predict` and `export`: open a saved model, use it on a file, and write the outputs."""

import io
import json
import logging
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar
from urllib.parse import quote

import pyarrow as pa

from raymiml.cluster.connection import connect, refuse_temporary
from raymiml.cluster.resources import Resources
from raymiml.config.data_section import DataSection
from raymiml.config.job import named_paths
from raymiml.core.errors import GapError, InputError, counted, did_you_mean, listing
from raymiml.core.progress import stage
from raymiml.core.version import VERSION
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.encoding import embedding_hint
from raymiml.data.kinds.base import digest
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.dispatch import NonContiguousBagError, read_lazily, read_samples
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.data.readers.shards.reader import reading_on
from raymiml.data.readers.tables.feature_cells import AmbiguousDecimalSeparatorError
from raymiml.data.trusted import find_label
from raymiml.estimators.base import fitted_model
from raymiml.estimators.context import FitContext
from raymiml.estimators.fitted import FittedModel
from raymiml.estimators.onnx_export import export_onnx, is_onnx_name
from raymiml.estimators.registry import load_model
from raymiml.runs.inputs.trusted_files import options_cell
from raymiml.runs.prediction import events
from raymiml.runs.prediction.chunks import Samples, map_chunks, require_any_readable
from raymiml.runs.prediction.prediction_tables import Wanted, prediction_tables, with_problems
from raymiml.storage.documents import parse_json
from raymiml.storage.location import RECEIPT_ENDING, Location
from raymiml.storage.outputs import Output, refuse_replacing
from raymiml.storage.prefetch import map_on_threads
from raymiml.storage.tables import check_table_name, table_without_credentials, table_writer

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The tables that take the place of a flag's own, by the ending of its file.
_OTHER_FORMATS = {("instances", ".geojson"): "tiles", ("events", ".txt"): "raven"}
_SETTINGS = "settings.json"
_OWN_FILE = re.compile(rf"\.?([0-9a-f]{{64}}\.zip|{_SETTINGS})(\.\w+\.part)?")
_N_THREADS, _QUICK_SECONDS = 16, 10

Tables = dict[str, pa.Table]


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


def export_model(model_path: str, output: str, threshold: str | None) -> None:
    if not is_onnx_name(target := Location.of(output)):
        raise InputError(f"{target}: the export is an ONNX file. Give a name that ends in .onnx.")
    refuse_temporary(target)
    target = Output.checked(target, "export")
    model = open_model(model_path, threshold)
    with stage("Exporting"):
        export_onnx(model, target)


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
    explain: bool,
    ray: str,
    threshold: str | None,
    label: Sequence[str],
    resume: bool,
    **others: str | None,
) -> tuple[list[Location], int, list[str]]:
    """Write a model's predictions. Give the files, the number of samples, and their problems.

    others: `instances`, `events` and `summary`.
    """
    files = _output_files(output, explain, others)
    # Earlier predictions may be an input, and the command could then not be repeated.
    inputs = {"the data itself": [data_path], "the label file": named_paths({"data": vars(reader)})}
    for what, paths in inputs.items():
        refuse_replacing(files.values(), paths, what, "Name another file to write.")
    targets = {table: Output.checked(file, "predict") for table, file in files.items()}
    _require_suited(model := open_model(model_path, threshold), files)
    source = absolute_source(data_path), options_cell(reader)
    wanted = Wanted(list(files), label_columns(model, label), *source)
    settings = {
        "model": model.key,
        "thresholds": [model.rule.thresholds.tolist(), model.rule.always_label],
        "data": [Location.of(data_path).path, vars(reader)],
        "outputs": wanted.tables,
        "labels": wanted.labels,
        "raymiml": VERSION,
    }
    saved = SavedChunks(targets, settings, resume)
    with saved.keeping():
        on_samples(partial(saved.predict, model, wanted), model, data_path, reader, ray)
        require_any_readable(saved.n_samples, saved.problems)
        _write_outputs(saved, model, Location.of(data_path))
    if "tiles" in files and saved.n_samples > 1:
        files["tiles"] = _with_infix(files["tiles"], "ID")
    return list(files.values()), saved.n_samples, saved.problems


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
        reading_on(FitContext(Resources(None) if on_ray else None).executor),
    ):
        try:
            return work(read_for(model, path, reader, read_lazily), on_ray)
        except (NonContiguousBagError, AmbiguousDecimalSeparatorError, GapError):
            log.info("%s cannot be taken in pieces, so it is read whole.", Location.of(path))
            return work(read_for(model, path, reader, read_samples), on_ray)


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


def _output_files(output: str, explain: bool, others: dict[str, str | None]) -> dict[str, Location]:
    """Give the files to write by the names of their tables, after checking the files' names."""
    files = {"predictions": Location.of(output)}
    if explain:
        files["explanations"] = _with_infix(files["predictions"], "explained")
    for flag, file in ((flag, Location.of(path)) for flag, path in others.items() if path):
        files[_OTHER_FORMATS.get((flag, os.path.splitext(file.name.lower())[1]), flag)] = file
    for number, (table, file) in enumerate(files.items()):
        if table not in _OTHER_FORMATS.values():
            check_table_name(file)
        refuse_temporary(file)
        if any(map(file.is_same, list(files.values())[:number])):
            raise InputError(f"{file}: two outputs have this name. Give each its own.")
    return files


def _with_infix(file: Location, word: str) -> Location:
    stem, _, ending = file.name.rpartition(".")
    return file.parent / f"{stem}.{quote(word, safe=' ')}.{ending}"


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


class SavedChunks:
    """The tables of each finished chunk, from which `--resume` goes on.

    They lie in a hidden folder beside the output. A chunk's name is a digest of the settings and of
    its samples, so one that is found is right, whatever else has changed.

    settings: each thing that the tables depend on, by its name in a message.
    """

    def __init__(self, targets: dict[str, Output], settings: dict[str, Any], resume: bool) -> None:
        self.targets, self._output, self._resume = targets, targets["predictions"], resume
        self._folder = self._output.parent / f".{self._output.name}.unfinished{RECEIPT_ENDING}"
        self._settings = {name: digest([], value) for name, value in settings.items()}

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep chunks during a block. They stay if it raises, unless that is a quick refusal."""
        file, output, started = self._folder / _SETTINGS, self._output, time.monotonic()
        if was_begun := file.is_file():
            earlier = parse_json(file.read_bytes(), file)
            changed = [name for name, own in self._settings.items() if earlier.get(name) != own]
            if changed and self._resume:
                raise InputError(
                    f"{output}: this prediction began with other {listing(changed)}. Repeat the "
                    "command as it was, or leave out --resume to start again."
                )
            if not (changed or self._resume):
                log.info("%s was begun before. To go on from there, stop and add --resume.", output)
        file.write(json.dumps(self._settings))
        try:
            yield
        except Exception:
            if not was_begun and time.monotonic() - started < _QUICK_SECONDS:
                self._remove()
            raise
        self._remove()

    def predict(self, model: FittedModel, wanted: Wanted, data: Samples, on_ray: bool) -> None:
        """Save the tables of each chunk, unless an earlier attempt has, and count their samples."""
        self._keys, self._widest = list[str](), dict[str, pa.Schema]()
        self.n_samples, self._n_reused, self.problems = 0, 0, list[str]()
        work = partial(prediction_tables, wanted)
        with closing(map_chunks(work, model, data, on_ray, self._key_if_due)) as outcomes:
            for key, ids, tables, problems, _ in outcomes:
                self.write(key, tables := with_problems(tables or {}, ids, problems))
                self._count(tables)
        if self._n_reused:
            log.info("%s had been predicted before.", counted(self._n_reused, "sample"))

    def _key_if_due(self, samples: LabeledData) -> str | None:
        """Name a chunk. A file is known by its size and time, since reading it again takes long."""
        kind, problems = kind_of(samples), list(samples.origin.problems or ())
        versions = [*map_on_threads(_version, kind.files(samples.X) * kind.is_file, _N_THREADS)]
        facts = [self._settings, samples.ids, kind.fingerprint(samples.X), versions, problems]
        self._keys.append(key := digest([], facts))
        for name in samples.ids if "tiles" in self.targets else ():
            Output.checked(_with_infix(self.targets["tiles"], name), "predict")
        if self._resume:
            with suppress(FileNotFoundError, InputError, zipfile.BadZipFile):
                self._count(self._read(key))
                self._n_reused += len(samples)
                return None
        return key

    def _count(self, tables: Tables) -> None:
        self.n_samples += len(tables["predictions"])
        self.problems += tables["predictions"]["problem"].drop_null().to_pylist()
        for name, table in tables.items():
            self._widest[name] = max(self._widest.get(name, ()), table.schema, key=len)

    def tables(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield all tables in order, with the columns that only others have, such as dates."""
        for name, table in (item for key in self._keys for item in self._read(key).items()):
            own, widest, n_rows = set(table.column_names), self._widest[name], len(table)
            columns = [table[f.name] if f.name in own else pa.nulls(n_rows, f.type) for f in widest]
            yield name, pa.table(columns, names=widest.names)

    def _read(self, key: str) -> Tables:
        with zipfile.ZipFile(io.BytesIO((self._folder / f"{key}.zip").read_bytes())) as file:
            return {n: pa.ipc.open_stream(file.read(n)).read_all() for n in file.namelist()}

    def write(self, key: str, tables: Tables) -> None:
        with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
            for name, table in tables.items():
                with pa.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
                    writer.write_table(table_without_credentials(table))
                file.writestr(name, stream.getvalue())
        (self._folder / f"{key}.zip").write(content.getvalue())

    def _remove(self) -> None:
        # Credentials that may write need not allow deleting.
        with suppress(OSError, InputError):
            for entry in self._folder.entries():
                if _OWN_FILE.fullmatch(entry.base_name):
                    (self._folder / entry.base_name).delete()
            if self._folder.is_local:
                os.rmdir(self._folder.path)


def _version(file: str) -> tuple[str, int | None, int | None] | None:
    with suppress(OSError, InputError):
        info = (place := Location.of(file)).filesystem.get_file_info(place.path)
        return place.path, info.size, info.mtime_ns
    return None


def _write_outputs(saved: SavedChunks, model: FittedModel, source: Location) -> None:
    with ExitStack() as files:
        writers, counts = dict[str, Callable[[pa.Table], None]](), list[pa.Table]()
        for name, target in saved.targets.items():
            if name == "tiles":
                writers[name] = partial(_write_geojson, target, saved.n_samples == 1)
            elif name == "raven":
                heard = events.what_was_heard(model, source)
                writers[name] = files.enter_context(events.raven_writer(target, heard))
            else:
                writers[name] = files.enter_context(table_writer(target))
        for name, table in saved.tables():
            write = counts.append if name == "summary" else writers[name]
            write(table)
        if counts:
            writers["summary"](events.added_up(counts))


def _write_geojson(target: Location, is_only_sample: bool, tiles: pa.Table) -> None:
    """Write a file for each sample, since QuPath draws all of one file on one slide."""
    rows = (row for batch in tiles.to_batches(4096) for row in batch.to_pylist())
    for name, own in groupby(rows, itemgetter("id")):
        content = {"type": "FeatureCollection", "features": list(map(_geojson_feature, own))}
        file = target if is_only_sample else _with_infix(target, name)
        Output.checked(file, "predict").write(json.dumps(content))


def _geojson_feature(tile: dict[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = tile["box"]
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    measurements = {key: value for key, value in tile.items() if key.startswith("p_")}
    properties = {"objectType": "tile", "measurements": measurements}
    properties |= {"classification": {"name": tile["label"]}} if tile["label"] else {}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
