"""An audit's findings: the lists that a reviewer fills in, and the counts of noise.json."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from raymiml.core.errors import InputError, counted, quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.readers.options import ReadOptions, silenced
from raymiml.data.readers.tables.sources import open_table
from raymiml.data.readers.tables.table import Table
from raymiml.labels.noise_rates import max_false_and_missing
from raymiml.storage.location import Location

SUSPECTS, TO_CHECK = "suspects.csv", "to_check.csv"

ErrorCounts = Mapping[str, Mapping[str, Any]]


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


def count_errors(data: LabeledData, scores: np.ndarray, p_wrong: np.ndarray) -> ErrorCounts:
    """Give each label's best guesses, and the upper ends of their ranges or None.

    Errors that an expert has found are no longer counted.
    """
    counts = {}
    for label, name in enumerate(data.label_names):
        marks, chances = data.Y[:, label], np.nan_to_num(p_wrong[:, label])
        checked = marks if data.trusted is None else data.trusted[:, label]
        own: dict[str, float | None] = {"n_given": int((marks == 1).sum())}
        bounds = max_false_and_missing(scores[:, label], marks)
        for kind, mark, bound in zip(("false", "missing"), (1, 0), bounds, strict=True):
            n_left = (bound or 0) - int(((marks == mark) & (checked == 1 - mark)).sum())
            most = n_left if n_left > 0 else None
            guess = min(float(chances[marks == mark].sum()), most or np.inf)
            own |= {f"n_{kind}": round(guess, 1), f"max_{kind}": most}
        counts[name] = own
    return counts


def format_range(row: Mapping[str, Any], kind: str) -> str:
    """Format one label's "false" or "missing" entries. An older run has stored only a guess."""
    if f"max_{kind}" not in row:
        return f"a guess of {row[f'n_{kind}']:,.0f}"
    return "cannot tell" if (most := row[f"max_{kind}"]) is None else f"0 to {most:,}"


def describe_errors(counts: ErrorCounts) -> str:
    """Sum the labels' ranges in two sentences."""
    n_given = sum(row["n_given"] for row in counts.values() if row["max_false"] is not None)
    given = counted(n_given, "label") if n_given else "labels"
    are_false, sentences = f"of the {given} given are false", []
    for kind, claim in ("false", are_false), ("missing", "more are missing"):
        unknown = [name for name, row in counts.items() if row[f"max_{kind}"] is None]
        total = sum(row[f"max_{kind}"] or 0 for row in counts.values())
        rest = f", not counting {quoted(unknown, 3)}, for which the audit cannot tell"
        told = f"Between 0 and {total:,} {claim}{rest if unknown else ''}."
        sentences.append(told if total else f"The audit cannot tell how many {claim}.")
    return " ".join(sentences)
