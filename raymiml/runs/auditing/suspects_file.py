"""An audit's suspects.csv and to_check.csv, which a reviewer may fill in where they lie."""

from contextlib import suppress

import numpy as np

from raymiml.core.errors import InputError
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.ambiguity import silenced
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Table
from raymiml.storage.location import Location

SUSPECTS, TO_CHECK = "suspects.csv", "to_check.csv"


def without_trusted(p_wrong: np.ndarray, data: LabeledData) -> np.ndarray:
    """Set the chances of the entries that an expert has checked to NaN."""
    return p_wrong if data.trusted is None else np.where(np.isnan(data.trusted), p_wrong, np.nan)


def checked_table(file: Location) -> Table | None:
    """Open a file if it is a table with the column `checked`."""
    with suppress(InputError, FileNotFoundError), silenced():
        table = open_table(file, ReadOptions())
        return table if table.find("checked") else None
    return None


def is_reviewed(file: Location) -> bool:
    """Tell whether this is one of those two, in which somebody has filled in `checked`."""
    table = checked_table(file) if file.name in (SUSPECTS, TO_CHECK) and file.is_file() else None
    return bool(table and any(table[table.require("checked")].distinct))
