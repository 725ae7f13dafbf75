"""What every format is opened as: a `Table` of named columns, and the `Samples` it has decoded."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.core.errors import InputError, quoted, refusing
from raymiml.data import checks
from raymiml.data.dataset import Checked, LabeledData, Origin
from raymiml.data.gaps import filled
from raymiml.data.kinds.arrays import array_kind
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.passes import StoredSamples, join, split_rows, take
from raymiml.data.readers.file_search import Lookups
from raymiml.data.readers.options import ReadOptions, require_names
from raymiml.data.readers.tables.cells import Column, as_text, is_list
from raymiml.data.readers.tables.usual_names import ROW_NAMES, normalize_name
from raymiml.storage.location import Location

_PER_SAMPLE = ("X", "ids", "groups", "instance_ids", "instance_labels")
_Values = Mapping[str, Iterable[Any]]


@dataclass(frozen=True)
class Samples:
    """A sample for each row of a table. The fields that `LabeledData` has mean the same here.

    ids, groups: those that the format gives, where no column does.
    origin: what the format knows of its file.
    is_finite: whether bags or vectors are free of gaps. It is None for any other `X`.
    by_id: rows with one id are one sample. `X` is then a matrix with an instance for each row,
        or it stays on storage and has a sample for each id.
    is_blank: marks the bags that are empty because their one row has no features.
    are_bag_files: `X` names a file of features for each bag, or a list of them.
    medians: those of the features of samples that stay on storage.
    """

    X: Any
    feature_names: list[str] | None = None
    ids: Any = None
    groups: Any = None
    instance_ids: Any = None
    instance_labels: Any = None
    origin: Origin = field(default_factory=Origin)
    is_finite: bool | None = None
    by_id: bool = False
    is_blank: np.ndarray | None = None
    are_bag_files: bool = False
    medians: np.ndarray | None = None

    @classmethod
    def of_numbers(
        cls, matrix: np.ndarray, sizes: np.ndarray | None = None, **fields: Any
    ) -> "Samples":
        """Wrap a matrix of floats as vectors, or as bags that have these `sizes`."""
        X = matrix if sizes is None else split_rows(matrix, sizes)
        return cls(X, is_finite=checks.in_range(matrix) if matrix.size else None, **fields)

    @property
    def holds_bags(self) -> bool:
        return self.is_finite is not None and array_kind(self.X).has_instances

    def with_origin(self, **changes: Any) -> "Samples":
        return replace(self, origin=replace(self.origin, **changes))

    def take(self, rows: np.ndarray) -> "Samples":
        fields = {name: getattr(self, name) for name in _PER_SAMPLE}
        fields = {name: take(own, rows) for name, own in fields.items() if own is not None}
        places = self.origin.rows and take(self.origin.rows, rows)
        return replace(self, **fields).with_origin(rows=places)

    def with_empty_bags(self, ids: list[str]) -> "Samples":
        """Append a bag without instances for each id. Each is a group of its own."""

        def padded(per_bag: Any) -> Any:
            return per_bag and per_bag + [per_bag[0][:0]] * len(ids)

        if isinstance(self.X, StoredSamples):
            empty = [np.empty((0, self.X.n_features), np.float32)] * len(ids)
            X = StoredSamples.concatenate([self.X, empty])
        else:
            X = padded(self.X)
        fields = {name: padded(getattr(self, name)) for name in ("instance_ids", "instance_labels")}
        fields |= {"X": X, "ids": self.ids + ids, "groups": self.groups and self.groups + ids}
        seconds = join([self.origin.seconds, np.zeros(len(ids))])
        return replace(self, **fields).with_origin(rows=padded(self.origin.rows), seconds=seconds)

    def as_data(self, labels: LabelMatrix | None, accepts_gaps: bool) -> LabeledData:
        """Check the samples, and make a data set of them. Gaps that are accepted stay NaN."""
        fields, origin = {name: getattr(self, name) for name in _PER_SAMPLE}, self.origin
        has_gaps = self.is_finite is False and accepts_gaps
        if self.is_finite or has_gaps:
            fields["X"] = Checked(self.X)
        if labels:
            names = None if labels.is_unnamed else labels.names
            fields |= {"Y": labels.Y, "label_names": names, "weights": labels.weights}
            origin = replace(origin, has_open_labels=labels.is_open, unlisted=labels.unlisted)
            origin = replace(origin, annotators=labels.annotators, votes=labels.votes)
        data = LabeledData(**fields, feature_names=self.feature_names, origin=origin)
        if has_gaps:
            # A copy without the gaps refuses whatever else is not finite.
            replace(data, X=filled(np.zeros(data.n_features), data.X))
        return data


@dataclass(frozen=True)
class Table:
    """An Arrow table of raw cells, with where it came from and lookups by column name.

    folder: what the paths of pictures are relative to.
    place: names a row in a message.
    delimiter: that of a text file.
    has_generated_names: the header was short or missing, so columns' names are made up.
    known: the roles that the file's format gives its columns: "id", "path", "labels", "carried".
    samples, labels: those that the format has decoded, with one for each row. Beside such
        `samples`, a column has no role unless it is `known` or a keyword names it.
    embedded: the sample for each name in the column of paths, if the table itself held the files.
    label_file: the second file or folder of labels that the format has found.
    label_names: those that the format lists, whether or not a cell names them.
    is_events: a row is one event of a sample, such as a call. A sample has all its rows' labels.
    has_foreign_paths: the paths are those of the machine that wrote the file.
    has_counter: a nameless first column counted the rows, and was left out.
    n_before: the number of the file's rows before these.
    """

    source: str
    folder: Location
    cells: pa.Table
    place: Callable[[int], str]
    delimiter: str | None = None
    has_generated_names: bool = False
    has_header: bool = True
    known: Mapping[str, str] = field(default_factory=dict)
    samples: Samples | None = None
    labels: LabelMatrix | None = None
    embedded: Mapping[str, Any] = field(default_factory=dict)
    label_file: Location | None = None
    label_names: Sequence[str] = ()
    is_events: bool = False
    has_foreign_paths: bool = False
    has_counter: bool = False
    n_before: int = 0

    @classmethod
    def wrap(cls, cells: pa.Table, source: str, folder: Location) -> "Table":
        """Wrap an Arrow table as it is."""
        refuse_duplicate_names([name.strip() for name in cells.column_names], source)
        if not cells.num_rows:
            raise InputError(f"{source}: there are no samples.")
        return cls(source, folder, cells, lambda row: f"{source}, row {row + 1}")

    @classmethod
    def of_samples(
        cls, source: object, samples: Samples, labels: LabelMatrix | None, columns: _Values
    ) -> "Table":
        """Wrap what a format has decoded, with any other values that it has for each sample."""
        cells = text_cells({name: map(as_text, values) for name, values in columns.items()}, source)
        table = cls(str(source), Location.of("."), cells, lambda n: f"{source}, sample {n + 1}")
        return replace(table, samples=samples, labels=labels)

    @classmethod
    def of(cls, cells: pa.Table, source: str, folder: Location) -> "Table":
        """Wrap an Arrow table, expanding its vector columns and dropping pandas' row counter."""
        table, columns = cls.wrap(cells, source, folder), dict[str, Any]()
        for name, column in zip(map(str.strip, cells.column_names), cells.columns, strict=True):
            if is_vector(column.type):
                columns |= expand_vectors(name, column, source)
            elif not is_index(name):
                columns[name] = column
            elif is_id_index(column):
                columns[ROW_NAMES] = column
        return replace(table, cells=pa.table(columns))

    def part(self, cells: pa.Table, offset: int) -> "Table":
        """Wrap other rows of the same file, which start `offset` rows into it."""
        return replace(self, cells=cells, n_before=offset, place=lambda n: self.place(offset + n))

    def take(self, rows: np.ndarray) -> "Table":
        """Keep these rows, which are in order. A message still names a row's place in the file."""
        if len(rows) == self.cells.num_rows:
            return self
        return replace(self, cells=self.cells.take(rows), place=lambda n: self.place(int(rows[n])))

    def with_known(self, known: Mapping[str, str], **changes: Any) -> "Table":
        return replace(self, known={**self.known, **known}, **changes)

    def with_column(self, name: str, values: Any) -> "Table":
        """Replace a column's cells, or append the column."""
        columns = {own: column.cells for own, column in self.columns.items()}
        return replace(self, cells=pa.table(columns | {name: values}))

    @cached_property
    def columns(self) -> dict[str, Column]:
        pairs = zip(self.cells.column_names, self.cells.columns, strict=True)
        return {name: Column(name, cells, self.source) for name, cells in pairs}

    @cached_property
    def lookups(self) -> Lookups:
        """Shared by the search that finds the column of files and the one that finds each file."""
        return Lookups()

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def get(self, name: str | None) -> Column | None:
        return self.columns[name] if name else None

    def known_as(self, role: str) -> list[str]:
        return [name for name, known in self.known.items() if known == role]

    def apart_from(self, *names: str | None) -> list[Column]:
        """List the columns other than these."""
        taken = set(names)
        return [column for name, column in self.columns.items() if name not in taken]

    def in_order(self, *parts: Iterable[Column]) -> list[Column]:
        """List some columns in the table's order."""
        chosen = set(chain(*parts))
        return [column for column in self.columns.values() if column in chosen]

    def find(self, *names: str) -> str | None:
        """Find the first of `names` that heads a column, ignoring case and word separators."""
        if len(names) == 1 and names[0] and names[0] in self.columns:
            return names[0]
        keys = (normalize_name(name).replace("_", "") for name in names)
        return next(filter(None, map(self._by_key.get, keys)), None)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {normalize_name(name).replace("_", ""): name for name in self.columns}

    def require(self, name: str) -> str:
        """Find a column as `find` does, or raise if there is none."""
        if not (found := self.find(name)):
            require_names([name], list(filter(None, self.columns)), self.source, "column")
        return str(found)

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """List the columns that match the patterns, which may hold the wildcard *."""
        dimensions = defaultdict(list)
        for name in self.columns if patterns else ():
            dimensions[name.partition("[")[0] if "[" in name else None].append(name)
        found: list[str] = []
        for pattern in patterns:
            has_wildcard = "*" in pattern and not self.find(pattern)
            matches = [n for n in self.columns if fnmatchcase(n, pattern)] if has_wildcard else []
            found += matches + dimensions.get(pattern, []) or [self.require(pattern)]
        return list(dict.fromkeys(found))

    def as_patterns(self, names: Iterable[str]) -> list[str]:
        """Shorten a list of columns for a command, with a wildcard for a whole numbered series."""
        series = defaultdict(list)
        for name in names:
            series[re.sub(r"\d+\]?$", "*", name).replace("[*", "")].append(name)
        return [
            name
            for pattern, own in series.items()
            for name in ([pattern] if len(own) > 8 and self.matching([pattern]) == own else own)
        ]

    def row_numbers(self, n_rows: int) -> list[str]:
        """Number the first rows as the whole file does, from 1."""
        return list(map(str, range(self.n_before + 1, self.n_before + n_rows + 1)))

    def place_of(self, name: str, text: str) -> str:
        """Name the first row that has this text in a column."""
        return self.place(int(np.argmax(self[name].codes == self[name].distinct.index(text))))

    def factorize_nonempty(self, name: str) -> tuple[np.ndarray, list[str]]:
        """Factorize a column, refusing an empty cell."""
        if "" in self[name].distinct:
            place = self.place_of(name, "")
            raise InputError(f'{place}: column "{name}" is empty. Fill it in or remove the row.')
        return self[name].factorized

    def texts(self, name: str) -> list[str]:
        """Return all cells of a column as text, refusing an empty one."""
        if self.cells[name].type in (pa.string(), pa.large_string()):
            # Ids seldom repeat, so this is far quicker than to look each one up.
            texts = pc.utf8_trim_whitespace(self.cells[name]).to_numpy().tolist()
            if all(texts):
                return list(texts)
        codes, texts = self.factorize_nonempty(name)
        return [texts[code] for code in codes.tolist()]


