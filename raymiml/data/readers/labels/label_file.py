"""Read labels from a second file or a folder, and match them to the samples by id."""

import io
import json
import logging
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raymiml.core import limits
from raymiml.core.errors import InputError, counted, quoted, warn_of_data
from raymiml.data.groups import bare_name
from raymiml.data.label_lists import LabelMatrix
from raymiml.data.readers.bag_rows import RowGrouping
from raymiml.data.readers.file_search import list_files
from raymiml.data.readers.labels.label_cells import name_columns
from raymiml.data.readers.labels.label_rows import counted_rows, read_labels
from raymiml.data.readers.options import (
    BLANK_READINGS,
    MARK_OF,
    TEXT_SUFFIXES,
    Reading,
    ReadOptions,
    ambiguity,
    has_suffix,
    require_names,
)
from raymiml.data.readers.split_columns import per_sample, read_split_columns, role_of
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.cells import MISSING, Column, is_number, names_of
from raymiml.data.readers.tables.delimited import CsvRow, iter_rows, parse_rows, sniff_delimiter
from raymiml.data.readers.tables.label_roles import (
    find_labels,
    is_metadata,
    with_confidence,
    with_vote_column,
)
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Samples, Table, refuse_duplicate_names
from raymiml.data.readers.tables.usual_names import ID_NAMES, LABEL_NAMES
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch
from raymiml.storage.tables import without_guards

log = logging.getLogger(__name__)

_MAX_CLASS_NUMBER = 10**6
FILE_COLUMN = "label file"


class FileLabels(NamedTuple):
    """A label file's labels, with a row for each of the data's `ids` and then for its own.

    extra_ids: those that only the label file has.
    columns: the roles of the columns of its `table`.
    """

    labels: LabelMatrix
    ids: list[str]
    extra_ids: list[str]
    columns: dict[str, Any]
    table: Table

    def with_columns(self, samples: Samples, group: str | None) -> Samples:
        """Add the people, sites and parts that this file gives, and the groups in that column."""
        roles = {f"label file's {role}": names for role, names in self.columns.items() if names}
        others, n_samples = [self.table[name] for name in self.columns["unused"]], len(samples.ids)
        found, rows = {}, np.empty(0, int)
        if others:
            sample_of = {name: number for number, name in enumerate(self.ids + self.extra_ids)}
            codes, texts = self.table[self.columns["id"]].factorized
            rows = np.array([sample_of.get(n, -1) for n in in_spelling_of(self.ids, texts)])[codes]
            found = read_split_columns(others, rows, n_samples)
        if group:
            name = {bare_name(c.name): c.name for c in others}.get(bare_name(group), group)
            require_names([name], names_of(others), self.table.source, "column")
            if not (groups := per_sample(self.table[name], rows, n_samples)).all():
                problem = f'"{group}" has to give exactly one group to each sample.'
                raise InputError(f"{self.table.source}: {problem}")
            samples, roles["group"] = replace(samples, groups=list(groups)), group
        columns, split = samples.origin.columns | roles, found | samples.origin.split_columns
        return samples.with_origin(columns=columns, split_columns=split)


def is_in_label_file(column: Column, options: ReadOptions) -> bool:
    """Tell whether most of a column's values stand in one column of the label file."""
    if not options.label_file:
        return False
    ids = column.distinct
    others = open_label_table(options, ids).columns.values()
    return any(2 * _n_among(ids, other.distinct) > len(ids) for other in others)


def read_label_file(options: ReadOptions, key: Any, ids: list[str], data_file: str) -> FileLabels:
    """Read the label file's rows in the order of `ids`.

    `key` is the id column of the file `data_file`, which has these `ids`.
    """
    source, table = options.label_file, open_label_table(options, ids, key)
    assert source
    annotator = options.annotator and table.require(options.annotator)
    key = find_id_column(table, key, partial(_n_among, ids), [annotator] if annotator else [])
    file_ids, labels, names = read_keyed_labels(table, key, options)
    row_of = {name: row for row, name in enumerate(in_spelling_of(ids, file_ids))}
    blank = options.blank or ("unchecked" if options.annotator else "absent")
    if lacking := [name for name in dict.fromkeys(ids) if name not in row_of]:
        what = "file" if source.is_dir() else "row"
        problem = f"{source}: there is no {what} for {quoted(lacking, 5)}, which {data_file} has."
        if len(lacking) == len(set(ids)):
            raise InputError(f"{problem} Its own ids are such as {quoted(file_ids, 3)}.")
        if not (options.blank or options.annotator):
            mend = "Add one, also for a sample without labels."
            raise ambiguity(f"{problem} {mend}", BLANK_READINGS, options)
        note = f"{problem} The labels of {counted(len(lacking), 'sample')} are {blank}."
        log.info("%s", note) if options.blank else warn_of_data(note)
    known = set(ids)
    extra_ids = [name for name in row_of if name not in known]
    labels = take_labels(labels, [row_of.get(name, -1) for name in ids + extra_ids], MARK_OF[blank])
    unused = names_of(table.apart_from(key, annotator, *names))
    columns = {"id": key, "annotator": annotator, "labels": names, "unused": unused}
    return FileLabels(labels, ids, extra_ids, columns, table)


