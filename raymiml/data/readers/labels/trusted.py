"""Read a trusted file: a row per entry, a label file, or a data file with samples of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from raymiml.core.errors import InputError, warn_of_data
from raymiml.core.messages import counted
from raymiml.data.dataset import LabeledData, is_from_files, kind_of
from raymiml.data.label_lists import LabelMatrix, spelling_key
from raymiml.data.readers import libsvm, native
from raymiml.data.readers.ambiguity import AmbiguityError, silenced
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.labels import label_cells, label_file
from raymiml.data.readers.labels.checked_entries import entry_columns, read_entries
from raymiml.data.readers.labels.label_folder import read_label_folder
from raymiml.data.readers.labels.ragged_labels import read_ragged_labels
from raymiml.data.readers.labels.rejected_rows import counted_rows
from raymiml.data.readers.labels.sample_names import SampleNames, cell_key
from raymiml.data.readers.options import (
    JSON_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Blank,
    ReadOptions,
)
from raymiml.data.readers.tables.label_roles import is_metadata
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import ID_NAMES
from raymiml.data.trusted import MatchedMarks, align_marks, find_label
from raymiml.storage.documents import uncompressed_name
from raymiml.storage.location import Location

_TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES, ".parquet")
# Empty cells of names are refused if their share is this far above that of unlabelled samples.
_MAX_SURPLUS_OF_EMPTY, _MIN_EMPTY_REFUSED = 0.5, 5
_FORMS = "Give the columns id, label and checked; or the ids with a 0/1 column per label."

# Reads the file as a data set, with this meaning of an empty label cell.
DataReader = Callable[[Blank], LabeledData]


class TrustedRows(NamedTuple):
    """The marks of a trusted file without samples, a row each, in the order of the data's labels.

    given: the marks that the reviewer saw, if the file says.
    """

    source: str
    ids: list[str]
    marks: np.ndarray
    given: np.ndarray | None = None

    def match(self, names: SampleNames, label_names: list[str]) -> MatchedMarks:
        """Find each row's samples, and refuse an id that is unknown."""
        matches = names.find(self.ids, self.source)
        if unknown := [number for number, rows in enumerate(matches) if not rows]:
            name, marks = self.ids[unknown[0]], self.marks[unknown[0]]
            label = label_names[int(np.argmin(np.isnan(marks)))]
            others = f", nor those of {counted(len(unknown) - 1, 'more row')}" * (len(unknown) > 1)
            raise InputError(
                f'{self.source} checks "{label}" of "{name}", but the data has no such sample'
                f"{others}. {names.describe_unknown(name)}"
            )
        # An audit writes a bare id only for the first file that has it.
        if self.given is None and (shared := names.describe_shared(self.ids)):
            warn_of_data(f"{self.source}: {shared}")
        return MatchedMarks.of(self.source, matches, self.marks)


def read_trusted(
    path: str, data: LabeledData, names: SampleNames, options: ReadOptions, read_data: DataReader
) -> TrustedRows | LabeledData:
    """Read the marks that a file has for `data`, or the whole file if it holds samples too.

    options: the keywords that `data` was read with, and its schema.
    """
    source = Location.of(path)
    if not path.startswith(DEMO_PREFIX) and source.is_dir() and "suspects.csv" in source.names():
        source = source / "suspects.csv"
    read_samples = partial(_read_samples, read_data, data, options)
    if path.startswith(DEMO_PREFIX) or not _may_be_table(source):
        return read_samples()
    ids, key = label_file.with_stems([*names.ids, *names.names]), _id_column_of(data)
    options = replace(options, label_file=source, path=str(source))
    try:
        if not source.is_dir() and (ragged := read_ragged_labels(source, ids)):
            return _as_rows(str(source), *ragged, data, options)
        own = ReadOptions(id=key, sheet=options.sheet)
        table = read_label_folder(source) if source.is_dir() else open_table(source, own, ids)
    except InputError:
        # An export of pictures, or a data file that needs the reader's keywords.
        if _try_reading(read_data):
            return read_samples()
        raise
    if columns := entry_columns(table, data.label_names):
        entries = read_entries(table, _find_ids(table, key, names, columns), *columns, data)
        return TrustedRows(table.source, *entries)
    has_features = bool(data.n_features) and _has_features(table, data)
    has_features |= "text" in data.origin.columns and bool(table.find(data.origin.columns["text"]))
    if has_features or (is_from_files(data) and _has_own_files(read_data, names)):
        return read_samples()
    try:
        return _read_label_table(table, _find_ids(table, key, names), data, options)
    except AmbiguityError as error:
        raise InputError(f"{error.problem} {_FORMS}") from None