def text_cells(columns: Mapping[str, Iterable[str]], source: object) -> pa.Table:
    with refusing(f"{source}: it holds text that is not valid Unicode", "", UnicodeError):
        return pa.table({name: pa.array(texts, pa.string()) for name, texts in columns.items()})


def is_index(name: str) -> bool:
    """Tell whether a column is the unnamed index that pandas or Dask has stored."""
    return name.startswith(("__index_level_", "__null_dask_index__"))


def is_id_index(index: pa.ChunkedArray) -> bool:
    """Tell whether an unnamed index of pandas or R holds ids: it is text, or it repeats."""
    values = pc.unique(index).to_pylist()
    return len(values) < len(index) or not all(str(value).isdecimal() for value in values)


def refuse_duplicate_names(names: Sequence[str], source: object) -> None:
    """Raise if two columns have the same name."""
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{source}: more than one column is called {quoted(repeated)}.")


def is_vector(data_type: pa.DataType) -> bool:
    """Tell whether this type is a list of floats."""
    return is_list(data_type) and pa.types.is_floating(data_type.value_type)


def expand_vectors(name: str, column: pa.ChunkedArray, source: str) -> dict[str, pa.Array]:
    """Expand a column of vectors, such as embeddings, into a column per dimension."""
    widths = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
    if len(widths) != 1 or not widths[0]:
        raise InputError(f'{source}: the lists in column "{name}" are not all of one length.')
    return {f"{name}[{n}]": pc.list_element(column, n) for n in range(widths[0])}


def listed_samples(
    source: object,
    samples: Samples,
    labels: LabelMatrix | None,
    options: ReadOptions,
    columns: _Values | None = None,
) -> Table:
    """Wrap a format that has no columns to choose among. The keyword `labels` names some labels."""
    if not samples.are_bag_files:
        require_names(options.features or (), (), source, "column")
    if options.samples_only or not (labels and labels.names):
        require_names(() if options.samples_only else options.labels or (), (), source, "label")
        return Table.of_samples(source, samples, None, columns or {})
    options.refuse_label_file(source, "this format")
    if names := list(options.labels or ()):
        require_names(names, labels.names, source, "label")
        labels = LabelMatrix(labels.Y[:, list(map(labels.names.index, names))], names)
    return Table.of_samples(source, samples, labels, columns or {})