def take_labels(labels: LabelMatrix, rows: list[int], mark: float) -> LabelMatrix:
    """Take these rows of the labels. Row -1 has no votes, and this mark throughout."""
    Y = np.pad(labels.Y, [(0, 1), (0, 0)], constant_values=mark)[rows]
    if labels.weights is None or not labels.votes:
        return labels._replace(Y=Y)
    weights = np.pad(labels.weights, [(0, 1), (0, 0)], constant_values=1)[rows]
    votes = [*labels.votes, None]
    return labels._replace(Y=Y, weights=weights, votes=[votes[row] for row in rows])


def open_label_table(options: ReadOptions, ids: Collection[str], key: str | None = None) -> Table:
    """Open the label file or folder as a table. The data's `ids` tell a first row from a header."""
    assert options.label_file
    if options.label_file.is_dir():
        return read_label_folder(options.label_file)
    ids = {*ids, *map(_without_ending, ids)}
    is_text = has_suffix(options.label_file.name, TEXT_SUFFIXES)
    if is_text and (ragged := _read_ragged_labels(options.label_file, ids)):
        return ragged
    is_data = options.path in (options.label_file.shown, str(options.label_file))
    own = ReadOptions(
        id=key,
        labels=None if options.is_trusted else options.label_columns,
        header=options.header if is_data else None,
        sheet=options.sheet,
        path=options.path,
    )
    return open_table(options.label_file, own, ids)


def find_id_column(
    table: Table, key: str, n_known: Callable[[list[str]], int], taken: Collection[str]
) -> str:
    """Find the column of ids: the one called as the data's `key`, or the one with most of them.

    n_known: counts the cells that are ids of the data.
    """
    named = [table.find(key) if table.has_header else None, *table.known_as("id")]
    if found := next(filter(None, named), None):
        return found
    columns = [column for column in table.apart_from(*taken) if not column.is_nested]
    counts = {c.name: n_known(c.distinct) for c in columns if not c.is_marks or len(c.cells) == 1}
    most = max(counts.values(), default=0)
    best, usual = [name for name in counts if counts[name] == most], table.find(*ID_NAMES)
    if usual in best:
        return str(usual)
    if not best or (len(best) > 1 and most not in (1, 2)):
        found = f"the ids could be in any of {quoted(best)}" if most else "no column holds the ids"
        raise InputError(f'{table.source}: {found}. Call their column "{key}".')
    return best[0]


def read_keyed_labels(
    table: Table, key: str, options: ReadOptions
) -> tuple[list[str], LabelMatrix, list[str]]:
    """Read the distinct ids in the column `key`, their labels, and the columns that gave those."""
    annotator = options.annotator and table.require(options.annotator)
    table = table if annotator else table.take(counted_rows(table, options))
    table, options = with_confidence(table, options, "label_columns")
    taken = key, annotator, table.find("id"), options.group and table.find(options.group)
    given = [name for name in table.matching(options.label_columns or ()) if name != annotator]
    names = given or _find_label_columns(table, table.apart_from(*taken), key, options)
    grouping = RowGrouping.of(*table.factorize_nonempty(key))
    names = with_vote_column(table, names) if annotator else names
    return grouping.ids, read_labels(table, names, grouping, options, key, joins=True), names


def _find_label_columns(
    table: Table, free: list[Column], key: str, options: ReadOptions
) -> list[str]:
    """Find the labels as in a list of pictures, or else as the only column there is.

    Among 0/1 columns, one of other numbers is a label too, and is refused when it is read.
    """
    plain = [column for column in free if not (is_metadata(table, column) or role_of(column))]
    plain = plain or [column for column in free if not is_metadata(table, column)]
    names = find_labels(table, options, free, key, has_samples=True)
    if names and not name_columns(table, names):
        found = set(names)
        return [c.name for c in free if c.name in found or (c.is_numeric and c in plain)]
    if names or len(plain) == 1:
        return names or [plain[0].name]
    likely = [column for column in free if not column.is_fractional]
    likely.sort(key=lambda column: (not column.is_text, column not in plain))
    readings = [Reading(f'the names in "{c.name}"', {"label_columns": [c.name]}) for c in likely]
    others = quoted(column.name for column in free) or "none"
    problem = f'the labels are not evident among the columns beside the ids in "{key}": {others}.'
    raise ambiguity(f"{table.source}: {problem}", readings, options)