def _may_be_table(source: Location) -> bool:
    name = uncompressed_name(source.name).lower()
    if source.is_dir() or not name.endswith(_TABLE_SUFFIXES):
        return source.is_dir()
    return not (name.endswith(".txt") and libsvm.looks_like_libsvm(source))


def _id_column_of(data: LabeledData) -> str | None:
    name = data.origin.columns.get("id") or data.origin.columns.get("path")
    return name if name is None or isinstance(name, str) else name[0]


def _find_ids(
    table: Table, key: str | None, names: SampleNames, taken: tuple[str, ...] = ()
) -> str:
    """Find the column of ids: the one with the data's own name for it, or else a usual one.

    Any other column must hold known ids, and be text or come first, as marks hold "1" too.
    """
    named = [table.find(name) for name in (key, "id") if name]
    if found := next(filter(None, [*named, *table.known_as("id")]), None):
        return found
    usual = table.find(*ID_NAMES)
    columns = [c for c in table.columns.values() if not c.is_nested and c.name not in taken]
    columns = [c for c in columns if c.is_text or c.name in (usual, table.names[0])]
    n_known = {
        column.name: sum(map(bool, names.find(column.distinct, table.source)))
        for column in columns
        if not column.is_marks or len(column.cells) == 1
    }
    best = max(n_known, key=n_known.__getitem__) if any(n_known.values()) else usual
    if not best:
        raise InputError(f'{table.source}: no column holds the ids of the data. Call theirs "id".')
    return best


def _has_features(table: Table, data: LabeledData) -> bool:
    """Tell whether a table holds bags or vectors like the data's, beside its labels."""
    columns = [c for c in table.columns.values() if find_label(c.name, data.label_names) is None]
    if native.is_native(table.cells.schema, ReadOptions()) or any(c.is_vectors for c in columns):
        return True
    names = data.feature_names or ()
    if 2 * sum(bool(table.find(n) or table.find(n.partition("=")[0])) for n in names) > len(names):
        return True
    n_numbers = sum(column.is_numeric for column in columns)
    if table.has_header:
        are_named = bool(names) and not any(column.name.endswith("[0]") for column in columns)
        return (
            not are_named and n_numbers >= data.n_features and any(c.is_fractional for c in columns)
        )
    return n_numbers >= data.n_features and len(columns) != len(data.label_names) + 1


def _try_reading(read_data: DataReader) -> LabeledData | None:
    try:
        with silenced():
            return read_data("unchecked")
    except InputError:
        return None


def _has_own_files(read_data: DataReader, names: SampleNames) -> bool:
    """Tell whether a list names files that are there, and is more than ids of the data."""
    if not (listed := _try_reading(read_data)) or not is_from_files(listed):
        return False
    is_known = [bool(rows) for rows in names.find(listed.ids, listed.origin.source)]
    if all(is_known) and (listed.origin.were_files_searched or "id" in listed.origin.columns):
        return False
    # A known id without its file is only an id, and an unknown one is named as that.
    return not kind_of(listed).is_file or all(
        Location.of(file).is_file() for file in kind_of(listed).files(listed.X)
    )


def _read_samples(read_data: DataReader, data: LabeledData, options: ReadOptions) -> LabeledData:
    trusted = read_data("unchecked")
    origin = trusted.origin
    labels = LabelMatrix(trusted.Y, [], origin.has_open_labels, unlisted=origin.unlisted)
    if trusted.Y is not None and not _may_have_empty_cells(labels, options):
        return trusted
    with silenced():
        filled = read_data("absent")
    if trusted.Y is not None:
        _check_empty_cells(trusted.Y, filled.Y, data, origin.source)
    return filled


