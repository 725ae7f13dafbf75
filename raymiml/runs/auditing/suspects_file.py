"""An audit's suspects.csv and to_check.csv, which a reviewer may fill in where they lie."""

import hashlib
import logging
from collections.abc import Sequence

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.ambiguity import silenced
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.sources import open_table
from raymiml.labels.noise_rates import rank_suspects
from raymiml.storage.location import Location
from raymiml.storage.tables import csv_lines

log = logging.getLogger(__name__)

SUSPECTS, TO_CHECK = "suspects.csv", "to_check.csv"
# The file lists this many entries at least, and more if the labels given are more.
_MIN_SUSPECTS = 1000


def without_trusted(p_wrong: np.ndarray, data: LabeledData) -> np.ndarray:
    """Set the chances of the entries that an expert has checked to NaN."""
    return p_wrong if data.trusted is None else np.where(np.isnan(data.trusted), p_wrong, np.nan)


def is_reviewed(file: Location) -> bool:
    """Tell whether this is one of those two, in which somebody has filled in `checked`."""
    if file.name not in (SUSPECTS, TO_CHECK) or not file.is_file():
        return False
    try:
        with silenced():
            table = open_table(file, ReadOptions())
            return bool((name := table.find("checked")) and any(table[name].distinct))
    except InputError:
        return False


def write_suspects(
    folder: Location, data: LabeledData, ids: Sequence[str], p_wrong: np.ndarray
) -> None:
    rows: list[Sequence[object]] = [("id", "label", "given", "suggested", "score", "checked")]
    for row, label in rank_suspects(p_wrong, max(_MIN_SUSPECTS, 2 * int((data.Y == 1).sum()))):
        given, score = int(data.Y[row, label]), float(p_wrong[row, label].round(6))
        rows.append((ids[row], data.label_names[label], given, 1 - given, score, None))
    _write_unless_reviewed(folder / SUSPECTS, csv_lines(rows))


def write_to_check(
    folder: Location, data: LabeledData, ids: Sequence[str], entries: Sequence[tuple[int, int]]
) -> None:
    rows = [(ids[row], data.label_names[n], int(data.Y[row, n]), None) for row, n in entries]
    _write_unless_reviewed(
        folder / TO_CHECK, csv_lines([("id", "label", "given", "checked"), *rows])
    )


def _write_unless_reviewed(file: Location, content: bytes) -> None:
    """Write a file, unless it is there and reviewed. Any other that differs is kept beside it."""
    if is_reviewed(file):
        log.info("%s holds a reviewer's marks, and is kept as it is.", file)
        return
    if file.is_file() and (found := file.read_bytes()) != content:
        copy = file.parent / f"old-{hashlib.sha256(found).hexdigest()[:8]}-{file.name}"
        copy.write(found)
        log.info("The %s that was found is kept as %s.", file.name, copy.name)
    file.write(content)
