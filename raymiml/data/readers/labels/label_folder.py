"""Read a folder with a label file per sample as one table, with the file's name as its id."""

import re
from itertools import islice

import pyarrow as pa

from raymiml.core.errors import InputError
from raymiml.data.readers.file_kinds import list_files
from raymiml.data.readers.options import TEXT_SUFFIXES
from raymiml.data.readers.tables import raven
from raymiml.data.readers.tables.cells import is_number
from raymiml.data.readers.tables.rows import CsvRow, split_rows
from raymiml.data.readers.tables.table import Table, refuse_duplicate_names
from raymiml.data.readers.tables.usual_names import LABEL_NAMES
from raymiml.storage.documents import read_text
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch
from raymiml.storage.tables import without_guards

FILE_COLUMN = "label file"


def read_label_folder(folder: Location, names: list[str] | None = None) -> Table:
    """Join the files' rows: Raven tables, Audacity tracks, other tables, or plain lists of names.

    A file without rows gets a blank one. Without `names`, all of the folder's are read.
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
    table = Table(
        str(folder), folder, without_guards(cells), places.__getitem__, has_header=has_header
    )
    table = table.with_known({FILE_COLUMN: "id"}, is_events=True)
    others = [table[name] for name in keys[1:]]
    texts = [column for column in others if column.is_text]
    # A start, an end and a label, which may be a class's number.
    texts = texts or (others[-1:] if len(others) in (1, 3) and not has_header else [])
    if (
        len(texts) == 1
        and not raven.is_selection_table(table)
        and (not has_header or sum(column.is_marks for column in others) < 2)
    ):
        table = table.with_known({texts[0].name: "labels"})
    return raven.recognise(table)


def _read_rows(file: Location) -> list[CsvRow]:
    """Split a file at tabs, semicolons or commas, or at spaces after a number.

    Audacity writes a spectral selection's frequencies on a further row, after a backslash.
    """
    text = read_text(file)
    top = "".join(islice(filter(str.strip, text.splitlines()), 1))
    delimiter = next((d for d in "\t;," if d in top), " " if re.match(r"[\d.]+ ", top) else ",")
    return [row for row in split_rows(text, delimiter, file) if row.cells[0] != "\\"]


def _is_header(cells: list[str], has_numbers: bool) -> bool:
    """Tell a header by its lack of numbers, if other rows have them, or else by a usual name."""
    return (
        not any(map(is_number, cells))
        if has_numbers
        else any(cell.lower() in LABEL_NAMES for cell in cells)
    )