def _n_among(ids: Sequence[str], names: list[str]) -> int:
    return len(set(in_spelling_of(ids, names)).intersection(ids))


def in_spelling_of(ids: Sequence[str], names: list[str]) -> list[str]:
    """Respell names as the `ids`, if only folders or a file's ending keep all of them apart."""
    known = set(ids)
    # A cell loses the spaces around it, and a file's name keeps them.
    if padded := {bare: name for name in known if (bare := name.strip()) not in known}:
        names = [padded.get(name, name) for name in names]
    if not known.isdisjoint(names):
        return names
    for shorten in (_without_ending, lambda name: posixpath.basename(_without_ending(name))):
        by_stem = {shorten(name): name for name in known}
        respelled = [by_stem.get(shorten(name), name) for name in names]
        is_one_to_one = len(by_stem) == len(known) and len(set(respelled)) == len(set(names))
        if is_one_to_one and not known.isdisjoint(respelled):
            return respelled
    return names


def _without_ending(name: str) -> str:
    stem, ending = posixpath.splitext(name.replace("\\", "/"))
    return stem if ending[1:2].isalpha() and len(ending) <= 5 else stem + ending


def _read_ragged_labels(source: Location, ids: Collection[str]) -> Table | None:
    """Read rows that list any number of names or class numbers, or give None for a plain table."""
    rows, empty_cell = _ragged_rows(source, ids)
    if not rows:
        return None
    lists: dict[str, list[str]] = {}
    for row in rows:
        lists.setdefault(row.cells[0], []).extend(filter(None, row.cells[1:]))
    listed = {cell for own in lists.values() for cell in own if cell.lower() not in MISSING}
    names, classes = {cell: cell for cell in listed}, {}
    if listed and all(re.fullmatch("[0-9]{1,18}", cell) for cell in listed):
        numbers = set(map(int, listed))
        if max(numbers) == 1 and any(len(row.cells) > 3 for row in rows):
            raise InputError(
                f"{source}: the labels are lists of 0 and 1, which have no names. Give each label "
                "a column of its own, or list the names of those that are present."
            )
        limits.require_within(max(numbers), _MAX_CLASS_NUMBER, "for a class's number", source)
        classes = _class_names(source, first := min(1, *numbers))
        classes = classes or {n: f"label{n}" for n in range(first, max(numbers) + 1)}
        if unknown := numbers - classes.keys():
            raise InputError(f"{source}: class {min(unknown)} is not in the file of class names.")
        names = {cell: classes[int(cell)] for cell in listed}

    def as_cell(own: list[str]) -> str:
        named = [names[cell] for cell in own if cell in names]
        return json.dumps(named) if named else "?" if own else empty_cell

    cells = pa.table({"id": list(lists), "labels": list(map(as_cell, lists.values()))})
    table = Table.of(cells, str(source), source.parent)
    return table.with_known({"id": "id", "labels": "labels"}, label_names=[*classes.values()])


def _ragged_rows(source: Location, ids: Collection[str]) -> tuple[list[CsvRow], str]:
    """Read the rows below a header such as `bag_id, [labels]`, or rows that differ in length.

    Also gives the cell for a row without labels. Below that header, it is an empty list.
    """
    delimiter, _, first = sniff_delimiter(source)
    names = [cell for cell in first[0].cells if cell]
    if len(names) == 2 and names[1].strip("[]").lower() in LABEL_NAMES:
        rows = list(iter_rows(source, delimiter))[1:]
        if names[1].startswith("["):
            return rows, "[]"
        return rows if any(any(row.cells[2:]) for row in rows) else [], ""
    cells = [cell for row in first for cell in row.cells[1:] if cell]
    is_one_kind = all(map(str.isdecimal, cells)) or not any(map(is_number, cells))
    differ = len({len(row.cells) for row in first}) > 1 and not set(cells) <= {"0", "1"}
    is_ragged = names[0] in ids and differ and is_one_kind
    return list(iter_rows(source, delimiter)) if is_ragged else [], ""


