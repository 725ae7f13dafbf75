"""Read a trusted file, and find the samples that it names.

It has a row per entry, or is a label file, or a data file with samples of its own.
"""

import logging
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from raymiml.core.credentials import without_credentials
from raymiml.core.errors import InputError, counted, quoted
from raymiml.data.copies import are_identical, rows_by_key
from raymiml.data.dataset import LabeledData, is_from_files, kind_of
from raymiml.data.groups import SPLIT_NAMES
from raymiml.data.label_lists import LabelMatrix, NameLists
from raymiml.data.readers import hugging_face, libsvm, native
from raymiml.data.readers.bag_rows import RowGrouping
from raymiml.data.readers.digits import DEMO_PREFIX
from raymiml.data.readers.in_memory import held
from raymiml.data.readers.labels import label_file
from raymiml.data.readers.labels.label_cells import parse_entries
from raymiml.data.readers.labels.label_file import in_spelling_of
from raymiml.data.readers.labels.label_rows import (
    counted_rows,
    from_entries,
    read_labels,
    true_labels,
)
from raymiml.data.readers.options import (
    TABLE_SUFFIXES,
    AmbiguityError,
    ReadOptions,
    has_suffix,
    running_command,
    silenced,
)
from raymiml.data.readers.tables.cells import parse_mark
from raymiml.data.readers.tables.delimited import PADDING
from raymiml.data.readers.tables.label_roles import is_metadata
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.usual_names import ID_NAMES
from raymiml.data.trusted import MatchedMarks, align_marks, find_label, unknown_label
from raymiml.storage.location import Location
from raymiml.storage.tables import without_guard

log = logging.getLogger(__name__)

_MAX_SUGGESTED_FROM = 20_000

_FORMS = "Give the columns id, label and checked; or the ids with a 0/1 column per label."
_MEND = 'Write 1 under "checked" where the label is truly present, and 0 where it is absent.'


def cell_key(text: str) -> str:
    """Give what is left of a text after it was written to a table, and read again."""
    text = without_credentials(without_guard(text))
    return unicodedata.normalize("NFC", text.strip(PADDING).strip())


class SampleNames:
    """Names each sample of several files, and finds the samples that a name stands for.

    The files' rows are counted one file after the other. As in split.parquet, a bare id belongs to
    the first file that has it, and `test:7` to the test file. `7#2` is a file's second sample
    with the id 7, if those differ.

    names: a name per row, which `find` leads back to that row.
    """

    def __init__(self, files: Mapping[str, LabeledData]) -> None:
        self.names: list[str] = []
        self._rows: dict[str, dict[str, list[int]]] = {}
        self._repeated: dict[str, dict[str, int]] = {}
        for part, data in files.items():
            own, start = list(data.ids), len(self.names)
            by_key = rows_by_key(map(cell_key, own))
            repeated = {str(k): len(r) for k, r in by_key.items() if not are_identical(data, r)}
            for key in repeated:
                mark = "#"
                while any(f"{key}{mark}{n + 1}" in by_key for n in range(repeated[key])):
                    mark += "#"
                for number, row in enumerate(by_key[key], start=1):
                    own[row] = f"{key}{mark}{number}"
            rows = {str(k): r for k, r in rows_by_key(map(cell_key, own)).items()}
            is_reused = any(self._parts_with(key) for key in [*rows, *repeated])
            self.names += [f"{part}:{name}" for name in own] if is_reused else own
            self._rows[part] = {key: [start + row for row in found] for key, found in rows.items()}
            self._repeated[part] = repeated

    @property
    def ids(self) -> list[str]:
        """The bare names of all files."""
        return [key for part in self._rows for key in [*self._rows[part], *self._repeated[part]]]

    def find(self, names: Sequence[str], source: str) -> list[list[int]]:
        """List the rows that each name stands for. An unknown name gets none."""
        keys = [self._with_folder(cell_key(name)) for name in names]
        if not any(self._locate(key) for key in keys):
            keys = in_spelling_of(self.ids, keys)
        matches = []
        for located in map(self._locate, keys):
            part, key = located or ("", "")
            if located and key not in self._rows[part]:
                raise InputError(
                    f"{source}: {self._repeated[part][key]:,} different samples have the id "
                    f'"{key}". Write "{key}#1" for the first of them, and so on.'
                )
            matches.append(self._rows[part][key] if located else [])
        return matches

    def refuse_shared(self, names: Sequence[str], source: str) -> None:
        """Raise if several files have one of these bare ids."""
        shared = {key: p for key in map(cell_key, names) if len(p := self._parts_with(key)) > 1}
        for key, (first, second, *_) in shared.items():
            raise InputError(
                f"{source}: the {first} and {second} files both have the ids {quoted(shared, 3)}. "
                f'Write "{first}:{key}" or "{second}:{key}" to say which.'
            )

    def describe_unknown(self, name: str) -> str:
        """Say what may have become of a name that is unknown."""
        key, ids = cell_key(name), self.ids
        number = _as_number(key)
        if alike := [known for known in ids if number is not None and _as_number(known) == number]:
            return (
                f'It has "{alike[0]}", and a spreadsheet rewrites such an id as a number, without '
                "its leading zeros. Import the column of ids as text, or correct them."
            )
        if near := get_close_matches(key, ids[:_MAX_SUGGESTED_FROM], n=1, cutoff=0.8):
            return f'Did you mean "{near[0]}"? Correct the id, or remove the row.'
        return f"Its ids are such as {quoted(ids[:3])}. Correct the id, or remove the row."

    def _with_folder(self, key: str) -> str:
        """Complete an id in which a report has written "..." for the folder that all share."""
        if not key.startswith((".../", "...\\")):
            return key
        return min((name for name in self.ids if name.endswith(key[3:])), key=len, default=key)

    def _parts_with(self, key: str) -> list[str]:
        return [p for p in self._rows if key in self._rows[p] or key in self._repeated[p]]

    def _locate(self, key: str) -> tuple[str, str] | None:
        """Find a name's file and its bare id. A part without a file is split from the first."""
        if parts := self._parts_with(key):
            return parts[0], key
        part, _, rest = key.partition(":")
        part = "train" if part in SPLIT_NAMES and part not in self._rows else part
        return (part, cell_key(rest)) if part in self._parts_with(cell_key(rest)) else None


