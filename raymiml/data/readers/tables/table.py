"""Named columns from a text file, Parquet or memory. `roles` finds what each is for."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import InputError
from raymiml.core.messages import quoted
from raymiml.data.readers.bag_rows import factorize
from raymiml.data.readers.options import require_names
from raymiml.storage.location import Location

_SAMPLE_ROWS, _SLICE_ROWS = 500, 50
ROW_NAMES = "row name"


@dataclass(frozen=True)
class Table:
    """An Arrow table of raw cells, with where it came from and lookups by column name.

    folder: what the paths of pictures are relative to.
    place: names a row in a message.
    delimiter: that of a text file.
    n_labels: the count of labels that stood above a text file's header.
    is_nameless: the header was short, so the later columns' names are made up.
    n_before: the number of the file's rows before these.

    Samples and codes of columns are cached, since finding the roles looks at each several times.
    """

    source: str
    folder: Location
    cells: pa.Table
    place: Callable[[int], str]
    delimiter: str | None = None
    n_labels: int | None = None
    has_generated_names: bool = False
    n_before: int = 0
    _cell_cache: dict[str, list[str]] = field(default_factory=dict, init=False)
    _factorized: dict[str, tuple[np.ndarray, list[str]]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, cells: pa.Table, source: str, folder: Location) -> "Table":
        """Wrap an Arrow table, expanding its vector columns and dropping pandas' row counter."""
        names = [name.strip() for name in cells.column_names]
        refuse_duplicate_names(names, source)
        if not cells.num_rows:
            raise InputError(f"{source}: there are no samples.")
        columns: dict[str, Any] = {}
        for name, column in zip(names, cells.columns, strict=True):
            if is_vector(column.type):
                columns |= _expand_vectors(name, column, source)
            elif not name.startswith("__index_level_"):
                columns[name] = column
            elif is_id_index(column):
                columns[ROW_NAMES] = column
        return cls(source, folder, pa.table(columns), lambda row: f"{source}, row {row + 1}")

    def part(self, cells: pa.Table, offset: int) -> "Table":
        """Wrap other rows of the same file, which start `offset` rows into it."""
        return replace(self, cells=cells, n_before=offset, place=lambda n: self.place(offset + n))

    @property
    def names(self) -> list[str]:
        return list(self.cells.column_names)

    def find(self, *names: str) -> str | None:
        """Find the first of `names` that heads a column, ignoring case and word separators."""
        if len(names) == 1 and names[0] and self.cells.schema.get_field_index(names[0]) >= 0:
            return names[0]
        keys = (normalize_name(name).replace("_", "") for name in names)
        return next(filter(None, map(self._by_key.get, keys)), None)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {normalize_name(name).replace("_", ""): name for name in self.names}

    def require(self, name: str) -> str:
        """Find a column as `find` does, or raise if there is none."""
        found = self.find(name)
        require_names([] if found else [name], self.names, self.source, "column")
        return str(found)

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """List the columns that match the patterns, which may hold the wildcard *."""
        found: list[str] = []
        for pattern in patterns:
            has_wildcard = "*" in pattern and not self.find(pattern)
            matches = [n for n in self.names if fnmatchcase(n, pattern)] if has_wildcard else []
            matches += [name for name in self.names if name.startswith(f"{pattern}[")]
            found += matches or [self.require(pattern)]
        return list(dict.fromkeys(found))

    def is_list(self, name: str) -> bool:
        return is_list(self.cells[name].type)

    def sample(self, name: str) -> list[str]:
        """Return some cells from all over a column, as text."""
        if name not in self._cell_cache:
            column = self.cells[name]
            rows = np.unique(np.linspace(0, len(column) - 1, _SAMPLE_ROWS).astype(int))
            if len(column) > _SAMPLE_ROWS**2:
                # `take` would first join all of a long column's chunks.
                chunks = [column.slice(row, _SLICE_ROWS) for row in rows[::_SLICE_ROWS]]
            else:
                chunks = [column.take(rows)]
            self._cell_cache[name] = [as_text(x) for chunk in chunks for x in chunk.to_pylist()]
        return self._cell_cache[name]

    def factorize(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's code, and the column's distinct texts in order of appearance."""
        if name not in self._factorized:
            column = self.cells[name]
            try:
                if pa.types.is_dictionary(column.type):
                    column = column.cast(column.type.value_type)
                encoded = pc.dictionary_encode(column, null_encoding="encode").combine_chunks()
                values = encoded.dictionary.to_pylist()
            except (pa.ArrowException, OverflowError, ValueError) as error:
                message = f'{self.source}: column "{name}" cannot be read: {error}.'
                raise InputError(message) from error
            # Values that differ may have the same text.
            merged, texts = factorize([as_text(value) for value in values])
            codes = encoded.indices.to_numpy()
            self._factorized[name] = codes if len(texts) == len(values) else merged[codes], texts
        return self._factorized[name]

    def factorize_nonempty(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Factorize a column, refusing an empty cell."""
        codes, texts = self.factorize(name)
        if "" in texts:
            raise InputError(
                f'{self.place(first_row(codes, texts.index("")))}: column "{name}" is empty. Fill '
                "it in or remove the row."
            )
        return codes, texts

    def texts(self, name: str) -> list[str]:
        """Return all cells of a column as text, refusing an empty one."""
        codes, texts = self.factorize_nonempty(name)
        return [texts[code] for code in codes.tolist()]


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_id_index(index: pa.ChunkedArray) -> bool:
    """Tell whether an unnamed index of pandas or R holds ids: it is text, or it repeats."""
    values = pc.unique(index).to_pylist()
    return len(values) < len(index) or not all(str(value).isdecimal() for value in values)


def first_row(codes: np.ndarray, code: int) -> int:
    """Find the first row with this code."""
    return int(np.argmax(codes == code))


def as_text(value: object) -> str:
    """Convert a cell to text, with "" for a missing value and 7 for 7.0."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    return "" if value is None else str(value)


def refuse_duplicate_names(names: Sequence[str], source: object) -> None:
    """Raise if two columns have the same name."""
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source}: more than one column is called {quoted(repeated)}.")


def normalize_name(name: str) -> str:
    """Normalize a column's name, so that RecordingID, Recording ID and recording-id are equal."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name).lower()


def is_vector(data_type: pa.DataType) -> bool:
    """Tell whether this type is a list of floats."""
    return is_list(data_type) and pa.types.is_floating(data_type.value_type)


def _expand_vectors(name: str, column: pa.ChunkedArray, source: str) -> dict[str, pa.Array]:
    """Expand a column of vectors, such as embeddings, into a column per dimension."""
    widths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(widths) > 1 or not widths[0]:
        raise InputError(f'{source}: the lists in column "{name}" are not all of one length.')
    return {f"{name}[{n}]": pc.list_element(column, n) for n in range(widths[0])}