def _class_names(source: Location, first: int) -> dict[int, str]:
    """Read the names of class numbers from the one `*class_names.txt` beside the file.

    Of `CODE - Long name`, the code is taken.
    """
    found = [name for name in source.parent.names() if name.lower().endswith("class_names.txt")]
    found = [name for name in found if source.name.startswith(name[: -len("class_names.txt")])]
    if len(found) != 1:
        return {}
    log.info("%s: the classes' names are taken from %s.", source, found[0])
    names = {}
    lines = filter(None, map(str.strip, read_text(source.parent / found[0]).splitlines()))
    for number, line in enumerate(lines, start=first):
        numbered = re.fullmatch(r"([0-9]{1,9})[\s,;:]+(.+)", line)
        names[int(numbered[1]) if numbered else number] = numbered[2] if numbered else line
    codes = {number: name.partition(" - ")[0] for number, name in names.items()}
    return codes if len(set(codes.values())) == len(codes) else names


def read_label_folder(folder: Location, names: list[str] | None = None) -> Table:
    """Join a label file per sample: Raven tables, Audacity tracks, other tables, or just names.

    A file's name is the id, and one without rows gets a blank one. Without `names`, all are read.
    """
    if names is None:
        names = [name for name in list_files(folder) if name.lower().endswith(TEXT_SUFFIXES)]
        names = raven.label_files(names) or names
    if not names:
        raise InputError(f"{folder}: this folder holds no .txt, .csv or .tsv file of labels.")
    files = dict(zip(names, map(_read_rows, prefetch(folder / n for n in names)), strict=True))
    all_rows = [row.cells for rows in files.values() for row in rows]
    # Whole numbers alone are classes, unless each row has a start, an end and a class.
    are_classes = all(all(map(str.isdecimal, cells)) for cells in all_rows)
    are_classes = are_classes and set(map(len, all_rows)) != {3}
    has_numbers = not are_classes and any(any(map(is_number, cells)) for cells in all_rows)
    records, places, has_header = [], [], False
    for name, rows in files.items():
        keys: list[str] = []
        if rows and _is_header(rows[0].cells, has_numbers):
            keys, rows, has_header = raven.respelled(rows[0].cells), rows[1:], True
            refuse_duplicate_names(keys, folder / name)
        elif not has_numbers:
            rows = [row._replace(cells=[cell]) for row in rows for cell in row.cells]
        sample = raven.sample_of_file(name)
        for row in rows or [CsvRow(1, 0, [])]:
            if keys and any(row.cells[len(keys) :]):
                raise InputError(f"{folder / name}, line {row.line}: it is longer than the header.")
            own_keys = keys or (f"column{n}" for n in range(1, len(row.cells) + 1))
            records.append({FILE_COLUMN: sample, **dict(zip(own_keys, row.cells, strict=False))})
            places.append(f"{folder / name}, line {row.line}")
    keys = list(filter(None, dict.fromkeys(key for record in records for key in record)))
    keys += ["labels"] * (len(keys) == 1)
    cells = pa.table({key: [record.get(key, "") for record in records] for key in keys})
    table = Table(str(folder), folder, without_guards(cells), places.__getitem__)
    table = table.with_known({FILE_COLUMN: "id"}, is_events=True, has_header=has_header)
    others = table.apart_from(FILE_COLUMN)
    texts = [column for column in others if column.is_text]
    # A start, an end and a label, which may be a class's number.
    texts = texts or (others[-1:] if len(others) in (1, 3) and not has_header else [])
    has_marks = has_header and sum(column.is_marks for column in others) > 1
    if len(texts) == 1 and not (has_marks or raven.is_selection_table(table)):
        table = table.with_known({texts[0].name: "labels"})
    return raven.recognise(table)


def _read_rows(file: Location) -> list[CsvRow]:
    """Split a file at tabs, semicolons or commas, or at spaces after a number.

    Audacity writes a spectral selection's frequencies on a further row, after a backslash.
    """
    text = read_text(file)
    top = "".join(islice(filter(str.strip, text.splitlines()), 1))
    delimiter = next((d for d in "\t;," if d in top), " " if re.match(r"[\d.]+ ", top) else ",")
    rows = parse_rows(io.StringIO(text, newline=""), delimiter, file)
    return [row for row in rows if row.cells[0] != "\\"]


def _is_header(cells: list[str], has_numbers: bool) -> bool:
    """Tell a header by its lack of numbers, if other rows have them, or else by a usual name."""
    if has_numbers:
        return not any(map(is_number, cells))
    return any(cell.lower() in LABEL_NAMES for cell in cells)
