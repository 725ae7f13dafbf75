"""Write events as a Raven selection table.

Raven opens several files as one sequence, from whose start it counts the times. So the table needs
each sample's file and that file's length, also where nothing was detected.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import pyarrow as pa

from raymiml.core.credentials import without_credentials
from raymiml.data.dataset import LabeledData, kind_of
from raymiml.data.encoding import read_encoding
from raymiml.data.kinds.recordings import Part, duration
from raymiml.data.readers.shards.listing import parquet_files
from raymiml.estimators.fitted import FittedModel
from raymiml.runs.prediction.places import instance_spans
from raymiml.storage.location import Location
from raymiml.storage.parquet import open_parquet
from raymiml.storage.tables import csv_lines
from raymiml.storage.uri import Uri, is_uri

_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Begin File", "Begin Path", "File Offset (s)"),
    *("Label", "Score"),
)
_CLOCK_COLUMNS = ("Begin Date", "Begin Clock Time")
# The frequencies of a selection, where it is not known what the model heard.
_ANY_BAND = (0, 22_050)
_SHARD_COLUMNS = ["id", "path", "duration"]


class Heard(NamedTuple):
    """A model's band and, if the data is shards of recordings, each id's file and its seconds."""

    band: Sequence[float]
    files: dict[str, tuple[str, float]]


def what_was_heard(model: FittedModel, source: Location) -> Heard:
    """Ask the model, and the shards at `source` if `embed` wrote them."""
    if model.encoder:
        return Heard(model.encoder.config.get("band", _ANY_BAND), {})
    encoding = model.schema.encoding
    files: dict[str, tuple[str, float]] = {}
    for shard in parquet_files(source):
        with open_parquet(shard) as file:
            own = read_encoding(file.schema_arrow, shard)
            encoding = own or encoding
            if own and set(_SHARD_COLUMNS) <= set(file.schema_arrow.names):
                rows = file.read(_SHARD_COLUMNS).to_pylist()
                files |= {row["id"]: (row["path"], row["duration"]) for row in rows}
    return Heard((encoding or {}).get("band", _ANY_BAND), files)


def with_files(found: pa.Table, data: LabeledData, bags: LabeledData) -> pa.Table:
    """Before the events, put a row without a label for each sample, with its file's length.

    A bag tells only its id, such as `long.wav#t=14,16`, and where its last instance ends.
    """
    if files := kind_of(data).groups(data.X):
        ends = list(map(cache(duration), files))
    else:
        files = [Part.of(name).file for name in data.ids]
        ends = [spans[:, 1].max(initial=0) for spans in instance_spans(bags)]
    samples = pa.table({"id": data.ids, "file": files, "end": pa.array(ends, pa.float64())})
    return pa.concat_tables([samples, found], promote_options="default")


@contextmanager
def raven_writer(target: Location, heard: Heard) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends the events of a table from `with_files`."""
    with target.writing() as sink:
        n_written, elapsed = 0, 0.0
        start_of: dict[str, float] = {}

        def write_selections(table: pa.Table) -> None:
            nonlocal n_written, elapsed
            file_of, has_dates = {}, "date" in table.column_names
            if not sink.tell():
                sink.write(csv_lines([_COLUMNS + _CLOCK_COLUMNS * has_dates], "\t"))
            for row in table.to_pylist():
                if row["label"] is None:
                    file, seconds = heard.files.get(row["id"], (row["file"], row["end"]))
                    elapsed = max(elapsed, start_of.setdefault(file, elapsed) + seconds)
                    file_of[row["id"]] = file
                    continue
                n_written, file = n_written + 1, file_of[row["id"]]
                times = (round(start_of[file] + row[key], 4) for key in ("start", "end"))
                name = posixpath.basename(Uri.parse(file).path if is_uri(file) else file)
                place = _path_cell(name), _path_cell(file), row["start"]
                cells = n_written, "Spectrogram 1", 1, *times, *heard.band, *place
                # Raven would take the quotes or the apostrophe of CSV for part of a file's name.
                sink.write("".join(f"{cell}\t" for cell in cells).encode())
                date = row.get("date")
                clock = (date and date.replace("-", "/"), row["time"]) if has_dates else ()
                sink.write(csv_lines([(_one_cell(row["label"]), row["score"], *clock)], "\t"))

        yield write_selections


def _path_cell(path: str) -> str:
    """Put "./" before a path that a spreadsheet would run or unquote. It names the same file."""
    path = _one_cell(without_credentials(path))
    return f"./{path}" if re.match(r'[\s"=+\-@]', path) else path


def _one_cell(text: str) -> str:
    """Remove tabs and line breaks, since Raven knows no quoting."""
    return " ".join(text.splitlines()).replace("\t", " ")
