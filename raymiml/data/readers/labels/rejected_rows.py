"""Find the rows that a crowd platform marks as rejected."""

import logging
import re

import numpy as np

from raymiml.core.errors import InputError
from raymiml.core.messages import counted
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables import usual_names as usual
from raymiml.data.readers.tables.table import Table

log = logging.getLogger(__name__)

# Those of Mechanical Turk and Toloka. Any other status may be about the sample, and not the row.
_ASSIGNMENT_STATUS = re.compile(r"assignment[_:]?status")
_STATUS = re.compile(r"((review|approval|submission|annotation|vote)_)?status")
_STATES = {"", "approved", "accepted", "submitted", "pending", "rejected"}


def counted_rows(table: Table, options: ReadOptions) -> np.ndarray:
    """List the rows that are not rejected."""
    is_rejected = np.zeros(table.cells.num_rows, dtype=bool)
    labels = set(map(table.find, [*(options.labels or ()), *(options.label_columns or ())]))
    for name in (name for name in table.names if name not in labels):
        if word := _word_for_rejected(table, name, options):
            codes, texts = table[name].factorized
            is_marked = np.array([text.lower() == word for text in texts])[codes]
            if is_marked.any():
                n_rows = counted(is_marked.sum(), "row")
                log.info('%s: %s left out, as "%s" is %s.', table.source, n_rows, name, word)
            is_rejected |= is_marked
    if is_rejected.all():
        raise InputError(f"{table.source}: every row is marked as rejected, so no label is left.")
    return np.flatnonzero(~is_rejected)


def _word_for_rejected(table: Table, name: str, options: ReadOptions) -> str | None:
    """Give the cell by which a column rejects a row, if it is such a column."""
    if name == "_tainted":
        return "true"
    if options.annotator and usual.is_named(name, _STATUS):
        return "rejected" if _STATES.issuperset(map(str.lower, table[name].distinct)) else None
    return "rejected" if usual.is_named(name, _ASSIGNMENT_STATUS) else None


def may_reject_rows(table: Table, options: ReadOptions) -> bool:
    """Tell whether the table has a column by which a platform rejects rows."""
    return any(_word_for_rejected(table, name, options) for name in table.names)