def _as_number(text: str) -> Decimal | None:
    with suppress(InvalidOperation):
        return number if (number := Decimal(text)).is_finite() else None
    return None


class TrustedRows(NamedTuple):
    """The marks of a trusted file without samples, by id and in the order of the data's labels.

    given: the marks that the reviewer saw, if the file says.
    is_from_audit: an audit wrote the ids, so a bare one means the first file that has it.
    """

    source: str
    ids: list[str]
    marks: np.ndarray
    given: np.ndarray | None = None
    is_from_audit: bool = False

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
        return MatchedMarks.of(self.source, matches, self.marks)


def read_trusted(
    path: str,
    data: LabeledData,
    names: SampleNames,
    options: ReadOptions,
    read_data: Callable[[], LabeledData],
) -> TrustedRows | LabeledData | Table:
    """Read the marks that a file has for `data`, or the whole file if it holds samples too.

    A table of checked detections, which says where its samples are, is returned as it is.

    options: the keywords that `data` was read with, and its schema.
    read_data: reads the file as a data set.
    """
    source, cells = Location.of(path), held(path)
    is_data = path.startswith(DEMO_PREFIX) or isinstance(cells, LabeledData)
    if is_data or (cells is None and not _may_be_table(source)):
        return read_data()
    key = data.origin.columns.get("id") or data.origin.columns.get("path")
    key = key[0] if isinstance(key, list) else key
    # `inspect` cannot read this file alone, so a program is told the keywords instead.
    options = replace(options, label_file=source, path=running_command({}) and str(source))
    try:
        if cells is None:
            table = label_file.open_label_table(options, [*names.ids, *names.names], key)
        else:
            cells = hugging_face.with_class_names(hugging_face.as_table(cells), path, options)
            table = Table.of(cells, path, Location.of("."))
    except InputError:
        # An export of pictures, or a data file that needs the reader's keywords.
        if _try_reading(read_data):
            return read_data()
        raise
    if _names_detections(table):
        return table
    entry = entry_columns(table, data.label_names)
    if not entry and (_has_samples(table, data) or _has_own_files(read_data, data, names)):
        return read_data()

    def n_known(cells: list[str]) -> int:
        return sum(map(bool, names.find(cells, table.source)))

    # Class numbers and scores may match numbered samples too.
    numbers = [n for n in table.names[1:] if table[n].is_numeric and n != table.find(*ID_NAMES)]
    key = (key and table.find(key)) or "id"
    key = label_file.find_id_column(table, key, n_known, [*(entry or ()), *numbers])
    if entry:
        return _read_entries(table, key, *entry, data, options)
    try:
        ids, labels = _read_label_table(table, key, data.label_names, options)
    except AmbiguityError as error:
        # That option would be taken for the data's columns too.
        if error.readings and "label_columns" not in error.readings[0].keywords:
            raise
        raise InputError(f"{error.problem} {_FORMS}") from None
    kept = true_labels(labels.names, table.source, options)
    own = _as_labels([labels.names[n] for n in kept], data.label_names, table.source)
    marks = align_marks(labels._replace(Y=labels.Y[:, kept], names=own), data, table.source)
    rows = np.flatnonzero(~np.isnan(marks).all(axis=1))
    return TrustedRows(table.source, [ids[row] for row in rows], marks[rows])