def _read_label_table(
    table: Table, key: str, data: LabeledData, options: ReadOptions
) -> TrustedRows:
    """Read a table as `--labels` does, but with the data's labels to pick out its 0/1 columns."""
    annotator = options.annotator and table.find(options.annotator)
    columns = _mark_columns(table, key, data.label_names)
    named = columns or [name for name in options.label_columns or () if table.find(name)]
    options = replace(options, label_columns=named or None, annotator=annotator)
    unchecked = replace(options, blank="unchecked")
    if columns and not annotator:
        # Rows of one sample may then check different labels.
        table = table.take(counted_rows(table, options))
        labels = LabelMatrix(label_cells.read_marks(table, columns, unchecked), columns)
        return _as_rows(table.source, table.texts(key), labels, data, options)
    ids, labels, _ = label_file.read_keyed_labels(table, key, unchecked)
    if _may_have_empty_cells(labels, options):
        with silenced():
            filled = label_file.read_keyed_labels(table, key, replace(options, blank="absent"))[1]
        if not table.is_events:
            _check_empty_cells(labels.Y, filled.Y, data, table.source)
        labels = filled
    return _as_rows(table.source, ids, labels, data, options)


def _mark_columns(table: Table, key: str, label_names: list[str]) -> list[str]:
    """List the columns that are named as labels, with other 0/1 columns, which may be misspelt."""
    free = [c for name, c in table.columns.items() if name not in (key, table.find("id"))]
    known = [c for c in free if find_label(cell_key(c.name), label_names) is not None]
    others = [c for c in free if c.is_marks and not c.is_blank and not is_metadata(table, c)]
    return [c.name for c in free if c in known or c in others] if known else []


def _may_have_empty_cells(labels: LabelMatrix, options: ReadOptions) -> bool:
    """Tell whether the file lists names, and has rows that may mean a sample without labels."""
    lists_names = labels.is_open and labels.unlisted == 0
    return lists_names and options.blank != "unchecked" and bool(np.isnan(labels.Y).any())


def _check_empty_cells(unfilled: np.ndarray, Y: np.ndarray, data: LabeledData, source: str) -> None:
    """Refuse empty cells of names if they are so many that they probably mean not checked."""
    n_empty = int((np.isnan(unfilled).all(axis=1) & ~np.isnan(Y).all(axis=1)).sum())
    surplus = n_empty / len(Y) - (data.Y == 0).all(axis=1).mean()
    if surplus > _MAX_SURPLUS_OF_EMPTY and n_empty >= _MIN_EMPTY_REFUSED:
        raise InputError(
            f"{source}: {n_empty:,} of {counted(len(Y), 'sample')} have an empty cell of labels, "
            "which may mean none or not checked. Write [] for none, and ? for not checked."
        )
    if n_empty:
        warn_of_data(
            f"{source}: an empty cell of labels is trusted to mean none, for "
            f"{counted(n_empty, 'sample')}. Write ? for a sample that was not checked, or [] for "
            "one that has none."
        )


def _as_rows(
    source: str, ids: list[str], labels: LabelMatrix, data: LabeledData, options: ReadOptions
) -> TrustedRows:
    """Align a label file's marks with the data's labels, and keep the rows that check any."""
    words = set(map(spelling_key, options.no_label or ()))
    is_checked = ~np.isnan(labels.Y).all(axis=1)
    kept = [n for n, name in enumerate(labels.names) if spelling_key(name) not in words]
    names, Y = [labels.names[n] for n in kept], labels.Y[:, kept]
    names = [name if name in data.label_names else cell_key(name) for name in names]
    if labels.is_open and not names and labels.names:
        names, Y = data.label_names[:1], np.where(is_checked, 0, np.nan)[:, None]
    marks = align_marks(labels._replace(Y=Y, names=names), data, source)
    rows = np.flatnonzero(~np.isnan(marks).all(axis=1))
    return TrustedRows(source, [ids[row] for row in rows], marks[rows])
