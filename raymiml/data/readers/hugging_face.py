"""Read tables as Hugging Face keeps them: with class numbers, and with files within their cells."""

import hashlib
import os
import posixpath
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from raymiml.core.errors import InputError, quoted
from raymiml.data.kinds.pictures import measure_picture
from raymiml.data.readers.file_search import (
    PICTURES,
    RECORDINGS,
    FileType,
    file_kinds,
    resolve_path,
)
from raymiml.data.readers.options import Reading, ReadOptions, which_samples
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.cells import Column, is_list, parse_mark
from raymiml.data.readers.tables.table import Table, is_vector
from raymiml.storage.documents import parse_json
from raymiml.storage.location import Location, cache_folder

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_SOUND_STARTS = {
    ".wav": rb"R(IFF|IFX|F64).{4}WAVE",
    ".flac": rb"fLaC",
    ".ogg": rb"OggS",
    ".mp3": rb"ID3[\x02-\x04]\x00|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    ".m4a": rb".{4}ftypM4A",
    ".aiff": rb"FORM.{4}AIF",
    ".caf": rb"caff\x00\x01",
}
_N_SAMPLED = 9
_NO_CLASS = -1
# Answers to `suggest` name the cache's recordings, and a review may take months.
_SOUND_DAYS = 90


def as_table(given: Any) -> pa.Table:
    """Convert a caller's data frame, columns or Hugging Face `Dataset` to an Arrow table."""
    # Whoever has such an object has imported its package.
    if (datasets := sys.modules.get("datasets")) and hasattr(datasets, "DatasetDict"):
        if isinstance(given, datasets.Dataset):
            # Its own `data` still has the rows from before a select, a shuffle or a filter.
            rows = given.with_format("arrow")[:]
            return rows.replace_schema_metadata(given.features.arrow_schema.metadata)
        if isinstance(given, datasets.DatasetDict):
            raise InputError(f"This DatasetDict has the splits {quoted(given)}. Give one of them.")
        if isinstance(given, datasets.IterableDataset | datasets.IterableDatasetDict):
            raise InputError(f"This {type(given).__name__} streams. Load it with streaming=False.")
    try:
        return given if isinstance(given, pa.Table) else pa.table(given)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            "read_dataset takes a path, or a pandas or Arrow table, or a Hugging Face Dataset, and "
            f"cannot make a table of this {type(given).__name__}: {error}"
        ) from error


def with_class_names(cells: pa.Table, source: object, options: ReadOptions) -> pa.Table:
    """Replace the numbers of each `ClassLabel` by their names. -1 becomes an empty cell."""
    for name, names in _class_names(cells.schema, source):
        are_lists = is_list(own := cells[name].type)
        if not pa.types.is_integer(own.value_type if are_lists else own):
            continue
        rows = [cell if are_lists else [cell] for cell in cells[name].to_pylist()]
        rows = [None if row is None or {None, _NO_CLASS} & set(row) else row for row in rows]
        for place, row in enumerate(rows, start=1):
            for number in (number for number in row or () if not 0 <= number < len(names)):
                raise InputError(
                    f'{source}, row {place}: column "{name}" holds {number}, but its ClassLabel '
                    f"has {len(names):,} names. Correct the number, or add its name."
                )
        named = [row and [names[number] for number in row] for row in rows]
        is_label = name in (*(options.labels or ()), *(options.label_columns or ()))
        is_label |= usual.is_named(name, usual.LABEL_WORD)
        # In a list, a name such as "tench, Tinca tinca" is not taken for two labels.
        if are_lists or (is_label and None in map(parse_mark, names)):
            column = pa.array(named, pa.list_(pa.string()))
        else:
            column = pa.array([row and row[0] for row in named], pa.string())
        cells = cells.set_column(cells.schema.get_field_index(name), name, column)
    return cells


def _class_names(schema: pa.Schema, source: object) -> Iterator[tuple[str, list[str]]]:
    """Yield each column that the metadata calls a `ClassLabel` or a list of those, with names."""
    if not (text := (schema.metadata or {}).get(b"huggingface")):
        return
    try:
        for name, feature in parse_json(text, source).get("info", {}).get("features", {}).items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            is_class = isinstance(item, dict) and item.get("_type") == "ClassLabel"
            if is_class and item.get("names") and schema.names.count(name) == 1:
                yield name, list(map(str, item["names"]))
    except (AttributeError, IndexError, TypeError, ValueError):
        problem = 'the metadata key "huggingface" is damaged. Write the file again.'
        raise InputError(f"{source}: {problem}") from None


