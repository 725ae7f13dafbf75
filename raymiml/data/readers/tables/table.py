"""Named columns, from a text file, Parquet or memory. `table_roles.py` gives them meaning."""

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
    """folder: where the paths of pictures start. place: a row's name in a message.
    delimiter: of a text file. n_labels: the count that stood above its header.
    is_nameless: the header was short, so the later columns' names are made up.
    n_before: the file's rows before these.
    """

    source: str
    folder: Location
    cells: pa.Table
    place: Callable[[int], str]
    delimiter: str | None = None
    n_labels: int | None = None
    is_nameless: bool = False
    n_before: int = 0
    _samples: dict[str, list[str]] = field(default_factory=dict, init=False)
    _codes: dict[str, tuple[np.ndarray, list[str]]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, cells: pa.Table, source: str, folder: Location) -> "Table":
        names = [name.strip() for name in cells.column_names]
        refuse_repeated(names, source)
        if not cells.num_rows:
            raise InputError(f"{source}: there are no samples.")
        columns: dict[str, Any] = {}
        for name, column in zip(names, cells.columns, strict=True):
            if is_vector(column.type):
                columns |= _spread(name, column, source)
            elif not name.startswith("__index_level_"):
                columns[name] = column
            elif names_rows(column):
                columns[ROW_NAMES] = column
        return cls(source, folder, pa.table(columns), lambda row: f"{source}, row {row + 1}")

    def part(self, cells: pa.Table, offset: int) -> "Table":
        """Other rows of the same file."""
        return replace(self, cells=cells, n_before=offset, place=lambda n: self.place(offset + n))

    @property
    def names(self) -> list[str]:
        return list(self.cells.column_names)

    def find(self, *names: str) -> str | None:
        """The first of `names` that heads a column, in any case."""
        if len(names) == 1 and names[0] and self.cells.schema.get_field_index(names[0]) >= 0:
            return names[0]
        keys = (name_key(name).replace("_", "") for name in names)
        return next(filter(None, map(self._by_key.get, keys)), None)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {name_key(name).replace("_", ""): name for name in self.names}

    def require(self, name: str) -> str:
        found = self.find(name)
        require_names([] if found else [name], self.names, self.source, "column")
        return str(found)

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """A pattern that is no column's name may hold the wildcard *."""
        found: list[str] = []
        for pattern in patterns:
            is_wild = "*" in pattern and not self.find(pattern)
            like = [n for n in self.names if fnmatchcase(n, pattern)] if is_wild else []
            like += [name for name in self.names if name.startswith(f"{pattern}[")]
            found += like or [self.require(pattern)]
        return list(dict.fromkeys(found))

    def is_list(self, name: str) -> bool:
        return is_list(self.cells[name].type)

    def sample(self, name: str) -> list[str]:
        """Some cells from all over the column."""
        if name not in self._samples:
            column = self.cells[name]
            rows = np.unique(np.linspace(0, len(column) - 1, _SAMPLE_ROWS).astype(int))
            if len(column) > _SAMPLE_ROWS**2:
                # `take` would first join all of a long column's chunks.
                chunks = [column.slice(row, _SLICE_ROWS) for row in rows[::_SLICE_ROWS]]
            else:
                chunks = [column.take(rows)]
            self._samples[name] = [as_text(cell) for chunk in chunks for cell in chunk.to_pylist()]
        return self._samples[name]

    def coded(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Each row's number among the column's distinct texts, and those in order of appearance."""
        if name not in self._codes:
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
            self._codes[name] = codes if len(texts) == len(values) else merged[codes], texts
        return self._codes[name]

    def filled(self, name: str) -> tuple[np.ndarray, list[str]]:
        codes, texts = self.coded(name)
        if "" in texts:
            raise InputError(
                f'{self.place(first_row(codes, texts.index("")))}: column "{name}" is empty. Fill '
                "it in or remove the row."
            )
        return codes, texts

    def texts(self, name: str) -> list[str]:
        codes, texts = self.filled(name)
        return [texts[code] for code in codes.tolist()]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def names_rows(index: pa.ChunkedArray) -> bool:
    """A nameless index of pandas or R is more than a count if it is text, or if it repeats."""
    values = pc.unique(index).to_pylist()
    return len(values) < len(index) or not all(str(value).isdecimal() for value in values)


def first_row(codes: np.ndarray, code: int) -> int:
    return int(np.argmax(codes == code))


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    return "" if value is None else str(value)


def refuse_repeated(names: Sequence[str], source: object) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source}: more than one column is called {quoted(repeated)}.")


def name_key(name: str) -> str:
    """One spelling for RecordingID, Recording ID and recording-id."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name).lower()


def is_vector(kind: pa.DataType) -> bool:
    return is_list(kind) and pa.types.is_floating(kind.value_type)


def _spread(name: str, column: pa.ChunkedArray, source: str) -> dict[str, pa.Array]:
    """A column of vectors, such as embeddings, as a column for each place in them."""
    widths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(widths) > 1 or not widths[0]:
        raise InputError(f'{source}: the lists in column "{name}" are not all of one length.')
    return {f"{name}[{n}]": pc.list_element(column, n) for n in range(widths[0])}