def _may_be_table(source: Location) -> bool:
    if source.is_dir() or not has_suffix(source.name, TABLE_SUFFIXES):
        return source.is_dir()
    return not (has_suffix(source.name, ".txt") and libsvm.looks_like_libsvm(source))


def _names_detections(table: Table) -> bool:
    """Tell a table of `suggest` or of `predict --events` that has the column "checked"."""
    has_times = table.find("start", "Begin Time (s)") and table.find("end", "End Time (s)")
    has_path = table.find("id") and table.find("path") and table.find("score")
    return bool(table.find("checked") and (has_times or has_path) and not table.find("given"))


def _has_samples(table: Table, data: LabeledData) -> bool:
    """Tell whether a table holds samples like the data's, beside its labels."""
    if kind_of(data).is_file:
        return bool(hugging_face.embedded_columns(table.cells))
    if not data.n_features:
        return "text" in data.origin.columns and bool(table.find(data.origin.columns["text"]))
    columns = [c for c in table.columns.values() if find_label(c.name, data.label_names) is None]
    if native.is_native(table.cells.schema, ReadOptions()) or any(c.is_vectors for c in columns):
        return True
    names = data.feature_names or ()
    if 2 * sum(bool(table.find(n) or table.find(n.partition("=")[0])) for n in names) > len(names):
        return True
    has_enough = sum(column.is_numeric for column in columns) >= data.n_features
    if table.has_header:
        are_named = bool(names) and not any(column.name.endswith("[0]") for column in columns)
        return has_enough and not are_named and any(column.is_fractional for column in columns)
    return has_enough and len(columns) != len(data.label_names) + 1


def _try_reading(read_data: Callable[[], LabeledData]) -> LabeledData | None:
    try:
        with silenced():
            return read_data()
    except InputError:
        return None


def _has_own_files(
    read_data: Callable[[], LabeledData], data: LabeledData, names: SampleNames
) -> bool:
    """Tell whether a list names files that are there, and is more than ids of the data."""
    if not (is_from_files(data) and (listed := _try_reading(read_data)) and is_from_files(listed)):
        return False
    is_known = [bool(rows) for rows in names.find(listed.ids, listed.origin.source)]
    if all(is_known) and (listed.origin.were_files_searched or "id" in listed.origin.columns):
        return False
    # A known id without its file is only an id, and an unknown one is named as that.
    files = kind_of(listed).files(listed.X) if kind_of(listed).is_file else ()
    return all(Location.of(file).is_file() for file in files)


def entry_columns(table: Table, label_names: list[str]) -> tuple[str, str] | None:
    """Find the columns with each entry's label and its mark, if the table has a row per entry."""
    label, checked = table.find("label", "tag", "class", "species"), table.find("checked")
    if not label or (table[label].is_marks and label in label_names):
        if checked and checked not in label_names:
            raise InputError(
                f'{table.source}: there is a column "{checked}", but no column "label" that names '
                f'one label per row. Add that, or remove "{checked}" and the rows not checked.'
            )
        return None
    if checked:
        return label, checked
    if table.find("given") and table.find("suggested"):
        raise InputError(f'{table.source}: there is no column "checked". Add it. {_MEND}')
    last = table.names[-1]
    is_mark = last != label and table[last].is_mostly_marks and last not in label_names
    return (label, last) if len(table.names) == 3 and is_mark else None


