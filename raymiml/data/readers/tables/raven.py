"""Recognise selection tables, which have a row per call: Raven's own, and BirdNET's results."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymiml.data.readers.tables.table import Table, refuse_duplicate_names

# What follows a recording's name in the names of its label files, or is the name of one for all
# recordings. BirdNET writes its results in several forms at once, so only the first form that a
# folder has is read. What people have marked comes before them.
_MARKED = r"(\.Table\.\d+)?\.selections?\.txt|(?<!\.BirdNET)\.selections?\.table\.txt"
_RAVEN_FORMS = (_MARKED, r"\.BirdNET\.selection\.table\.txt", r"BirdNET_SelectionTable\.txt")
_FORMS = (
    rf"{_MARKED}|\.audacity\.txt",
    *_RAVEN_FORMS[1:],
    r"\.BirdNET\.results\.csv",
    r"BirdNET_CombinedTable\.csv",
)
_ENDING = re.compile(
    r"(?i)(\.Table\.\d+|\.BirdNET)?(\.selections?(\.table)?|\.audacity|(?<=BirdNET)\.results)?\.\w+$"
)
_FILE_COLUMNS = ("Begin File", "Begin Path")
_TIMES = ("Begin Time (s)", "End Time (s)")
_NAMES = ("Selection", "View", *_TIMES, *_FILE_COLUMNS, "End File", "End Path", "File Offset (s)")
_BOOKKEEPING = re.compile(
    r"(?i)Selection|View|Channel|(Begin|End) (Time \(s\)|File|Path|Date.*|Clock Time|Hour)"
    r"|(File Offset|(Beg|End) File Samp|(Begin|End) Sample).*|Notes?|Comments?"
)
_SPECIES = re.compile(r"(?i)species|annotations?|labels?|tags?|class")
COMMON_NAME = "Common Name"


def is_table_name(name: str) -> bool:
    return any(re.search(rf"(?i)({form})$", name) for form in _RAVEN_FORMS)


def label_files(names: Sequence[str], marked: Iterable[str] = ()) -> list[str]:
    """List the files of the first form among these names. The `marked` ones are of the first."""
    own = set(marked)
    for form in _FORMS:
        pattern = re.compile(rf"(?i)({form})$")
        if found := [name for name in names if pattern.search(name) or name in own]:
            return found
    return []


def sample_of_file(name: str) -> str:
    """Give the name of the sample that a label file is called after."""
    return _ENDING.sub("", name)


def respelled(header: Sequence[str]) -> list[str]:
    """Spell Raven's columns as Raven does, whatever their case, width, spaces and brackets."""

    def key(name: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())

    usual = {key(name): name for name in _NAMES}
    names = [usual.get(key(name), name) for name in header]
    return names if set(_TIMES) <= set(names) else list(header)


def is_birdnet_results(table: Table) -> bool:
    """Tell BirdNET's results, as a selection table or as CSV."""
    has_times = table.find("Start (s)", "Begin Time (s)")
    return bool(has_times and table.find(COMMON_NAME) and table.find("Confidence"))


def is_selection_table(table: Table) -> bool:
    has_counter = any(unicodedata.normalize("NFKC", n).lower() == "selection" for n in table.names)
    return has_counter and set(_TIMES) <= set(respelled(table.names))


def recognise(table: Table) -> Table:
    """Give a selection table's columns their roles, and keep one view of each selection.

    Any other table is returned as it is.
    """
    if not is_selection_table(table):
        return table
    refuse_duplicate_names(names := respelled(table.names), table.source)
    table = replace(table, cells=table.cells.rename_columns(names))
    for name in filter(None, map(table.find, (COMMON_NAME, "Scientific Name", "Species Code"))):
        if (cells := table.cells[name]).type == pa.string():
            # BirdNET writes this where a file has no detection.
            table = table.with_column(name, pc.replace_substring_regex(cells, "^nocall$", "[]"))
    known = dict.fromkeys(filter(_BOOKKEEPING.fullmatch, table.names), "carried") | {**table.known}
    others = table.apart_from(*known)
    if not table.known_as("id") and (files := [n for n in _FILE_COLUMNS if n in table.columns]):
        # Recorders on one schedule give their files equal names.
        known[max(files, key=lambda name: len(table[name].distinct))] = "id"
    texts = [column for column in others if column.is_text]
    named = [column for column in texts if _SPECIES.fullmatch(column.name)]
    named = named or [c for c in texts if c.name == table.find(COMMON_NAME)] or texts
    # Tables that were joined may each have had their own name for the column.
    if named and np.max(sum(column.map(bool) for column in named)) <= 1:
        known |= {column.name: "labels" for column in named}
    known |= {column.name: "carried" for column in others if texts and column.is_marks}
    table = table.with_known(known, is_events=True)
    if "View" not in table.columns:
        return table
    # Raven writes a selection once for each view, and only a spectrogram's row has all measures.
    is_waveform = table["View"].map(lambda view: view.lower().startswith("waveform"))
    return table if is_waveform.all() else table.take(np.flatnonzero(~is_waveform))


def with_own_recording(table: Table, file_name: str) -> Table:
    """Give a selection table that names no recording the one that the file is called after."""
    has_calls = is_selection_table(table) or is_birdnet_results(table)
    if not has_calls or table.known_as("id") or table.find("recording", "file"):
        return table
    return table.with_column("recording", pa.repeat(sample_of_file(file_name), len(table.cells)))
