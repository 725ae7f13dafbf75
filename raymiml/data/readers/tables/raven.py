"""Recognise Raven's selection tables, which have a row per call, with measures and a species."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raymiml.data.readers.tables.table import Table

_FILE_COLUMNS = ("Begin File", "Begin Path")
_BOOKKEEPING = re.compile(
    r"Selection|View|Channel|(Begin|End) (Time \(s\)|File|Path|Date.*|Clock Time|Hour)"
    r"|(File Offset|(Beg|End) File Samp|(Begin|End) Sample).*|Notes?|Comments?"
)
_SPECIES = re.compile(r"(?i)species|annotations?|labels?|tags?|class")


def is_table_name(name: str) -> bool:
    return re.search(r"(?i)\.selections?(\.table)?\.txt$", name) is not None


def is_selection_table(table: Table) -> bool:
    return {"Selection", "Begin Time (s)", "End Time (s)"} <= table.columns.keys()


def recognise(table: Table) -> Table:
    """Give a selection table's columns their roles, and keep one view of each selection.

    Any other table is returned as it is.
    """
    if not is_selection_table(table):
        return table
    known = dict.fromkeys(filter(_BOOKKEEPING.fullmatch, table.names), "carried") | {**table.known}
    others = [column for name, column in table.columns.items() if name not in known]
    if not table.known_as("id") and (name := table.find(*_FILE_COLUMNS)):
        known[name] = "id"
    texts = [column for column in others if column.is_text]
    named = [column for column in texts if _SPECIES.fullmatch(column.name)] or texts
    # Tables that were joined may each have had their own name for the column.
    n_filled = sum(np.array(c.distinct, dtype=object)[c.factorized[0]] != "" for c in named)
    if named and np.max(n_filled) <= 1:
        known |= {column.name: "labels" for column in named}
    known |= {column.name: "carried" for column in others if texts and column.is_marks}
    table = table.with_known(known, is_events=True)
    if "View" not in table.columns:
        return table
    # Raven writes a selection once for each view, and only a spectrogram's row has all measures.
    is_waveform = np.array([str(v).startswith("Waveform") for v in table.cells["View"].to_pylist()])
    if is_waveform.all() or not is_waveform.any():
        return table
    rows, place = np.flatnonzero(~is_waveform), table.place
    return replace(table, cells=table.cells.take(rows), place=lambda row: place(int(rows[row])))


def with_own_recording(table: Table, file_name: str) -> Table:
    """Give a selection table that names no recording the one that the file is called after."""
    if not is_selection_table(table) or table.known_as("id") or table.find("recording", "file"):
        return table
    name = re.sub(r"(?i)(\.Table\.\d+)?(\.selections?)?\.\w+$", "", file_name)
    cells = table.cells.append_column("recording", pa.repeat(name, table.cells.num_rows))
    return replace(table, cells=cells)
