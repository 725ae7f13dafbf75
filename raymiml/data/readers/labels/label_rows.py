"""Turn the rows of a table, a second file or a trusted file into a row of labels per sample."""

import logging
from collections.abc import Sequence

import numpy as np

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.data.label_lists import (
    LabelMatrix,
    NameLists,
    from_lists,
    numbered_labels,
    spelling_key,
)
from raymiml.data.readers.ambiguity import Reading, ambiguity
from raymiml.data.readers.bag_rows import RowGrouping, factorize
from raymiml.data.readers.labels.label_cells import RowNames, parse_labels
from raymiml.data.readers.labels.name_cells import union
from raymiml.data.readers.labels.vote_cells import read_votes
from raymiml.data.readers.labels.vote_roles import refuse_votes, vote_readings
from raymiml.data.readers.options import ReadOptions
from raymiml.data.readers.tables.table import Table

log = logging.getLogger(__name__)


def read_labels(
    table: Table,
    columns: Sequence[str],
    grouping: RowGrouping,
    options: ReadOptions,
    key: str | None,
    joins: bool,
) -> LabelMatrix:
    """Read a row of labels per sample. With an annotator's column, they are a consensus of votes.

    key: the column that says which sample a row belongs to.
    joins: a sample gets the names of all its rows. Otherwise they have to agree, as marks do.
    """
    if options.annotator:
        return read_votes(table, columns, grouping, options)
    if joins:
        refuse_votes(table, key, columns, options)
    rows = parse_labels(table, columns, grouping.sample_of_row, options, joins)
    if isinstance(rows, RowNames) and rows.marks is not None:
        return from_entries(rows, table, grouping, options)
    if isinstance(rows, RowNames) and joins:
        labels = _as_matrix(_joined(rows, table, grouping), table, options)
        if table.is_events:
            # A call that nobody has named may be of any label that the sample does not have.
            unsure = np.unique(grouping.sample_of_row[~rows.is_checked])
            labels.Y[unsure] = np.where(labels.Y[unsure] == 1, 1, np.nan)
        return labels
    if isinstance(rows, LabelMatrix) and len(rows.Y) == len(grouping.ids):
        return rows
    try:
        if isinstance(rows, LabelMatrix):
            names = rows.names or numbered_labels(rows.Y.shape[1])
            return rows._replace(Y=grouping.per_sample(rows.Y, names, table.place))
        keys = [row if row is None else frozenset(map(spelling_key, row)) for row in rows.lists]
        answers = factorize(keys)[0][rows.codes, None]
        grouping.per_sample(answers, [" and ".join(columns)], table.place, hint="")
    except InputError as error:
        readings = vote_readings(table, key, columns, options)
        if isinstance(rows, RowNames) and options.path:
            own = {"labels": options.path, "label_columns": list(columns)}
            readings.append(
                Reading("the labels of all its rows, name this same file with --labels", own)
            )
        raise ambiguity(str(error).strip(), readings, options) from None
    used, codes = np.unique(rows.codes[grouping.order[grouping.starts]], return_inverse=True)
    labels = _as_matrix([rows.lists[code] for code in used], table, options)
    limits.require_numbers(len(codes) * len(labels.names), table.source)
    return labels._replace(Y=labels.Y[codes])


def from_entries(
    rows: RowNames, table: Table, grouping: RowGrouping, options: ReadOptions
) -> LabelMatrix:
    """Collect rows that each mark one label of one sample."""
    assert rows.marks is not None
    names = _as_matrix([union(rows.lists)], table, options).names
    limits.require_numbers(len(grouping.ids) * len(names), table.source)
    column_of = {name: column for column, name in enumerate(names)}
    columns = np.array([column_of[row[0]] if row else -1 for row in rows.lists])[rows.codes]
    marked = np.flatnonzero(rows.is_checked & (columns >= 0))
    entries, unlisted = (grouping.sample_of_row[marked], columns[marked]), rows.unlisted(options)
    Y = np.full((len(grouping.ids), len(names)), unlisted, dtype=np.float32)
    Y[grouping.sample_of_row[columns >= 0], columns[columns >= 0]] = np.nan
    Y[entries] = rows.marks[marked]
    for row in marked[Y[entries] != rows.marks[marked]][:1]:
        raise InputError(
            f'{table.place(int(row))}: the rows of "{grouping.ids[grouping.sample_of_row[row]]}" '
            f'disagree on "{names[columns[row]]}". Keep one.'
        )
    return LabelMatrix(Y, names, is_open=True, unlisted=unlisted)


def _joined(rows: RowNames, table: Table, grouping: RowGrouping) -> NameLists:
    """Give each sample the names of all its rows."""
    codes = rows.codes[grouping.order]
    if len(codes) == len(grouping.ids):
        return [rows.lists[code] for code in codes.tolist()]
    log.info("%s: a sample with several rows gets the labels of them all.", table.source)
    own = (dict.fromkeys(cells.tolist()) for cells in grouping.split(codes))
    return [union([rows.lists[code] for code in cells]) for cells in own]


def _as_matrix(lists: NameLists, table: Table, options: ReadOptions) -> LabelMatrix:
    """Build the matrix. If a later file names no label, one of training's shows what is checked."""
    labels = from_lists(lists, table.source, table.label_names)
    words = set(map(spelling_key, options.no_label or ()))
    if options.expected_labels and words.issuperset(map(spelling_key, labels.names)):
        emptied = [row and [] for row in lists]
        return from_lists(emptied, table.source, options.expected_labels)._replace(is_open=True)
    # Without any column, the matrix could not show which samples are not checked.
    return labels._replace(is_open=bool(labels.names) or None not in lists)
