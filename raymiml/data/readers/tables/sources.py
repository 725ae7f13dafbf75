"""Open a file of any tabular format as a `Table`, with the roles that its export gives it."""

from collections.abc import Collection

from raymiml.core.errors import InputError
from raymiml.data.readers.hugging_face import with_class_names
from raymiml.data.readers.options import (
    JSON_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ReadOptions,
)
from raymiml.data.readers.tables import label_studio, raven
from raymiml.data.readers.tables.delimited import read_text_table
from raymiml.data.readers.tables.records import load_json, records_table
from raymiml.data.readers.tables.table import Table
from raymiml.data.readers.tables.workbook import read_workbook
from raymiml.storage.documents import uncompressed_name
from raymiml.storage.location import Location
from raymiml.storage.parquet import parquet_table


def open_table(source: Location, options: ReadOptions, ids: Collection[str] = ()) -> Table:
    """Read Parquet, JSON, a workbook, or else delimited text. `ids` may stand in its first row."""
    name = uncompressed_name(source.name).lower()
    if name.endswith(".parquet"):
        cells = with_class_names(parquet_table(source), source, options)
        table = Table.of(cells, str(source), source.parent)
    elif name.endswith(JSON_SUFFIXES):
        table = records_table(load_json(source), source)
    elif name.endswith(WORKBOOK_SUFFIXES):
        table = read_workbook(source, options, ids)
    elif name.endswith((".xml", ".arff", ".mat", ".yaml", ".yml")):
        raise InputError(
            f"{source}: the labels of a table come in a table, or in a folder of them."
        )
    else:
        table = read_text_table(source, options, ids)
    return recognise_export(table, source)


def recognise_export(table: Table, source: Location) -> Table:
    return raven.with_own_recording(raven.recognise(label_studio.recognise(table)), source.name)