def embedded_columns(cells: pa.Table) -> dict[str, FileType]:
    """Find the columns that hold pictures or sound, by most of their first cells."""
    found = {}
    for name, column in zip(cells.column_names, cells.columns, strict=True):
        is_pair = pa.types.is_struct(column.type) and {*column.type.names} == {"bytes", "path"}
        if column.type in _BINARY or (is_pair and column.type["bytes"].type in _BINARY):
            files = filter(any, _files(column[:_N_SAMPLED]))
            kinds = [_kind_of(content, path) for content, path in files]
            for kind in (k for k in (PICTURES, RECORDINGS) if 2 * kinds.count(k) > len(kinds)):
                found[name] = kind
    return found


def _files(column: pa.ChunkedArray) -> list[tuple[bytes, str]]:
    """Give each cell's content and path, of which either may be empty."""
    cells = (cell if isinstance(cell, dict) else {"bytes": cell} for cell in column.to_pylist())
    return [(cell["bytes"] or b"", str(cell.get("path") or "")) for cell in cells]


def _kind_of(content: bytes, path: str) -> FileType | None:
    if named := [kind for kind in (PICTURES, RECORDINGS) if kind.has_name(path)]:
        return named[0]
    with suppress(InputError):
        return RECORDINGS if _sound_ending(content) else measure_picture(content, "") and PICTURES
    return None


def _sound_ending(content: bytes) -> str | None:
    return next((end for end, own in _SOUND_STARTS.items() if re.match(own, content, re.S)), None)


def sample_column(cells: pa.Table, source: str, options: ReadOptions) -> str | None:
    """Find the column of embedded files that are the samples, unless others are."""
    if not (found := embedded_columns(cells)) or options.text:
        return None
    if options.features:
        return next((name for name in found if [name] == list(options.features)), None)
    if options.schema:
        if not options.schema.sample_kind.is_file:
            return None
        found = {n: k for n, k in found.items() if k in file_kinds(options.schema)} or found
    readings = [Reading(f'the {k.plural} in "{n}"', {"features": [n]}) for n, k in found.items()]
    named = {*(options.labels or usual.LABEL_NAMES), options.id, options.group}

    def holds_features(name: str, column: pa.ChunkedArray) -> bool:
        if pa.types.is_floating(column.type):
            return not usual.is_usual_name(name) and Column(name, column, source).is_fractional
        return is_vector(column.type) or name == "instances"

    columns = () if options.schema else zip(cells.column_names, cells.columns, strict=True)
    if numbers := [n for n, own in columns if n not in named and holds_features(n, own)]:
        readings.append(Reading(f"the numbers in {quoted(numbers, 3)}", {"features": numbers}))
    if len(readings) > 1:
        raise which_samples(source, readings, options)
    return next(iter(found))


def open_embedded(
    cells: pa.Table, name: str, source: str, folder: Location, options: ReadOptions
) -> Table:
    """Open a table as a list of files, whose column `name` has the files themselves."""
    kinds, files = embedded_columns(cells), _files(cells[name])
    for row in (row for row, file in enumerate(files, start=1) if not any(file)):
        raise InputError(f'{source}, row {row}: column "{name}" is empty. Remove the row.')
    labels = options.labels or usual.LABEL_NAMES
    vectors = [f.name for f in cells.schema if is_vector(f.type) and f.name not in labels]
    names, samples = [path.strip() for _, path in files], list[Any]()
    for content, path in files:
        sound = content and kinds[name] == RECORDINGS and _sound_file(content, path)
        samples.append(sound or content or resolve_path(path, folder))
    if kinds[name] == RECORDINGS:
        _trim_sounds()
    by_name = dict(zip(names, samples, strict=True))
    if not all(own and by_name[own] == x for own, x in zip(names, samples, strict=True)):
        # The rows of votes repeat their sample, and only that joins them.
        first, keys = dict[Any, str](), samples if options.annotator else range(len(samples))
        names = [first.setdefault(key, str(row)) for row, key in enumerate(keys, start=1)]
        by_name = dict(zip(names, samples, strict=True))
    cells = cells.drop_columns([*kinds, *vectors]).append_column(name, pa.array(names))
    return Table.of(cells, source, folder).with_known({name.strip(): "path"}, embedded=by_name)


def _sound_file(content: bytes, path: str) -> str:
    """Write a recording to the cache, under its own name, which may say when it began."""
    name = re.sub(r"[^\w.+-]", "_", posixpath.basename(path))[-60:]
    if not RECORDINGS.has_name(name):
        name = f"sound{_sound_ending(content) or '.wav'}"
    folder = cache_folder() / "sounds" / hashlib.sha256(content).hexdigest()[:32]
    # The folder's time says when the sound was last read.
    with suppress(OSError):
        os.utime(folder)
    if not (file := Location.of(folder) / name).is_file():
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.write(content)
    return file.absolute


def _trim_sounds() -> None:
    """Delete the cache's recordings that no table has held for long."""
    oldest = time.time() - _SOUND_DAYS * 86_400
    for folder in (cache_folder() / "sounds").glob("*"):
        with suppress(OSError):
            if folder.stat().st_mtime < oldest:
                shutil.rmtree(folder)