def checked_rows(table: Table, checked: str) -> tuple[Table, np.ndarray]:
    """Keep the rows in which this column is filled in, and give their marks."""
    for text in table[checked].distinct:
        # A cross may tick the row off, and -1 may mean unsure.
        if parse_mark(text) in (None, -1) or text.lower() == "x":
            raise InputError(
                f'{table.place_of(checked, text)}: "{checked}" is "{text[:40]}". Write 1 if the '
                "label is truly present and 0 if it is absent, or leave the cell empty."
            )
    values = table[checked].map(parse_mark)
    if not len(rows := np.flatnonzero(~np.isnan(values))):
        raise InputError(f"{table.source}: nothing is checked. {_MEND}")
    note = '%s: under "%s", 1 means that the label is truly present (%d), and 0 absent (%d).'
    log.info(note, table.source, checked, (values == 1).sum(), (values == 0).sum())
    return table.take(rows), values[rows]


def label_columns(table: Table, label: str, label_names: list[str]) -> tuple[np.ndarray, list[int]]:
    """Factorize a column of labels' names, and give each name's place among `label_names`."""
    (codes, texts), columns = table.factorize_nonempty(label), []
    for text, name in zip(texts, _as_labels(texts, label_names, table.source), strict=True):
        if (column := find_label(name, label_names)) is None:
            raise InputError(f"{table.place_of(label, text)}: {unknown_label(name, label_names)}")
        columns.append(column)
    return codes, columns


def _read_entries(
    table: Table, key: str, label: str, checked: str, data: LabeledData, options: ReadOptions
) -> TrustedRows:
    """Read the rows that are filled in, and the marks in the column "given" if there is one."""
    table, _ = checked_rows(table, checked)
    grouping = RowGrouping.of(*table.factorize_nonempty(key))
    columns = label_columns(table, label, data.label_names)[1]
    lists: NameLists = [[data.label_names[column]] for column in columns]

    def read(column: str) -> np.ndarray:
        with silenced():
            entries = parse_entries(table, label, column, options)._replace(lists=lists)
        return align_marks(from_entries(entries, table, grouping, options), data, table.source)

    seen = table.find("given")
    given = read(seen) if seen and table[seen].is_mostly_marks else None
    is_from_audit = bool(seen or table.find("suggested"))
    return TrustedRows(table.source, grouping.ids, read(checked), given, is_from_audit)


def _read_label_table(
    table: Table, key: str, label_names: list[str], options: ReadOptions
) -> tuple[list[str], LabelMatrix]:
    """Read a table as `--labels` does, but with the data's labels to pick out its 0/1 columns."""
    annotator = options.annotator and table.find(options.annotator)
    free = table.apart_from(key, table.find("id"))
    known = [c for c in free if find_label(cell_key(c.name), label_names) is not None]
    # Other 0/1 columns may be labels that are misspelt.
    others = [c for c in free if c.is_marks and not c.is_blank and not is_metadata(table, c)]
    marks = [c.name for c in free if c in known or c in others] if known else []
    named = marks or [name for name in options.label_columns or () if table.find(name)]
    options = replace(options, label_columns=named or None, annotator=annotator)
    if annotator or not marks:
        return label_file.read_keyed_labels(table, key, options)[:2]
    # The rows of one sample stay apart, as they may check different labels.
    table = table.take(counted_rows(table, options))
    rows = RowGrouping.of(np.arange(table.cells.num_rows), table.texts(key))
    return rows.ids, read_labels(table, marks, rows, options, key=None, joins=False)


def _as_labels(cells: list[str], label_names: list[str], source: str) -> list[str]:
    """Give the label that each cell stands for, which writing it to a table may have changed."""
    places = rows_by_key(map(cell_key, label_names))
    found = [[label_names[n] for n in places.get(cell_key(cell), ())] for cell in cells]
    if alike := next((names for names in found if len(names) > 1), None):
        raise InputError(f"{source}: a label could be any of {quoted(alike)}. Rename one of them.")
    return [names[0] if names else cell_key(cell) for names, cell in zip(found, cells, strict=True)]
